"""This module is the table that `predict` gives. It names slides, so it is private."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.design import Unit
from slidebench.cohort.id_columns import patient_in
from slidebench.cohort.matching import Names
from slidebench.cohort.records import Exclusion
from slidebench.cohort.table import normalise_name
from slidebench.files import check_csv_out, write_csv
from slidebench.genomics.tcga import patient_barcode
from slidebench.results.models import KeptTarget, TrainedOn
from slidebench.targets.kinds import KINDS

Row = dict[str, Any]
_FIRST = ("unit", "slides", "target", "group", "predicted", "score")
_LAST = ("models", "trained_on", "reason", "synthetic")


@dataclass(frozen=True)
class NewPredictions:
    rows: list[Row]
    """Each has every column of the CSV file, with None for an empty cell."""
    synthetic: bool

    def write(self, file: Path) -> None:
        write_csv(file, list(self.rows[0]), (list(row.values()) for row in self.rows))

    def __str__(self) -> str:
        def count(column: str) -> int:
            return len({(row["unit"], row["slides"]) for row in self.rows if row[column]})

        text = f"{count('models'):,} predicted"
        text += f", of which {seen:,} were trained on" if (seen := count("trained_on")) else ""
        return text + (f"; {failed:,} could not be used" if (failed := count("reason")) else "")


class Seen:
    """This tells whether the models have seen a unit, as far as digests and IDs can show."""

    def __init__(self, trained_on: TrainedOn) -> None:
        self._contents, self._slides = set(trained_on.contents), Names(trained_on.slides)
        self._patients = set(map(normalise_name, trained_on.patients))

    def mark(self, unit: Unit, contents: set[str]) -> str | None:
        if contents & self._contents:
            return "same slide"
        if any(map(self._slides.find, unit.slides)):
            return "same slide ID"
        patients = [unit.patient, *filter(None, map(patient_barcode, unit.slides))]
        is_known = any(normalise_name(patient_in(p)) in self._patients for p in patients)
        return "same patient ID" if is_known else None


def refuse_to_replace(file: Path) -> None:
    check_csv_out(file, "predict", _FIRST, _LAST[-1])


def tabulate(
    targets: Sequence[KeptTarget],
    outputs: Sequence[NDArray[np.float64]],
    units: Sequence[Unit],
    marks: Sequence[str | None],
    excluded: Sequence[Exclusion],
    synthetic: bool,
) -> NewPredictions:
    """Gives a row for each unit and target, and then one for each slide that cannot be used."""
    classes = [f"p_{name}" for t in targets if KINDS[t.kind].has_classes for name in t.outputs]
    empty = dict.fromkeys([*_FIRST, *classes, *_LAST]) | {"synthetic": synthetic}
    rows: list[Row] = []
    for number, (unit, mark) in enumerate(zip(units, marks, strict=True)):
        who = {"unit": unit.id, "slides": ";".join(unit.slides), "trained_on": mark}
        for target, found in zip(targets, outputs, strict=True):
            shared = empty | who | {"target": target.name, "group": target.group}
            for cells in _cells(target, found[number]):
                rows.append(shared | {name: cells[name] for name in cells if name in empty})
    for slide in excluded:
        reason = f"{slide.reason}: {slide.detail}" if slide.detail else slide.reason
        rows.append(empty | {"unit": slide.slide, "slides": slide.slide, "reason": reason})
    return NewPredictions(rows, synthetic)


def _cells(target: KeptTarget, outputs: NDArray[np.float64]) -> Iterator[Row]:
    """The cells are those of predictions.csv. Its label is a dummy here, and has no column."""
    kind, models = KINDS[target.kind], {"models": len(target.models)}
    if not np.isfinite(outputs).all():
        yield {"reason": "a model's output is not finite"}
    elif target.thresholds is not None:
        names = (target.outputs[column] for column in target.counted)
        for name, *pair in zip(names, outputs.tolist(), target.thresholds, strict=True):
            yield kind.cells(0, pair, ()) | models | {"target": name}
    else:
        yield kind.cells((0, 0) if kind.has_times else 0, outputs.tolist(), target.outputs) | models
