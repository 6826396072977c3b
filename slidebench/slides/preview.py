"""This module draws the tile grid on a slide's thumbnail, for checking by eye."""

from collections.abc import Mapping

import cv2
import numpy as np
import simplejpeg
from numpy.typing import ArrayLike, NDArray
from PIL import Image

_GRID_COLOUR = (0, 150, 60)
_LARGEST = 1600
_SMALL_SIDE = 360
_SHADE = 0.68
_FINEST_GRID = 9
"""Grid lines that are closer than this many pixels would hide the tissue."""


def compact(overview: NDArray[np.uint8]) -> bytes:
    if max(overview.shape) > _LARGEST:
        image = Image.fromarray(overview)
        image.thumbnail((_LARGEST, _LARGEST))
        overview = np.asarray(image)
    return _jpeg(overview)


def draw_grid(overview: bytes, coords: ArrayLike, geometry: Mapping[str, float]) -> bytes:
    """Outline each tile on the overview. A slide without tiles has no `geometry`."""
    if not geometry:
        return overview
    image = simplejpeg.decode_jpeg(overview)
    for corner, opposite in _boxes(image, coords, geometry).astype(int).tolist():
        cv2.rectangle(image, corner, opposite, _GRID_COLOUR)
    return _jpeg(image)


def draw_small(overview: bytes, coords: ArrayLike, geometry: Mapping[str, float]) -> bytes:
    """Draw a thumbnail for the contact sheet. What was not kept is shaded, which shows however
    small the tiles are, and leaves the kept tissue its own colours."""
    height, width, *_ = simplejpeg.decode_jpeg_header(overview)
    across, down = (max(1, side * _SMALL_SIDE // max(width, height)) for side in (width, height))
    image = simplejpeg.decode_jpeg(overview, min_width=across, min_height=down)
    image = cv2.resize(image, (across, down), interpolation=cv2.INTER_AREA)
    shaded = cv2.convertScaleAbs(image, alpha=_SHADE)
    if geometry:
        boxes = np.rint(_boxes(image, coords, geometry)).astype(int)
        kept = _union(boxes, across, down)
        cv2.copyTo(image, kept, shaded)
        if (boxes[:, 1] - boxes[:, 0]).min() >= _FINEST_GRID:
            for corner, opposite in boxes.tolist():
                cv2.rectangle(shaded, corner, opposite, _GRID_COLOUR)
        else:
            outlines, _ = cv2.findContours(kept, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
            cv2.drawContours(shaded, outlines, -1, _GRID_COLOUR)
    return _jpeg(np.asarray(shaded, np.uint8), quality=70)


def _boxes(
    image: NDArray[np.uint8], coords: ArrayLike, geometry: Mapping[str, float]
) -> NDArray[np.float64]:
    """Return each tile's opposite corners in the image's pixels, as [tiles, 2, 2]."""
    corners = np.asarray(coords)
    scale = np.divide(image.shape[1::-1], [geometry["level0_width"], geometry["level0_height"]])
    return np.asarray(np.stack([corners, corners + geometry["patch_size_level0"]], axis=1) * scale)


def _union(boxes: NDArray[np.int64], width: int, height: int) -> NDArray[np.uint8]:
    """Fill the boxes, at least one pixel each, by summing marks at their corners without a loop."""
    left, top = np.minimum(boxes[:, 0], [width - 1, height - 1]).T
    right, bottom = np.clip(boxes[:, 1].T, [left + 1, top + 1], [[width], [height]])
    marks = np.zeros((height + 1, width + 1), np.int32)
    for y, x, sign in [(top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)]:
        np.add.at(marks, (y, x), np.int32(sign))
    return (marks.cumsum(axis=0).cumsum(axis=1)[:-1, :-1] > 0).astype(np.uint8)


def _jpeg(pixels: NDArray[np.uint8], quality: int = 85) -> bytes:
    """Encode with simplejpeg, because Pillow would hold the interpreter lock."""
    return bytes(simplejpeg.encode_jpeg(pixels, quality=quality, colorsubsampling="444"))
