"""Which of a suite's columns may share patients, and the rank tests across those that do not."""

from collections.abc import Iterator, Sequence

import numpy as np

from slidebench.report.board.comparing import family, steady
from slidebench.report.board.contamination import overlap
from slidebench.report.board.model import Comparison, Friedman
from slidebench.report.board.tasks import Scored
from slidebench.stats import ranks
from slidebench.stats.metrics import Floats
from slidebench.stats.paired import pair_contrasts

_FEWEST_FOR_FRIEDMAN = 3


def cohorts_of(scored: Sequence[Scored]) -> list[int]:
    """A number for each column. The same patients or an overlapping source join two columns."""
    sources: dict[str, set[str]] = {}
    for each in scored:
        sources.setdefault(each.population, set()).update(each.sources)
    cohorts: list[tuple[set[str], set[str]]] = []
    for key, names in sources.items():
        keys = {key}
        for other in [c for c in cohorts if any(overlap(a, b) for a in names for b in c[1])]:
            cohorts.remove(other)
            keys, names = keys | other[0], names | other[1]
        cohorts.append((keys, names))
    number = {key: index for index, (keys, _) in enumerate(cohorts) for key in keys}
    return [number[each.population] for each in scored]


def wilcoxon_tests(
    rows: list[str], scores: Floats, by_cohort: Floats, tasks: int, paper_statistics: bool
) -> Iterator[Comparison]:
    is_shared = scores.shape[1] > by_cohort.shape[1]
    tables = {"cohorts" if is_shared or scores.shape[1] > tasks else "tasks": by_cohort}
    if is_shared and paper_statistics:
        tables["targets, as if independent"] = scores
    for across, table in tables.items():
        if table.shape[1] >= ranks.FEWEST_FOR_WILCOXON:
            differences = pair_contrasts(len(rows)) @ table
            shifts, *interval = ranks.hodges_lehmann(differences)
            test = f"Wilcoxon signed-rank across {across}"
            yield from family(rows, test, shifts, interval, ranks.wilcoxon_p(differences))


def friedman_test(by_cohort: Floats, shares: Floats) -> Friedman | None:
    if min(len(by_cohort), len(shares)) < _FEWEST_FOR_FRIEDMAN:
        return None
    difference = ranks.critical_difference(len(by_cohort), 1 / (shares**2).sum())
    statistic, p, difference = steady(np.array([*ranks.friedman(by_cohort), difference])).tolist()
    return Friedman(statistic, p, len(shares), difference)
