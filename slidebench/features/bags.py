"""What every source of tile features offers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from slidebench.features.plausibility import BagValues


@dataclass(frozen=True)
class StoredBag:
    features: NDArray[np.floating]
    coords: NDArray[np.int64] | None = None
    tile_size: int | None = None
    tissue_rule: int | None = None
    """As a file from `extract` states it."""


@dataclass(frozen=True)
class BagFacts:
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

    def facts(self, slide: str) -> BagFacts:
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
