"""What can be checked in a record without the patients' data."""

from collections.abc import Iterator

import numpy as np

from slidebench.report.board.tasks import score_key
from slidebench.report.evidence import interval_of
from slidebench.report.record import EvidencedScore, ResultRecord
from slidebench.stats.intervals import REPLICATES

_NAMES = ("task", "encoder", "protocol", "synthetic")
_ROUNDING = 2e-4
"""Replicates are stored to five digits."""


def gaps(record: ResultRecord) -> Iterator[str]:
    """What a leaderboard cannot be built without."""
    if "design" not in record.digests:
        yield "it has no digest of its design"
    if not any(score.ranked for score in record.scores):
        yield "it has no score to rank by"
    for name in sorted(set(record.metric_names) - record.metrics.keys()):
        yield f"it does not define its metric '{name}'"
    if len({score_key(score) for score in record.scores}) < len(record.scores):
        yield "a score is there twice"
    for score in record.scores:
        if any(getattr(score, name) != getattr(record, name) for name in _NAMES):
            yield f"{_named(score)} differs from the record in one of {', '.join(_NAMES)}"
        if not _has_evidence(score):
            yield f"{_named(score)} lacks its folds or replicates"
    panel = next((target for target in record.targets if target.groups), None)
    width = len(panel.outputs) if panel else 0
    groups = panel.groups.values() if panel else ()
    draws = {(score.metric, score.k): len(score.folds or [0]) for score in record.scores}
    if any(not 0 <= member < width for members in groups for member in members) or any(
        len(table.values) != draws.get((table.metric, table.k), len(table.values))
        or any(len(row) != width for row in table.values)
        or any(each.position >= width for each in table.evidence)
        for table in record.biomarker_scores
    ):
        yield "its biomarkers' scores do not fit its biomarkers and draws"


def _has_evidence(score: EvidencedScore) -> bool:
    replicates, ratio = score.replicates, score.test_to_train
    if score.folds is not None and len(score.folds) < 2:
        return False
    if replicates is not None and len(replicates) - replicates.count(None) < 2:
        return False
    is_corrected = score.interval == "corrected patient bootstrap"
    if is_corrected != (score.training_share is not None) or (is_corrected and not replicates):
        return False
    if score.interval != "patient bootstrap":
        return bool(score.folds) and ratio is not None and ratio > 0
    return ratio is None and len(replicates or ()) == REPLICATES


def contradictions(record: ResultRecord) -> Iterator[str]:
    metrics = record.metrics
    for score in record.scores:
        metric = metrics[score.metric]
        values, (least, most) = score.folds or [score.value], metric.bounds
        replicates = np.array(score.replicates, float) if score.replicates else None
        interval = interval_of(score, metric)
        slack = _ROUNDING * np.abs(interval).max() + 1e-12
        if min(values) < least - slack or max(values) > most + slack:
            yield f"{_named(score)} is out of range"
        elif not np.isclose(score.value, np.mean(values), rtol=1e-6):
            yield f"{_named(score)} is not the mean of its folds"
        elif not np.allclose((score.ci_low, score.ci_high), interval, rtol=0, atol=slack):
            yield f"the interval of {_named(score)} does not follow from its evidence"
        elif replicates is not None and not (
            abs(score.value - np.nanmean(replicates)) <= 4 * np.nanstd(replicates) + slack
        ):
            yield f"{_named(score)} lies far from its replicates"


def _named(score: EvidencedScore) -> str:
    return f"{score.metric} of '{score.target}'"
