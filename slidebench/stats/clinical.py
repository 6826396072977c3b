"""This module adjusts a score for clinical covariates, and compares it with a marker."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit, ndtri, stdtr, stdtrit

from slidebench.stats.cox import PartialLikelihood, RiskSets
from slidebench.stats.metrics import Floats, Labels, auroc, c_index
from slidebench.stats.survival import widened_error
from slidebench.targets.kinds import TargetKind

_STEPS, _HALVINGS = 25, 20
_TOLERANCE = 1e-6
# Beyond this standard error of a log ratio, the interval spans hundreds of orders of magnitude.
_WIDEST_ERROR = 100


class NotEstimable(Exception):
    """The message says why an analysis has no figures, and may be published."""


class Separated(NotEstimable):
    """The likelihood has no maximum: it keeps rising along this column, above all."""

    def __init__(self, column: int) -> None:
        super().__init__("a term separates the outcomes, so its ratio is not finite")
        self.column = column


@dataclass(frozen=True)
class Effect:
    """An effect is an odds or hazard ratio for one unit of a column."""

    ratio: float
    ci_low: float
    ci_high: float
    p: float


def effects(
    kind: TargetKind, columns: Floats, outcomes: Floats, overlap: float = 0, dof: float = np.inf
) -> list[Effect]:
    """Fits an unpenalised logistic regression to [patients] of 0 and 1, or a Cox regression to
    [patients, 2] of times and events, and returns each column's effect with its Wald interval.

    `overlap` describes the first column, as in `widened_error`. With few patients
    Wald's errors are too small, the more so the more terms there are, which `dof` allows for.
    """
    count, columns = columns.shape[1], columns - columns.mean(axis=0)
    if np.linalg.matrix_rank(columns, rtol=1e-6) < count:
        raise NotEstimable("a term is constant, or follows from the others")
    sets = RiskSets(outcomes) if kind.has_times else None
    if sets is None:
        columns = np.column_stack([columns, np.ones(len(columns))])

    def at(point: Floats) -> tuple[float, Floats, Floats]:
        """Returns the log likelihood, its gradient and the information."""
        linear = columns @ point
        if sets:
            cox = PartialLikelihood(sets, linear)
            return cox.value, cox.gradient @ columns, columns.T @ cox.information_times(columns)
        value, probabilities = log_expit(linear * (2 * outcomes - 1)).sum(), expit(linear)
        information = (columns.T * probabilities * expit(-linear)) @ columns
        return value, (outcomes - probabilities) @ columns, information

    point = np.zeros(columns.shape[1])
    value, gradient, information = at(point)
    for _ in range(_STEPS):
        variances, axes = np.linalg.eigh(information)
        covariance = (axes / variances.clip(1e-12)) @ axes.T
        step, standard_errors = covariance @ gradient, np.sqrt(covariance.diagonal()[:count])
        if standard_errors.max() > _WIDEST_ERROR:
            break
        if np.abs(step).max() < _TOLERANCE:
            logarithms = (point + step)[:count]
            widened = widened_error(logarithms[0], standard_errors[0], overlap)
            added = widened**2 - standard_errors[0] ** 2
            # A term that is correlated with the first takes on part of its error.
            slopes = covariance[0, :count] / covariance[0, 0]
            totals = np.sqrt((standard_errors**2 + added * slopes**2) * (1 + (count - 1) / dof))
            return [_effect(*pair, dof) for pair in zip(logarithms, totals, strict=True)]
        for length in 0.5 ** np.arange(_HALVINGS):
            trial = at(point + length * step)
            if trial[0] >= value - 1e-9:
                break
        point, (value, gradient, information) = point + length * step, trial
    raise Separated(int(standard_errors.argmax()))


def with_error_of_sd(effect: Effect, values: Floats) -> Effect:
    """Widens the interval of a ratio per SD, since the SD of `values` is an estimate too. That
    error is in proportion to each end, so it moves neither across 1, and p stays."""
    squares = (values - values.mean()) ** 2
    share = ndtri(0.975) * squares.std() / squares.mean() / (2 * np.sqrt(len(values)))
    middle, ends = np.log(effect.ratio), np.log([effect.ci_low, effect.ci_high])
    low, high = np.exp(middle + [-1, 1] * np.hypot(ends - middle, share * ends)).tolist()
    return replace(effect, ci_low=low, ci_high=high)


def percentile_ranks(values: Floats) -> Floats:
    """Ranks from -0.5 to 0.5, so that a change of sign reverses them. Ties share a mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - counts / 2 - len(values) / 2)[places] / len(values))


def concordance(kind: TargetKind, outcomes: Floats, values: Floats) -> float:
    """Returns the AUROC for [patients] of 0 and 1, or the C-index for times and events."""
    weights = np.ones((1, len(values)))
    if kind.has_times:
        return float(c_index(outcomes, values[:, None], weights)[0])
    return float(auroc(outcomes.astype(np.intp), np.column_stack([-values, values]), weights)[0])


def direction(kind: TargetKind, outcomes: Floats, marker: Floats) -> float:
    """Returns 1 if high values go with the positive class or event, -1 if low, NaN if unknown."""
    return float(np.sign(concordance(kind, outcomes, marker) - 0.5) or 1)


def influences(kind: TargetKind, outcomes: Floats, values: Floats) -> Floats:
    """Returns how far each patient moves the concordance. Their norm is its standard error
    (DeLong's, for an AUROC), and the norm of a difference of two is the paired standard error."""
    if not kind.has_times:
        outcomes = np.column_stack([1 - outcomes, outcomes])
    is_event, everyone = outcomes[:, 1] == 1, np.ones(len(values), bool)
    # An event precedes a censoring at the same time.
    times = 2 * np.unique(outcomes[:, 0], return_inverse=True)[1] + ~is_event
    ranks = np.unique(values, return_inverse=True)[1]
    later = len(times) - np.searchsorted(np.sort(times), times, "right")
    pairs = is_event * later + np.searchsorted(np.sort(times[is_event]), times)
    net_wins = is_event * _net_lead(times, ranks, everyone)
    net_wins += _net_lead(times.max() - times, ranks.max() - ranks, is_event)
    return np.asarray((net_wins - pairs * net_wins.sum() / pairs.sum()) / pairs.sum())


def _effect(logarithm: float, standard_error: float, dof: float) -> Effect:
    margin = stdtrit(dof, 0.975) * standard_error
    ratio, low, high = np.exp(logarithm + margin * np.array([0, -1, 1])).tolist()
    return Effect(ratio, low, high, float(2 * stdtr(dof, -abs(logarithm) / standard_error)))


def _net_lead(times: Labels, ranks: Labels, is_counted: NDArray[np.bool_]) -> Labels:
    """For each patient, counts the later ones who rank lower, less those who rank higher."""
    lead, span = np.zeros_like(ranks), times.max() + 1
    # Two ranks first differ at one bit, so each pair is met once.
    for bit in range(int(ranks.max()).bit_length()):
        buckets = ranks >> bit
        places, other = np.sort((buckets * span + times)[is_counted]), (buckets ^ 1) * span
        later = np.searchsorted(places, other + span) - np.searchsorted(places, other + times + 1)
        lead += np.where(buckets % 2, later, -later)
    return lead
