"""Unpenalised logistic and Cox regression on a few terms, with Wald intervals."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, log_expit, ndtri, stdtr, stdtrit

from slidebench.stats.cox import PartialLikelihood, RiskSets
from slidebench.stats.metrics import Floats
from slidebench.stats.overlap import widened_error
from slidebench.targets.kinds import TargetKind

_STEPS, _HALVINGS = 25, 20
_TOLERANCE = 1e-6
# Of a logarithm. Beyond it the interval spans hundreds of orders of magnitude.
_WIDEST_ERROR = 100


class NotEstimable(Exception):
    """Why an analysis has no figures. It may be published."""


class Separated(NotEstimable):
    """The likelihood has no maximum: it keeps rising along this column, above all."""

    def __init__(self, column: int) -> None:
        super().__init__("a term separates the outcomes, so its ratio is not finite")
        self.column = column


@dataclass(frozen=True)
class Effect:
    """An odds or hazard ratio for one unit of a column."""

    ratio: float
    ci_low: float
    ci_high: float
    p: float


def effects(
    kind: TargetKind,
    columns: Floats,
    outcomes: Floats,
    overlap: float = 0,
    share: float = 1,
    dof: float = np.inf,
) -> list[Effect]:
    """Logistic for [patients] of 0 and 1. Cox for [patients, 2] of times and events.

    `overlap` and `share` describe the first column, as in `widened_error`. With few patients
    Wald's errors are too small, the more so the more terms there are, which `dof` allows for.
    """
    count, columns = columns.shape[1], columns - columns.mean(axis=0)
    if np.linalg.matrix_rank(columns, rtol=1e-6) < count:
        raise NotEstimable("a term is constant, or follows from the others")
    sets = RiskSets(outcomes) if kind.has_times else None
    if sets is None:
        columns = np.column_stack([columns, np.ones(len(columns))])

    def at(point: Floats) -> tuple[float, Floats, Floats]:
        """The log likelihood, its gradient and the information."""
        linear = columns @ point
        if sets:
            cox = PartialLikelihood(sets, linear)
            return cox.value, cox.gradient @ columns, columns.T @ cox.information_times(columns)
        value, chances = log_expit(linear * (2 * outcomes - 1)).sum(), expit(linear)
        information = (columns.T * chances * expit(-linear)) @ columns
        return value, (outcomes - chances) @ columns, information

    point = np.zeros(columns.shape[1])
    value, gradient, information = at(point)
    for _ in range(_STEPS):
        variances, axes = np.linalg.eigh(information)
        covariance = (axes / variances.clip(1e-12)) @ axes.T
        step, errors = covariance @ gradient, np.sqrt(covariance.diagonal()[:count])
        if errors.max() > _WIDEST_ERROR:
            break
        if np.abs(step).max() < _TOLERANCE:
            logarithms = (point + step)[:count]
            added = widened_error(logarithms[0], errors[0], overlap, share) ** 2 - errors[0] ** 2
            # A term that is correlated with the first takes on part of its error.
            slopes = covariance[0, :count] / covariance[0, 0]
            errors = np.sqrt((errors**2 + added * slopes**2) * (1 + (count - 1) / dof))
            return [_effect(*pair, dof) for pair in zip(logarithms, errors, strict=True)]
        for share in 0.5 ** np.arange(_HALVINGS):
            trial = at(point + share * step)
            if trial[0] >= value - 1e-9:
                break
        point, (value, gradient, information) = point + share * step, trial
    raise Separated(int(errors.argmax()))


def with_error_of_sd(effect: Effect, values: Floats) -> Effect:
    """Widens the interval of a ratio per SD, since the SD of `values` is an estimate too. That
    error is in proportion to each end, so it moves neither across 1, and p stays."""
    squares = (values - values.mean()) ** 2
    share = ndtri(0.975) * squares.std() / squares.mean() / (2 * np.sqrt(len(values)))
    middle, ends = np.log(effect.ratio), np.log([effect.ci_low, effect.ci_high])
    low, high = np.exp(middle + [-1, 1] * np.hypot(ends - middle, share * ends)).tolist()
    return replace(effect, ci_low=low, ci_high=high)


def _effect(logarithm: float, error: float, dof: float) -> Effect:
    margin = stdtrit(dof, 0.975) * error
    ratio, low, high = np.exp(logarithm + margin * np.array([0, -1, 1])).tolist()
    return Effect(ratio, low, high, float(2 * stdtr(dof, -abs(logarithm) / error)))
