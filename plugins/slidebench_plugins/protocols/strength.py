"""Choosing the probe's regularisation strength on validation rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slidebench.stats.metrics import row_aurocs
from slidebench_plugins.protocols.axes import Floats
from slidebench_plugins.protocols.logistic import Solver
from slidebench_plugins.protocols.logloss import Labels, encode, log_loss, row_weights

STRENGTHS = np.logspace(-5, 3, 17).tolist()
BIOMARKER_PATH = np.logspace(-1, 5, 7)
"""C times the number of rows, since the loss is a sum over them."""

_TOLERANCE = 0.3
CLEAR_LOSS_RISE = 1.1
# For one biomarker; a mean of many is less noisy. Noise must not end a path that starts flat.
_CLEAR_AUROC_DROP = 0.1


@dataclass(frozen=True)
class Validation:
    """One inner fold's held-out rows. A tuner has each fold's problems in turn."""

    logits: Callable[[Floats], Floats]
    truth: Labels
    """[problems, rows]"""


def best_by_loss(tuner: Solver, validations: Sequence[Validation]) -> tuple[float, Floats]:
    """The strength with the lowest validation log loss, and where to start the final fit."""

    def loss(logits: Floats, truth: Labels) -> Floats:
        weights = row_weights(truth[:, None], tuner.classes, tuner.balanced)
        return log_loss(logits, encode(truth[:, None], tuner.classes), weights)[0].ravel()

    def limit(least: float, _: int) -> float:
        return least * CLEAR_LOSS_RISE

    return _best(tuner, validations, STRENGTHS, loss, limit)


def best_by_auroc(tuner: Solver, validations: Sequence[Validation]) -> tuple[float, Floats]:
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
    for strength, points in zip(strengths, tuner.path(strengths, _TOLERANCE), strict=True):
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


def has_both_classes(labels: Labels) -> NDArray[np.bool_]:
    return np.asarray(np.minimum(*class_counts(labels)) > 0)
