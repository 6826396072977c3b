"""Where a slide has pen ink. Colour alone cannot tell, for blood is as red as a red pen and
trichrome as blue as a blue one. But ink lies on the coverslip, out of focus, so it absorbs light
without adding grain."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from slidebench.slides.blocks import WHITE
from slidebench.slides.morphology import Mask, closed, dilated, opened, pieces_with, resized, shrunk
from slidebench.slides.picture import Picture

Plane = NDArray[np.float32]

# These are limits of roughness. Nearly all tissue is above the last.
_BARE_INK = 0.012
_INK_OVER_TISSUE = 0.03
_THIN_INK = 0.06

_FLARE = 8
"""Stray light, in grey levels. It keeps the density of black finite."""
_MAX_STROKE_UM = 2000
_SPECKS_UM = 600
_FRINGE_UM = 40


class _Channel(NamedTuple):
    density: Plane
    """The optical density, in natural logarithms."""
    roughness: Plane
    """The share of that density which is grain."""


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
    red, green, blue = map(_measure, picture.channels, picture.grain)
    scanned = ~resized(black_filler, red.density.shape)
    marked = scanned & ((red.density > 0.08) | (green.density > 0.08))
    ink = np.zeros_like(marked)
    for pen in _pens(red, green, blue):
        ink |= _strokes(pen, marked, 2 * mpp)
    return dilated(resized(ink, black_filler.shape), 2 * _FRINGE_UM / mpp)


def _measure(channel: NDArray[np.uint8], grain: NDArray[np.uint8]) -> _Channel:
    """Strokes are wide, so half the resolution is enough."""
    light = shrunk(channel, 2) + np.float32(_FLARE)
    density = np.log((WHITE + _FLARE) / light)
    # The grain is counted in quarters, lest faint grain be rounded away.
    mean_grain = shrunk(np.minimum(grain, 63) * np.uint8(4), 2) / np.float32(4)
    roughness = cv2.blur(mean_grain, (5, 5)) / cv2.blur(light * (density + 0.1), (5, 5))
    return _Channel(density, np.asarray(roughness, np.float32))


def _pens(*channels: _Channel) -> Iterator[_Pen]:
    """Each pen is judged in a channel that it absorbs and eosin does not."""
    (red, rough_in_red), (green, rough_in_green), (blue, rough_in_blue) = channels
    least = np.minimum(np.minimum(red, green), blue)
    most = np.maximum(np.maximum(red, green), blue)
    roughest = np.maximum(rough_in_red, rough_in_green)
    plainly_tissue = (roughest > _THIN_INK) & (most > 0.15)
    is_bare = roughest < _BARE_INK

    def exceeds_tissue(amount: Plane, margin: float) -> Mask:
        usual = amount[::3, ::3][plainly_tissue[::3, ::3]]
        return amount > (float(np.median(usual)) if len(usual) else 0) + margin

    # Blue and green pens absorb more red light than green.
    blueness = red - green
    is_blue = blueness > 0.15
    is_deep_green = (blueness > 0.6) & (blue > 0.6 * green)
    # Dense collagen is as smooth as ink over tissue, so on trichrome only bare ink is told.
    if np.count_nonzero(is_blue & plainly_tissue) > 0.1 * np.count_nonzero(plainly_tissue):
        likely = certain = is_blue & is_bare
    else:
        likely = rough_in_red < _THIN_INK
        certain = (is_blue & (rough_in_red < _INK_OVER_TISSUE)) | (is_deep_green & likely)
    yield _Pen(blueness > 0, (blueness > 0.03) & exceeds_tissue(blueness, 0.1), likely, certain)
    # A red pen absorbs blue light nearly as it does green. Eosin absorbs less of it, and DAB more.
    redness = blue - red
    is_red = (redness > 0.5 * (green - red)) & (blue < 1.15 * green) & (red < 1)
    yield _Pen(
        hue=redness > 0.6 * (green - red),
        coloured=is_red & (redness > 0.12) & exceeds_tissue(redness, 0.2),
        likely=rough_in_blue < _THIN_INK,
        certain=((rough_in_blue < _BARE_INK) & (redness > 0.4))
        | ((rough_in_blue < 1.5 * _INK_OVER_TISSUE) & (redness > 1.1)),
    )
    # A black pen absorbs every colour, where a stain lets one through.
    is_brown = (blue > green) & (redness > 0.25 * blue)
    is_dark = (least > 0.85) & ~is_brown
    is_grey = least > 0.65 * most
    yield _Pen(
        hue=is_grey,
        coloured=(least > 0.45) & (least > 0.42 * most) & exceeds_tissue(least, 0.3),
        likely=(rough_in_red < _THIN_INK) & is_dark,
        certain=(is_bare & is_grey) | ((roughest < _INK_OVER_TISSUE) & is_dark),
    )


def _strokes(pen: _Pen, marked: Mask, mpp: float) -> Mask:
    """A stroke is judged whole, so its smooth parts give away those that lie over tissue."""
    coloured = pen.coloured & marked
    coloured &= ~_wider_than_a_pen(coloured, mpp)
    shapes = opened(closed(coloured, 3), 3)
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
        specks = pen.hue & dilated(ink, 2 * _SPECKS_UM / mpp) & ~opened(rest, 9)
        ink |= pieces_with(rest, specks, 0.5)
    return ink


def _wider_than_a_pen(mask: Mask, mpp: float) -> Mask:
    coarse = shrunk(mask * np.uint8(255), 8) > 128
    return resized(dilated(opened(coarse, _MAX_STROKE_UM / mpp / 8), 3), mask.shape)
