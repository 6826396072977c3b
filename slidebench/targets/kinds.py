"""Each kind of target says how its labels are read, stratified, scored and written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slidebench.specs.base import LabelKind
from slidebench.targets.metrics import AUROC, BALANCED_ACCURACY, C_INDEX, MSE, PEARSON, R2, Metric

KindName = Literal["binary", "multiclass", "biomarkers", "regression", "survival"]
Array = NDArray[Any]
Cells = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class TargetKind:
    name: KindName

    # Reading
    label_kind: LabelKind
    """How the labels are laid out, as `TrainingData` describes and a protocol's `fits` names."""
    has_classes: bool = False
    """Each unit is in one named class."""
    has_positive: bool = False
    """A label is positive or negative, and a prediction is the probability of the former."""
    has_times: bool = False
    """A label is a time and whether it ended in an event."""
    is_panel: bool = False
    """A unit has many labels, each of which is scored on its own."""
    is_continuous: bool = False
    """A label is one number, and a few extreme ones may carry most of the error."""

    # Stratifying
    strata: Callable[[Array], Array] = field(repr=False)
    """From labels to a number for each unit. A half-sample keeps the share of each number."""
    members: Callable[[Array, int], NDArray[np.bool_]] = field(repr=False)
    """From labels and the number of classes to [units, classes]: who is in each class. The one
    class of survival is the events, and a regression has none."""

    # Scoring
    metrics: tuple[Metric, ...] = field(repr=False)
    """These are always scored. The first ranks, unless the task names another."""
    concordance: Metric | None = field(default=None, repr=False)
    """The metric that says how well one number a patient orders the labels, if there is one."""
    predictions: Callable[[Array], Array] = field(repr=False)
    """From a protocol's outputs to what a metric's plain function gets."""

    # Writing
    cells: Callable[[Any, list[float], Sequence[str]], Cells] = field(repr=False)
    """From one label, its outputs and the classes' names to the cells of predictions.csv. In a
    panel the outputs are one biomarker's probability and its threshold."""

    def count_events(self, labels: Array) -> int:
        """Returns the number of events, or of units in the rarer of two classes."""
        return int(self.members(labels, 2).sum(axis=0).min())


def _one_stratum(labels: Array) -> Array:
    return np.zeros(len(labels))


def _is_event(labels: Array) -> Array:
    return np.asarray(labels[:, 1] == 1)


def _in_classes(labels: Array, classes: int) -> NDArray[np.bool_]:
    return np.asarray(labels[:, None] == np.arange(classes))


def _in_no_class(labels: Array, _: int) -> NDArray[np.bool_]:
    return np.zeros((len(labels), 0), bool)


def _events(labels: Array, _: int) -> NDArray[np.bool_]:
    return _is_event(labels)[:, None]


def _last_column(outputs: Array) -> Array:
    return outputs[:, -1]


def _class_cells(label: int, outputs: list[float], names: Sequence[str]) -> Cells:
    cells = {f"p_{name}": p for name, p in zip(names, outputs, strict=True)}
    return {**cells, "label": names[label], "predicted": names[outputs.index(max(outputs))]}


def _binary_cells(label: int, outputs: list[float], names: Sequence[str]) -> Cells:
    return _class_cells(label, outputs, names) | {"score": outputs[1]}


def _call_cells(call: int, outputs: list[float], _: Sequence[str]) -> Cells:
    probability, threshold = outputs
    return {"label": call, "predicted": int(probability >= threshold), "score": probability}


def _value_cells(label: float, outputs: list[float], _: Sequence[str]) -> Cells:
    return {"label": label, "predicted": outputs[0], "score": outputs[0]}


def _survival_cells(label: list[float], outputs: list[float], _: Sequence[str]) -> Cells:
    time, event = label
    return {"label": time, "score": outputs[0], "time": time, "event": int(event)}


MULTICLASS = TargetKind(
    name="multiclass",
    label_kind="classes",
    has_classes=True,
    strata=np.asarray,
    members=_in_classes,
    metrics=(AUROC, BALANCED_ACCURACY),
    predictions=np.asarray,
    cells=_class_cells,
)
BINARY = replace(
    MULTICLASS,
    name="binary",
    has_positive=True,
    concordance=AUROC,
    predictions=_last_column,
    cells=_binary_cells,
)
BIOMARKERS = TargetKind(
    name="biomarkers",
    label_kind="biomarkers",
    has_positive=True,
    is_panel=True,
    strata=_one_stratum,
    members=_in_no_class,
    metrics=(AUROC, BALANCED_ACCURACY),
    predictions=np.asarray,
    cells=_call_cells,
)
REGRESSION = TargetKind(
    name="regression",
    label_kind="regression",
    is_continuous=True,
    strata=_one_stratum,
    members=_in_no_class,
    metrics=(PEARSON, MSE, R2),
    predictions=_last_column,
    cells=_value_cells,
)
SURVIVAL = TargetKind(
    name="survival",
    label_kind="survival",
    has_times=True,
    strata=_is_event,
    members=_events,
    metrics=(C_INDEX,),
    concordance=C_INDEX,
    predictions=_last_column,
    cells=_survival_cells,
)

KINDS: dict[str, TargetKind] = {
    kind.name: kind for kind in (BINARY, MULTICLASS, BIOMARKERS, REGRESSION, SURVIVAL)
}
