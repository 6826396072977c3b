"""These operations work on boolean masks. Their windows are squares, whose `side` is in pixels."""

import cv2
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def square(side: float) -> NDArray[np.uint8]:
    """Return a window of the nearest odd size, so that it has a centre."""
    return np.ones((int(side) // 2 * 2 + 1,) * 2, np.uint8)


def dilated(mask: Mask, side: float) -> Mask:
    return cv2.dilate(mask.view(np.uint8), square(side)).view(np.bool_)


def eroded(mask: Mask, side: float) -> Mask:
    return cv2.erode(mask.view(np.uint8), square(side)).view(np.bool_)


def opened(mask: Mask, side: float) -> Mask:
    """Remove the mask's parts that are narrower than `side`."""
    return dilated(eroded(mask, side), side)


def closed(mask: Mask, side: float) -> Mask:
    """Fill the mask's gaps that are narrower than `side`."""
    return eroded(dilated(mask, side), side)


def crowded(mask: Mask, side: int, min_share: float) -> Mask:
    """Find where the mask covers more than `min_share` of the window."""
    share = cv2.blur(mask * np.uint8(255), (side, side))
    return np.asarray(share > round(255 * min_share))


def resized(mask: Mask, shape: tuple[int, ...]) -> Mask:
    scaled = cv2.resize(mask.view(np.uint8), shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return scaled.view(np.bool_)


def shrunk(image: NDArray[np.uint8], factor: float) -> NDArray[np.uint8]:
    size = [max(1, round(side / factor)) for side in image.shape[1::-1]]
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_AREA), np.uint8)


def components_with(mask: Mask, marks: Mask, min_share: float, among: Mask | None = None) -> Mask:
    """Keep the mask's connected components of which more than `min_share` is marked. With `among`,
    only those pixels of a component are counted."""
    counted = mask if among is None else mask & among
    kept = np.zeros_like(mask)
    if (counted & marks).any():
        count, labels = cv2.connectedComponents(mask.view(np.uint8))
        marked = np.bincount(labels[counted & marks], minlength=count)
        is_chosen = marked > min_share * np.bincount(labels[counted], minlength=count)
        kept[mask] = is_chosen[np.asarray(labels[mask], np.int32)]
    return kept


def outline(mask: Mask) -> Mask:
    """Return the mask's outermost pixels, those at the edge of the image included."""
    return mask & ~eroded(np.pad(mask, 1), 3)[1:-1, 1:-1]


def straight(mask: Mask, length: float) -> Mask:
    """Keep the mask's unbroken rows and columns of at least that length."""
    row = square(length)[:1]
    across, down = (
        cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, line) for line in (row, row.T)
    )
    return np.asarray(np.logical_or(across, down))
