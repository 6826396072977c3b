"""A result's predictions. They name patients, so they are private."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slidebench.cohort.answers import Answer, Fit
from slidebench.cohort.questions import Design, Question
from slidebench.cohort.values import follow_up
from slidebench.contracts import UNKNOWN
from slidebench.files import new_hdf5, open_hdf5, write_csv
from slidebench.report.record import PREDICTION_ARRAYS_FILE, PREDICTIONS_FILE
from slidebench.specs.task import TaskSpec

MAX_CSV_ROWS = 1_000_000
_COLUMNS = ("unit", "patient", "target", "k", "fold", "label", "predicted", "score", "synthetic")

Row = dict[str, object]


def write_predictions(
    folder: Path, task: TaskSpec, design: Design, answers: Sequence[Answer]
) -> None:
    biomarkers = [answer for answer in answers if answer.question.groups]
    if sum(fit.outputs.size for answer in biomarkers for fit in answer.fits) > MAX_CSV_ROWS:
        _write_arrays(folder / PREDICTION_ARRAYS_FILE, design, biomarkers, task.synthetic)
        answers = [answer for answer in answers if not answer.question.groups]
    if answers:
        header = _header(task, answers)
        rows = ([row.get(name) for name in header] for row in _rows(task, design, answers))
        write_csv(folder / PREDICTIONS_FILE, header, rows)


def _header(task: TaskSpec, answers: Sequence[Answer]) -> list[str]:
    questions = [answer.question for answer in answers]
    has_times = bool(task.clinical.survival.time) or any(q.kind.has_times for q in questions)
    classes = (f"p_{name}" for q in questions if q.kind.has_classes for name in q.outputs)
    return [
        *_COLUMNS,
        *["group"] * bool(task.by),
        *["cohort"] * any(answer.cohort for answer in answers),
        *["time", "event"] * has_times,
        *dict.fromkeys(classes),
    ]


def _rows(task: TaskSpec, design: Design, answers: Sequence[Answer]) -> Iterator[Row]:
    survival = task.clinical.survival
    times = follow_up(survival, design.units).tolist() if survival.time else None
    for answer in answers:
        question = answer.question
        shared = {"target": question.name, "group": question.group, "cohort": answer.cohort}
        for number, fit in enumerate(answer.fits):
            tags = shared | {"k": answer.k, "fold": number, "synthetic": task.synthetic}
            for row, cells in (_calls if question.groups else _outcomes)(question, fit):
                unit = design.units[row]
                followed = _followed(*times[row]) if times else {}
                yield {"unit": unit.id, "patient": unit.patient, **tags, **followed, **cells}


def _followed(time: float, event: float) -> Row:
    return {"time": time, "event": int(event)} if np.isfinite(time + event) else {}


def _outcomes(question: Question, fit: Fit) -> Iterator[tuple[int, Row]]:
    names, labels = question.outputs, question.labels[fit.units].tolist()
    for row, label, outputs in zip(fit.units.tolist(), labels, fit.outputs.tolist(), strict=True):
        yield row, question.kind.cells(label, outputs, names)


def _calls(question: Question, fit: Fit) -> Iterator[tuple[int, Row]]:
    assert fit.thresholds is not None
    counted, limits = question.counted, fit.thresholds.tolist()
    names = [question.outputs[column] for column in counted]
    for row, chances in zip(fit.units.tolist(), fit.outputs.tolist(), strict=True):
        calls = question.labels[row, counted].tolist()
        for name, call, chance, limit in zip(names, calls, chances, limits, strict=True):
            if call != UNKNOWN:
                yield row, {"target": name, **question.kind.cells(call, [chance, limit], ())}


def _write_arrays(path: Path, design: Design, answers: Sequence[Answer], synthetic: bool) -> None:
    question = answers[0].question
    fits = [(answer.k, *numbered) for answer in answers for numbered in enumerate(answer.fits)]
    with new_hdf5(path) as file:
        file.attrs["synthetic"] = synthetic
        file["targets"] = [question.outputs[column] for column in question.counted]
        for i, (k, number, fit) in enumerate(fits):
            group = file.create_group(f"fits/{i:03}")
            group.attrs.update({"fold": number} | ({"k": k} if k else {}))
            group["unit"] = [design.units[row].id for row in fit.units]
            group["patient"] = [design.units[row].patient for row in fit.units]
            group["label"] = question.labels[fit.units][:, question.counted]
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
