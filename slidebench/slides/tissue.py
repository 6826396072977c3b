"""This module finds a slide's tissue: whatever is darker than its glass and has grain (fine
texture) or the pink of H&E, with the fat between, less any pen ink.

The limits are fixed, since a threshold fitted to each slide would drop pale tissue beside dark
tissue, and split an image that is all tissue in two.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from slidebench.slides.blocks import WHITE, Pixels
from slidebench.slides.formats.depth import not_brightfield
from slidebench.slides.morphology import (
    Mask,
    closed,
    components_with,
    crowded,
    dilated,
    eroded,
    opened,
    outline,
    resized,
    shrunk,
    square,
    straight,
)
from slidebench.slides.overview import OVERVIEW_MPP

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

FloatImage = NDArray[np.float32]

# These are limits of roughness. Most tissue is above the last.
_BARE_INK = 0.012
_INK_OVER_TISSUE = 0.03
_THIN_INK = 0.06

_SHRINK = 2
"""Strokes are wide, so half the resolution is enough."""
_FLARE = 8
"""This much stray light, in grey levels, keeps the density of black finite."""
_MAX_STROKE_UM = 2000
_MIN_LINE_LENGTH = 4
"""A line is at least this many times as long as it is wide."""
_SPECKS_UM = 600
_FRINGE_UM = 40


@dataclass(frozen=True)
class Tissue:
    mask: NDArray[np.uint8]
    """The mask is 1 on tissue and 0 on glass and ink. It spans the overview, perhaps smaller."""
    doubts: tuple[str, ...] = ()
    """Doubts are reasons to look at the slide's thumbnail."""


class _Picture:
    """A picture is an overview with what the tissue and ink rules measure at each pixel."""

    def __init__(self, channels: Iterable[ArrayLike]) -> None:
        self.channels = [np.asarray(channel, np.uint8) for channel in channels]
        self.red, self.green, self.blue = self.channels
        self.darkest = np.minimum(np.minimum(self.red, self.green), self.blue)
        self.brightest = np.maximum(np.maximum(self.red, self.green), self.blue)
        self.chroma = self.brightest - self.darkest
        self.green_grain = _grain(self.green)


class _Glass(NamedTuple):
    colour: tuple[float, ...]
    noise: float
    """The noise is the mean grain, in grey levels."""


class _Density:
    """Each colour has an optical density, and a roughness: the share of it that is grain."""

    def __init__(self, picture: _Picture, black_filler: Mask, mpp: float) -> None:
        self.red, self.rough_in_red = _density_and_roughness(picture.red, _grain(picture.red))
        self.green, rough_in_green = _density_and_roughness(picture.green, picture.green_grain)
        self.blue, self.rough_in_blue = _density_and_roughness(picture.blue, _grain(picture.blue))
        self.least = np.minimum(np.minimum(self.red, self.green), self.blue)
        self.most = np.maximum(np.maximum(self.red, self.green), self.blue)
        self.roughness = np.maximum(self.rough_in_red, rough_in_green)
        self.is_tissue = (self.roughness > _THIN_INK) & (self.most > 0.15)
        self.marked = (self.most > 0.08) & ~resized(black_filler, self.most.shape)
        black = self.marked & (self.least > 0.85) & (self.least > 0.65 * self.most)
        # A broad marker can be as wide and as black as a section in strong DAB, but has no grain.
        self.blots = components_with(black, _wider_than_a_pen(black, mpp), 0)
        self.blots &= components_with(self.blots, self.roughness < _BARE_INK, 0.9)
        stained = self.marked & (self.most > 0.15) & ~self.blots
        # Of a thick or soft section only the edges are rough, and they are paler than the rest.
        self.sections = self.is_tissue | (stained & _wider_than_a_pen(stained, mpp))

    def usual(self, amount: FloatImage) -> float:
        """Return the median over what is plainly tissue, by its grain or its width."""
        sample = amount[::3, ::3][self.sections[::3, ::3]]
        return float(np.median(sample)) if len(sample) else 0


class _Pen(NamedTuple):
    hue: Mask
    """These pixels have the pen's hue, however pale."""
    coloured: Mask
    """These have more of the pen's colour than this slide's tissue has."""
    likely: Mask
    """Of the coloured pixels, these are ink if the pen was used on this slide."""
    certain: Mask
    """Of the coloured pixels, these are too smooth to be tissue."""


def find_tissue(overview: Pixels, mpp: float) -> Tissue:
    """Find the tissue in an overview that has `mpp` microns a pixel."""
    if mpp < 0.95 * OVERVIEW_MPP:
        overview, mpp = shrunk(overview, OVERVIEW_MPP / mpp), OVERVIEW_MPP
    picture = _Picture(cv2.split(overview))
    black_filler = dilated(opened(picture.brightest <= 8, 5), 5)
    glass = _find_glass(picture)
    if _is_dark_field(picture, black_filler, glass is not None):
        raise not_brightfield("its background is dark, as in fluorescence")
    has_colour = picture.chroma.any()
    noise = glass.noise if glass else 0
    if glass:
        picture = _Picture(
            cv2.convertScaleAbs(channel, alpha=WHITE / level)
            for channel, level in zip(picture.channels, glass.colour, strict=True)
        )
    ink = _find_ink(picture, black_filler, mpp)
    visible = ~(ink | black_filler)
    solid = _solid_tissue(picture, visible, noise, mpp)
    smooth = _smooth_tissue(picture, visible, solid, noise, mpp)
    tissue = (solid | smooth | _fat(picture, visible, solid, noise, mpp)) & visible
    if not has_colour and tissue.any():
        raise not_brightfield("it is greyscale, though it is stored as RGB")
    doubts = _doubts(picture, tissue, ink, visible, glass is not None, mpp)
    return Tissue(tissue.view(np.uint8), doubts)


def _is_dark_field(picture: _Picture, black_filler: Mask, has_glass: bool) -> bool:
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


def _find_glass(picture: _Picture) -> _Glass | None:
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


def _has_grain(picture: _Picture, noise: float) -> Mask:
    return picture.green_grain >= _MIN_GRAIN + int(2 * noise)


def _solid_tissue(picture: _Picture, visible: Mask, noise: float, mpp: float) -> Mask:
    darkness = WHITE - picture.darkest
    grainy = crowded(_has_grain(picture, noise), 7, 0.2)
    grainy &= visible & (darkness > _MIN_DARKNESS)
    # Haematoxylin and eosin both absorb green most. They count without grain, as in colloid.
    red_and_blue = cv2.addWeighted(picture.red, 0.5, picture.blue, 0.5, 0)
    pink = (cv2.subtract(red_and_blue, picture.green) >= 6) & (picture.green - picture.darkest < 3)
    coloured = (picture.chroma >= _MIN_CHROMA) & (picture.chroma > darkness // 8)
    stained = coloured & visible & (pink | grainy)
    return opened(closed(stained, 5), 3) | opened(closed(grainy, 5), _MIN_COLOURLESS_UM / mpp)


def _smooth_tissue(picture: _Picture, visible: Mask, solid: Mask, noise: float, mpp: float) -> Mask:
    """Brain, stroma with few nuclei, strong DAB and whatever is out of focus have little grain. So
    a shape that is darker than the glass is judged whole, by any grain in it or by its width."""
    red, green, blue = picture.channels
    # What is left of a pen is blue, green, or dark without being brown.
    like_ink = cv2.subtract(green, red) >= _MIN_CHROMA
    like_ink |= (picture.brightest < 150) & (blue >= red)
    darker = (picture.darkest < WHITE - _MIN_SMOOTH_DARKNESS) & visible & (solid | ~like_ink)
    shapes = opened(darker, _MIN_SMOOTH_UM / mpp)
    signs = _has_grain(picture, noise) | _wider_than_a_pen(shapes, mpp)
    found = components_with(shapes, signs, 0.03, among=eroded(shapes, 5))
    # Filler and shadow run along the edge of the scan, and the halo of a stroke along the ink.
    inside = eroded(np.pad(visible, 1), 5)[1:-1, 1:-1]
    border = outline(found)
    # The edge of a coverslip, or of a scan inside filler, is straighter than any section's.
    inside &= ~straight(dilated(border, 3), 200)
    return components_with(found, inside, 0.8, among=border)


def _fat(picture: _Picture, visible: Mask, solid: Mask, noise: float, mpp: float) -> Mask:
    """Fat is as clear as glass, but for a net of faint walls."""
    depth = cv2.morphologyEx(picture.green, cv2.MORPH_BLACKHAT, square(5))
    walls = (depth >= _MIN_WALL + int(5 * noise)) & visible
    # Scratches are dark and grey, dust lies alone, and JPEG rings around every section.
    walls &= (picture.darkest > 200) | (picture.chroma >= _MIN_CHROMA)
    walls &= crowded(walls, 9, 0.08) & ~dilated(opened(solid, 7), 11)
    net = opened(closed(walls | solid, _FAT_CELL_UM / mpp), _MIN_FAT_UM / mpp)
    # A smudge on the glass is such a net too, but nowhere stained.
    return components_with(net, solid | (picture.chroma >= _MIN_CHROMA), 0.02)


def _doubts(
    picture: _Picture, tissue: Mask, ink: Mask, visible: Mask, has_glass: bool, mpp: float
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


def _find_ink(picture: _Picture, black_filler: Mask, mpp: float) -> Mask:
    """Find pen ink in a picture whose glass is white. Colour alone cannot tell, for blood is as red
    as a red pen and trichrome as blue as a blue one. But ink lies on the coverslip, out of focus,
    so it absorbs light without adding grain."""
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


def _density_and_roughness(
    channel: NDArray[np.uint8], its_grain: NDArray[np.uint8]
) -> tuple[FloatImage, FloatImage]:
    light = shrunk(channel, _SHRINK) + np.float32(_FLARE)
    density = np.log((WHITE + _FLARE) / light)
    # The grain is counted in quarters, lest faint grain be rounded away.
    mean_grain = shrunk(np.minimum(its_grain, 63) * np.uint8(4), _SHRINK) / np.float32(4)
    roughness = cv2.blur(mean_grain, (5, 5)) / cv2.blur(light * (density + 0.1), (5, 5))
    return density, np.asarray(roughness, np.float32)


def _blue_or_green_pen(density: _Density, mpp: float) -> _Pen:
    """A blue or green pen absorbs more red light than green, unlike H&E."""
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
    """A red pen absorbs blue light nearly as it does green. Eosin absorbs less, and DAB more."""
    redness, pinkness = density.blue - density.red, density.green - density.red
    is_red = (redness > 0.5 * pinkness) & (density.blue < 1.15 * density.green) & (density.red < 1)
    coloured = is_red & (redness > max(0.12, density.usual(redness) + 0.2))
    # A fold in the section is smooth and red too, but darker.
    bright_red = (redness > 0.4) & (density.red < 0.4)
    smooth = bright_red & (density.rough_in_blue < _BARE_INK)
    # Blood that has pooled is as smooth and as bright, so its shape must tell.
    smooth &= ~_blood_pools(components_with(_shapes(coloured), smooth, 0.05), density.sections)
    redder_than_blood = redness > 1.1
    return _Pen(
        hue=redness > 0.6 * pinkness,
        coloured=coloured,
        likely=density.rough_in_blue < _THIN_INK,
        certain=smooth | (redder_than_blood & (density.rough_in_blue < 1.5 * _INK_OVER_TISSUE)),
    )


def _black_pen(density: _Density, mpp: float) -> _Pen:
    """A black pen absorbs every colour, where a stain lets one through."""
    least, most = density.least, density.most
    is_brown = (density.blue > density.green) & (density.red < 0.75 * density.blue)
    is_dark = (least > 0.85) & ~is_brown
    is_grey = least > 0.65 * most
    coloured = (least > 0.42 * most) & (least > max(0.45, density.usual(least) + 0.3))
    # Strong DAB can blacken a whole section, whose narrow parts and fragments are no ink either.
    warm_black = (least > 0.45) & (density.blue > density.green) & (density.green > density.red)
    warm_black &= density.marked & ~density.blots
    if np.count_nonzero(_wider_than_a_pen(warm_black, mpp)) > 0.25 * np.count_nonzero(warm_black):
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
    coloured &= ~_wider_than_a_pen(coloured, mpp)
    shapes = _shapes(coloured)
    ink = components_with(shapes, pen.certain & coloured, 0.1)
    if not ink.any():
        return ink
    was_used = np.count_nonzero(ink) > 0.25 * np.count_nonzero(shapes)
    if was_used:
        ink |= components_with(shapes, pen.likely, 0.2)
    ink |= coloured & dilated(ink, 7)
    if was_used:
        # A dry pen leaves pale specks along its stroke.
        rest = marked & ~ink
        suspect = pen.hue & dilated(ink, 2 * _SPECKS_UM / mpp)
        ink |= suspect & components_with(rest & ~opened(rest, 9), suspect, 0.5)
    return ink


def _shapes(mask: Mask) -> Mask:
    return opened(closed(mask, 3), 3)


def _is_all_long_lines(mask: Mask, mpp: float) -> bool:
    """A stain is scattered through the tissue, where a pen leaves only long, solid lines."""
    _, _, stats, _ = cv2.connectedComponentsWithStats(opened(mask, 3).view(np.uint8))
    _, _, width, height, area = stats[1:].T
    is_long = np.maximum(width, height) * mpp > _MAX_STROKE_UM
    return bool(area[is_long].sum() > 0.75 * np.count_nonzero(mask))


def _wider_than_a_pen(mask: Mask, mpp: float) -> Mask:
    coarse = shrunk(mask * np.uint8(255), 8) > 128
    return resized(dilated(opened(coarse, _MAX_STROKE_UM / mpp / 8), 3), mask.shape)


def _blood_pools(mask: Mask, tissue: Mask) -> Mask:
    """Return the components that are not lines, and lie in tissue or against it."""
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
    return compact & components_with(dilated(compact, 17), tissue, 0.1, among=~dilated(mask, 9))


def _grain(channel: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A median follows edges and slopes, so what it misses is fine texture alone."""
    return np.asarray(cv2.absdiff(channel, cv2.medianBlur(channel, 3)), np.uint8)
