"""This module has survival curves, the log-rank test, and the split at the median score."""

from math import hypot, pi, sqrt
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri, stdtr

from slidebench.stats.cox import PartialLikelihood, RiskSets
from slidebench.stats.metrics import Floats, pearson

_MEDIAN_SPLIT_SHARE = 2 / pi
"""A split at the median keeps this share of a normal score's variance."""
Mask = NDArray[np.bool_]


def widened_error(effect: float, error: float, overlap: float, share: float = 1) -> float:
    """Returns the standard error of `effect`, given the `error` that independent scores would have.

    In cross-validation, patient A's outcome shapes B's score and B's outcome shapes A's, so a
    chance likeness between them counts twice. The usual standard errors count it once.
    `overlap` is the correlation between what the models were trained on and the outcome that is
    analysed: 1 for the target itself, and 0 where no tested patient trained a model. `share` is
    how much of the score's variance the statistic uses. An `effect` of 0 is chance.
    """
    # Where there is nothing to learn, a fold's chance trend is the reverse of its training folds'.
    # An effect that goes against the training can be all of that making, so it counts as error.
    contrary = effect * overlap**2 if effect * overlap < 0 else 0
    return hypot(error * sqrt(1 + share * overlap**2), contrary)


def patient_scores(
    patients: ArrayLike, folds: ArrayLike, scores: ArrayLike
) -> tuple[NDArray[Any], Floats]:
    """Returns the sorted patients and one score for each, given a row for each prediction.

    A patient's slides are averaged. Fold models share no scale, so each fold is centred on its
    median and divided by its standard deviation. A patient's folds are then averaged.
    """
    names, owners = np.unique(patients, return_inverse=True)
    values, totals, counts = np.asarray(scores, float), np.zeros(len(names)), np.zeros(len(names))
    fold_of = np.unique(folds, return_inverse=True)[1]
    for rows in np.split(fold_of.argsort(kind="stable"), np.bincount(fold_of).cumsum()[:-1]):
        tested, first, owner = np.unique(owners[rows], return_index=True, return_inverse=True)
        # As offsets from a patient's first slide, so that equal scores stay exactly equal.
        base = values[rows][first]
        own = base + np.bincount(owner, values[rows] - base[owner]) / np.bincount(owner)
        totals[tested] += (own - np.median(own)) / (own.std() or 1)
        counts[tested] += 1
    return names, totals / counts


def above_median(scores: Floats) -> Mask:
    """Scores at the median count as low, unless that would leave none high."""
    median = np.median(scores)
    return np.asarray(scores > median if scores.max() > median else scores > scores.min())


def kaplan_meier(times: ArrayLike, events: ArrayLike) -> tuple[Floats, Floats]:
    """Returns each distinct time, of an event or a censoring, and the share that outlives it."""
    steps = np.unique(np.asarray(times, float))
    at_risk, failed = _life_table(np.asarray(times, float), np.asarray(events) == 1, steps)
    return steps, np.cumprod(1 - failed / at_risk, dtype=np.float64)


def kaplan_meier_band(times: Floats, events: Floats) -> tuple[Floats, Floats]:
    """Returns the pointwise 95% interval at each step of `kaplan_meier`. Greenwood's variance is
    taken on the log-log scale, which keeps the interval between 0 and 1."""
    steps, surviving = kaplan_meier(times, events)
    at_risk, failed = _life_table(times, events == 1, steps)
    with np.errstate(divide="ignore", invalid="ignore"):
        error = np.sqrt(np.cumsum(failed / (at_risk * (at_risk - failed)))) / -np.log(surviving)
    # Before the first event, and once nobody is left, the interval is the curve itself.
    factor = np.exp(ndtri(0.975) * np.nan_to_num(error))
    return surviving**factor, surviving ** (1 / factor)


def median_survival(times: Floats, events: Floats) -> float | None:
    """Returns the time when the curve first reaches one half, or None if it never does."""
    steps, surviving = kaplan_meier(times, events)
    reached = steps[surviving <= 0.5 + 1e-12]
    return float(reached[0]) if len(reached) else None


def smoothed_median(times: Floats, events: Floats, count: int) -> float | None:
    """Returns the mean of the `count` event times around the median, which is itself one patient's
    time. It is None if the median is not reached, or has too few events on either side."""
    if (median := median_survival(times, events)) is None:
        return None
    failures = np.sort(times[events == 1])
    start = int(np.median(np.flatnonzero(failures == median))) - count // 2
    if start < 0 or start + count > len(failures):
        return None
    return float(failures[start : start + count].mean())


def log_rank(
    times: Floats, events: Floats, is_high: Mask, overlap: float = 0, dof: float = np.inf
) -> float | None:
    """Returns the two-sided p, or None if no event happens while both groups are at risk. `overlap`
    is as in `widened_error`, and the statistic is read against t on `dof`."""
    is_event = events == 1
    steps = np.unique(times[is_event])
    at_risk, failed = _life_table(times, is_event, steps)
    high_at_risk, high_failed = _life_table(times[is_high], is_event[is_high], steps)
    share = high_at_risk / at_risk
    variance = (failed * share * (1 - share) * (at_risk - failed) / (at_risk - 1).clip(1)).sum()
    excess = (high_failed - failed * share).sum()
    if not variance:
        return None
    standard_error = widened_error(excess, np.sqrt(variance), overlap, _MEDIAN_SPLIT_SHARE)
    return float(2 * stdtr(dof, -abs(excess) / standard_error))


def correlation_with_hazard(values: Floats, follow_up: Floats) -> float:
    """Returns the correlation of `values` with each patient's events less those expected by then
    (the martingale residual), or 0 where either does not vary."""
    if not len(values) or not follow_up[:, 1].any():
        return 0
    residuals = PartialLikelihood(RiskSets(follow_up), np.zeros(len(values))).gradient
    return float(np.nan_to_num(pearson(values, residuals[:, None], np.ones((1, len(values))))[0]))


def _life_table(
    times: Floats, is_event: Mask, steps: Floats
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Counts those who are at risk at each step, and those who have their event then."""
    failures = np.sort(times[is_event])
    failed = np.searchsorted(failures, steps, "right") - np.searchsorted(failures, steps)
    return len(times) - np.searchsorted(np.sort(times), steps), failed
