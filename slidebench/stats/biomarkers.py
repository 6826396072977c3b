"""This module scores a panel at once. Labels are [units, biomarkers], each 0, 1 or unknown."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.plugin.interface import UNKNOWN
from slidebench.targets.metrics import AUROC, BALANCED_ACCURACY, WITHIN_STRATUM, Metric

Calls = NDArray[np.integer[Any]]
Scores = NDArray[np.floating[Any]]


def youden_thresholds(labels: Calls, scores: Scores) -> Scores:
    """Returns the thresholds at which calling `score >= threshold` positive maximises sensitivity +
    specificity. Each lies midway between two scores."""
    scores = np.where(labels == UNKNOWN, -np.inf, scores.astype(np.float64))
    order = np.argsort(-scores, axis=0)
    ranked, truth = np.take_along_axis(scores, order, 0), np.take_along_axis(labels, order, 0)
    hits, false_alarms = np.cumsum(truth == 1, axis=0), np.cumsum(truth == 0, axis=0)
    youden = hits * false_alarms[-1] - false_alarms * hits[-1]  # Scaled to whole numbers.
    below = np.vstack([ranked[1:], np.full(ranked.shape[1], -np.inf)])
    best = np.where(below < ranked, youden, np.iinfo(youden.dtype).min).argmax(axis=0)[None]
    return np.asarray(np.take_along_axis((ranked + below) / 2, best, 0)[0])


@dataclass(frozen=True)
class PerBiomarker:
    metric: Metric
    by_fit: Scores
    """The shape is [fits, biomarkers]."""
    resampled: Scores
    """This mean over the fits is [resamples, biomarkers], and NaN where a class is not drawn."""


def score_biomarkers(
    labels: Calls, scores: Scores, thresholds: Scores, weights: Scores, strata: Calls | None
) -> Iterator[PerBiomarker]:
    """Yields each metric. `scores` is [fits, units, biomarkers], `weights` [resamples, units]."""
    draws = np.ascontiguousarray(weights.T, np.float32)
    called = scores >= thresholds[:, None, :]
    recalls, resampled = [], []
    with np.errstate(invalid="ignore"):
        for members, right in ((labels == 1, called), (labels == 0, ~called)):
            correct = right & members
            recalls.append(correct.sum(1) / members.sum(0))
            drawn = members.T.astype(np.float32) @ draws
            resampled.append(correct.mean(0, dtype=np.float32).T @ draws / drawn)
    yield PerBiomarker(BALANCED_ACCURACY, np.mean(recalls, axis=0), np.mean(resampled, axis=0).T)
    for metric, groups in ((AUROC, np.zeros(len(labels), np.intp)), (WITHIN_STRATUM, strata)):
        if groups is not None:
            columns = range(labels.shape[1])
            pairs = [_ranked_pairs(labels[:, c], scores[..., c], groups, draws) for c in columns]
            yield PerBiomarker(metric, *(np.array(part).T for part in zip(*pairs, strict=True)))


def _ranked_pairs(
    labels: Calls, scores: Scores, groups: Calls, draws: Scores
) -> tuple[Scores, Scores]:
    """Returns what `metrics.auroc` does, over ten times as fast on a panel: positives are few, so a
    table of every pair is small, and all resamples of all fits are one product."""
    positives = np.flatnonzero(labels == 1)
    is_pair = (labels == 0) & (groups[positives, None] == groups)
    wins = np.zeros(is_pair.shape, np.float32)
    by_fit = []
    for fit in np.ascontiguousarray(scores):
        won = (np.sign(fit[positives, None] - fit) + 1) * is_pair
        by_fit.append(won.sum(dtype=np.float64) / 2)
        wins += won
    # Positives of one group share their negatives.
    _, first, group_of = np.unique(groups[positives], return_index=True, return_inverse=True)
    drawn = draws[positives]
    pairs = ((is_pair[first].astype(np.float32) @ draws)[group_of] * drawn).sum(0)
    with np.errstate(invalid="ignore"):
        resampled = (wins @ draws * drawn).sum(0) / (2 * len(scores) * pairs)
        return np.array(by_fit) / is_pair.sum(), resampled
