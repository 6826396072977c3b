"""What every source of tile features offers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import digest_of
from slidebench.errors import SlideError

# @@ Imported bags whose numbers are finite, and yet cannot be features like the cohort's others.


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


@dataclass(frozen=True)
class StoredBag:
    features: NDArray[np.floating]
    coords: NDArray[np.int64] | None = None
    tile_size: int | None = None
    tissue_rule: int | None = None
    """As a file from `extract` states it."""


@dataclass(frozen=True)
class BagMetadata:
    key: str
    """Stands for the bag's content."""
    tiles: int
    width: int
    has_coords: bool
    lost_tiles: int = 0
    values: BagValues | None = None
    """Only of imported features."""
    tissue_rule: int | None = None
    """As in `StoredBag`."""


class BagSource(Protocol):
    name: str

    def metadata(self, slide: str) -> BagMetadata:
        """Raises `SlideError` for a slide that has no usable features."""

    def load(self, slide: str) -> StoredBag: ...


def views_of(
    slides: Sequence[str], sources: Sequence[BagSource], by_slide: bool
) -> Iterator[list[StoredBag]]:
    """Positions mean nothing across slides, so a spatial encoder sees one at a time."""
    for group in [[slide] for slide in slides] if by_slide else [slides]:
        yield [_joined([source.load(slide) for slide in group]) for source in sources]


def _joined(bags: Sequence[StoredBag]) -> StoredBag:
    return bags[0] if len(bags) == 1 else StoredBag(np.concatenate([b.features for b in bags]))


# @@ Digests by which a bag is recognised under any name and in any kind of file.


OUTLINE = "outline:"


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
