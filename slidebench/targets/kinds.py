"""What differs between the kinds of target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slidebench.targets.metrics import AUROC, BALANCED_ACCURACY, C_INDEX, MSE, PEARSON, R2, Metric

KindName = Literal["binary", "multiclass", "biomarkers", "regression", "survival"]
Array = NDArray[Any]


@dataclass(frozen=True)
class TargetKind:
    name: KindName
    metrics: tuple[Metric, ...]
    """These are always scored. The first ranks, unless the task names another."""
    members: Callable[[Array, int], NDArray[np.bool_]]
    """From labels and the number of outputs to [units, classes]: who is in each class. The one
    class of survival is the events, and a regression has none."""
    predictions: Callable[[Array], Array]
    """From a protocol's outputs to what a metric's plain function gets."""
    needs_both_in_a_fold: bool = False
    """Its scores compare positives or events with the rest, so a fold needs several of them."""
    has_long_tails: bool = False
    """A few extreme labels may carry most of the error."""


def _in_classes(labels: Array, classes: int) -> NDArray[np.bool_]:
    return np.asarray(labels[:, None] == np.arange(classes))


def _in_no_class(labels: Array, _: int) -> NDArray[np.bool_]:
    return np.zeros((len(labels), 0), bool)


def _events(labels: Array, _: int) -> NDArray[np.bool_]:
    return np.asarray(labels[:, 1:] == 1)


def _positives(labels: Array, _: int) -> NDArray[np.bool_]:
    return np.asarray(labels == 1)


def _last_column(outputs: Array) -> Array:
    return outputs[:, -1]


_OF_CLASSES = (AUROC, BALANCED_ACCURACY)

BINARY = TargetKind("binary", _OF_CLASSES, _in_classes, _last_column, needs_both_in_a_fold=True)
MULTICLASS = TargetKind("multiclass", _OF_CLASSES, _in_classes, np.asarray)
BIOMARKERS = TargetKind("biomarkers", _OF_CLASSES, _positives, np.asarray)
REGRESSION = TargetKind(
    "regression", (PEARSON, MSE, R2), _in_no_class, _last_column, has_long_tails=True
)
SURVIVAL = TargetKind("survival", (C_INDEX,), _events, _last_column, needs_both_in_a_fold=True)

KINDS: dict[str, TargetKind] = {
    kind.name: kind for kind in (BINARY, MULTICLASS, BIOMARKERS, REGRESSION, SURVIVAL)
}
