"""A question's predictions, in the lots that each give one score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.design import Design, TargetData
from slidebench.cohort.folds import Indices
from slidebench.cohort.training_variance import overlap
from slidebench.cohort.values import follow_up
from slidebench.files import new_hdf5, open_hdf5, write_csv
from slidebench.plugin.interface import UNKNOWN
from slidebench.results.record import PREDICTION_ARRAYS_FILE, PREDICTIONS_FILE
from slidebench.specs.task import TaskSpec

Outputs = NDArray[np.floating[Any]]

DEVELOPMENT = "development"


@dataclass(frozen=True)
class FoldPredictions:
    """One model's predictions, or the mean of the fold models'."""

    units: Indices
    outputs: Outputs
    """[units, outputs that count]."""
    trained: int
    thresholds: Outputs | None = None
    """For biomarkers, from the validation units."""
    cross_check: Outputs | None = None
    """For its fold's `cross_check` units."""


@dataclass(frozen=True)
class Predictions:
    """The folds of a cross-validation, the draws of one k, or one fit on one test set."""

    target: TargetData
    fits: list[FoldPredictions]
    k: int | None = None
    cohort: str | None = None
    half_samples: list[FoldPredictions] = field(default_factory=list)
    """The same test set, predicted by models that saw half of the training patients."""
    draw_overlap: float | None = None

    @property
    def external(self) -> str | None:
        """Its cohort, if that is one of the question's `cohorts`."""
        return self.cohort if self.cohort in self.target.cohorts else None

    @property
    def tested(self) -> Indices:
        return np.unique(np.concatenate([fit.units for fit in self.fits]))

    @property
    def is_one_test(self) -> bool:
        return all(np.array_equal(fit.units, self.fits[0].units) for fit in self.fits)


def answers_of(target: TargetData, fits: Sequence[FoldPredictions]) -> Iterator[Predictions]:
    """`fits` has the predictions for `question.tested(fold)` of each of `question.all_folds`."""
    pairs = list(zip(target.all_folds, fits, strict=True))
    for k in dict.fromkeys(fold.k for fold in target.folds):
        own = [(fold, fit) for fold, fit in pairs if fold.k == k and not fold.half_sample]
        halves = [fit for fold, fit in pairs if fold.k == k and fold.half_sample]
        shared = None if halves or len(own) < 2 else overlap([fold for fold, _ in own])
        halves = halves if all(np.isfinite(fit.outputs).all() for fit in halves) else []
        is_cross_validation = k is None and len(own) > 1
        name = (DEVELOPMENT if is_cross_validation else "test") if target.cohorts else None
        if len(test := own[0][0].test):
            answer = Predictions(target, [_part(fit, fold.test) for fold, fit in own], k, name)
            if answer.is_one_test:
                parts = [_part(fit, test) for fit in halves]
                answer = replace(answer, half_samples=parts, draw_overlap=shared)
            yield answer
        for cohort, units in target.cohorts.items():
            parts = [_part(fit, units) for _, fit in own]
            if is_cross_validation:
                mean = np.mean([part.outputs for part in parts], axis=0)
                parts = [FoldPredictions(units, mean, parts[0].trained)]
            yield Predictions(
                target, parts, k, cohort, [_part(fit, units) for fit in halves], shared
            )


def _part(fit: FoldPredictions, units: Indices) -> FoldPredictions:
    return replace(fit, units=units, outputs=fit.outputs[np.isin(fit.units, units)])


# @@ A result's predictions. They name patients, so they are private.


MAX_CSV_ROWS = 1_000_000
_COLUMNS = ("unit", "patient", "target", "k", "fold", "label", "predicted", "score", "synthetic")

Row = dict[str, object]


def write_predictions(
    folder: Path, task: TaskSpec, design: Design, answers: Sequence[Predictions]
) -> None:
    biomarkers = [answer for answer in answers if answer.target.groups]
    if sum(fit.outputs.size for answer in biomarkers for fit in answer.fits) > MAX_CSV_ROWS:
        _write_arrays(folder / PREDICTION_ARRAYS_FILE, design, biomarkers, task.synthetic)
        answers = [answer for answer in answers if not answer.target.groups]
    if answers:
        header = _header(task, answers)
        rows = ([row.get(name) for name in header] for row in _rows(task, design, answers))
        write_csv(folder / PREDICTIONS_FILE, header, rows)


def _header(task: TaskSpec, answers: Sequence[Predictions]) -> list[str]:
    targets = [answer.target for answer in answers]
    has_times = bool(task.clinical.survival.time) or any(q.kind.has_times for q in targets)
    classes = (f"p_{name}" for q in targets if q.kind.has_classes for name in q.outputs)
    return [
        *_COLUMNS,
        *["group"] * bool(task.by),
        *["cohort"] * any(answer.cohort for answer in answers),
        *["time", "event"] * has_times,
        *dict.fromkeys(classes),
    ]


def _rows(task: TaskSpec, design: Design, answers: Sequence[Predictions]) -> Iterator[Row]:
    survival = task.clinical.survival
    times = follow_up(survival, design.units).tolist() if survival.time else None
    for answer in answers:
        target = answer.target
        shared = {"target": target.name, "group": target.group, "cohort": answer.cohort}
        for number, fit in enumerate(answer.fits):
            tags = shared | {"k": answer.k, "fold": number, "synthetic": task.synthetic}
            for row, cells in (_calls if target.groups else _outcomes)(target, fit):
                unit = design.units[row]
                followed = _followed(*times[row]) if times else {}
                yield {"unit": unit.id, "patient": unit.patient, **tags, **followed, **cells}


def _followed(time: float, event: float) -> Row:
    return {"time": time, "event": int(event)} if np.isfinite(time + event) else {}


def _outcomes(target: TargetData, fit: FoldPredictions) -> Iterator[tuple[int, Row]]:
    names, labels = target.outputs, target.labels[fit.units].tolist()
    for row, label, outputs in zip(fit.units.tolist(), labels, fit.outputs.tolist(), strict=True):
        yield row, target.kind.cells(label, outputs, names)


def _calls(target: TargetData, fit: FoldPredictions) -> Iterator[tuple[int, Row]]:
    assert fit.thresholds is not None
    counted, limits = target.counted, fit.thresholds.tolist()
    names = [target.outputs[column] for column in counted]
    for row, probabilities in zip(fit.units.tolist(), fit.outputs.tolist(), strict=True):
        calls = target.labels[row, counted].tolist()
        for name, call, probability, limit in zip(names, calls, probabilities, limits, strict=True):
            if call != UNKNOWN:
                yield row, {"target": name, **target.kind.cells(call, [probability, limit], ())}


def _write_arrays(
    path: Path, design: Design, answers: Sequence[Predictions], synthetic: bool
) -> None:
    target = answers[0].target
    fits = [(answer.k, *numbered) for answer in answers for numbered in enumerate(answer.fits)]
    with new_hdf5(path) as file:
        file.attrs["synthetic"] = synthetic
        file["targets"] = [target.outputs[column] for column in target.counted]
        for i, (k, number, fit) in enumerate(fits):
            group = file.create_group(f"fits/{i:03}")
            group.attrs.update({"fold": number} | ({"k": k} if k else {}))
            group["unit"] = [design.units[row].id for row in fit.units]
            group["patient"] = [design.units[row].patient for row in fit.units]
            group["label"] = target.labels[fit.units][:, target.counted]
            group["score"], group["threshold"] = fit.outputs, fit.thresholds


def read_arrays(path: Path) -> dict[str, Any]:
    """As the columns that the CSV file would have had."""
    parts = []
    with open_hdf5(path) as file:
        targets = file["targets"].asstr()[()]
        for fit in file["fits"].values():
            labels, scores = fit["label"][()], fit["score"][()]
            rows, columns = np.nonzero(labels != UNKNOWN)
            called = (scores >= fit["threshold"][()]).astype(np.int8)
            constants = (fit.attrs.get("k", np.nan), fit.attrs["fold"], file.attrs["synthetic"])
            k, number, synthetic = (np.full(len(rows), value) for value in constants)
            who = [fit[name].asstr()[()][rows] for name in ("unit", "patient")]
            found = [table[rows, columns] for table in (labels, called, scores)]
            parts.append([*who, targets[columns], k, number, *found, synthetic])
    return dict(zip(_COLUMNS, map(np.concatenate, zip(*parts, strict=True)), strict=True))
