"""All trainings on the same tile features share one copy of the bags."""

from typing import TYPE_CHECKING, Any

from slidebench.features.embeddings import Inputs
from slidebench.parallel import sharers

if TYPE_CHECKING:
    from slidebench.training.cases import BagStore
    from slidebench.training.context import TrainContext

_MEMORY_SHARE = 0.3
_GPU_SHARE = 0.6
_ACTIVATION_BYTES_A_TILE = 128_000
"""This is about what a transformer of six layers, 768 wide, keeps for its backward pass."""


class SharedBags:
    """Only the features that were last asked for are kept, since they may fill their budget."""

    def __init__(self) -> None:
        self._last: tuple[object, BagStore] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's worker reads its own bags."""
        return SharedBags, ()

    def store(self, inputs: Inputs, by_slide: bool, context: "TrainContext") -> "BagStore":
        from slidebench.training.cases import BagStore

        wanted = list(inputs.sources), by_slide, context.dtype, context.device
        if self._last is None or self._last[0] != wanted:
            self.clear()
            budgets = _budgets(context, max(inputs.tiles))
            self._last = wanted, BagStore(inputs.sources, by_slide, context.dtype, *budgets)
        return self._last[1]

    def leave_device(self) -> None:
        if self._last:
            self._last[1].leave_device()

    def clear(self) -> None:
        self.leave_device()
        self._last = None


def _budgets(context: "TrainContext", largest_bag: int) -> tuple[int, int]:
    """Returns the bytes that bags may take in memory, and on the GPU."""
    import torch

    from slidebench.models.device import free_bytes
    from slidebench.training import ranks

    in_memory = int(_MEMORY_SHARE * free_bytes(torch.device("cpu")) / (ranks.count() * sharers()))
    # Under torchrun, one process that ran out of memory could not start again without the others.
    if context.device.type != "cuda" or ranks.count() > 1:
        return in_memory, 0
    free = free_bytes(context.device) / sharers()
    on_gpu = min(_GPU_SHARE * free, free - _ACTIVATION_BYTES_A_TILE * largest_bag)
    return in_memory, max(0, int(on_gpu))
