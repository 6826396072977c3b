"""This module brings samples of up to 16 bits to 8, with one scale for a whole slide."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError

Samples = NDArray[Any]
"""Samples are [height, width, samples] as stored, or [pixels, 3] when drawn from a slide."""

_DARK, _PALE = 0.3, 0.5
"""These are shares of the brightest value. A linear camera gives dense tissue a median of 0.4."""
_MIN_PALE_SHARE = 0.01


def sample_of(samples: Samples, most: int) -> Samples:
    """Pick up to about `most` colours. Saturated white is left out of deep images, with the rim
    that it leaves in a reduced level: converters fill with it whatever the camera's depth."""
    step = math.ceil(math.sqrt(samples.shape[0] * samples.shape[1] / most))
    colours = samples[::step, ::step, :3]
    # NumPy 2.0 crashes where 8-bit samples are compared with a plain integer beyond their range.
    filler = (colours == np.uint16(2**16 - 1)).all(axis=2).astype(np.uint8)
    kept: Samples = colours[cv2.dilate(filler, np.ones((5, 5), np.uint8)) == 0]
    return kept


def significant_bits(sample: Samples) -> int:
    """Infer the camera's depth from its glass, since headers often state the container's."""
    return max(8, _brightest(sample).bit_length()) if sample.any() else 16


def to_eight_bits(samples: Samples, bits: int) -> NDArray[np.uint8]:
    """Scale `bits` down to 8. A fourth sample is alpha, which has the container's range."""
    if samples.dtype == np.uint8:
        return samples
    shifts = np.array([bits - 8] * 3 + [8], np.uint8)[: samples.shape[2]]
    return np.asarray(np.minimum(samples >> shifts, 255), np.uint8)


def refuse_fluorescence(sample: Samples) -> None:
    """Refuse a dark background, which scaling would lift to where it passes for dim glass."""
    if not sample.any():
        return
    top, brightness = _brightest(sample), sample.max(axis=1)
    has_glass = (sample.min(axis=1) > _PALE * top).mean() >= _MIN_PALE_SHARE
    is_dark = np.median(brightness) < _DARK * top and not has_glass
    # Filler is exactly black, and a camera's background never is.
    is_dim = sample.dtype != np.uint8 and np.median(brightness[brightness > 0]) < _DARK * top
    if is_dark or is_dim:
        raise not_brightfield("its background is dark, as in fluorescence")


def not_brightfield(detail: str) -> SlideError:
    return SlideError("not a brightfield scan", detail, is_final=True)


def _brightest(sample: Samples) -> int:
    """Return the brightest value, but for a few hot pixels."""
    return int(np.quantile(sample.max(axis=1), 0.9999, method="lower"))
