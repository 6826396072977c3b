"""Units' bags are read when they are needed. As many as fit a budget stay in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from slidebench.features.bags import BagSource, views_of
from slidebench.features.slide_model import as_bag
from slidebench.models.calls import loss_of, outputs_of
from slidebench.plugin.interface import Bag, Case, Label


class BagStore:
    def __init__(
        self, sources: Sequence[BagSource], by_slide: bool, dtype: torch.dtype, budget: int
    ) -> None:
        self.sources, self.by_slide, self.dtype = sources, by_slide, dtype
        self._kept: dict[tuple[str, ...], Case] = {}
        self._room, self._lock = budget, Lock()

    def load(self, slides: tuple[str, ...]) -> Case:
        if (case := self._kept.get(slides)) is None:
            views = views_of(slides, self.sources, self.by_slide)
            case = [as_bag(bag, self.dtype) for view in views for bag in view]
            # Nothing is evicted: when every epoch reads every bag, recency predicts nothing.
            with self._lock:
                if (size := sum(bag.features.nbytes for bag in case)) <= self._room:
                    self._kept[slides], self._room = case, self._room - size
        return case


@dataclass(frozen=True)
class StoredCases:
    """This is the core's `Cases`. The interface describes its methods."""

    store: BagStore
    slides: Sequence[tuple[str, ...]]
    tiles: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.slides)

    def take(self, rows: NDArray[np.intp]) -> "StoredCases":
        return StoredCases(self.store, [self.slides[row] for row in rows], self.tiles[rows])

    def load(self, row: int, max_tiles: int | None = None, seed: Sequence[int] = ()) -> Case:
        case = self.store.load(self.slides[row])
        return [_sampled(bag, max_tiles, [*seed, row]) for bag in case] if max_tiles else case

    def chunks(self, rows: NDArray[np.intp], tiles: int) -> Iterator[NDArray[np.intp]]:
        start = total = 0
        for position, count in enumerate(self.tiles[rows].tolist()):
            if total and total + count > tiles:
                yield rows[start:position]
                start, total = position, 0
            total += count
        yield rows[start:]

    def encode(self, encoder: nn.Module, batch: Sequence[Case]) -> Tensor:
        by_case = [self._views(case) for case in batch]
        vectors = outputs_of(encoder, [view for views in by_case for view in views])
        if len(vectors) == len(batch):
            return vectors
        return torch.stack([own.mean(0) for own in vectors.split(list(map(len, by_case)))])

    def loss(self, encoder: nn.Module, case: Case, label: Label) -> Tensor:
        return torch.stack([loss_of(encoder, view, label) for view in self._views(case)]).mean()

    def _views(self, case: Case) -> list[list[Bag]]:
        """Returns the lists of bags that the encoder sees, of which a spatial one has several."""
        inputs = len(self.store.sources)
        return [case[i : i + inputs] for i in range(0, len(case), inputs)]


def _sampled(bag: Bag, most: int, seed: Sequence[int]) -> Bag:
    """Inputs with the same tiles get the same sample."""
    if len(bag.features) <= most:
        return bag
    kept = np.sort(np.random.default_rng(seed).choice(len(bag.features), most, replace=False))
    coords = None if bag.coords is None else bag.coords[kept]
    return replace(bag, features=bag.features[kept], coords=coords)
