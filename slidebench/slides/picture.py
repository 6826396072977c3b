"""An overview, with what the tissue and ink rules measure at each of its pixels."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray


class Picture:
    def __init__(self, channels: Iterable[ArrayLike]) -> None:
        self.channels = [np.asarray(channel, np.uint8) for channel in channels]
        self.red, self.green, self.blue = self.channels
        self.darkest = np.minimum(np.minimum(self.red, self.green), self.blue)
        self.brightest = np.maximum(np.maximum(self.red, self.green), self.blue)
        self.chroma = self.brightest - self.darkest
        self.green_grain = grain(self.green)


def grain(channel: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A median follows edges and slopes, so what it misses is fine texture alone."""
    return np.asarray(cv2.absdiff(channel, cv2.medianBlur(channel, 3)), np.uint8)
