"""A ridge-penalised Cox model on standardised embeddings."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, cg

from slidebench import Predictor, TrainingData
from slidebench.toolkit import PartialLikelihood, RiskSets
from slidebench_plugins.protocols.penalised import Floats, Spectrum, fitted_rows, untuned_penalty

PATH = np.logspace(3, -3, 13)
"""Multiples of the untuned penalty."""
# In log likelihood. A smaller dip may come before a signal that lies along the minor axes.
_CLEAR_DROP = 10
_TOLERANCE, _TUNING_TOLERANCE = 1e-10, 1e-1
_NEWTON_STEPS, _HALVINGS = 100, 30


class _Solver:
    """Newton steps by conjugate gradients, along the principal axes, where the Hessian is close
    to diagonal. Each fit starts from the one before."""

    def __init__(self, data: TrainingData, rows: NDArray[np.intp]) -> None:
        self._spectrum = Spectrum(data.embeddings[rows])
        self._scores, self._sets = self._spectrum.scores(), RiskSets(data.labels[rows])
        self._point, self._risks = np.zeros(self._scores.shape[1]), np.zeros(len(rows))
        self._likelihood = PartialLikelihood(self._sets, self._risks)

    def fit(self, penalty: float, tolerance: float) -> Predictor:
        """Ends after a step that promised less log likelihood than `tolerance`."""
        for _ in range(_NEWTON_STEPS):
            slope = self._likelihood.gradient @ self._scores - penalty * self._point
            step = self._newton_step(slope, penalty)
            if not self._advance(step, penalty) or slope @ step / 2 < tolerance:
                break
        return self._spectrum.predictor(self._point[:, None])

    def _newton_step(self, slope: Floats, penalty: float) -> Floats:
        scores, likelihood = self._scores, self._likelihood
        scale = (self._spectrum.squares * self._sets.is_event.mean() + penalty) ** -0.5

        def curvature_times(scaled: Floats) -> Floats:
            direction = scale * scaled
            by_unit = likelihood.information_times((scores @ direction)[:, None])[:, 0]
            return np.asarray(scale * (by_unit @ scores + penalty * direction))

        curvature = LinearOperator((len(slope),) * 2, curvature_times, dtype=float)
        return np.asarray(scale * cg(curvature, scale * slope, rtol=0.1)[0])

    def _advance(self, step: Floats, penalty: float) -> bool:
        """Advances by as much of the step as improves the objective, if any does."""
        change = self._scores @ step
        before = self._likelihood.value - penalty * (self._point @ self._point) / 2
        for share in 0.5 ** np.arange(_HALVINGS):
            point, risks = self._point + share * step, self._risks + share * change
            likelihood = PartialLikelihood(self._sets, risks)
            if likelihood.value - penalty * (point @ point) / 2 >= before:
                self._point, self._risks, self._likelihood = point, risks, likelihood
                return True
        return False


def fit_cox(data: TrainingData, c: float | None) -> Predictor:
    """Predicts log hazards, centred on the training units. The penalty is 1 / `c`, or is tuned."""
    penalty = _tuned_penalty(data) if c is None else 1 / c
    return _Solver(data, fitted_rows(data)).fit(penalty, _TOLERANCE)


def _tuned_penalty(data: TrainingData) -> float:
    """Chooses by the partial likelihood of all validation units together, each under the model that
    did not see it. One fold alone may have too few events to have a likelihood."""
    held_out = [rows for _, rows in data.tuning]
    if not any(data.labels[rows, 1].any() for rows in held_out):
        return untuned_penalty(data)
    sets, path = RiskSets(data.labels[np.concatenate(held_out)]), untuned_penalty(data) * PATH
    trials = [(_Solver(data, rows), data.embeddings[unseen]) for rows, unseen in data.tuning]
    values: list[float] = []
    for penalty in path:
        risks = [solver.fit(penalty, _TUNING_TOLERANCE)(unseen) for solver, unseen in trials]
        values.append(PartialLikelihood(sets, np.concatenate(risks)[:, 0]).value)
        if values[-1] < max(values) - _CLEAR_DROP:
            break
    return float(path[np.argmax(values)])
