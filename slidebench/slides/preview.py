"""A thumbnail with the tile grid on it, for checking by eye."""

from collections.abc import Mapping

import cv2
import numpy as np
import simplejpeg
from numpy.typing import ArrayLike, NDArray
from PIL import Image

_GRID_COLOUR = (0, 150, 60)
_LARGEST = 1600


def compact(overview: NDArray[np.uint8]) -> bytes:
    if max(overview.shape) > _LARGEST:
        image = Image.fromarray(overview)
        image.thumbnail((_LARGEST, _LARGEST))
        overview = np.asarray(image)
    return _jpeg(overview)


def draw_grid(overview: bytes, coords: ArrayLike, geometry: Mapping[str, float]) -> bytes:
    """A slide without tiles has no `geometry`."""
    if not geometry:
        return overview
    image, corners = simplejpeg.decode_jpeg(overview), np.asarray(coords)
    scale = np.divide(image.shape[1::-1], [geometry["level0_width"], geometry["level0_height"]])
    boxes = np.stack([corners, corners + geometry["patch_size_level0"]], axis=1) * scale
    for corner, opposite in boxes.astype(int).tolist():
        cv2.rectangle(image, corner, opposite, _GRID_COLOUR)
    return _jpeg(image)


def _jpeg(pixels: NDArray[np.uint8]) -> bytes:
    """Pillow would hold the interpreter lock."""
    return bytes(simplejpeg.encode_jpeg(pixels, quality=85, colorsubsampling="444"))
