"""An overview is a small picture of a slide, read piece by piece so that no level is held whole."""

import math

import cv2
import numpy as np

from slidebench.errors import SlideError
from slidebench.parallel import stop_if_unwanted
from slidebench.slides.blocks import WHITE, Pixels, UnreadableRegion
from slidebench.slides.slide import Slide

Box = tuple[int, int, int, int]
"""A box is its left, top, width and height, in level-0 pixels."""

OVERVIEW_MPP = 8.0
_MAX_PIXELS = 6_000_000
_MIN_SIDE = 400
_READ_SIDE = 1024
_SMALLEST_RETRY = 256
_MAX_LOST_SHARE = 0.1


def read_overview(slide: Slide, mpp: float) -> tuple[Pixels, bool]:
    """Read the slide at about 8 microns a pixel. A small one comes finer, and a huge one
    coarser."""
    full = slide.levels[0]
    scale = min(OVERVIEW_MPP / mpp, max(full.width, full.height) / _MIN_SIDE)
    scale = max(scale, math.sqrt(full.width * full.height / _MAX_PIXELS))
    return read_area(slide, (0, 0, full.width, full.height), scale)


def read_area(
    slide: Slide, box: Box, scale: float, max_lost_share: float = _MAX_LOST_SHARE
) -> tuple[Pixels, bool]:
    """Return the box at 1 / `scale` of its size, and whether any of it was damaged."""
    left, top, scale = box[0], box[1], max(1, scale)
    width, height = (max(1, round(side / scale)) for side in box[2:])
    picture = np.full((height, width, 3), WHITE, np.uint8)
    holes = np.zeros((height, width), np.uint8)
    across, down = box[2] / width, box[3] / height
    pieces, lost = [(slide.level_for(scale), 0, 0, width, height)], 0
    while pieces:
        stop_if_unwanted()
        level, x, y, w, h = pieces.pop()
        ratio = slide.levels[level].downsample
        size = max(1, round(w * across / ratio)), max(1, round(h * down / ratio))
        if max(size) > _READ_SIDE and max(w, h) > 1:
            pieces += _halves(level, x, y, w, h)
            continue
        try:
            # The tile grid follows from these pixels, and must match that of cached features.
            shrink = slide.shrink_for(level, scale / ratio) if slide.is_jpeg(level) else None
            corner = left + int(x * across), top + int(y * down)
            piece = slide.read_level(level, *corner, *size, shrink)
            picture[y : y + h, x : x + w] = cv2.resize(piece, (w, h), interpolation=cv2.INTER_AREA)
        except UnreadableRegion as error:
            if level:
                pieces.append((level - 1, x, y, w, h))
            elif max(size) > _SMALLEST_RETRY and max(w, h) > 1:
                pieces += _halves(level, x, y, w, h)
            elif (lost := lost + w * h) > max_lost_share * width * height:
                raise SlideError("damaged image data", str(error)) from error
            else:
                holes[y : y + h, x : x + w] = 1
    if lost:
        # A white hole would pass for glass, and the tiles in and around it would go uncounted.
        picture = np.asarray(cv2.inpaint(picture, holes, 1, cv2.INPAINT_NS), np.uint8)
    return picture, lost > 0


def _halves(level: int, x: int, y: int, w: int, h: int) -> list[tuple[int, int, int, int, int]]:
    if h > w:
        return [(level, x, y + h // 2, w, h - h // 2), (level, x, y, w, h // 2)]
    return [(level, x + w // 2, y, w - w // 2, h), (level, x, y, w // 2, h)]
