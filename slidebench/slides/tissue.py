"""Where a slide has tissue. Colour rules with fixed limits: a threshold fitted to each slide
would drop pale tissue beside dark tissue, and split an image that is all tissue in two."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError
from slidebench.slides.blocks import WHITE, Pixels
from slidebench.slides.overview import OVERVIEW_MPP

_MIN_CHROMA = 10
_STRIP_ROWS = 128


@dataclass(frozen=True)
class Tissue:
    mask: NDArray[np.uint8]
    """1 on tissue, and 0 on glass and pen ink. It spans the overview, perhaps at a smaller size."""
    doubts: tuple[str, ...] = ()
    """Reasons to look at the slide's thumbnail."""


def find_tissue(overview: Pixels, mpp: float) -> Tissue:
    """`mpp` is the overview's."""
    if mpp < 0.95 * OVERVIEW_MPP:
        size = [max(1, round(side * mpp / OVERVIEW_MPP)) for side in overview.shape[1::-1]]
        overview = np.asarray(cv2.resize(overview, size, interpolation=cv2.INTER_AREA), np.uint8)
    sample = overview[::4, ::4].reshape(-1, 3)
    if (sample.max(axis=1) < 50).mean() > 0.5 and (sample.min(axis=1) > 120).mean() < 0.01:
        detail = "its background is dark, as in fluorescence"
        raise SlideError("not a brightfield scan", detail, is_final=True)
    gain = (WHITE / _glass_colour(sample)).astype(np.float32)
    strips = np.array_split(overview, -(-len(overview) // _STRIP_ROWS))
    stained, ink = np.concatenate([_classify(strip, gain) for strip in strips], axis=1)
    square = np.ones((3, 3), np.uint8)
    # Closing joins the thin walls of fat and alveoli; opening drops dust.
    tissue = cv2.morphologyEx(stained, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
    tissue = cv2.morphologyEx(tissue, cv2.MORPH_OPEN, square)
    tissue[cv2.dilate(cv2.morphologyEx(ink, cv2.MORPH_OPEN, square), square) > 0] = 0
    return Tissue(np.asarray(tissue, np.uint8))


def _glass_colour(sample: Pixels) -> NDArray[np.float64]:
    """Scanners tint their glass. Pure white is usually filler for what was not scanned."""
    darkest, brightest = sample.min(axis=1), sample.max(axis=1)
    glass = sample[(darkest > 190) & (darkest < 254) & (brightest - darkest < 18)]
    if len(glass) < 0.02 * len(sample):
        return np.full(3, float(WHITE))
    # The brighter half, in case pale tissue is among it.
    brightness = glass.min(axis=1)
    return np.asarray(np.median(glass[brightness >= np.median(brightness)], axis=0))


def _classify(pixels: Pixels, gain: NDArray[np.float32]) -> NDArray[np.uint8]:
    red, green, blue = (pixels[..., channel] * gain[channel] for channel in range(3))
    brightest = np.maximum(np.maximum(red, green), blue)
    darkest = np.minimum(np.minimum(red, green), blue)
    chroma = brightest - darkest
    # Haematoxylin and eosin both absorb green most. Marker pens do not.
    ink = (
        (green > red + 30)
        | ((green > red + 8) & (green > blue + 4))
        | ((brightest < 110) & (chroma < 20))
        | ((red > green + 130) & (blue < green + 15))
    )
    stained = (chroma >= _MIN_CHROMA) & (darkest < WHITE - _MIN_CHROMA) & ~ink
    return np.stack([stained, ink]).astype(np.uint8)
