"""On a CPU, small trainings run side by side, since each alone cannot keep many cores busy.

The number of threads changes a sum's last digits. A small training therefore has one thread
wherever it runs, and whether it is small depends only on its model and its bags.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from slidebench.features.embeddings import Inputs
from slidebench.forking import Jobs, can_fork, run_forked
from slidebench.parallel import core_count, sharers

if TYPE_CHECKING:
    from torch import nn

    from slidebench.training.cases import StoredCases

_MOST_PARAMETERS = 10_000_000
_MOST_PARAMETERS_BY_TILES = 2e9
"""This is ABMIL on bags of about 2,500 tiles. Larger products spread well over threads."""
_MOST_MEAN_TILES = 4096

_TILES_A_UNIT = 30
"""A unit's handling costs about as much as this many tiles."""
_FEWEST_TILES_TO_FORK = 300_000
"""Less work than this in an epoch of all fits is over before the processes would pay."""

_BYTES_A_PROCESS, _BYTES_A_TILE = 600e6, 128e3


def is_small(inputs: Inputs, new_encoder: Callable[[], "nn.Module"], device_type: str) -> bool:
    """Where no process can be forked, no training counts as small, and each keeps all threads."""
    import torch

    # Where torch sees a GPU it starts threads for the backward pass, which a fork would lose.
    if device_type != "cpu" or not can_fork() or torch.cuda.is_available():
        return False
    if (tiles := sum(inputs.tiles) / len(inputs.tiles)) > _MOST_MEAN_TILES:
        return False
    parameters = list(new_encoder().parameters())
    if any(map(torch.nn.parameter.is_lazy, parameters)):  # Its size is not yet known.
        return False
    return sum(parameter.numel() for parameter in parameters) <= min(
        _MOST_PARAMETERS, _MOST_PARAMETERS_BY_TILES / tiles
    )


def train_side_by_side(name: str, jobs: Jobs, cases: "StoredCases") -> bool:
    """Fills the cache with these small trainings, if that saves time. Returns False if any has
    failed. Whatever is left undone is fitted in turn, with the same outcome."""
    import torch

    from slidebench.models.device import free_bytes, torch_threads

    work = len(jobs) * (cases.tiles.sum() + _TILES_A_UNIT * len(cases))
    if min(len(jobs), core_count()) < 2 or work < _FEWEST_TILES_TO_FORK:
        return True
    cases.store.read_ahead(cases.slides)
    torch.optim.AdamW([torch.zeros(1)])  # The first optimiser imports much, and now only once.
    each = _BYTES_A_PROCESS + _BYTES_A_TILE * cases.tiles.max()
    fitting = int(free_bytes(torch.device("cpu")) / sharers() / each)
    if (count := min(len(jobs), core_count(), fitting)) < 2:
        return True
    # A child would wait for ever for the threads of an OpenMP pool, which a fork does not copy.
    with torch_threads(1), threadpool_limits(1):
        return run_forked(f"Training {name}, {count} at a time", jobs, count)
