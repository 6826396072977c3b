"""Where a slide has tissue: whatever is darker than its glass and has grain or the pink of H&E,
with the fat between, less the ink. The limits are fixed, since a threshold fitted to each slide
would drop pale tissue beside dark tissue, and split an image that is all tissue in two."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from slidebench.slides.blocks import WHITE, Pixels
from slidebench.slides.formats.depth import not_brightfield
from slidebench.slides.ink import find_ink, wider_than_a_pen
from slidebench.slides.morphology import (
    Mask,
    closed,
    crowded,
    dilated,
    eroded,
    opened,
    outline,
    pieces_with,
    shrunk,
    square,
    straight,
)
from slidebench.slides.overview import OVERVIEW_MPP, Picture

# These are in grey levels, once the glass is white.
_MIN_CHROMA = 10
_MIN_DARKNESS = 14
_MIN_SMOOTH_DARKNESS = 20
_MIN_GRAIN = 3
_MIN_WALL = 4

_FAT_CELL_UM = 110
_MIN_FAT_UM = 200
_MIN_SMOOTH_UM = 200
_MIN_COLOURLESS_UM = 120
"""Dust and the edge of a coverslip are colourless too, but narrower."""


@dataclass(frozen=True)
class Tissue:
    mask: NDArray[np.uint8]
    """1 on tissue, and 0 on glass and pen ink. It spans the overview, perhaps at a smaller size."""
    doubts: tuple[str, ...] = ()
    """Reasons to look at the slide's thumbnail."""


class _Glass(NamedTuple):
    colour: tuple[float, ...]
    noise: float
    """The mean grain, in grey levels."""


def find_tissue(overview: Pixels, mpp: float) -> Tissue:
    """`mpp` is the overview's."""
    if mpp < 0.95 * OVERVIEW_MPP:
        overview, mpp = shrunk(overview, OVERVIEW_MPP / mpp), OVERVIEW_MPP
    picture = Picture(cv2.split(overview))
    black_filler = dilated(opened(picture.brightest <= 8, 5), 5)
    glass = _find_glass(picture)
    if _is_dark_field(picture, black_filler, glass is not None):
        raise not_brightfield("its background is dark, as in fluorescence")
    has_colour = picture.chroma.any()
    noise = glass.noise if glass else 0
    if glass:
        picture = Picture(
            cv2.convertScaleAbs(channel, alpha=WHITE / level)
            for channel, level in zip(picture.channels, glass.colour, strict=True)
        )
    ink = find_ink(picture, black_filler, mpp)
    visible = ~(ink | black_filler)
    solid = _solid_tissue(picture, visible, noise, mpp)
    smooth = _smooth_tissue(picture, visible, solid, noise, mpp)
    tissue = (solid | smooth | _fat(picture, visible, solid, noise, mpp)) & visible
    if not has_colour and tissue.any():
        raise not_brightfield("it is greyscale, though it is stored as RGB")
    doubts = _doubts(picture, tissue, ink, visible, glass is not None, mpp)
    return Tissue(tissue.view(np.uint8), doubts)


def _is_dark_field(picture: Picture, black_filler: Mask, has_glass: bool) -> bool:
    """Inside black filler, a brightfield scan is solid and passes some light of every colour.
    Fluorescence has no glass. It is speckled, or of pure colours, and fades into its background."""
    dark = (picture.brightest < 50) | (picture.darkest < 4)
    if np.count_nonzero(dark) < 0.25 * dark.size:
        return False
    unlit = (picture.brightest < 50) & ~black_filler
    if not has_glass and np.count_nonzero(unlit) > 0.25 * dark.size:
        return True
    floor = int(np.median(picture.darkest[dark][::7])) + 10
    solid = eroded((picture.darkest > floor) & ~dark, 5)
    return bool(np.count_nonzero(solid) <= 0.5 * np.count_nonzero(picture.brightest > floor))


def _find_glass(picture: Picture) -> _Glass | None:
    """Glass is the smooth, pale surface beside the tissue. Farther off there may be filler."""
    pale = (picture.darkest > 130) & (picture.chroma < 30)
    grain = cv2.boxFilter(picture.green_grain, -1, (7, 7), normalize=False)
    # Pale tissue would pass for noisy glass, so the smoothest surface has the first claim.
    for mean_grain in (1, 2, 3):
        clear = eroded(pale & (grain <= mean_grain * 7 * 7), 7)
        if np.count_nonzero(clear) > 0.002 * clear.size:
            break
    else:
        return None
    beside = clear & dilated(opened(crowded(picture.green_grain >= _MIN_GRAIN, 9, 0.08), 17), 29)
    near = beside if np.count_nonzero(beside) >= 50 else clear
    # Pure white is filler too, unless there is little else.
    scanned = picture.darkest < WHITE - 1
    if np.count_nonzero(near & scanned) > 0.25 * np.count_nonzero(near):
        near, clear = near & scanned, clear & scanned
    step = 1 + np.count_nonzero(near) // 20_000
    sample = np.stack([channel[near][::step] for channel in picture.channels], axis=1)
    # The brightest quarter, in case pale tissue is among it.
    brightness = sample.min(axis=1)
    colour = np.median(sample[brightness >= np.quantile(brightness, 0.75)], axis=0)
    return _Glass(tuple(colour), cv2.mean(picture.green_grain, clear.view(np.uint8))[0])


def _has_grain(picture: Picture, noise: float) -> Mask:
    return picture.green_grain >= _MIN_GRAIN + int(2 * noise)


def _solid_tissue(picture: Picture, visible: Mask, noise: float, mpp: float) -> Mask:
    darkness = WHITE - picture.darkest
    grainy = crowded(_has_grain(picture, noise), 7, 0.2)
    grainy &= visible & (darkness > _MIN_DARKNESS)
    # Haematoxylin and eosin both absorb green most. They count without grain, as in colloid.
    red_and_blue = cv2.addWeighted(picture.red, 0.5, picture.blue, 0.5, 0)
    pink = (cv2.subtract(red_and_blue, picture.green) >= 6) & (picture.green - picture.darkest < 3)
    coloured = (picture.chroma >= _MIN_CHROMA) & (picture.chroma > darkness // 8)
    stained = coloured & visible & (pink | grainy)
    return opened(closed(stained, 5), 3) | opened(closed(grainy, 5), _MIN_COLOURLESS_UM / mpp)


def _smooth_tissue(picture: Picture, visible: Mask, solid: Mask, noise: float, mpp: float) -> Mask:
    """Brain, stroma with few nuclei, strong DAB and whatever is out of focus have little grain. So
    a shape that is darker than the glass is judged whole, by any grain in it or by its width."""
    red, green, blue = picture.channels
    # What is left of a pen is blue, green, or dark without being brown.
    like_ink = cv2.subtract(green, red) >= _MIN_CHROMA
    like_ink |= (picture.brightest < 150) & (blue >= red)
    darker = (picture.darkest < WHITE - _MIN_SMOOTH_DARKNESS) & visible & (solid | ~like_ink)
    shapes = opened(darker, _MIN_SMOOTH_UM / mpp)
    signs = _has_grain(picture, noise) | wider_than_a_pen(shapes, mpp)
    found = pieces_with(shapes, signs, 0.03, among=eroded(shapes, 5))
    # Filler and shadow run along the edge of the scan, and the halo of a stroke along the ink.
    inside = eroded(np.pad(visible, 1), 5)[1:-1, 1:-1]
    border = outline(found)
    # The edge of a coverslip, or of a scan inside filler, is straighter than any section's.
    inside &= ~straight(dilated(border, 3), 200)
    return pieces_with(found, inside, 0.8, among=border)


def _fat(picture: Picture, visible: Mask, solid: Mask, noise: float, mpp: float) -> Mask:
    """Fat is as clear as glass, but for a net of faint walls."""
    depth = cv2.morphologyEx(picture.green, cv2.MORPH_BLACKHAT, square(5))
    walls = (depth >= _MIN_WALL + int(5 * noise)) & visible
    # Scratches are dark and grey, dust lies alone, and JPEG rings around every section.
    walls &= (picture.darkest > 200) | (picture.chroma >= _MIN_CHROMA)
    walls &= crowded(walls, 9, 0.08) & ~dilated(opened(solid, 7), 11)
    net = opened(closed(walls | solid, _FAT_CELL_UM / mpp), _MIN_FAT_UM / mpp)
    # A smudge on the glass is such a net too, but nowhere stained.
    return pieces_with(net, solid | (picture.chroma >= _MIN_CHROMA), 0.02)


def _doubts(
    picture: Picture, tissue: Mask, ink: Mask, visible: Mask, has_glass: bool, mpp: float
) -> tuple[str, ...]:
    area = np.count_nonzero(tissue)
    inked = np.count_nonzero(ink)
    cut_by_ink_um = np.count_nonzero(ink & dilated(tissue, 3)) * mpp
    darkness = WHITE - picture.darkest
    stained = (darkness > 60) & (picture.chroma >= _MIN_CHROMA)
    left_out = np.count_nonzero(opened(stained & visible & ~tissue, 300 / mpp))
    checks = {
        "ink over tissue": cut_by_ink_um > 1000,
        "much ink": inked > 0.1 * area,
        "no glass found": not has_glass,
        "very little tissue": area * mpp**2 < 0.25e6 and area < 0.1 * tissue.size,
        "very pale": np.count_nonzero(tissue & (darkness > 30)) < 0.05 * area,
        "much left out that is not glass": left_out > 0.25 * area,
    }
    return tuple(doubt for doubt, holds in checks.items() if holds)
