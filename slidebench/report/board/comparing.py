"""Families of comparisons, with their adjusted p and letters."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from slidebench.report.board.model import Comparison
from slidebench.stats.metrics import Floats
from slidebench.stats.paired import LEVEL, Estimates, holm
from slidebench.stats.ranks import letter_groups
from slidebench.targets.metrics import MetricDefinition

_DIGITS = 8


def steady(values: Floats) -> Floats:
    """Without the last digits, which differ between machines, as NumPy's powers of ten do."""
    rounded = [float(f"{value:.{_DIGITS}g}") + 0.0 for value in values.ravel().tolist()]
    return np.array(rounded).reshape(values.shape)


def family(
    rows: Sequence[str], test: str, differences: Floats, interval: Sequence[Floats], p: Floats
) -> list[Comparison]:
    """Of all pairs of `rows`, in the order of `itertools.combinations`."""
    numbers = steady(np.array([differences, *interval, p, holm(p)])).T.tolist()
    return [
        Comparison(a, b, difference, low, high, test, raw, adjusted)
        for (a, b), (difference, low, high, raw, adjusted) in zip(
            combinations(rows, 2), numbers, strict=True
        )
    ]


def t_family(
    rows: Sequence[str], test: str, found: Estimates, metric: MetricDefinition
) -> list[Comparison]:
    """With intervals that end where differences of this metric do."""
    least, most = metric.bounds
    interval = [np.clip(end, least - most, most - least) for end in found.interval]
    return family(rows, test, found.values, interval, found.p)


def letters_of(rows: Sequence[str], comparisons: Sequence[Comparison]) -> list[str]:
    return letter_groups(len(rows), np.array([each.p_adjusted < LEVEL for each in comparisons]))
