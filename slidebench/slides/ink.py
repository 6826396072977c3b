"""Where a slide has pen ink. Colour alone cannot tell, for blood is as red as a red pen and
trichrome as blue as a blue one. But ink lies on the coverslip, out of focus, so it absorbs light
without adding grain."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from slidebench.slides.blocks import WHITE
from slidebench.slides.morphology import Mask, closed, dilated, opened, pieces_with, resized, shrunk
from slidebench.slides.overview import Picture, grain

Plane = NDArray[np.float32]

# These are limits of roughness. Most tissue is above the last.
_BARE_INK = 0.012
_INK_OVER_TISSUE = 0.03
_THIN_INK = 0.06

_SHRINK = 2
"""Strokes are wide, so half the resolution is enough."""
_FLARE = 8
"""Stray light, in grey levels. It keeps the density of black finite."""
_MAX_STROKE_UM = 2000
_MIN_LINE_LENGTH = 4
"""In widths."""
_SPECKS_UM = 600
_FRINGE_UM = 40


class _Density:
    """The optical density of each colour, and its roughness: the share of it that is grain."""

    def __init__(self, picture: Picture, black_filler: Mask, mpp: float) -> None:
        self.red, self.rough_in_red = _measure(picture.red, grain(picture.red))
        self.green, rough_in_green = _measure(picture.green, picture.green_grain)
        self.blue, self.rough_in_blue = _measure(picture.blue, grain(picture.blue))
        self.least = np.minimum(np.minimum(self.red, self.green), self.blue)
        self.most = np.maximum(np.maximum(self.red, self.green), self.blue)
        self.roughness = np.maximum(self.rough_in_red, rough_in_green)
        self.is_tissue = (self.roughness > _THIN_INK) & (self.most > 0.15)
        self.marked = (self.most > 0.08) & ~resized(black_filler, self.most.shape)
        black = self.marked & (self.least > 0.85) & (self.least > 0.65 * self.most)
        # A broad marker can be as wide and as black as a section in strong DAB, but has no grain.
        self.blots = pieces_with(black, wider_than_a_pen(black, mpp), 0)
        self.blots &= pieces_with(self.blots, self.roughness < _BARE_INK, 0.9)
        stained = self.marked & (self.most > 0.15) & ~self.blots
        # Of a thick or soft section only the edges are rough, and they are paler than the rest.
        self.sections = self.is_tissue | (stained & wider_than_a_pen(stained, mpp))

    def usual(self, amount: Plane) -> float:
        """The median over what is plainly tissue, by its grain or its width."""
        sample = amount[::3, ::3][self.sections[::3, ::3]]
        return float(np.median(sample)) if len(sample) else 0


class _Pen(NamedTuple):
    hue: Mask
    """What has the pen's hue, however pale."""
    coloured: Mask
    """What has more of the pen's colour than this slide's tissue has."""
    likely: Mask
    """What of that is ink, if the pen was used on this slide."""
    certain: Mask
    """What of that is too smooth to be tissue."""


def find_ink(picture: Picture, black_filler: Mask, mpp: float) -> Mask:
    """The picture's glass must be white."""
    coarse_mpp = _SHRINK * mpp
    density = _Density(picture, black_filler, coarse_mpp)
    ink = dilated(density.blots, 7)
    for pen in (
        _blue_or_green_pen(density, coarse_mpp),
        _red_pen(density),
        _black_pen(density, coarse_mpp),
    ):
        ink |= _strokes(pen, density.marked, coarse_mpp)
    return dilated(resized(ink, black_filler.shape), 2 * _FRINGE_UM / mpp)


def _measure(channel: NDArray[np.uint8], its_grain: NDArray[np.uint8]) -> tuple[Plane, Plane]:
    light = shrunk(channel, _SHRINK) + np.float32(_FLARE)
    density = np.log((WHITE + _FLARE) / light)
    # The grain is counted in quarters, lest faint grain be rounded away.
    mean_grain = shrunk(np.minimum(its_grain, 63) * np.uint8(4), _SHRINK) / np.float32(4)
    roughness = cv2.blur(mean_grain, (5, 5)) / cv2.blur(light * (density + 0.1), (5, 5))
    return density, np.asarray(roughness, np.float32)


def _blue_or_green_pen(density: _Density, mpp: float) -> _Pen:
    """It absorbs more red light than green, unlike H&E."""
    blueness = density.red - density.green
    is_blue = blueness > 0.15
    coloured = (blueness > 0.03) & (blueness > density.usual(blueness) + 0.1)
    likely = density.rough_in_red < _THIN_INK
    if _is_all_long_lines(coloured, mpp):
        certain = is_blue & likely
    elif np.count_nonzero(is_blue & density.is_tissue) > 0.1 * np.count_nonzero(density.is_tissue):
        # The stain is blue, and dense collagen in trichrome is as smooth as ink over tissue.
        certain = likely = is_blue & (density.roughness < _BARE_INK)
    else:
        greener_than_a_stain = (blueness > 0.6) & (density.blue > 0.6 * density.green)
        certain = is_blue & (density.rough_in_red < _INK_OVER_TISSUE)
        certain |= greener_than_a_stain & likely
    return _Pen(blueness > 0, coloured, likely, certain)


def _red_pen(density: _Density) -> _Pen:
    """It absorbs blue light nearly as it does green. Eosin absorbs less of it, and DAB more."""
    redness, pinkness = density.blue - density.red, density.green - density.red
    is_red = (redness > 0.5 * pinkness) & (density.blue < 1.15 * density.green) & (density.red < 1)
    coloured = is_red & (redness > max(0.12, density.usual(redness) + 0.2))
    # A fold in the section is smooth and red too, but darker.
    bright_red = (redness > 0.4) & (density.red < 0.4)
    smooth = bright_red & (density.rough_in_blue < _BARE_INK)
    # Blood that has pooled is as smooth and as bright, so its shape must tell.
    smooth &= ~_pools(pieces_with(_shapes(coloured), smooth, 0.05), density.sections)
    redder_than_blood = redness > 1.1
    return _Pen(
        hue=redness > 0.6 * pinkness,
        coloured=coloured,
        likely=density.rough_in_blue < _THIN_INK,
        certain=smooth | (redder_than_blood & (density.rough_in_blue < 1.5 * _INK_OVER_TISSUE)),
    )


def _black_pen(density: _Density, mpp: float) -> _Pen:
    """It absorbs every colour, where a stain lets one through."""
    least, most = density.least, density.most
    is_brown = (density.blue > density.green) & (density.red < 0.75 * density.blue)
    is_dark = (least > 0.85) & ~is_brown
    is_grey = least > 0.65 * most
    coloured = (least > 0.42 * most) & (least > max(0.45, density.usual(least) + 0.3))
    # Strong DAB can blacken a whole section, whose narrow parts and fragments are no ink either.
    warm_black = (least > 0.45) & (density.blue > density.green) & (density.green > density.red)
    warm_black &= density.marked & ~density.blots
    if np.count_nonzero(wider_than_a_pen(warm_black, mpp)) > 0.25 * np.count_nonzero(warm_black):
        coloured &= ~dilated(warm_black, 3)
    return _Pen(
        hue=is_grey,
        coloured=coloured,
        likely=is_dark & (density.rough_in_red < _THIN_INK),
        certain=is_grey & (density.roughness < np.where(is_dark, _INK_OVER_TISSUE, _BARE_INK)),
    )


def _strokes(pen: _Pen, marked: Mask, mpp: float) -> Mask:
    """A stroke is judged whole, so its smooth parts give away those that lie over tissue."""
    coloured = pen.coloured & marked
    coloured &= ~wider_than_a_pen(coloured, mpp)
    shapes = _shapes(coloured)
    ink = pieces_with(shapes, pen.certain & coloured, 0.1)
    if not ink.any():
        return ink
    was_used = np.count_nonzero(ink) > 0.25 * np.count_nonzero(shapes)
    if was_used:
        ink |= pieces_with(shapes, pen.likely, 0.2)
    ink |= coloured & dilated(ink, 7)
    if was_used:
        # A dry pen leaves pale specks along its stroke.
        rest = marked & ~ink
        suspect = pen.hue & dilated(ink, 2 * _SPECKS_UM / mpp)
        ink |= suspect & pieces_with(rest & ~opened(rest, 9), suspect, 0.5)
    return ink


def _shapes(mask: Mask) -> Mask:
    return opened(closed(mask, 3), 3)


def _is_all_long_lines(mask: Mask, mpp: float) -> bool:
    """A stain is scattered through the tissue, where a pen leaves only long, solid lines."""
    _, _, stats, _ = cv2.connectedComponentsWithStats(opened(mask, 3).view(np.uint8))
    _, _, width, height, area = stats[1:].T
    is_long = np.maximum(width, height) * mpp > _MAX_STROKE_UM
    return bool(area[is_long].sum() > 0.75 * np.count_nonzero(mask))


def wider_than_a_pen(mask: Mask, mpp: float) -> Mask:
    coarse = shrunk(mask * np.uint8(255), 8) > 128
    return resized(dilated(opened(coarse, _MAX_STROKE_UM / mpp / 8), 3), mask.shape)


def _pools(mask: Mask, tissue: Mask) -> Mask:
    """The pieces that are no lines, and lie in tissue or against it."""
    if not mask.any():
        return mask
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    pieces = np.asarray(labels[mask], np.int32)
    width = np.ones(count, np.float32)
    depth = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)
    np.maximum.at(width, pieces, 2 * depth[mask])
    compact = np.zeros_like(mask)
    compact[mask] = (np.bincount(pieces) < _MIN_LINE_LENGTH * width**2)[pieces]
    # The edge of a dot on bare glass is rough too, so the tissue is sought beyond it.
    return compact & pieces_with(dilated(compact, 17), tissue, 0.1, among=~dilated(mask, 9))
