"""This module checks and names a run's seeds. Each has its own splits and its own trainings."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from slidebench.errors import UserError

Seeds = tuple[int, ...]


def as_seeds(given: int | Iterable[int]) -> Seeds:
    """Returns the seeds in ascending order, so that the order given changes no result."""
    seeds: list[Any] = [given]
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        seeds = list(given)
    if not seeds:
        raise UserError("Name at least one seed.")
    for seed in seeds:
        if isinstance(seed, bool) or not isinstance(seed, Integral) or int(seed) < 0:
            raise UserError(f"A seed must be a whole number, 0 or more, and {seed!r} is not.")
        if seeds.count(seed) > 1:
            raise UserError(f"The seed {seed} is given twice. A repeat would add nothing.")
    return tuple(sorted(map(int, seeds)))


def seeds_text(seeds: Sequence[int]) -> str:
    """Returns "seed 0", "seeds 0-2" or "seeds 0+5+7"."""
    if len(seeds) == 1:
        return f"seed {seeds[0]}"
    if seeds[-1] - seeds[0] == len(seeds) - 1:
        return f"seeds {seeds[0]}-{seeds[-1]}"
    return f"seeds {'+'.join(map(str, seeds))}"
