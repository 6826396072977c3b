"""The tile encoders that one device holds."""

import gc
from collections.abc import Callable, Iterable, Sequence

import torch

from slidebench.errors import UserError
from slidebench.extraction.tile_model import TileModel
from slidebench.features.extracted import Extracted
from slidebench.models import device as devices

Load = Callable[[Extracted], TileModel]

# Float32 weights while a model is checked, and room to work in.
_BYTES_A_PARAMETER = 6


class LoadedModels:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._models: dict[tuple[str, str | None], TileModel] = {}

    def __contains__(self, source: Extracted) -> bool:
        return _key(source) in self._models

    def __getitem__(self, source: Extracted) -> TileModel:
        return self._models[_key(source)]

    def those_that_fit(
        self, sources: Sequence[Extracted], load: Load
    ) -> dict[Extracted, TileModel]:
        """At least one. Models that `sources` do not need make room for those that they do."""
        for source in (source for source in sources if source not in self):
            loaded = self._try(source, load)
            if not loaded and self.keep_only(sources):
                loaded = self._try(source, load)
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

    def _try(self, source: Extracted, load: Load) -> bool:
        needed = (source.model.spec.parameters or 0) * _BYTES_A_PARAMETER
        if self._models and needed > devices.free_bytes(self.device):
            return False
        try:
            self._models[_key(source)] = load(source)
            return True
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
        gc.collect()  # Or what was built of it may keep the room that the other models need.
        return False


def _key(source: Extracted) -> tuple[str, str | None]:
    return source.shelf.folder.name, source.precision
