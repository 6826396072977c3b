"""From recorded scores to the evidence that intervals and tests are computed from."""

from collections.abc import Sequence

import numpy as np

from slidebench.results.record import EvidencedScore
from slidebench.stats.intervals import interval_around, score_interval
from slidebench.stats.metrics import Floats
from slidebench.stats.paired import Evidence
from slidebench.targets.metrics import MetricDefinition


def evidence_of(scores: Sequence[EvidencedScore]) -> Evidence:
    """The scores are several encoders' on one design. Records of versions 1 and 2 hold less, and
    the evidence is then what all of them have."""
    first, shares = scores[0], [score.training_share for score in scores]
    is_paired = len({score.resamples for score in scores}) == 1
    overlaps = [score.draw_overlap for score in scores if score.draw_overlap is not None]
    dofs = [score.dof for score in scores if score.dof]
    return Evidence(
        values=np.array([score.value for score in scores]),
        units=first.n,
        folds=np.array([score.folds for score in scores]) if first.folds else None,
        test_to_train=first.test_to_train,
        replicates=_table([score.replicates for score in scores]),
        margins=np.array([max(s.value - s.ci_low, s.ci_high - s.value) for s in scores]),
        # It follows from the labels, so what one record states holds for all.
        least_margin=max(score.least_margin or 0 for score in scores),
        half_samples=_half_samples(scores),
        draw_overlap=max(overlaps, default=None),
        training_shares=np.array(shares) if is_paired and None not in shares else None,
        dof=min(dofs, default=None),
        is_paired=is_paired,
    )


def interval_of(score: EvidencedScore, metric: MetricDefinition) -> tuple[float, float]:
    evidence, margin = evidence_of([score]), score.least_margin
    if score.patients is None:  # Versions 1 and 2.
        replicates = None if evidence.replicates is None else evidence.replicates[0]
        values = score.folds or [score.value]
        return score_interval(metric, values, score.test_to_train, replicates, score.n, margin)
    found = evidence.spread(np.ones((1, 1)))
    error, dof = float(found.errors[0]), float(found.dof[0])
    low, high = interval_around(metric, score.value, error, dof, score.n, margin)
    return low, max(high, score.value + (score.tail_margin or 0))


def _half_samples(scores: Sequence[EvidencedScore]) -> Floats | None:
    """A score that has none gets a row of NaN, so that the others keep theirs."""
    width = max(len(score.half_samples or ()) for score in scores)
    return _table([score.half_samples or [None] * width for score in scores])


def _table(rows: Sequence[Sequence[float | None] | None]) -> Floats | None:
    """As wide as the shortest row, and None if a row is missing."""
    whole = [row for row in rows if row]
    if len(whole) < len(rows):
        return None
    width = min(map(len, whole))
    return np.array([row[:width] for row in whole], float)
