"""The calibrated tile encoders that one device holds."""

import gc
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor

from slidebench.errors import UserError
from slidebench.features.extracted import Extracted
from slidebench.features.lanes import Lane
from slidebench.features.tile_model import TileModel
from slidebench.models import device as devices
from slidebench.slides.blocks import Pixels

# Float32 weights while a model is checked, and room to work in.
_BYTES_A_PARAMETER = 6


class LoadedModels:
    def __init__(self, lane: Lane) -> None:
        self.lane, self.device = lane, lane.device
        self._models: dict[str, TileModel] = {}

    def __contains__(self, source: Extracted) -> bool:
        return _key(source) in self._models

    def __getitem__(self, source: Extracted) -> TileModel:
        return self._models[_key(source)]

    def those_that_fit(
        self, sources: Sequence[Extracted], sample: Sequence[Pixels], pool: Executor
    ) -> dict[Extracted, TileModel]:
        """At least one. Models that `sources` do not need make room for those that they do."""
        for source in (source for source in sources if source not in self):
            loaded = self._try(source, sample, pool)
            if not loaded and self.keep_only(sources):
                loaded = self._try(source, sample, pool)
            if not loaded and not self._models:
                raise UserError(f"{source.name} does not fit {devices.describe(self.device)}.")
        return {source: self[source] for source in sources if source in self}

    def keep_only(self, sources: Iterable[Extracted]) -> bool:
        """Returns whether that freed anything."""
        others = self._models.keys() - {_key(source) for source in sources}
        for key in others:
            del self._models[key]
        if others and self.device.type != "cpu":
            gc.collect()  # Traced and compiled modules refer to themselves.
        return bool(others)

    def _try(self, source: Extracted, sample: Sequence[Pixels], pool: Executor) -> bool:
        needed = (source.model.spec.parameters or 0) * _BYTES_A_PARAMETER
        if self._models and needed > devices.free_bytes(self.device):
            return False
        try:
            self._models[_key(source)] = self._calibrated(source, sample, pool)
            return True
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
        gc.collect()  # Or what was built of it may keep the room that the other models need.
        return False

    def _calibrated(self, source: Extracted, sample: Sequence[Pixels], pool: Executor) -> TileModel:
        model = TileModel(source.model, self.lane, source.exact)
        model.calibrate(sample, pool)
        return model


def _key(source: Extracted) -> str:
    return source.shelf.folder.name
