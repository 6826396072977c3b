"""Where a slide has pen ink. Colour alone cannot tell, for blood is as red as a red pen and
trichrome as blue as a blue one. But ink lies on the coverslip, out of focus, so it absorbs light
without adding grain."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from slidebench.slides.blocks import WHITE, Pixels
from slidebench.slides.morphology import (
    Mask,
    closed,
    dilated,
    opened,
    pieces_with,
    resized,
    shrunk,
)

Plane = NDArray[np.float32]

# Roughness is grain over optical density. Most tissue is above the last of these.
_BARE_INK, _INK_OVER_TISSUE, _THIN_INK = 0.012, 0.03, 0.06
_FLARE = 8
_MAX_STROKE_UM = 2000
_FRINGE_UM = 40
_SPECKS_UM = 1200
_MIN_SHARE = 0.1


class _Pen(NamedTuple):
    coloured: Mask
    """What has this pen's colour, be it ink or not."""
    likely: Mask
    """What is ink, if the pen was used on this slide."""
    certain: Mask
    faint: Mask
    """What has the pen's hue, however pale."""


def find_ink(balanced: Pixels, grain: Pixels, filler: Mask, mpp: float) -> Mask:
    """`balanced` has white glass, and `grain` is its fine texture."""
    # Strokes are wide, so half the resolution is enough.
    light = shrunk(balanced, 2).astype(np.float32) + _FLARE
    density = cv2.log((WHITE + _FLARE) / light)
    mean_grain = cv2.blur(shrunk(cv2.multiply(grain, (4,) * 4), 2).astype(np.float32), (5, 5)) / 4
    roughness = mean_grain / cv2.blur(light * (density + 0.1), (5, 5))
    scanned = ~resized(filler, light.shape)
    marked = cv2.extractChannel(cv2.max(density, density[..., [1, 0, 2]]), 0) > 0.08
    ink = np.zeros_like(scanned)
    for pen in _pens(density, roughness):
        ink |= _strokes(pen, scanned, marked, 2 * mpp)
    return dilated(resized(ink, balanced.shape), 2 * _FRINGE_UM / mpp)


def _pens(density: Plane, roughness: Plane) -> list[_Pen]:
    red, green, blue = cv2.split(density)
    in_red, _, in_blue = cv2.split(roughness)
    least = np.minimum(np.minimum(red, green), blue)
    most = np.maximum(np.maximum(red, green), blue)
    tissue = (in_red > _THIN_INK) & (most > 0.15)

    def exceeds(amount: Plane, floor: float, margin: float) -> Mask:
        usual = amount[::3, ::3][tissue[::3, ::3]]
        return amount > max(floor, np.median(usual) + margin if len(usual) else 0)

    redness, blueness = blue - red, red - green
    is_brown = (blue > green) & (redness > 0.25 * blue)
    blue_or_green = _Pen(
        coloured=exceeds(blueness, 0.03, 0.1) & (red > 0.1),
        likely=in_red < 2 * _THIN_INK,
        certain=(in_red < _INK_OVER_TISSUE) & (blueness > 0.15),
        faint=blueness > 0,
    )
    red_pen = _Pen(
        coloured=exceeds(redness, 0.12, 0.2)
        & (redness > 0.5 * (green - red))
        & (blue < 1.15 * green),
        likely=in_blue < _THIN_INK,
        certain=(in_blue < _BARE_INK) & (redness > 0.4)
        | (in_blue < _INK_OVER_TISSUE) & (redness > 1.1),
        faint=redness > 0.6 * (green - red),
    )
    black = _Pen(
        coloured=exceeds(least, 0.45, 0.3) & (least > 0.42 * most),
        likely=(in_red < _THIN_INK) & (least > 0.8) & ~is_brown,
        certain=(in_red < _BARE_INK) & (least > 0.6 * most)
        | (in_red < _INK_OVER_TISSUE) & (least > 0.9) & ~is_brown,
        faint=least > 0.7 * most,
    )
    return [blue_or_green, red_pen, black]


def _strokes(pen: _Pen, scanned: Mask, marked: Mask, mpp: float) -> Mask:
    coloured = pen.coloured & scanned
    coloured &= ~_wider_than_a_pen(coloured, mpp)
    certain = opened(pen.certain & coloured, 3)
    if not certain.any():
        return certain
    bodies = opened(closed(coloured, 3), 3)
    ink = pieces_with(bodies, certain, _MIN_SHARE)
    if ink.sum() > 0.25 * bodies.sum():
        ink |= pieces_with(bodies, pen.likely, 2 * _MIN_SHARE)
    ink |= coloured & dilated(ink, 7)
    # A dry pen leaves specks along its stroke.
    return ink | pieces_with(
        marked & scanned & ~ink, pen.faint & dilated(ink, _SPECKS_UM / mpp), 0.5
    )


def _wider_than_a_pen(mask: Mask, mpp: float) -> Mask:
    coarse = shrunk(mask * np.uint8(255), 8) > 128
    return resized(dilated(opened(coarse, _MAX_STROKE_UM / mpp / 8), 3), mask.shape)
