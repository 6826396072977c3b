"""A slide's tiles are cut from its tissue on a grid in microns, or found pre-tiled in a folder."""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from slidebench.errors import SlideError
from slidebench.plugin.specs import MPP_AT_1X, Tiling
from slidebench.slides.blocks import Pixels, UnreadableRegion
from slidebench.slides.formats import open_slide
from slidebench.slides.formats.image import read_image
from slidebench.slides.masks import Mask
from slidebench.slides.masks.coverage import read_mask
from slidebench.slides.overview import Box, read_overview
from slidebench.slides.preview import compact
from slidebench.slides.reader_choice import SlideReader
from slidebench.slides.slide import Slide
from slidebench.slides.tissue import find_tissue

MIN_TISSUE = 0.25
MAX_PRETILED_PX = 2048
_MAX_READ_PX = 8192
_STRIPE_TILES = 24


class Decoding(StrEnum):
    REFERENCE = "reference"
    """Reference decoding uses OpenSlide, or tifffile or Pillow where that does not apply."""
    DIRECT = "direct"
    """Direct decoding gives the same pixels from the file's own JPEG or JPEG 2000 tiles."""
    SCALED = "scaled"
    """Scaled decoding takes those tiles straight to a smaller size."""


class FolderTiles:
    px = None
    """Pre-tiled images keep their size until the model's own resizing."""

    def __init__(self, files: tuple[Path, ...]) -> None:
        self.files, self.count = files, len(files)

    def read(self, index: int, decoding: Decoding) -> Pixels | None:
        try:
            return read_image(self.files[index], MAX_PRETILED_PX)
        except UnreadableRegion:
            return None
        except Image.DecompressionBombError as error:
            raise SlideError(
                "too large for a pre-tiled image",
                f"{self.files[index]} is over {MAX_PRETILED_PX} pixels a side. "
                "To have it tiled, list it as a slide of its own",
            ) from error


class GridTiles:
    def __init__(
        self,
        path: Path,
        mpp: float,
        tiling: Tiling,
        shift: tuple[float, float] = (0, 0),
        coords: NDArray[np.int64] | None = None,
        mask: Mask | None = None,
        reader: SlideReader | None = None,
    ) -> None:
        """`shift` moves the grid right and down, by shares of a tile. With the `coords` that were
        found earlier, the tissue is not looked for again."""
        self.overview_jpeg = b""
        self.doubts: tuple[str, ...] = ()
        self.slide = open_slide(path, reader)
        self.mpp, self.tiling, self.px = mpp, tiling, tiling.px
        self._downsample = tiling.mpp / mpp
        self._level = self.slide.level_for(self._downsample)
        self.size = round(tiling.px * self._downsample)
        """The size is a tile's side in level-0 pixels."""
        try:
            if self._side(self._level) > _MAX_READ_PX:
                raise SlideError("no pyramid", f"a tile would span {self.size:,} stored pixels")
            self.coords = self._find_tiles(shift, mask) if coords is None else coords
            self._shrink = self.slide.shrink_for(self._level, self._side(self._level) / tiling.px)
        except BaseException:
            self.close()
            raise
        self.count, self.can_scale = len(self.coords), self._shrink > 1

    def read(self, index: int, decoding: Decoding) -> Pixels | None:
        """Return a tile's pixels, or None if it is damaged."""
        x, y = self.coords[index].tolist()
        shrink = {Decoding.DIRECT: 1, Decoding.SCALED: self._shrink}.get(decoding)
        # A finer level stands in for a damaged one.
        for level in range(self._level, -1, -1):
            if (side := self._side(level)) <= _MAX_READ_PX:
                with suppress(UnreadableRegion):
                    return self.slide.read_level(level, x, y, side, side, shrink, self.px)
            shrink = None
        return None

    def reading_order(self) -> NDArray[np.intp]:
        """Order tiles down narrow stripes, so that the row above's blocks are still decoded."""
        return np.argsort(self.coords[:, 0] // (self.size * _STRIPE_TILES), kind="stable")

    def geometry(self) -> dict[str, float]:
        """Describe the grid under the attribute names that TRIDENT uses."""
        return {
            "patch_size": self.tiling.px,
            "patch_size_level0": self.size,
            "level0_magnification": MPP_AT_1X / self.mpp,
            "target_magnification": self.tiling.magnification,
            "overlap": 0,
            "level0_width": self.slide.levels[0].width,
            "level0_height": self.slide.levels[0].height,
            "level0_mpp": self.mpp,
        }

    def close(self) -> None:
        self.slide.close()

    def _side(self, level: int) -> int:
        return round(self.tiling.px * self._downsample / self.slide.levels[level].downsample)

    def _find_tiles(self, shift: tuple[float, float], mask: Mask | None) -> NDArray[np.int64]:
        overview, is_damaged = read_overview(self.slide, self.mpp)
        overview_mpp = self.mpp * self.slide.levels[0].width / overview.shape[1]
        if mask:
            coverage, self.doubts = _under_mask(mask, self.slide, overview, overview_mpp)
        else:
            tissue = find_tissue(overview, overview_mpp)
            coverage, self.doubts = tissue.mask * np.uint8(255), tissue.doubts
        coords = self._on_tissue(coverage, shift)
        if is_damaged and not len(coords):
            raise SlideError("damaged image data", "what can be read holds no tissue")
        self.overview_jpeg = compact(overview)
        return coords

    def _on_tissue(self, mask: NDArray[np.uint8], shift: tuple[float, float]) -> NDArray[np.int64]:
        """Return the corners of the tiles that `mask`, from 0 to 255, covers well enough."""
        full = self.slide.levels[0]
        scenes = self.slide.scenes or [(0, 0, full.width, full.height)]
        grids = [self._in_scene(scene, mask, shift) for scene in scenes]
        if not (found := [grid for grid in grids if grid is not None]):
            _, _, width, height = max(scenes, key=lambda scene: min(scene[2:]))
            raise SlideError(
                "smaller than one tile",
                f"it is {width} x {height} pixels and a tile is {self.size}",
                is_final=True,
            )
        return np.concatenate(found)

    def _in_scene(
        self, scene: Box, mask: NDArray[np.uint8], shift: tuple[float, float]
    ) -> NDArray[np.int64] | None:
        """List whole tiles row by row. One over the edge would hold filler, or another scene."""
        full, (left, top, width, height) = self.slide.levels[0], scene
        x, y = left + round(shift[0] * self.size), top + round(shift[1] * self.size)
        columns, rows = (left + width - x) // self.size, (top + height - y) // self.size
        if columns < 1 or rows < 1:
            return None
        down = _span(y, rows * self.size, full.height, mask.shape[0])
        across = _span(x, columns * self.size, full.width, mask.shape[1])
        share = cv2.resize(mask[down, across], (columns, rows), interpolation=cv2.INTER_AREA) / 255
        cells = np.argwhere(share >= MIN_TISSUE)[:, ::-1].astype(np.int64)
        return cells * self.size + np.array([x, y], np.int64)


def resize_with_pillow(pixels: Pixels, side: int, mode: str) -> Pixels:
    return np.array(Image.fromarray(pixels).resize((side, side), Image.Resampling[mode.upper()]))


def _under_mask(
    mask: Mask, slide: Slide, overview: Pixels, mpp: float
) -> tuple[NDArray[np.uint8], tuple[str, ...]]:
    """Return the coverage of the user's mask, from 0 to 255, and the doubts about it."""
    size = overview.shape[1], overview.shape[0]
    coverage = read_mask(mask, slide, size)
    try:
        found = find_tissue(overview, mpp)
    except SlideError as error:
        if mask.tissue_only:
            raise
        return coverage, (error.reason,)  # The user's word outweighs the detector's.
    tissue = cv2.resize(found.mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
    on_tissue = np.asarray(coverage * tissue, np.uint8)
    # A mask that is inverted, or another slide's, lies mostly on glass.
    is_off = on_tissue.sum() < coverage.sum() / 2
    doubts = ("most of its mask is not on tissue",) if is_off else ()
    return (on_tissue if mask.tissue_only else coverage), doubts


def _span(start: int, length: int, slide_side: int, mask_side: int) -> slice:
    first = min(round(start * mask_side / slide_side), mask_side - 1)
    return slice(first, max(first + 1, round((start + length) * mask_side / slide_side)))
