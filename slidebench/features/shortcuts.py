"""The shortcuts whose error depends on the scanner and the tissue, and so is checked by slide."""

from collections.abc import Mapping, Sequence

import numpy as np

from slidebench.features.extracted import Extracted
from slidebench.features.fast_path import agrees
from slidebench.features.lanes import Features
from slidebench.features.tile_model import TileModel
from slidebench.parallel import thread_pool
from slidebench.slides.blocks import Pixels

MIN_TILES = 256
"""Checking a smaller slide would cost more than its shortcuts save."""


class Trial:
    """On a few of a slide's tiles. The shortcuts are held to one bound together."""

    def __init__(self, models: Mapping[Extracted, TileModel], tiles: Sequence[Pixels]) -> None:
        self._expected = {source: _features(model, tiles) for source, model in models.items()}
        self._count = len(tiles)
        self.models = dict(models)
        """Each in its fastest form that keeps the features."""
        for source, model in models.items():
            if (form := model.in_int8()) and self._keeps(source, form, tiles):
                self.models[source] = form

    def accepts(self, scaled: Sequence[Pixels]) -> bool:
        """Whether the same tiles, decoded at a smaller size, serve every model."""
        return len(scaled) == self._count and all(
            self._keeps(source, model, scaled) for source, model in self.models.items()
        )

    def _keeps(self, source: Extracted, model: TileModel, tiles: Sequence[Pixels]) -> bool:
        return agrees(_features(model, tiles), self._expected[source], model.spec.columns)


def _features(model: TileModel, tiles: Sequence[Pixels]) -> Features:
    batches = model.preparation(tiles).split(model.batch_size)
    # The other workers have nothing to do while a run's first slide is checked.
    with thread_pool(len(batches)) as pool:
        return np.concatenate([found for found, _ in pool.map(model.encode, batches)])
