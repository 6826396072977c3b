"""Families of comparisons, with their adjusted p and letters."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import combinations

import numpy as np

from slidebench.report.board.model import MARKS, Comparison, Contamination
from slidebench.results.predictions import DEVELOPMENT
from slidebench.results.record import Provenance
from slidebench.stats.metrics import Floats
from slidebench.stats.paired import LEVEL, Estimates, holm
from slidebench.stats.rank_tests import letter_groups
from slidebench.targets.metrics import MetricDefinition

_DIGITS = 8


def round_significant(values: Floats) -> Floats:
    """Without the last digits, which differ between machines, as NumPy's powers of ten do."""
    rounded = [float(f"{value:.{_DIGITS}g}") + 0.0 for value in values.ravel().tolist()]
    return np.array(rounded).reshape(values.shape)


def family(
    rows: Sequence[str], test: str, differences: Floats, interval: Sequence[Floats], p: Floats
) -> list[Comparison]:
    """Of all pairs of `rows`, in the order of `itertools.combinations`."""
    numbers = round_significant(np.array([differences, *interval, p, holm(p)])).T.tolist()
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


# @@ Whether an encoder was pretrained on a task's cohort or institution.


_ALIASES = {
    r"memorial sloan kettering( cancer center)?|mskcc": "msk",
    r"mass general brigham": "mgb",
    r"bwh|brigham and women s( hospital)?": "mgb bwh",
    r"mgh|massachusetts general hospital": "mgb mgh",
    r"the cancer genome atlas": "tcga",
}


@cache
def _words(name: str) -> tuple[str, ...]:
    text = " ".join(re.findall(r"[^\W\d_]+|\d+", name.casefold()))
    for alias, usual in _ALIASES.items():
        text = re.sub(rf"^(?:{alias})\b", usual, text)
    return tuple(text.split() or [name])


def overlap(first: str, second: str) -> bool:
    """TCGA-BRCA is part of TCGA, and apart from TCGA-LUAD."""
    return all(a == b for a, b in zip(_words(first), _words(second), strict=False))


def sources_of(provenance: Provenance, cohort: str | None) -> list[str]:
    """Of the patients who were tested."""
    tables = ("train", "val") if cohort == DEVELOPMENT else (cohort or "test",)
    own = [source for table in tables for source in provenance.cohort_sources.get(table, ())]
    return own or provenance.source


def contamination(models: Mapping[str, list[str] | None], sources: list[str]) -> Contamination:
    """`models` has what the slide encoder and each of its inputs were trained on."""
    seen = [
        f"{model} saw {data}"
        for model, trained_on in models.items()
        for data in trained_on or ()
        if any(overlap(data, source) for source in sources)
    ]
    if seen:
        return Contamination("seen", "; ".join(seen))
    unknown = [f"{model} states no pretraining data" for model in models if models[model] is None]
    if models and not sources:
        unknown.append("the task states no source")
    return Contamination("unknown" if unknown else "clean", "; ".join(unknown))


def worst(marks: Iterable[Contamination]) -> Contamination:
    return min(marks, key=lambda mark: list(MARKS).index(mark.state))
