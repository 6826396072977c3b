"""This module groups the fold models' predictions into sets that each give one score, and writes
them to a result folder. They name patients, so the files are private."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.design import Design, TargetData
from slidebench.cohort.folds import Fold, Indices
from slidebench.cohort.training_variance import are_one_test, overlap
from slidebench.cohort.values import follow_up
from slidebench.files import new_hdf5, open_hdf5, write_csv
from slidebench.grouping import grouped
from slidebench.plugin.interface import RETRIEVED, UNKNOWN
from slidebench.results.record import PREDICTION_ARRAYS_FILE, PREDICTIONS_FILE
from slidebench.specs.task import TaskSpec

Outputs = NDArray[np.floating[Any]]
DEVELOPMENT = "development"
NO_NEIGHBOUR = -1
MAX_CSV_ROWS = 1_000_000
COLUMNS = ("unit", "patient", "target", "k", "fold", "label", "predicted", "score", "synthetic")
_NEIGHBOUR_COLUMNS = [f"neighbour_{rank + 1}" for rank in range(RETRIEVED)]
Row = dict[str, object]


@dataclass(frozen=True)
class FoldPredictions:
    """These are one model's predictions, or the mean of the fold models'."""

    units: Indices
    outputs: Outputs
    """The shape is [units, outputs that count]."""
    trained: int
    thresholds: Outputs | None = None
    """A panel has a threshold for each biomarker, chosen on the validation units."""
    cross_check: Outputs | None = None
    """These are the outputs for its fold's `cross_check` units."""
    neighbours: Indices | None = None
    """These are the units that were retrieved, as [units, models, ranks]. Where the training set
    is too small, the last ranks hold `NO_NEIGHBOUR`."""
    seed: int = 0


@dataclass(frozen=True)
class Predictions:
    """These give one score: the folds of a cross-validation, the draws of one k, or one fit.

    `fits` has those of one seed after another. Only the first seed has half-samples.
    """

    target: TargetData
    fits: list[FoldPredictions]
    k: int | None = None
    cohort: str | None = None
    half_samples: list[FoldPredictions] = field(default_factory=list)
    """These predict the same test set with models that saw half of the training patients."""
    draw_overlap: float | None = None
    is_submitted: bool = False
    """They were made elsewhere, so nothing could be fitted again."""

    @property
    def external(self) -> str | None:
        """This is the cohort's name, if it is one of the target's external `cohorts`."""
        return self.cohort if self.cohort in self.target.cohorts else None

    @property
    def tested(self) -> Indices:
        return np.unique(np.concatenate([fit.units for fit in self.fits]))

    @property
    def is_one_test(self) -> bool:
        """This says whether a seed's fits all have one test set. Another seed may have another."""
        return are_one_test([fit.units for fit in self.fits if fit.seed == self.fits[0].seed])

    @cached_property
    def by_seed(self) -> list["Predictions"]:
        """Each seed has its own fits, with the target cut to its folds."""
        folds = grouped(self.target.folds, lambda fold: fold.seed)
        return [
            replace(self, target=replace(self.target, folds=folds[seed]), fits=fits)
            for seed, fits in grouped(self.fits, lambda fit: fit.seed).items()
        ]


def group_predictions(target: TargetData, fits: Sequence[FoldPredictions]) -> Iterator[Predictions]:
    """Groups by k and cohort. `fits` predicts `target.tested(fold)` for `target.all_folds`."""
    by_seed = grouped(zip(target.all_folds, fits, strict=True), lambda pair: pair[0].seed)
    for alike in zip(*(_of_one_seed(target, own) for own in by_seed.values()), strict=True):
        yield replace(alike[0], fits=[fit for predictions in alike for fit in predictions.fits])


def _of_one_seed(
    target: TargetData, pairs: Sequence[tuple[Fold, FoldPredictions]]
) -> Iterator[Predictions]:
    for k in dict.fromkeys(fold.k for fold in target.folds):
        whole = [(fold, fit) for fold, fit in pairs if fold.k == k and not fold.half_sample]
        halves = [fit for fold, fit in pairs if fold.k == k and fold.half_sample]
        folds = [fold for fold, _ in whole]
        draw_overlap = None if halves or len(folds) < 2 else overlap(folds)
        if not all(np.isfinite(fit.outputs).all() for fit in halves):
            halves = []
        is_cross_validation = k is None and len(folds) > 1
        name = DEVELOPMENT if is_cross_validation else "test"
        if len(folds[0].test):
            parts = [_restricted(fit, fold.test) for fold, fit in whole]
            internal = Predictions(target, parts, k, name if target.cohorts else None)
            if internal.is_one_test:
                half_samples = [_restricted(fit, folds[0].test) for fit in halves]
                internal = replace(internal, half_samples=half_samples, draw_overlap=draw_overlap)
            yield internal
        for cohort, units in target.cohorts.items():
            parts = [_restricted(fit, units) for _, fit in whole]
            if is_cross_validation:
                parts = [replace(_ensemble(parts), seed=folds[0].seed)]
            half_samples = [_restricted(fit, units) for fit in halves]
            yield Predictions(target, parts, k, cohort, half_samples, draw_overlap)


def write_predictions(
    folder: Path, task: TaskSpec, design: Design, predictions: Sequence[Predictions]
) -> None:
    panels = [p for p in predictions if p.target.groups]
    if sum(fit.outputs.size for panel in panels for fit in panel.fits) > MAX_CSV_ROWS:
        _write_arrays(folder / PREDICTION_ARRAYS_FILE, design, panels, task.synthetic)
        predictions = [p for p in predictions if not p.target.groups]
    if predictions:
        header = _header(task, predictions) + (["seed"] if len(design.seeds) > 1 else [])
        rows = ([row.get(name) for name in header] for row in _rows(task, design, predictions))
        write_csv(folder / PREDICTIONS_FILE, header, rows)


def read_arrays(path: Path) -> dict[str, Any]:
    """Reads the HDF5 file as the columns that the CSV file would have had."""
    parts = []
    with open_hdf5(path) as file:
        targets, names = file["targets"].asstr()[()], list[str](COLUMNS)
        if has_seeds := "seeds" in file.attrs:
            names.append("seed")
        for fit in file["fits"].values():
            labels, scores = fit["label"][()], fit["score"][()]
            rows, columns = np.nonzero(labels != UNKNOWN)
            called = (scores >= fit["threshold"][()]).astype(np.int8)
            constants = (fit.attrs.get("k", np.nan), fit.attrs["fold"], file.attrs["synthetic"])
            k, number, synthetic = (np.full(len(rows), value) for value in constants)
            who = [fit[name].asstr()[()][rows] for name in ("unit", "patient")]
            found = [table[rows, columns] for table in (labels, called, scores)]
            seed = [np.full(len(rows), fit.attrs["seed"])] if has_seeds else []
            parts.append([*who, targets[columns], k, number, *found, synthetic, *seed])
    return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def _restricted(fit: FoldPredictions, units: Indices) -> FoldPredictions:
    is_kept = np.isin(fit.units, units)
    neighbours = None if fit.neighbours is None else fit.neighbours[is_kept]
    return replace(fit, units=units, outputs=fit.outputs[is_kept], neighbours=neighbours)


def _ensemble(fits: Sequence[FoldPredictions]) -> FoldPredictions:
    """Outputs are averaged. Neighbours cannot be, so each model keeps its own."""
    mean = np.mean([fit.outputs for fit in fits], axis=0)
    lists = [fit.neighbours for fit in fits if fit.neighbours is not None]
    neighbours = np.concatenate(lists, axis=1) if lists else None
    return FoldPredictions(fits[0].units, mean, fits[0].trained, neighbours=neighbours)


def _header(task: TaskSpec, predictions: Sequence[Predictions]) -> list[str]:
    header, targets = list[str](COLUMNS), [p.target for p in predictions]
    if task.by:
        header.append("group")
    if any(p.cohort for p in predictions):
        header.append("cohort")
    if task.clinical.survival.time or any(target.kind.has_times for target in targets):
        header += ["time", "event"]
    if any(p.fits[0].neighbours is not None for p in predictions):
        header += _NEIGHBOUR_COLUMNS
    classes = (name for target in targets if target.kind.has_classes for name in target.outputs)
    return header + [f"p_{name}" for name in dict.fromkeys(classes)]


def _rows(task: TaskSpec, design: Design, all_predictions: Sequence[Predictions]) -> Iterator[Row]:
    survival = task.clinical.survival
    times = follow_up(survival, design.units).tolist() if survival.time else None
    for predictions in all_predictions:
        target = predictions.target
        shared = {"target": target.name, "group": target.group, "cohort": predictions.cohort}
        cells_of = _biomarker_cells if target.groups else _target_cells
        for number, fit in enumerate(predictions.fits):
            tags = shared | {"k": predictions.k, "fold": number, "synthetic": task.synthetic}
            retrieved = _neighbour_cells(design, fit)
            tags["seed"] = fit.seed
            for row, cells in cells_of(target, fit):
                unit = design.units[row]
                cells |= retrieved.get(row, {})
                followed = _follow_up_cells(*times[row]) if times else {}
                yield {"unit": unit.id, "patient": unit.patient, **tags, **followed, **cells}


def _neighbour_cells(design: Design, fit: FoldPredictions) -> dict[int, Row]:
    """The mean of several models has no one list of neighbours."""
    if fit.neighbours is None or fit.neighbours.shape[1] > 1:
        return {}
    return {
        row: {
            column: design.units[neighbour].id
            for column, neighbour in zip(_NEIGHBOUR_COLUMNS, neighbours, strict=True)
            if neighbour != NO_NEIGHBOUR
        }
        for row, (neighbours,) in zip(fit.units.tolist(), fit.neighbours.tolist(), strict=True)
    }


def _follow_up_cells(time: float, event: float) -> Row:
    return {"time": time, "event": int(event)} if np.isfinite(time + event) else {}


def _target_cells(target: TargetData, fit: FoldPredictions) -> Iterator[tuple[int, Row]]:
    names, labels = target.outputs, target.labels[fit.units].tolist()
    for row, label, outputs in zip(fit.units.tolist(), labels, fit.outputs.tolist(), strict=True):
        yield row, target.kind.cells(label, outputs, names)


def _biomarker_cells(target: TargetData, fit: FoldPredictions) -> Iterator[tuple[int, Row]]:
    assert fit.thresholds is not None
    counted, limits = target.counted, fit.thresholds.tolist()
    names = [target.outputs[column] for column in counted]
    for row, probabilities in zip(fit.units.tolist(), fit.outputs.tolist(), strict=True):
        calls = target.labels[row, counted].tolist()
        for name, call, probability, limit in zip(names, calls, probabilities, limits, strict=True):
            if call != UNKNOWN:
                yield row, {"target": name, **target.kind.cells(call, [probability, limit], ())}


def _write_arrays(
    path: Path, design: Design, panels: Sequence[Predictions], synthetic: bool
) -> None:
    target = panels[0].target
    fits = [(panel.k, number, fit) for panel in panels for number, fit in enumerate(panel.fits)]
    with new_hdf5(path) as file:
        file.attrs["synthetic"] = synthetic
        if has_seeds := len(design.seeds) > 1:
            file.attrs["seeds"] = design.seeds
        file["targets"] = [target.outputs[column] for column in target.counted]
        for i, (k, number, fit) in enumerate(fits):
            group = file.create_group(f"fits/{i:03}")
            group.attrs.update({"fold": number} | ({"k": k} if k else {}))
            if has_seeds:
                group.attrs["seed"] = fit.seed
            group["unit"] = [design.units[row].id for row in fit.units]
            group["patient"] = [design.units[row].patient for row in fit.units]
            group["label"] = target.labels[fit.units][:, target.counted]
            group["score"], group["threshold"] = fit.outputs, fit.thresholds
