"""This module turns recorded scores into the evidence behind their intervals and tests."""

from collections.abc import Sequence
from math import sqrt

import numpy as np

from slidebench.results.record import FEWEST_DESCRIBED, EvidencedScore
from slidebench.stats.intervals import interval_around, score_interval
from slidebench.stats.metrics import Floats
from slidebench.stats.paired import Evidence
from slidebench.targets.metrics import Metric, MetricDefinition


def evidence_of(scores: Sequence[EvidencedScore]) -> Evidence:
    """Joins several encoders' scores on one design. Records of versions 1 and 2 hold less, and the
    evidence is then what all of them have."""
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
        seeds=len(first.by_seed) if first.by_seed else 1,
    )


def interval_of(score: EvidencedScore, metric: MetricDefinition) -> tuple[float, float]:
    evidence, margin = evidence_of([score]), score.least_margin
    if score.patients is None:  # Versions 1 and 2.
        replicates = None if evidence.replicates is None else evidence.replicates[0]
        values = score.folds or [score.value]
        return score_interval(metric, values, score.test_to_train, replicates, score.n, margin)
    estimates = evidence.spread(np.ones((1, 1)))
    standard_error, dof = float(estimates.standard_errors[0]), float(estimates.dof[0])
    low, high = interval_around(metric, score.value, standard_error, dof, score.n, margin)
    return low, max(high, score.value + (score.tail_margin or 0))


def least_margin(
    metric: Metric, class_sizes: Sequence[int], value: float | None = None
) -> float | None:
    """Returns how far a score could move with the patients whom a small class fails to show.

    Folds and resamples vary only as the tested patients do. With m of a class, a share of up to
    1 - 0.025^(1/m) of it (the exact bound for none in m) may be of a kind that was not drawn, such
    as a hard one. The class carries 1 / classes of the score.
    """
    sizes = [size for size in class_sizes if size]
    if not metric.weighs_classes_alike or not sizes:
        return None
    classes = max(len(sizes), 2)
    if metric.scores_positives and len(class_sizes) == len(sizes) == 2:
        # A count of nearly all patients would publish that of the few negatives.
        sizes, classes = [min(sizes[1], max(sum(sizes) - FEWEST_DESCRIBED, 1))], 1
    # One or two patients hardly vary under resampling, yet two encoders may differ on all of them.
    # Three and four count alike, so that the margin does not publish their number.
    fewest = min(sizes) if min(sizes) >= FEWEST_DESCRIBED else 3
    share = 1 - 0.025 ** (1 / fewest) if min(sizes) > 2 else 1.5
    margin = float(share) / classes
    if metric.shift_variance and value is not None:
        # A shift changes little where the model makes few errors.
        least, most = metric.bounds
        error = 2 * abs(value - (least if metric.lower_is_better else most)) / (most - least)
        margin = max(margin, sqrt(min(error, metric.shift_variance) / fewest) * min(2 / classes, 1))
    return min(margin, 1)


def _half_samples(scores: Sequence[EvidencedScore]) -> Floats | None:
    """A score that has none gets a row of NaN, so that the others keep theirs."""
    width = max(len(score.half_samples or ()) for score in scores)
    return _table([score.half_samples or [None] * width for score in scores])


def _table(rows: Sequence[Sequence[float | None] | None]) -> Floats | None:
    """Returns the rows cut to the shortest one's length, or None if a row is missing."""
    whole = [row for row in rows if row]
    if len(whole) < len(rows):
        return None
    width = min(map(len, whole))
    return np.array([row[:width] for row in whole], float)
