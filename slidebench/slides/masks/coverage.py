"""This module measures how much of each part of a slide the user's mask covers."""

from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError, abbreviate
from slidebench.parallel import stop_if_unwanted
from slidebench.slides.masks import BACKGROUND, MISFIT, TOO_LARGE, Mask, Selection, is_ambiguous
from slidebench.slides.masks.images import read_labels
from slidebench.slides.masks.regions import Region, Ring, read_regions
from slidebench.slides.slide import Slide

_MAX_CROSSINGS = 5_000_000

_SAMPLES = 2
"""A pixel of the result is sampled this many times along each side."""
_ASPECT_TOLERANCE = 0.005
_MAX_OVERHANG = 0.25
"""A loosely drawn outline may reach past the slide by this share of its longer side."""


def read_mask(mask: Mask, slide: Slide, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Return the coverage from 0 to 255, over the whole of level 0, at this width and height. It is
    all 0 for a file that has none of the wanted classes."""
    fine = size[0] * _SAMPLES, size[1] * _SAMPLES
    covered = _from_image(mask, slide, fine) if mask.is_image else _from_regions(mask, slide, fine)
    coverage = covered * np.uint8(255)
    # OpenCV only averages areas where neither side grows, so the sides are resized in turn.
    for step in ((size[0], coverage.shape[0]), size):
        coverage = np.asarray(cv2.resize(coverage, step, interpolation=cv2.INTER_AREA), np.uint8)
    return coverage


def _fill(rings: Iterable[tuple[Ring, int]], width: int, height: int) -> NDArray[np.bool_]:
    """Mark the pixels whose centres lie in more outlines (weight 1) than holes (weight -1). OpenCV
    would add the edges' pixels, which widens small regions."""
    steps = np.zeros((height, width + 1), np.int16)
    for ring, weight in rings:
        stop_if_unwanted()
        rows, starts, ends = _spans(ring, width, height)
        np.add.at(steps, (rows, starts), np.int16(weight))
        np.add.at(steps, (rows, ends), np.int16(-weight))
    return np.cumsum(steps, axis=1, out=steps)[:, :-1] > 0


def _spans(ring: Ring, width: int, height: int) -> tuple[NDArray[np.intp], ...]:
    """Return the runs of pixels that the ring winds around, so a loop drawn twice is filled."""
    x, y = np.concatenate([ring, ring[:1]]).T - 0.5
    row_after = np.ceil(y).clip(0, height).astype(np.intp)
    counts = np.abs(np.diff(row_after))
    if (total := counts.sum()) > _MAX_CROSSINGS:
        raise SlideError(TOO_LARGE, "one of its outlines is too intricate. Simplify it")
    edges = np.repeat(np.arange(len(ring)), counts)
    first = np.minimum(row_after[:-1], row_after[1:])
    rows = (first - np.cumsum(counts) + counts)[edges] + np.arange(total)
    rise = np.diff(y)[edges]
    crossings = x[edges] + (rows - y[edges]) * np.diff(x)[edges] / rise
    columns = np.ceil(crossings).clip(0, width).astype(np.intp)
    order = np.lexsort((columns, rows))
    # Each row's crossings add up to zero, so one running sum serves all rows.
    inside = np.flatnonzero(np.cumsum(np.sign(rise[order])))
    return rows[order[inside]], columns[order[inside]], columns[order[inside + 1]]


def _from_image(mask: Mask, slide: Slide, size: tuple[int, int]) -> NDArray[np.bool_]:
    image, full = read_labels(mask.path, size), slide.levels[0]
    width, height = image.full_size
    # Either side may have been rounded by a pixel.
    allowed = _ASPECT_TOLERANCE + 1 / width + 1 / height
    if abs(width * full.height / (height * full.width) - 1) > allowed:
        raise SlideError(
            MISFIT,
            f"{mask.path} is {width} x {height} pixels, which is not the shape of the slide's "
            f"{full.width} x {full.height}",
        )
    _refuse_ambiguous(mask, (names[0] for names in image.names.values()))
    selection, covered = Selection(mask.classes), np.zeros(image.values.shape, bool)
    for value, names in image.names.items():
        if selection.keeps(names):
            covered |= image.values == value
    return covered


def _from_regions(mask: Mask, slide: Slide, size: tuple[int, int]) -> NDArray[np.bool_]:
    regions, selection = read_regions(mask.path), Selection(mask.classes)
    full = np.array([slide.levels[0].width, slide.levels[0].height])
    if slide.origin is None and any(region.is_from_qupath for region in regions):
        raise SlideError(
            MISFIT,
            f"the slide has several scenes, and {mask.path} does not say in which of them QuPath "
            "drew it. Paint a mask image over the slide's thumbnail from `extract` instead",
        )
    origin = np.array(slide.origin or (0, 0))
    if regions:
        outlines = [r.outline + origin if r.is_from_qupath else r.outline for r in regions]
        _refuse_outside(mask, np.concatenate(outlines), full)
    _refuse_ambiguous(mask, {region.names[0] for region in regions})

    def rings(chosen: Sequence[Region]) -> Iterator[tuple[Ring, int]]:
        for region in chosen:
            corner = origin if region.is_from_qupath else 0
            yield (region.outline + corner) * size / full, 1
            yield from (((hole + corner) * size / full, -1) for hole in region.holes)

    if selection.only_cuts:
        covered = np.ones(size[::-1], bool)
    else:
        covered = _fill(rings([r for r in regions if selection.keeps(r.names)]), *size)
    if cut := [region for region in regions if selection.cuts(region.names)]:
        covered &= ~_fill(rings(cut), *size)
    return covered


def _refuse_outside(mask: Mask, corners: Ring, full: NDArray[np.int64]) -> None:
    low, high, margin = corners.min(axis=0), corners.max(axis=0), _MAX_OVERHANG * full.max()
    is_beside = (low >= full).any() or (high <= 0).any()
    if is_beside or (low < -margin).any() or (high > full + margin).any():
        raise SlideError(
            MISFIT,
            f"the regions of {mask.path} reach from ({low[0]:.0f}, {low[1]:.0f}) to "
            f"({high[0]:.0f}, {high[1]:.0f}), and the slide is {full[0]} x {full[1]} pixels",
        )


def _refuse_ambiguous(mask: Mask, classes: Iterable[str]) -> None:
    """Planning looks at an image less closely, and may have missed a small region."""
    found = sorted(set(classes) - {BACKGROUND})
    if not mask.classes and is_ambiguous([found]):
        raise SlideError(
            "mask has several classes",
            f"{mask.path} has {abbreviate(found)}. "
            "Name the wanted ones with `classes` or --mask-class",
        )
