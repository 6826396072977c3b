"""Comparisons biomarker by biomarker."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from slidebench.report.board.model import BiomarkerComparison, Column
from slidebench.report.evidence import evidence_of
from slidebench.report.record import BiomarkerScores, EvidencedScore, ResultRecord
from slidebench.stats.metrics import Floats, mean_of_defined
from slidebench.stats.paired import LEVEL, Evidence, one_sided_verdicts, pair_contrasts
from slidebench.targets.metrics import BALANCED_ACCURACY

_PAPERS_METRIC = BALANCED_ACCURACY.name

_Tested = tuple[list[str], Floats, str, str]
"""The rows; [difference, margin, verdict][pairs of rows][biomarkers], with NaN for those that have
no test; what the margin is; and the test's name."""


def biomarker_comparisons(
    columns: Sequence[Column], records: Mapping[str, ResultRecord], paper_statistics: bool
) -> Iterator[BiomarkerComparison]:
    for column in (c for c in columns if c.ranked or c.metric == _PAPERS_METRIC):
        record = records[column.entries[0].row]
        design = next((t for t in record.targets if t.name == column.target and t.groups), None)
        if design is None or column.group not in design.groups:
            continue
        members = design.groups[column.group]
        test = _papers_tests if paper_statistics else _calibrated_tests
        if found := test(*_recorded(column, records), members):
            rows, table, margin_name, test_name = found
            names = np.array(design.outputs, object)[members]
            for (a, b), own in zip(combinations(rows, 2), table.swapaxes(0, 1), strict=True):
                if (is_tested := np.isfinite(own[0])).any():
                    differences, margins, verdicts = own[:, is_tested]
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


def _recorded(
    column: Column, records: Mapping[str, ResultRecord]
) -> tuple[dict[str, EvidencedScore], dict[str, BiomarkerScores]]:
    """By row: the mean over the group's biomarkers, and each biomarker's own scores."""
    scores, tables = {}, {}
    for row in (entry.row for entry in column.entries):
        for score in records[row].scores:
            if (score.metric, score.k, score.group) == (column.metric, column.k, column.group):
                scores[row] = score
        for table in records[row].biomarker_scores:
            if (table.metric, table.k) == (column.metric, column.k):
                tables[row] = table
    return scores, tables


def _calibrated_tests(
    scores: Mapping[str, EvidencedScore], tables: Mapping[str, BiomarkerScores], members: list[int]
) -> _Tested | None:
    rows = [row for row, table in tables.items() if table.evidence]
    if len(rows) < 2:
        return None
    whole, contrasts = evidence_of([scores[row] for row in rows]), pair_contrasts(len(rows))
    table = np.full((3, len(contrasts), len(members)), np.nan)
    own = biomarker_evidence(whole, [tables[row] for row in rows], members)
    for place, evidence in own.items():
        found = evidence.estimate(contrasts)
        verdicts = np.sign(found.values) * (found.p < LEVEL)
        table[..., place] = found.values, found.interval[1] - found.values, verdicts
    return rows, table, "its 95% interval", whole.test


def biomarker_evidence(
    whole: Evidence, tables: Sequence[BiomarkerScores], members: Sequence[int]
) -> dict[int, Evidence]:
    """By place in `members`, for those that have a test. `whole` is the evidence of their mean."""
    values = np.array([table.values for table in tables], float)
    by_position = [{each.position: each for each in table.evidence} for table in tables]
    found = {}
    for place, position in enumerate(members):
        own = [known[position] for known in by_position if position in known]
        if len(own) == len(tables):
            halves = [each.half_samples for each in own]
            found[place] = replace(
                whole,
                values=values[..., position].mean(axis=1),
                folds=None if whole.folds is None else values[..., position],
                replicates=np.array([each.replicates for each in own], float),
                half_samples=None if None in halves else np.array(halves),
                least_margin=own[0].least_margin,
                margins=None,
            )
    return found


def _papers_tests(
    scores: Mapping[str, EvidencedScore], tables: Mapping[str, BiomarkerScores], members: list[int]
) -> _Tested | None:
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
