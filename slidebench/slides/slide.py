"""`Slide` is the base of all readers. This module also has the true scale of padded pyramid levels,
and the limits on what a header may claim, which are checked before any pixel is decoded."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from slidebench.errors import SlideError
from slidebench.slides.blocks import (
    BlockGrid,
    OpenFile,
    Pixels,
    UnreadableRegion,
    block_size,
    busiest_block,
    is_plain_jpeg,
    jpeg_grid,
)
from slidebench.slides.jpeg2000 import WaveletGrid, is_plain_jpeg2000

LEVEL_TOLERANCE = 1.05
"""A level this much coarser than asked for still serves, and is enlarged."""
_MAX_MEAN_DIFFERENCE = 1.5

MAX_SIDE = 2_000_000
MAX_COARSEST_PIXELS = 20_000_000_000
MAX_STRIP_PIXELS = 175_000_000
MAX_TILE_PIXELS = 8192**2

# Philips rounds a level up to an even number of tiles.
_MAX_PADDING_TILES = 2
_ROUNDING_PIXELS = 2
_SPACING_TOLERANCE = 0.01


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float


@dataclass(frozen=True)
class StoredLevel:
    width: int
    height: int
    tile: tuple[int, int]
    """A tile's width and height are zero for strips."""
    spacing: tuple[float, float] | None = None
    """The spacing is the level's pixel size across and down, in one unit for all levels."""

    @property
    def is_whole_tiles(self) -> bool:
        return all(self.tile) and not (self.width % self.tile[0] or self.height % self.tile[1])


class Slide(ABC):
    """In an open slide, positions are level-0 pixels, and sizes are pixels of the level read."""

    levels: list[Level]
    mpp: tuple[float, float] | None = None
    """These are the microns a pixel across and down, if the file states them."""
    scenes: Sequence[tuple[int, int, int, int]] = ()
    """A scene is a separately scanned region: its left, top, width and height in level-0 pixels.
    Each is tiled from its own corner. With none, the whole slide is one."""
    origin: tuple[int, int] | None = (0, 0)
    """QuPath counts from this position. It is None if QuPath opens each scene as its own image."""
    reading: str = ""
    """This names the way that the file is read, and is part of its features' key. It is empty where
    the first release gave the same pixels at the same places, so that those keys hold."""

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
        """Read a region. This is the reference that any faster way of reading must match."""

    def page_of(self, level: int) -> Any:
        """Return the TIFF page that holds exactly this level, if there is one."""
        return None

    def level_for(self, downsample: float) -> int:
        limit = downsample * LEVEL_TOLERANCE
        return max((i for i, lv in enumerate(self.levels) if lv.downsample <= limit), default=0)

    def shrink_for(self, level: int, most: float) -> int:
        """Return how many times smaller, up to `most`, the level's own tiles can be decoded."""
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
        """Read a region, `shrink` times smaller where its own tiles can be decoded directly.
        Otherwise, and with no `shrink`, it comes at full size from `read`. `px` is the side that
        the caller will bring it to, and it may come at that size."""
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
            self._direct[level] = (
                grid if grid and self._matches_reference(grid, level, page) else None
            )
        return self._direct[level]

    def _matches_reference(self, grid: BlockGrid, level: int, page: Any) -> bool:
        """Tell whether the grid decodes the level's busiest block as `read` does."""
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
    """Return RGB as stored, with no colour profile applied. Transparency becomes white glass."""
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def resized(pixels: NDArray[Any], size: tuple[int, int], how: int = cv2.INTER_AREA) -> NDArray[Any]:
    return pixels if pixels.shape[1::-1] == size else cv2.resize(pixels, size, interpolation=how)


def check_levels(levels: list[Level]) -> None:
    if max(levels[0].width, levels[0].height) > MAX_SIDE:
        raise SlideError("image too large", f"a side is over {MAX_SIDE:,} pixels")
    if levels[-1].width * levels[-1].height > MAX_COARSEST_PIXELS:
        raise SlideError(
            "image too large",
            f"its coarsest level has over {MAX_COARSEST_PIXELS:,} pixels. Save it as a pyramid",
        )


def check_page(page: Any) -> None:
    if math.prod(block_size(page)) > (MAX_TILE_PIXELS if page.is_tiled else MAX_STRIP_PIXELS):
        raise SlideError("image too large", "save it as a TIFF with tiles of about 512 pixels")
    # A few missing blocks only cost their tiles.
    if len(page.dataoffsets) < math.prod(page.chunked) / 2:
        size = f"{page.imagewidth:,} x {page.imagelength:,}"
        raise SlideError("unreadable file", f"it claims {size} pixels, and holds far fewer")


def without_padding(stored: Sequence[StoredLevel]) -> list[Level]:
    """Return the levels with their true downsampling factors, which their sizes do not give if they
    are padded to whole tiles. Otherwise the factor is the sizes' ratio, as in OpenSlide."""
    full = stored[0]
    levels, is_padded = [Level(full.width, full.height, 1.0)], False
    for level in stored[1:]:
        factor = _padded_factor(full, level, [finer.downsample for finer in levels], is_padded)
        if factor is None or _fills(full, level, factor):
            levels.append(Level(level.width, level.height, _size_ratio(full, level)))
        else:
            is_padded = True
            size = math.ceil(full.width / factor), math.ceil(full.height / factor)
            levels.append(Level(*size, factor))
    return levels


def nominal(factor: float) -> float:
    """Return the power of two or whole number that a factor is close to, or else the factor."""
    for whole in (2 ** round(math.log2(factor)), round(factor)):
        if math.isclose(factor, whole, rel_tol=_SPACING_TOLERANCE):
            return float(whole)
    return factor


def _size_ratio(full: StoredLevel, level: StoredLevel) -> float:
    return (full.width / level.width + full.height / level.height) / 2


def _padded_factor(
    full: StoredLevel, level: StoredLevel, finer: list[float], is_padded: bool
) -> float | None:
    if not level.is_whole_tiles:
        return None
    previous = nominal(finer[-1])
    factors = []
    # Many writers copy the first level's spacing to the others, so it must fit the size too.
    if full.spacing and level.spacing:
        across, down = (own / first for own, first in zip(level.spacing, full.spacing, strict=True))
        if math.isclose(across, down, rel_tol=_SPACING_TOLERANCE):
            factors.append(nominal(across))
    same_step = [previous**2 / nominal(finer[-2])] if len(finer) > 1 else []
    if is_padded:
        factors += same_step
    if _fills(full, level, whole := max(1, round(_size_ratio(full, level)))):
        factors.append(whole)
    factors += same_step
    factors += [previous * 2**doublings for doublings in range(1, 7)]
    return next((f for f in factors if f > previous and _fits_with_padding(full, level, f)), None)


def _margins(full: StoredLevel, level: StoredLevel, factor: float) -> tuple[float, float]:
    return level.width - full.width / factor, level.height - full.height / factor


def _fills(full: StoredLevel, level: StoredLevel, factor: float) -> bool:
    return all(abs(margin) < _ROUNDING_PIXELS for margin in _margins(full, level, factor))


def _fits_with_padding(full: StoredLevel, level: StoredLevel, factor: float) -> bool:
    return all(
        -_ROUNDING_PIXELS < margin < _MAX_PADDING_TILES * tile
        for margin, tile in zip(_margins(full, level, factor), level.tile, strict=True)
    )
