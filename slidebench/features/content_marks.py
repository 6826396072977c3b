"""Digests by which a bag is recognised under any name and in any kind of file."""

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import digest_of
from slidebench.features.bags import StoredBag
from slidebench.features.plausibility import MIN_EMBEDDING_WIDTH

OUTLINE = "outline:"

_ROWS_AT_ONCE = 256
_MIN_DISTINCT_VALUES = 6
_MIN_OUTLINE_TILES = 100
_MAX_FILLED_SHARE = 0.9


def marks_of(bag: StoredBag) -> list[str]:
    """Checkpoints store these, so they must never change. What is simple enough to be guessed, or
    to be another slide's by chance, gets no mark."""
    return _feature_marks(bag.features) + ([] if bag.coords is None else _outline_marks(bag.coords))


def _feature_marks(features: NDArray[np.floating]) -> list[str]:
    """Each column's extremes do not depend on the tiles' order, and survive rounding exactly. They
    are marked as float16 and as bfloat16, so that a copy in either type shares a mark."""
    if features.shape[1] < MIN_EMBEDDING_WIDTH:
        return []
    starts = range(0, len(features), _ROWS_AT_ONCE)
    chunks = (features[start : start + _ROWS_AT_ONCE].astype("<f4") for start in starts)
    ends = np.array([[rows.min(axis=0), rows.max(axis=0)] for rows in chunks])
    extremes = np.concatenate([ends[:, 0].min(axis=0), ends[:, 1].max(axis=0)])
    with np.errstate(over="ignore"):
        float16 = extremes.astype("<f2").view("<u2")
    bits = extremes.view("<u4")
    bfloat16 = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2")
    marks = []
    for name, rounded in (("float16", float16), ("bfloat16", bfloat16)):
        rounded[rounded == 0x8000] = 0  # Minus zero is zero.
        if len(np.unique(rounded)) >= _MIN_DISTINCT_VALUES:
            marks.append(f"{name}:{digest_of(rounded.tobytes())}")
    return marks


def _outline_marks(coords: NDArray[np.int64]) -> list[str]:
    """Tile encoders that ran on one tiling have the tissue's outline in common."""
    cells = len(np.unique(coords[:, 0])) * len(np.unique(coords[:, 1]))
    if not _MIN_OUTLINE_TILES <= len(coords) <= _MAX_FILLED_SHARE * cells:
        return []
    return [OUTLINE + digest_of(coords[np.lexsort(coords.T)].astype("<i8").tobytes())]
