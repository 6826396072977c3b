"""An open slide. Positions are level-0 pixels; sizes are pixels of the level that is read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from slidebench.errors import SlideError
from slidebench.slides.blocks import (
    BlockGrid,
    OpenFile,
    Pixels,
    UnreadableRegion,
    busiest_block,
    is_plain_jpeg,
    jpeg_grid,
)
from slidebench.slides.jpeg2000 import WaveletGrid, is_plain_jpeg2000

LEVEL_TOLERANCE = 1.05
"""A level this much coarser than asked for still serves, and is enlarged."""
_MAX_MEAN_DIFFERENCE = 1.5


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float


class Slide(ABC):
    levels: list[Level]
    mpp: tuple[float, float] | None = None
    """Microns a pixel across and down, if the file states them."""
    scenes: Sequence[tuple[int, int, int, int]] = ()
    """The left, top, width and height of each separately scanned region, in level-0 pixels.
    Each is tiled from its own corner. With none, the whole slide is one."""
    origin: tuple[int, int] | None = (0, 0)
    """The position from which QuPath counts. None where it opens each scene as its own image."""
    reading: str = ""
    """Names the way that the file is read, and is part of the key of its features. It is empty
    where the first release gave the same pixels at the same places, so that those keys hold."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.resources = ExitStack()
        self.file = OpenFile(path)
        self.resources.callback(self.file.close)
        self._direct: dict[int, BlockGrid | None] = {}

    @abstractmethod
    def load(self) -> None:
        """Read the header, and set `levels` and `mpp`."""

    @abstractmethod
    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        """The reference path."""

    def page_of(self, level: int) -> Any:
        """The TIFF page that holds exactly this level, if there is one."""
        return None

    def level_for(self, downsample: float) -> int:
        limit = downsample * LEVEL_TOLERANCE
        return max((i for i, lv in enumerate(self.levels) if lv.downsample <= limit), default=0)

    def shrink_for(self, level: int, most: float) -> int:
        """How many times smaller, up to `most`, the level's own tiles can be decoded."""
        if (grid := self._direct_grid(level)) is None:
            return 1
        sides = np.gcd(grid.block_width, grid.block_height)
        most = min(most * LEVEL_TOLERANCE, grid.max_shrink)
        return next((s for s in (8, 4, 2) if s <= most and sides % s == 0), 1)

    def is_jpeg(self, level: int) -> bool:
        return (page := self.page_of(level)) is not None and is_plain_jpeg(page)

    def read_level(
        self,
        level: int,
        x: int,
        y: int,
        width: int,
        height: int,
        shrink: int | None,
        px: int | None = None,
    ) -> Pixels:
        """The region, `shrink` times smaller where its own tiles can be decoded directly.
        Otherwise, and with no `shrink`, it comes at full size by the reference path.
        `px` is the side that the caller will bring it to, and it may come at that size."""
        if shrink and (grid := self._direct_grid(level)):
            with suppress(UnreadableRegion):
                return self.read_grid(grid, level, x, y, width, height, shrink, px)
        return self.read(level, x, y, width, height)

    def read_grid(
        self,
        grid: BlockGrid,
        level: int,
        x: int,
        y: int,
        width: int,
        height: int,
        shrink: int,
        px: int | None = None,
    ) -> Pixels:
        scale = self.levels[level].downsample * shrink
        left, top = x / scale, y / scale
        if shrink > 1:
            return grid.shrunken(left, top, width, height, shrink, px)
        if max(abs(left - round(left)), abs(top - round(top))) < 0.02:
            return grid.region(round(left), round(top), width, height)
        # OpenSlide interpolates a region that starts between a level's pixels.
        padded = grid.region(int(left), int(top), width + 1, height + 1)
        centre = left % 1 + (width - 1) / 2, top % 1 + (height - 1) / 2
        return np.asarray(cv2.getRectSubPix(padded, (width, height), centre), np.uint8)

    def _direct_grid(self, level: int) -> BlockGrid | None:
        if level not in self._direct:
            page, grid = self.page_of(level), None
            if self.is_jpeg(level):
                grid = jpeg_grid(self.file, page)
            elif page is not None and is_plain_jpeg2000(page):
                with suppress(UnreadableRegion):
                    grid = WaveletGrid(self.file, page)
            self._direct[level] = grid if grid and self._agrees(grid, level, page) else None
        return self._direct[level]

    def _agrees(self, grid: BlockGrid, level: int, page: Any) -> bool:
        """Whether the level's busiest block comes out as it does by the reference path."""
        row, column = divmod(busiest_block(page), grid.columns)
        left, top = column * grid.block_width, row * grid.block_height
        downsample = self.levels[level].downsample
        width = max(1, min(grid.block_width, grid.width - left) - 2)
        height = max(1, min(grid.block_height, grid.height - top) - 2)
        region = (level, round(left * downsample), round(top * downsample), width, height)
        try:
            difference = cv2.absdiff(self.read_grid(grid, *region, 1), self.read(*region))
        except UnreadableRegion:
            return False
        return bool(difference.mean() <= _MAX_MEAN_DIFFERENCE)

    def close(self) -> None:
        self._direct.clear()
        self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def as_slide_error(error: Exception) -> SlideError:
    if isinstance(error, SlideError):
        return error
    if isinstance(error, Image.DecompressionBombError):
        return SlideError("image too large", "save it as a tiled TIFF")
    if isinstance(error, UnidentifiedImageError):
        return SlideError("unreadable file", "it is damaged, or in a format that OpenSlide lacks")
    return SlideError("unreadable file", str(error))


def on_white(image: Image.Image) -> Pixels:
    """RGB as stored, with no colour profile applied. Transparency is glass, never black."""
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


# @@ What a slide's header may claim. Checked before any pixel is decoded.


MAX_SIDE = 2_000_000
MAX_COARSEST_PIXELS = 20_000_000_000
MAX_STRIP_PIXELS = 175_000_000
MAX_TILE_PIXELS = 8192**2


def check_levels(levels: list[Level]) -> None:
    if max(levels[0].width, levels[0].height) > MAX_SIDE:
        raise SlideError("image too large", f"a side is over {MAX_SIDE:,} pixels")
    if levels[-1].width * levels[-1].height > MAX_COARSEST_PIXELS:
        raise SlideError(
            "image too large",
            f"its coarsest level has over {MAX_COARSEST_PIXELS:,} pixels. Save it as a pyramid",
        )


def check_page(page: Any) -> None:
    width = page.tilewidth or page.imagewidth
    height = page.tilelength or min(page.rowsperstrip, page.imagelength)
    if width * height > (MAX_TILE_PIXELS if page.is_tiled else MAX_STRIP_PIXELS):
        raise SlideError("image too large", "save it as a TIFF with tiles of about 512 pixels")
    # A few missing blocks only cost their tiles.
    if len(page.dataoffsets) < prod(page.chunked) / 2:
        size = f"{page.imagewidth:,} x {page.imagelength:,}"
        raise SlideError("unreadable file", f"it claims {size} pixels, and holds far fewer")
