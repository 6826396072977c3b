"""Imported bags whose numbers are finite, and yet cannot be features like the cohort's others."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError

MIN_EMBEDDING_WIDTH = 8
"""Fewer numbers are measurements, such as an age, which may be zero or equal by chance."""

_ROWS_AT_ONCE = 256
_MIN_REPEATED_TILES = 16
_SMALLEST, _LARGEST = 1e-12, 1e12
"""Beyond these scales, sums of squares do not fit float32."""
_EMBEDDING_FACTOR = 10
"""Slides' HIPT, CTransPath and TITAN features lie within a factor of two of their median."""
_MEASUREMENT_FACTOR = 10_000
_SPREADS = 10
"""About eight standard deviations of the log scale. Sums over tiles vary widely, and need them."""


@dataclass(frozen=True)
class BagValues:
    scale: float
    """The root mean square."""
    is_constant: bool
    repeats_one_tile: bool
    is_counts: bool
    """Its first tile has whole numbers, most of them zero, as a table of mutations has."""


def summarise(features: NDArray[np.floating]) -> BagValues:
    squares = 0.0
    with np.errstate(over="ignore", under="ignore"):
        for start in range(0, len(features), _ROWS_AT_ONCE):
            rows = features[start : start + _ROWS_AT_ONCE].astype(np.float32, copy=False)
            squares += float(np.vdot(rows, rows))
    first = features[0]
    is_one_tile = bool((features[-1] == first).all() and (features == first).all())
    return BagValues(
        scale=min(math.sqrt(squares / features.size), 2 * _LARGEST),
        is_constant=is_one_tile and bool((first == first[0]).all()),
        repeats_one_tile=is_one_tile and len(features) >= _MIN_REPEATED_TILES,
        is_counts=bool(2 * np.count_nonzero(first) <= len(first) and not (first % 1).any()),
    )


def implausible(bags: Mapping[str, BagValues], width: int) -> dict[str, SlideError]:
    """By slide. One such bag is enough to spoil the standardisation of all the others."""
    varied = [bag for bag in bags.values() if not bag.is_constant]
    is_counts = 2 * sum(bag.is_counts for bag in varied) > len(varied)
    is_embedding = width >= MIN_EMBEDDING_WIDTH and not is_counts
    tiles_differ = 2 * sum(bag.repeats_one_tile for bag in varied) <= len(varied)
    faults = {}
    for slide, bag in bags.items():
        if is_embedding and bag.is_constant:
            faults[slide] = SlideError("features are constant", "all its values are the same")
        elif is_embedding and tiles_differ and bag.repeats_one_tile:
            faults[slide] = SlideError("features are constant", "all its tiles are the same")
        elif bag.scale > _LARGEST or (is_embedding and bag.scale < _SMALLEST):
            size = f"above {_LARGEST:g}" if bag.scale > _LARGEST else f"below {_SMALLEST:g}"
            faults[slide] = SlideError("features are out of scale", f"their size is {size}")
    scales = {slide: bag.scale for slide, bag in bags.items() if bag.scale and slide not in faults}
    return faults | _out_of_scale(scales, is_embedding) if scales else faults


def _out_of_scale(scales: Mapping[str, float], is_embedding: bool) -> dict[str, SlideError]:
    usual = median_low(scales.values())
    logs = {slide: math.log(scale / usual) for slide, scale in scales.items()}
    factor = _EMBEDDING_FACTOR if is_embedding else _MEASUREMENT_FACTOR
    # The range of the densest third stays small even if half of the cohort has another scale.
    ordered = np.sort(list(logs.values()))
    third = len(ordered) // 3
    spread = (ordered[third:] - ordered[: len(ordered) - third]).min()
    limit = max(math.log(factor), _SPREADS * spread)
    return {
        slide: SlideError(
            "features are out of scale", f"their size is {math.exp(log):.2g} times the usual"
        )
        for slide, log in logs.items()
        if log > limit or (is_embedding and log < -limit)
    }
