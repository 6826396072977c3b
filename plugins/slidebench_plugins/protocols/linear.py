"""The linear probe, for one target or for many biomarkers at once."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from slidebench import Predictor, TrainingData
from slidebench.contracts import UNKNOWN
from slidebench_plugins.protocols.axes import Floats, PrincipalAxes, Scaling, times
from slidebench_plugins.protocols.logistic import Solver
from slidebench_plugins.protocols.logloss import Labels, log_probabilities
from slidebench_plugins.protocols.penalised import fitted_rows
from slidebench_plugins.protocols.strength import (
    Validation,
    best_by_auroc,
    best_by_loss,
    class_counts,
    has_both_classes,
)

Indices = NDArray[np.intp]

_UNTUNED = 1.0
_TARGET_TOLERANCE, _BIOMARKER_TOLERANCE = 3e-4, 1e-2


def fit(data: TrainingData, c: float | None, balanced: bool) -> Predictor:
    """`c` fixes the inverse regularisation strength; `balanced` weighs every class alike."""
    rows = fitted_rows(data)
    scaling = Scaling.of(data.embeddings[rows], np.float32)
    fit_group = partial(_fit_group, data, scaling, c, balanced)
    if is_target := data.kind == "classes":
        coefficients, intercepts = fit_group(data.labels[None], rows)
    else:
        labels = np.ascontiguousarray(data.labels.T)
        positives, negatives = class_counts(labels.take(rows, axis=1))
        # A biomarker that lacks a class keeps these: its smoothed prevalence, for every unit.
        coefficients = np.zeros((len(labels), 1, data.embeddings.shape[1]), np.float32)
        intercepts = np.log((positives + 0.5) / (negatives + 0.5))[:, None]
        for group in _similarly_known(np.flatnonzero(positives * negatives), positives + negatives):
            coefficients[group], intercepts[group] = fit_group(labels[group], rows)

    def predict(inputs: Floats) -> NDArray[np.float64]:
        logs = log_probabilities(_logits(coefficients, intercepts, scaling(inputs)))
        return np.exp(logs[0].T if is_target else logs[:, 1].T, dtype=float)

    return predict


def _logits(coefficients: Floats, intercepts: Floats, scaled: Floats) -> Floats:
    return times(coefficients, scaled.T) + intercepts[..., None]


def _similarly_known(biomarkers: Indices, known: Indices) -> Iterator[Indices]:
    """Groups within which the number of known rows differs by less than a factor of two."""
    while len(biomarkers):
        is_similar = 2 * known[biomarkers] > known[biomarkers].max()
        yield biomarkers[is_similar]
        biomarkers = biomarkers[~is_similar]


def _fit_group(
    data: TrainingData,
    scaling: Scaling,
    c: float | None,
    balanced: bool,
    labels: Labels,
    rows: Indices,
) -> tuple[Floats, Floats]:
    """Coefficients and intercepts for `labels` [problems, units], at one shared strength: a
    biomarker has too few positives to choose its own."""
    is_target, is_known = data.kind == "classes", (labels != UNKNOWN).any(axis=0)
    rows = rows[is_known[rows]]
    axes = PrincipalAxes(scaling(data.embeddings[rows]))
    solver = Solver(axes, labels.take(rows, axis=1), data.classes if is_target else 2, balanced)

    def logits_of(held_out: Indices) -> Callable[[Floats], Floats]:
        if data.refit:
            return partial(times, matrix=axes.scores[np.searchsorted(rows, held_out)].T)
        scaled = scaling(data.embeddings[held_out])
        return lambda points: _logits(*axes.unrotate(points), scaled)

    inner, validations = [], []
    for fitted, held_out in data.tuning if c is None else []:
        held_out = held_out[is_known[held_out]]
        seen = np.where(np.isin(rows, fitted), solver.labels, UNKNOWN)
        truth = labels.take(held_out, axis=1)
        if not is_target:
            lacks_class = ~has_both_classes(seen)
            seen[lacks_class] = truth[lacks_class] = UNKNOWN
        if is_target or has_both_classes(truth).any():
            inner.append(seen)
            validations.append(Validation(logits_of(held_out), truth))
    strength, start = c or _UNTUNED, solver.origin()
    if inner:
        tuner = replace(solver, labels=np.concatenate(inner))
        strength, start = (best_by_loss if is_target else best_by_auroc)(tuner, validations)
    tolerance = _TARGET_TOLERANCE if is_target else _BIOMARKER_TOLERANCE
    return axes.unrotate(solver.fit(start, strength, tolerance))
