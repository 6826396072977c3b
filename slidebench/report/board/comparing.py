"""This module compares all pairs of rows, on a score or biomarker by biomarker."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from slidebench.report.board.model import BiomarkerComparison, Column, Comparison
from slidebench.results.evidence import evidence_of
from slidebench.results.record import BiomarkerScores, EvidencedScore, ResultRecord
from slidebench.stats.metrics import Floats, mean_of_defined
from slidebench.stats.paired import (
    LEVEL,
    Estimates,
    Evidence,
    holm,
    one_sided_verdicts,
    pair_contrasts,
)
from slidebench.stats.rank_tests import letter_groups
from slidebench.targets.metrics import BALANCED_ACCURACY, MetricDefinition

_DIGITS = 8
_PAPERS_METRIC = BALANCED_ACCURACY.name
_BiomarkerTests = tuple[list[str], Floats, str, str]
"""This holds the rows, then [difference, margin, verdict][pairs of rows][biomarkers] with NaN where
there is no test, then what the margin is, and the test's name."""


def family(
    rows: Sequence[str], test: str, differences: Floats, interval: Sequence[Floats], p: Floats
) -> list[Comparison]:
    """Compares all pairs of `rows` in the order of `itertools.combinations`, with Holm's p."""
    numbers = round_significant(np.array([differences, *interval, p, holm(p)])).T.tolist()
    return [
        Comparison(a, b, difference, low, high, test, raw, adjusted)
        for (a, b), (difference, low, high, raw, adjusted) in zip(
            combinations(rows, 2), numbers, strict=True
        )
    ]


def t_family(
    rows: Sequence[str], test: str, estimates: Estimates, metric: MetricDefinition
) -> list[Comparison]:
    """Returns a family of t-tests, whose intervals end where differences of this metric do."""
    least, most = metric.bounds
    interval = [np.clip(end, least - most, most - least) for end in estimates.interval]
    return family(rows, test, estimates.values, interval, estimates.p)


def letters_of(rows: Sequence[str], comparisons: Sequence[Comparison]) -> list[str]:
    return letter_groups(len(rows), np.array([pair.p_adjusted < LEVEL for pair in comparisons]))


def round_significant(values: Floats) -> Floats:
    """Drops the last digits, which differ between machines, as NumPy's powers of ten do."""
    rounded = [float(f"{value:.{_DIGITS}g}") + 0.0 for value in values.ravel().tolist()]
    return np.array(rounded).reshape(values.shape)


def biomarker_comparisons(
    columns: Sequence[Column], records: Mapping[str, ResultRecord], paper_statistics: bool
) -> Iterator[BiomarkerComparison]:
    for column in columns:
        if not column.ranked and column.metric != _PAPERS_METRIC:
            continue
        record = records[column.entries[0].row]
        design = next((t for t in record.targets if t.name == column.target and t.groups), None)
        if design is None or column.group not in design.groups:
            continue
        members = design.groups[column.group]
        test = _papers_tests if paper_statistics else _calibrated_tests
        if tested := test(*_recorded(column, records), members):
            rows, table, margin_name, test_name = tested
            names = np.array(design.outputs, object)[members]
            for (a, b), numbers in zip(combinations(rows, 2), table.swapaxes(0, 1), strict=True):
                if (is_tested := np.isfinite(numbers[0])).any():
                    differences, margins, verdicts = numbers[:, is_tested]
                    yield BiomarkerComparison(
                        a=a,
                        b=b,
                        metric=column.metric,
                        k=column.k,
                        group=column.group,
                        biomarkers=names[is_tested].tolist(),
                        differences=differences,
                        margins=margins,
                        margin_name=margin_name,
                        verdicts=verdicts.astype(np.int8),
                        test=test_name,
                    )


def biomarker_evidence(
    whole: Evidence, tables: Sequence[BiomarkerScores], members: Sequence[int]
) -> dict[int, Evidence]:
    """Returns the evidence of each tested place in `members`. `whole` is that of their mean."""
    values = np.array([table.values for table in tables], float)
    by_position = [{row.position: row for row in table.evidence} for table in tables]
    by_place = {}
    for place, position in enumerate(members):
        by_row = [known[position] for known in by_position if position in known]
        if len(by_row) == len(tables):
            halves = [row.half_samples for row in by_row]
            by_place[place] = replace(
                whole,
                values=values[..., position].mean(axis=1),
                folds=None if whole.folds is None else values[..., position],
                replicates=np.array([row.replicates for row in by_row], float),
                half_samples=None if None in halves else np.array(halves),
                least_margin=by_row[0].least_margin,
                margins=None,
            )
    return by_place


def _recorded(
    column: Column, records: Mapping[str, ResultRecord]
) -> tuple[dict[str, EvidencedScore], dict[str, BiomarkerScores]]:
    """Returns each row's mean over the group's biomarkers, and each row's table of them."""
    scores, tables = {}, {}
    for row in [entry.row for entry in column.entries]:
        for score in records[row].scores:
            if (score.metric, score.k, score.group) == (column.metric, column.k, column.group):
                scores[row] = score
        for table in records[row].biomarker_scores:
            if (table.metric, table.k) == (column.metric, column.k):
                tables[row] = table
    return scores, tables


def _calibrated_tests(
    scores: Mapping[str, EvidencedScore], tables: Mapping[str, BiomarkerScores], members: list[int]
) -> _BiomarkerTests | None:
    rows = [row for row, table in tables.items() if table.evidence]
    if len(rows) < 2:
        return None
    whole, contrasts = evidence_of([scores[row] for row in rows]), pair_contrasts(len(rows))
    table = np.full((3, len(contrasts), len(members)), np.nan)
    by_place = biomarker_evidence(whole, [tables[row] for row in rows], members)
    for place, evidence in by_place.items():
        estimates = evidence.estimate(contrasts)
        verdicts = np.sign(estimates.values) * (estimates.p < LEVEL)
        table[..., place] = estimates.values, estimates.interval[1] - estimates.values, verdicts
    return rows, table, "its 95% interval", whole.test


def _papers_tests(
    scores: Mapping[str, EvidencedScore], tables: Mapping[str, BiomarkerScores], members: list[int]
) -> _BiomarkerTests | None:
    # Where k takes the whole pool all draws are one, and any difference would pass the test.
    if len(tables) < 2 or all(len(set(score.folds or ())) < 2 for score in scores.values()):
        return None
    ratio = next(iter(scores.values())).test_to_train
    values = [np.array(table.values, float)[:, members] for table in tables.values()]
    by_pair = [
        (mean_of_defined(d), d.std(axis=0, ddof=1), one_sided_verdicts(d, ratio))
        for d in (a - b for a, b in combinations(values, 2))
    ]
    test = "corrected resampled t-test" if ratio else "paired t-test over draws"
    name = f"one-sided {test}, as in the MARBLE paper"
    return list(tables), np.swapaxes(by_pair, 0, 1), "one standard deviation over the draws", name
