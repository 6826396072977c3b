"""Filling polygons. OpenCV would add their edges' pixels, which widens small regions."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError
from slidebench.parallel import stop_if_unwanted
from slidebench.slides.masks.mask import TOO_LARGE
from slidebench.slides.masks.regions import Ring

_MAX_CROSSINGS = 5_000_000


def fill(rings: Iterable[tuple[Ring, int]], width: int, height: int) -> NDArray[np.bool_]:
    """The pixels whose centres lie in more outlines (weight 1) than holes (weight -1)."""
    steps = np.zeros((height, width + 1), np.int16)
    for ring, weight in rings:
        stop_if_unwanted()
        rows, starts, ends = _spans(ring, width, height)
        np.add.at(steps, (rows, starts), np.int16(weight))
        np.add.at(steps, (rows, ends), np.int16(-weight))
    return np.cumsum(steps, axis=1, out=steps)[:, :-1] > 0


def _spans(ring: Ring, width: int, height: int) -> tuple[NDArray[np.intp], ...]:
    """The runs of pixels that the ring winds around, so a loop drawn twice is still filled."""
    x, y = np.concatenate([ring, ring[:1]]).T - 0.5
    row_after = np.ceil(y).clip(0, height).astype(np.intp)
    counts = np.abs(np.diff(row_after))
    if (total := counts.sum()) > _MAX_CROSSINGS:
        raise SlideError(TOO_LARGE, "one of its outlines is too intricate. Simplify it")
    edges = np.repeat(np.arange(len(ring)), counts)
    first = np.minimum(row_after[:-1], row_after[1:])
    rows = (first - np.cumsum(counts) + counts)[edges] + np.arange(total)
    rise = np.diff(y)[edges]
    crossings = x[edges] + (rows - y[edges]) * np.diff(x)[edges] / rise
    columns = np.ceil(crossings).clip(0, width).astype(np.intp)
    order = np.lexsort((columns, rows))
    # Each row's crossings add up to zero, so one running sum serves all rows.
    inside = np.flatnonzero(np.cumsum(np.sign(rise[order])))
    return rows[order[inside]], columns[order[inside]], columns[order[inside + 1]]
