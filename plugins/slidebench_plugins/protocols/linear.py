"""The protocol `linear` fits the linear model that suits each kind of target.

That is logistic regression for one target or for many biomarkers at once, ridge regression, or a
Cox model. The strength of the penalty is chosen on validation rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from slidebench import Predictor, SavedPredictor, TrainingData
from slidebench.plugin.interface import UNKNOWN
from slidebench.toolkit import row_aurocs
from slidebench_plugins.protocols.logistic import (
    Labels,
    Solver,
    encode,
    log_loss,
    log_probabilities,
    row_weights,
)
from slidebench_plugins.protocols.penalised import (
    Floats,
    LinearModel,
    PrincipalAxes,
    Scaling,
    Spectrum,
    fitted_rows,
    times,
    untuned_penalty,
)

Indices = NDArray[np.intp]

STRENGTHS = np.logspace(-5, 3, 17).tolist()
BIOMARKER_PATH = np.logspace(-1, 5, 7)
"""These are C times the number of rows, since the loss is a sum over them."""
PATH = np.logspace(4, -5, 37)
"""Ridge tries these multiples of the untuned penalty. Of equally good ones, the strongest wins."""
CLEAR_LOSS_RISE = 1.1
# For one biomarker; a mean of many is less noisy. Noise must not end a path that starts flat.
_CLEAR_AUROC_DROP = 0.1
_UNTUNED = 1.0
_TUNING_TOLERANCE, _TARGET_TOLERANCE, _BIOMARKER_TOLERANCE = 0.3, 3e-4, 1e-2


def fit_probe(data: TrainingData, c: float | None, balanced: bool) -> Predictor:
    if data.kind == "regression":
        return fit_ridge(data, c)
    if data.kind == "survival":
        from slidebench_plugins.protocols import cox  # Its solver is slow to import.

        return cox.fit_cox(data, c)
    return fit_logistic(data, c, balanced)


def fit_logistic(data: TrainingData, c: float | None, balanced: bool) -> "LogisticModel":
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
        intercepts = prevalence_logits(positives, negatives)
        for group in similarly_known(np.flatnonzero(positives * negatives), positives + negatives):
            coefficients[group], intercepts[group] = fit_group(labels[group], rows)
    return LogisticModel(scaling, coefficients, intercepts, is_target)


def restore_probe(saved: SavedPredictor, **_: object) -> Predictor:
    scaling, state = Scaling.restore(saved), saved.state
    if saved.kind in ("regression", "survival"):
        return LinearModel(scaling, state["weights"], float(state["intercepts"]))
    return LogisticModel(scaling, state["weights"], state["intercepts"], saved.kind == "classes")


@dataclass(frozen=True)
class LogisticModel:
    """This predictor gives the probabilities of one target's classes, or of many biomarkers."""

    scaling: Scaling
    coefficients: Floats
    intercepts: Floats
    is_target: bool

    def __call__(self, inputs: Floats) -> NDArray[np.float64]:
        logs = log_probabilities(_logits(self.coefficients, self.intercepts, self.scaling(inputs)))
        return np.exp(logs[0].T if self.is_target else logs[:, 1].T, dtype=float)

    def state(self) -> dict[str, Floats]:
        return self.scaling.state() | {"weights": self.coefficients, "intercepts": self.intercepts}


def _logits(coefficients: Floats, intercepts: Floats, scaled: Floats) -> Floats:
    return times(coefficients, scaled.T) + intercepts[..., None]


def similarly_known(biomarkers: Indices, known: Indices) -> Iterator[Indices]:
    """Yields groups within which the number of known rows differs by less than a factor of two."""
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
    """Returns coefficients and intercepts for `labels` [problems, units], at one shared strength:
    a biomarker has too few positives to choose its own."""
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
        strength, start = (_best_by_loss if is_target else _best_by_auroc)(tuner, validations)
    tolerance = _TARGET_TOLERANCE if is_target else _BIOMARKER_TOLERANCE
    return axes.unrotate(solver.fit(start, strength, tolerance))


def fit_ridge(data: TrainingData, c: float | None) -> Predictor:
    """Fits at the penalty 1 / `c`, or else at the one with the least squared validation error."""
    penalty = None if c is None else 1 / c
    if penalty is None and data.tuning:
        path = untuned_penalty(data) * PATH
        errors = np.zeros(len(path))
        for rows, held_out in data.tuning:
            predicted = _models(data, rows, path)(data.embeddings[held_out])
            errors += np.square(predicted - data.labels[held_out, None]).sum(axis=0)
        penalty = path[errors.argmin()]
    return _models(data, fitted_rows(data), np.array([penalty or untuned_penalty(data)]))


def _models(data: TrainingData, rows: NDArray[np.intp], penalties: Floats) -> Predictor:
    spectrum, values = Spectrum(data.embeddings[rows]), data.labels[rows]
    shares = spectrum.along_axes(values - values.mean())
    coefficients = shares[:, None] / (spectrum.squares[:, None] + penalties)
    return spectrum.predictor(coefficients, values.mean())


@dataclass(frozen=True)
class Validation:
    """One inner fold's held-out rows. A tuner has each fold's problems in turn."""

    logits: Callable[[Floats], Floats]
    truth: Labels
    """[problems, rows]"""


def _best_by_loss(tuner: Solver, validations: Sequence[Validation]) -> tuple[float, Floats]:
    """Returns the strength with the least validation log loss, and a start for the final fit."""

    def loss(logits: Floats, truth: Labels) -> Floats:
        weights = row_weights(truth[:, None], tuner.classes, tuner.balanced)
        return log_loss(logits, encode(truth[:, None], tuner.classes), weights)[0].ravel()

    def limit(least: float, _: int) -> float:
        return least * CLEAR_LOSS_RISE

    return _best(tuner, validations, STRENGTHS, loss, limit)


def _best_by_auroc(tuner: Solver, validations: Sequence[Validation]) -> tuple[float, Floats]:
    """Log loss would not do: a few missed positives dominate it, so it favours too strong a
    penalty."""

    def limit(least: float, biomarkers: int) -> float:
        return float(least + _CLEAR_AUROC_DROP / np.sqrt(biomarkers))

    def cost(logits: Floats, truth: Labels) -> Floats:
        scorable = has_both_classes(truth)
        return -row_aurocs(truth[scorable], logits[scorable, 0])

    strengths = (BIOMARKER_PATH / tuner.labels.shape[1]).tolist()
    return _best(tuner, validations, strengths, cost, limit)


def _best(
    tuner: Solver,
    validations: Sequence[Validation],
    strengths: Sequence[float],
    costs: Callable[[Floats, Labels], Floats],
    limit: Callable[[float, int], float],
) -> tuple[float, Floats]:
    """Weakens the penalty until the mean cost passes the `limit` for its lowest so far."""
    least = np.inf
    for strength, points in zip(strengths, tuner.path(strengths, _TUNING_TOLERANCE), strict=True):
        by_fold = points.reshape(len(validations), -1, *points.shape[1:])
        pairs = zip(validations, by_fold, strict=True)
        found = np.concatenate([costs(fold.logits(own), fold.truth) for fold, own in pairs])
        if (cost := float(found.mean())) < least:
            least, best = cost, (strength, by_fold.mean(axis=0))
        elif cost > limit(least, len(found)):
            break
    return best


def class_counts(labels: Labels) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    return np.count_nonzero(labels == 1, axis=1), np.count_nonzero(labels == 0, axis=1)


def prevalence_logits(positives: Indices, negatives: Indices) -> Floats:
    """Returns a column of log odds, smoothed so that a class may be missing."""
    return np.asarray(np.log((positives + 0.5) / (negatives + 0.5)))[:, None]


def has_both_classes(labels: Labels) -> NDArray[np.bool_]:
    return np.asarray(np.minimum(*class_counts(labels)) > 0)
