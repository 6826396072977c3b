"""How much of each part of a slide its mask covers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError, some
from slidebench.slides.masks.mask import BACKGROUND, MISFIT, Mask, Selection, is_ambiguous
from slidebench.slides.masks.raster import fill
from slidebench.slides.masks.regions import Region, Ring, read_regions

if TYPE_CHECKING:
    from slidebench.slides.slide import Slide

_SAMPLES = 2
"""Along each side of a pixel of the result."""
_ASPECT_TOLERANCE = 0.005
_MAX_OVERHANG = 0.25
"""How far a loosely drawn outline may reach past the slide, as a share of its longer side."""


def read_mask(mask: Mask, slide: "Slide", size: tuple[int, int]) -> NDArray[np.uint8]:
    """From 0 to 255, over the whole of level 0, at this width and height. It is all 0 for a file
    that has none of the wanted classes."""
    import cv2

    fine = size[0] * _SAMPLES, size[1] * _SAMPLES
    covered = _from_image(mask, slide, fine) if mask.is_image else _from_regions(mask, slide, fine)
    coverage = covered * np.uint8(255)
    # OpenCV only averages areas where neither side grows, so the sides are resized in turn.
    for step in ((size[0], coverage.shape[0]), size):
        coverage = np.asarray(cv2.resize(coverage, step, interpolation=cv2.INTER_AREA), np.uint8)
    return coverage


def _from_image(mask: Mask, slide: "Slide", size: tuple[int, int]) -> NDArray[np.bool_]:
    from slidebench.slides.masks.labels import read_labels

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


def _from_regions(mask: Mask, slide: "Slide", size: tuple[int, int]) -> NDArray[np.bool_]:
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
        outlines = [region.outline + origin * region.is_from_qupath for region in regions]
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
        covered = fill(rings([r for r in regions if selection.keeps(r.names)]), *size)
    if cut := [region for region in regions if selection.cuts(region.names)]:
        covered &= ~fill(rings(cut), *size)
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
            f"{mask.path} has {some(found)}. Name the wanted ones with `classes` or --mask-class",
        )
