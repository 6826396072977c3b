"""From recorded scores to the evidence that intervals and tests are computed from."""

from collections.abc import Sequence

import numpy as np

from slidebench.report.record import EvidencedScore
from slidebench.stats.intervals import score_interval
from slidebench.stats.metrics import Floats
from slidebench.stats.paired import Evidence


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
        half_samples=_table([score.half_samples for score in scores]),
        draw_overlap=max(overlaps, default=None),
        training_shares=np.array(shares) if is_paired and None not in shares else None,
        dof=min(dofs, default=None),
        is_paired=is_paired,
    )


def interval_of(score: EvidencedScore) -> tuple[float, float]:
    evidence, error = evidence_of([score]), None
    if evidence.has_training_luck and (score.training_share is not None or not score.test_to_train):
        found = evidence.spread(np.ones((1, 1)))
        error = float(found.errors[0]), float(found.freedom[0])
    replicates = None if evidence.replicates is None else evidence.replicates[0]
    values = score.folds or [score.value]
    low, high = score_interval(
        score.metric, values, score.test_to_train, replicates, score.n, score.least_margin, error
    )
    if score.tail_margin:
        high = max(high, score.value + score.tail_margin)
    return low, high


def _table(rows: Sequence[Sequence[float | None] | None]) -> Floats | None:
    """As wide as the shortest row, and None if a row is missing."""
    whole = [row for row in rows if row]
    if len(whole) < len(rows):
        return None
    width = min(map(len, whole))
    return np.array([row[:width] for row in whole], float)
