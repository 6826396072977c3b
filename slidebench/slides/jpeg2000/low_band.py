"""From a wavelet's low band to what a bicubic resizing of the whole picture would give.

A low band's pixel is centred on the first of those that it stands for, and a resized one on their
middle. Left alone, that shift moves features far more than the discarded detail does.
"""

from functools import lru_cache
from math import ceil
from typing import Any

import cv2
import numpy as np

from slidebench.slides.blocks import Pixels

# The standard's low-pass filters, from the centre outwards.
_IRREVERSIBLE = (0.602949, 0.266864, -0.078223, -0.016864, 0.026749)
_REVERSIBLE = (0.75, 0.25, -0.125)


def resample(low_band: Pixels, across: Any, down: Any) -> Pixels:
    """`across` and `down` come from `weights`."""
    pixels: Any = cv2.transpose(low_band).astype(np.float32)
    pixels = (across @ pixels.reshape(len(pixels), -1)).reshape(across.shape[0], -1, 3)
    pixels = down @ cv2.transpose(pixels).reshape(down.shape[1], -1)
    return np.asarray(cv2.convertScaleAbs(pixels.clip(0)), np.uint8).reshape(down.shape[0], -1, 3)


@lru_cache(256)
def weights(is_reversible: bool, shrink: int, start: float, length: int, px: int) -> Any:
    """A sparse matrix from a line of the low band to `px` pixels. They span `length` pixels of the
    whole picture, from `start` pixels after the one that the line starts on."""
    from scipy.sparse import csr_array  # Slow to import, and most slides never need it.

    stretch = max(1, length / px)
    reach = ceil(2 * stretch / shrink) + 1
    taps = np.arange(-reach, reach + 1)
    places = np.arange(-(reach + 4) * shrink, (reach + 4) * shrink + 1)
    half = _REVERSIBLE if is_reversible else _IRREVERSIBLE
    low: Any = places == 0
    for level in range(shrink.bit_length() - 1):
        low = sum(half[abs(i)] * np.roll(low, i << level) for i in range(1 - len(half), len(half)))

    centres = start + (np.arange(px) + 0.5) * length / px - 0.5
    nearest = np.round(centres / shrink).astype(int)
    far = np.abs((places[:, None] + nearest * shrink - centres) / stretch).clip(max=2)
    bicubic = np.where(far < 1, (1.5 * far - 2.5) * far**2 + 1, -0.5 * (far - 1) * (far - 2) ** 2)
    # Running sums are the responses to an edge, which is what pictures are made of.
    edges = np.transpose([np.roll(low, tap * shrink).cumsum() for tap in taps])
    fitted = np.linalg.lstsq(edges, bicubic.cumsum(axis=0))[0]

    count = ceil((start + length) / shrink)
    rows, columns = np.tile(np.arange(px), len(taps)), (taps[:, None] + nearest).clip(0, count - 1)
    values = (fitted / fitted.sum(axis=0)).astype(np.float32)
    return csr_array((values.ravel(), (rows, columns.ravel())), (px, count))
