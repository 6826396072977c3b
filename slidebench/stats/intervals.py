"""This module computes a score's 95% interval."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from slidebench.stats.metrics import Floats
from slidebench.targets.metrics import Metric, MetricDefinition

REPLICATES = 1000
FOLD_REPLICATES = 400
"""Cross-validation needs only their variance, and a task may have hundreds of targets."""
_AT_ONCE = 100
_MOST_LOG_STRETCH = 5


def interval_around(
    metric: MetricDefinition,
    value: float,
    standard_error: float,
    dof: float,
    units: int,
    margin: float | None,
) -> tuple[float, float]:
    """Returns the interval for a score's whole standard error, with no arm below `margin`."""
    least, most = metric.bounds
    if np.isinf(most - least):
        gap = abs(value - (least if np.isinf(most) else most))
        standard_error = min(standard_error, _MOST_LOG_STRETCH * gap / stdtrit(dof, 0.975))
    if standard_error < 1e-12 and np.isfinite(most - least):
        ends = _of_equal_folds(value, least, most, units)
    else:
        ends = _bounded(value, standard_error, least, most, units, dof)
    return _with_margin(metric, value, float(min(*ends, value)), float(max(*ends, value)), margin)


def score_interval(
    metric: MetricDefinition,
    values: Sequence[float],
    test_to_train: float | None,
    replicates: Floats | None,
    units: int,
    margin: float | None = None,
) -> tuple[float, float]:
    """Returns the interval of the mean of `values`, as records of versions 1 and 2 have it."""
    mean, (least, most) = float(np.mean(values)), metric.bounds
    if test_to_train:
        low, high = corrected_interval(values, test_to_train)
        if np.ptp(values) < 1e-12 and np.isfinite(most - least):
            low, high = _of_equal_folds(values[0], least, most, units)
    else:
        assert replicates is not None
        # Near a bound, as with an AUROC of 0.95, percentiles alone are too narrow on the far side.
        ends = _bounded(mean, float(np.nanstd(replicates)), least, most, units)
        low, high = bootstrap_interval(values, replicates, ends)
    return _with_margin(metric, mean, low, high, margin)


def bootstrap_interval(
    draws: Sequence[float], replicates: Floats, including: Sequence[float] = ()
) -> tuple[float, float]:
    """Returns percentiles over patients, with the error over draws added in quadrature."""
    ends = [*np.percentile(replicates[np.isfinite(replicates)], [2.5, 97.5]), *including]
    low, high = min(ends), max(ends)
    if len(draws) > 1:
        mean = np.mean(draws)
        margin = corrected_interval(draws, 0)[1] - mean
        low, high = mean - np.hypot(mean - low, margin), mean + np.hypot(high - mean, margin)
    return float(low), float(high)


def corrected_interval(fold_scores: Sequence[float], test_to_train: float) -> tuple[float, float]:
    folds, mean = len(fold_scores), float(np.mean(fold_scores))
    standard_error = np.sqrt(fold_factor(folds, test_to_train) * np.var(fold_scores, ddof=1))
    margin = float(stdtrit(folds - 1, 0.975) * standard_error)
    return mean - margin, mean + margin


def fold_factor(folds: int, test_to_train: float | None) -> float:
    """Returns the variance of the mean, as a multiple of the folds' or the draws'.

    Nadeau and Bengio (2003): folds share training data, which adds test size / training size.
    Repeats bring no new patients, so no more folds count than test each patient once.
    """
    ratio = test_to_train or 0
    return max(1 / folds, ratio / (1 + ratio)) + ratio


def patient_resamples(patients: int, seed: int | NDArray[np.uint32]) -> Iterator[Floats]:
    """Yields how often each patient is drawn, [replicates, patients], a few rows at a time."""
    # NumPy keeps this generator's stream fixed, so results of different years can be paired.
    generator = np.random.RandomState(seed)
    for _ in range(REPLICATES // _AT_ONCE):
        draws = generator.randint(patients, size=(_AT_ONCE, patients), dtype=np.int64)
        yield np.array([np.bincount(row, minlength=patients) for row in draws], np.float64)


def tail_margin(labels: Floats) -> float | None:
    """Returns how far labels beyond all that were drawn could raise the mean squared error.

    It grows with the step from the √n-th largest squared deviation to the largest, which is under
    3 for most normal samples. The constants were chosen on simulated log-normal labels.
    """
    squares, count = np.sort((labels - np.median(labels)) ** 2)[::-1], len(labels)
    # A target that is mostly one value has nothing but zeros so far down.
    step = squares[0] / squares[min(int(np.sqrt(count)), int(np.count_nonzero(squares)) // 2)]
    return float(squares[0] * min(60 * (step - 3) / count**1.5, 1)) if step > 3 else None


def error_dof(metric: Metric, errors: Floats, is_cross_validated: bool) -> float:
    """Returns how many patients in effect carry a regression's error, less a few that were chosen
    by simulation. The R² of a small fold loses most, since it divides by a long tail too."""
    squares = (errors / (np.abs(errors).max() or 1)) ** 2
    carriers = squares.sum() ** 2 / (squares @ squares) if squares.any() else len(errors)
    lost = metric.lost_dof[1 if is_cross_validated else 0]
    return max(float(carriers) - lost, 1)


def _with_margin(
    metric: MetricDefinition, value: float, low: float, high: float, margin: float | None
) -> tuple[float, float]:
    if margin and high - low > 1e-9:  # A constant prediction scores the same on any patients.
        low, high = min(low, value - margin), max(high, value + margin)
    least, most = metric.bounds
    return max(low, least), min(high, most)


def _bounded(
    value: float, error: float, least: float, most: float, units: int, dof: float | None = None
) -> list[float]:
    """Returns Wilson's interval between two bounds, a log-scale one beside one, else Student's."""
    t, span = stdtrit(dof or max(units - 1, 1), 0.975), most - least
    if np.isinf(least) and np.isinf(most):
        return [value - t * error, value + t * error]
    if np.isinf(span):
        bound = least if np.isinf(most) else most
        stretch = np.exp(min(t * error / abs(value - bound), 10)) if value != bound else 1
        return [bound + (value - bound) * factor for factor in (stretch, 1 / stretch)]
    share = (value - least) / span
    spread = share * (1 - share)
    # A perfect score does not vary under resampling, but is no more certain than its units allow.
    pull = t**2 * ((error / span) ** 2 / spread if spread > 1e-9 else 1 / units)
    arm = np.sqrt(pull * max(spread, 0) + pull**2 / 4)
    return [least + span * (share + pull / 2 + step) / (1 + pull) for step in (-arm, arm)]


def _of_equal_folds(value: float, least: float, most: float, units: int) -> list[float]:
    """Small folds may agree exactly, which does not make the score certain."""
    if abs(value - (least + most) / 2) < 1e-12:
        return [value, value]  # What a constant prediction scores, on any patients.
    error = np.sqrt(max((value - least) * (most - value), 0) / units)
    low, high = _bounded(value, error, least, most, units)
    return [min(float(low), value), max(float(high), value)]
