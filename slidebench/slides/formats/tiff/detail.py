"""Comparing planes of a TIFF by a few patches, where its header does not say how they relate."""

from contextlib import suppress

import cv2
import numpy as np
from numpy.typing import NDArray

from slidebench.slides.blocks import BlockGrid, UnreadableRegion
from slidebench.slides.formats.tiff.plane import Plane

Patch = tuple[int, int, int, int]
"""Left, top, width and height, in pixels of the plane."""

_SIDE, _SMALLEST_SIDE, _MAX_READ_SIDE = 128, 24, 2048
_LATTICE, _BUSIEST, _KEPT = 5, 4, 5
_SAME_PICTURE = 0.3
_FEATURELESS = 2.0


def sharpest(planes: list[Plane]) -> int:
    """The focal plane with the most fine detail. Among equals, the one nearest the middle."""
    if len(planes) == 1:
        return 0
    middle = len(planes) // 2
    page = planes[middle].page
    patches = _detailed_patches(planes[middle], _SIDE, (page.imagewidth, page.imagelength))
    bits = planes[middle].own_bits

    def sharpness(index: int) -> int:
        grid, total = planes[index].grid(bits), 0
        for patch in patches:
            with suppress(UnreadableRegion):
                edges = cv2.Laplacian(_grey(grid, patch), cv2.CV_16S, ksize=3)
                total += int(np.square(edges, dtype=np.int64).sum())
        return total

    return max(sorted(range(len(planes)), key=lambda index: abs(index - middle)), key=sharpness)


def show_the_same(fine: Plane, coarse: Plane, across: float = 1, down: float = 1) -> bool:
    """False only if their detail differs, with `fine` reduced by these factors."""
    if (side := min(_SIDE, int(_MAX_READ_SIDE / across))) < _SMALLEST_SIDE:
        return True
    grids, correlations = (fine.grid(), coarse.grid()), []
    unpadded = int(grids[0].width / across), int(grids[0].height / down)
    for patch in _detailed_patches(coarse, side, unpadded):
        left, top, width, height = patch
        wide = round(left * across), round(top * down), round(width * across), round(height * down)
        with suppress(UnreadableRegion):
            ours = _texture(_grey(grids[0], wide), patch)
            theirs = _texture(_grey(grids[1], patch), patch)
            if max(ours.std(), theirs.std()) > _FEATURELESS:
                correlations.append((ours * theirs).mean() / max(ours.std() * theirs.std(), 1e-6))
    return not correlations or bool(np.median(correlations) > _SAME_PICTURE)


def _detailed_patches(plane: Plane, side: int, size: tuple[int, int]) -> list[Patch]:
    """Blocks with tissue compress worst, and a lattice serves files that are not compressed."""
    grid = plane.grid()
    width, height = min(side, size[0]), min(side, size[1])
    right, bottom = size[0] - width, size[1] - height
    shares = [(i + 0.5) / _LATTICE for i in range(_LATTICE)]
    corners = {(int(right * x), int(bottom * y)) for x in shares for y in shares}
    for index in np.argsort(plane.page.databytecounts[: grid.count], kind="stable")[-_BUSIEST:]:
        row, column = divmod(int(index), grid.columns)
        corners.add((min(column * grid.block_width, right), min(row * grid.block_height, bottom)))
    detail = {}
    for top, left in sorted((y, x) for x, y in corners):
        patch = left, top, width, height
        with suppress(UnreadableRegion):
            detail[patch] = float(np.abs(_texture(_grey(grid, patch), patch)).mean())
    return sorted(detail, key=detail.__getitem__)[-_KEPT:]


def _grey(grid: BlockGrid, patch: Patch) -> NDArray[np.uint8]:
    return np.asarray(cv2.cvtColor(grid.region(*patch), cv2.COLOR_RGB2GRAY), np.uint8)


def _texture(grey: NDArray[np.uint8], patch: Patch) -> NDArray[np.float32]:
    """Detail at a quarter of the patch's size, which outlasts defocus and a pixel's shift."""
    size = max(1, patch[2] // 4), max(1, patch[3] // 4)
    small = cv2.resize(grey, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    return np.asarray(small - cv2.blur(small, (5, 5)), np.float32)
