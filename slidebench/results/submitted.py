"""This module reads predictions that were made elsewhere, and checks them against a design.

`read_submission` finds each row's unit, target and fold. `submitted_values.py` reads its numbers.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from slidebench.cohort.design import Design, TargetData
from slidebench.cohort.folds import Fold
from slidebench.cohort.id_columns import patient_in
from slidebench.cohort.labels import is_missing, meaning
from slidebench.cohort.matching import Names
from slidebench.cohort.records import SIDES, Exclusion, Partition
from slidebench.cohort.seeds import seeds_text
from slidebench.cohort.table import HEADER_WITHIN, normalise_name, read_table, readings
from slidebench.cohort.values import is_known
from slidebench.errors import UserError, abbreviate, suggest
from slidebench.files import as_written
from slidebench.grouping import grouped
from slidebench.results.predictions import FoldPredictions, Predictions, group_predictions
from slidebench.results.submitted_values import Entry, Sheet, panel_fit, read_outputs
from slidebench.specs.task import TaskSpec
from slidebench.terminal import log

_SLIDE_COLUMNS = ("slide", "slide_id", "slide id")
_PATIENT_COLUMNS = ("patient", "patient_id", "patient id", "case_id", "case id", "case")
_NUMBERS = ("k", "fold", "seed")
_OTHER_SPLITS = (
    "Train on the file that `slidebench splits` writes, and give both commands the same --task, "
    "--seed and --like."
)


def read_submission(
    path: Path, title: str, task: TaskSpec, design: Design, excluded: Sequence[Exclusion]
) -> list[Predictions]:
    """Returns the predictions for each target that the file has. Messages call it `title`."""
    id_column, role = _id_column(path, title, task)
    rows = read_table(path, [id_column], also=lambda *_: True)
    sheet = Sheet(title, list(rows[0].cells), has_lines=title == str(path))
    units = _Units(design, role, [exclusion.slide for exclusion in excluded])
    targets = _Targets(design, sheet)
    split, numbered = sheet.find("split", "set", "partition"), [*map(sheet.find, _NUMBERS)]
    by_target: dict[str, list[Entry]] = defaultdict(list)
    unknown, unlabelled = [], set()
    for row in rows:
        entry = Entry(row, as_written(row.cells[id_column]))
        found = units.find(entry, sheet)
        if found is None and not units.is_left_out(entry.name):
            unknown.append(entry)
        elif found is None or not (target := targets.find(entry, found)):
            unlabelled.add(entry.name)
        else:
            entry.unit, entry.partition = found, _partition(sheet, entry, split)
            entry.k, entry.fold, entry.seed = (_whole(sheet, entry, name) for name in numbered)
            by_target[target.title].append(entry)
    if unknown:
        names = dict.fromkeys(f"'{entry.name}'" for entry in unknown)
        raise UserError(
            f"{sheet.at(unknown[0])}: {len(names)} ID(s) under '{id_column}' are not in the task "
            f"'{task.name}' ({abbreviate(names, 3)}). Its IDs look like '{design.units[0].id}'. "
            "Correct them, or remove their rows."
        )
    if unlabelled:
        log.warning(
            "Not scored, as the task has no label for them or leaves them out: %s.",
            abbreviate(sorted(unlabelled), 3),
        )
    if not by_target:
        raise UserError(f"{title} has no row that '{task.name}' can score.")
    return [
        predictions
        for target in design.targets
        if target.title in by_target
        for predictions in _predictions(sheet, task, design, target, by_target[target.title])
    ]


def _id_column(path: Path, title: str, task: TaskSpec) -> tuple[str, str]:
    """Returns the column that says whom a row is for, and whether it has slides or patients."""
    slides = [(name, "slide") for name in (task.columns.slide, *_SLIDE_COLUMNS)]
    patients = [(name, "patient") for name in (task.columns.patient, *_PATIENT_COLUMNS) if name]
    is_by_patient = task.unit == "patient" and task.names("patient")
    roles = patients + slides if is_by_patient else slides + patients
    tops = (islice(lines, HEADER_WITHIN) for lines in readings(path).values())
    present = {normalise_name(cell) for top in tops for _, cells in top for cell in cells}
    for name, role in [("unit", "unit"), *roles, ("id", "unit"), ("index", "unit")]:
        if normalise_name(name) in present:
            return name, role
    raise UserError(
        f"{title} has no column of IDs. Call it 'unit', as `slidebench splits` does, or "
        f"'{roles[0][0]}'."
    )


class _Units:
    """This index finds a unit by its own ID, by one of its slides, or by its patient."""

    def __init__(self, design: Design, role: str, excluded: Sequence[str]) -> None:
        self._role = role
        self._by_id = {unit.id: row for row, unit in enumerate(design.units)}
        self._by_slide = {s: row for row, unit in enumerate(design.units) for s in unit.slides}
        self._by_patient = grouped(range(len(design.units)), lambda row: design.units[row].patient)
        self._slides, self._excluded = Names(self._by_slide), Names(excluded)

    def find(self, entry: Entry, sheet: Sheet) -> int | None:
        if self._role == "unit" and entry.name in self._by_id:
            return self._by_id[entry.name]
        rows: Collection[int] = ()
        if self._role != "patient":
            is_exact = entry.name in self._by_slide
            slides = [entry.name] if is_exact else self._slides.find(entry.name)
            rows = {self._by_slide[slide] for slide in slides}
        # The barcode of a slide that the task lacks must not stand for its patient's others.
        if not rows and (self._role == "patient" or self._may_be_patient(entry.name)):
            rows = self._by_patient.get(patient_in(entry.name), ())
        if len(rows) > 1:
            raise UserError(
                f"{sheet.at(entry)}: '{entry.name}' stands for {len(rows)} slides, and the task "
                "scores each on its own. Give each slide a row, with its ID under 'unit'."
            )
        return next(iter(rows), None)

    def _may_be_patient(self, name: str) -> bool:
        is_whole = meaning(patient_in(name)) == meaning(name)
        return self._role == "unit" and is_whole and not self.is_left_out(name)

    def is_left_out(self, name: str) -> bool:
        return bool(name and self._excluded.find(name))


class _Targets:
    """This index finds a row's target. Under the task's `by`, the unit tells the group."""

    def __init__(self, design: Design, sheet: Sheet) -> None:
        self._sheet, self._column = sheet, sheet.find("target")
        self._names = list(dict.fromkeys(target.name for target in design.targets))
        self._named: dict[str, list[TargetData]] = defaultdict(list)
        for target in design.targets:
            for name in (target.name, *(target.outputs if target.groups else ())):
                self._named[normalise_name(name)].append(target)
        self._known = {t.title: is_known(t.labels) for t in design.targets if not t.groups}
        if not self._column and len(self._names) > 1:
            raise UserError(
                f"{sheet.title} needs a column 'target', since the task has several: "
                f"{abbreviate(self._names)}."
            )

    def find(self, entry: Entry, unit: int) -> TargetData | None:
        """Returns None if the unit has no label for it."""
        entry.target = as_written(entry.row.cells[self._column]) if self._column else self._names[0]
        if not (targets := self._named.get(normalise_name(entry.target))):
            raise UserError(
                f"{self._sheet.at(entry)}: the task scores no target '{entry.target}'. The column "
                f"'{self._column}' must name one. {suggest(entry.target, self._names)}"
            )
        return next((t for t in targets if t.groups or self._known[t.title][unit]), None)


def _partition(sheet: Sheet, entry: Entry, column: str | None) -> Partition:
    text = normalise_name(entry.row.cells[column]) if column else ""
    if text and text not in SIDES:
        raise UserError(f"{sheet.at(entry)}: '{text}' under '{column}' must be train, val or test.")
    return SIDES.get(text, Partition.TEST)


def _whole(sheet: Sheet, entry: Entry, column: str | None) -> int | None:
    if not column or is_missing(text := entry.row.cells[column]):
        return None
    if not meaning(text).isdecimal():
        raise UserError(f"{sheet.at(entry)}: '{text}' under '{column}' must be a whole number.")
    return int(meaning(text))


@dataclass(frozen=True)
class _Place:
    """These are the rows that a file has for one fold or draw."""

    title: str
    fold: Fold
    tested: dict[int, list[Entry]]
    validated: dict[int, list[Entry]]


def _predictions(
    sheet: Sheet, task: TaskSpec, design: Design, target: TargetData, entries: list[Entry]
) -> Iterator[Predictions]:
    places = _by_fold(sheet, design, target, entries)
    if target.groups:
        fits = [panel_fit(sheet, target, p.fold, p.tested, p.validated) for p in places]
    else:
        tested = [entry for entry in entries if entry.partition == Partition.TEST]
        outputs = read_outputs(sheet, task, design, target, tested)
        by_line = dict(zip((entry.row.line for entry in tested), outputs, strict=True))
        fits = []
        for place in places:
            units = target.tested(place.fold)
            for first, *others in place.tested.values():
                for other in others:
                    if not np.array_equal(by_line[other.row.line], by_line[first.row.line]):
                        raise _twice(sheet, design, place, first, other)
            own = np.array([by_line[place.tested[unit][0].row.line] for unit in units.tolist()])
            fits.append(FoldPredictions(units, own, len(place.fold.train), seed=place.fold.seed))
    # Nobody fitted the half-samples. As NaN they count as fits that failed, so that no other
    # estimate of the variance from the training set takes their place.
    for half in target.half_samples:
        units = target.tested(half)
        fits.append(
            FoldPredictions(
                units, np.full((len(units), 1), np.nan), len(half.train), seed=half.seed
            )
        )
    for predictions in group_predictions(target, fits):
        yield replace(predictions, is_submitted=True)


def _by_fold(
    sheet: Sheet, design: Design, target: TargetData, entries: list[Entry]
) -> list[_Place]:
    """Deals the rows to the folds, and stops unless each fold has just those whom it tests."""
    places = {
        (fold.k, number): _Place(_fold_title(target, number, fold), fold, {}, {})
        for number, fold in target.numbered_folds()
    }
    tests = {key: set(target.tested(place.fold).tolist()) for key, place in places.items()}
    trains = {key: set(place.fold.train_val.tolist()) for key, place in places.items()}
    averaged = _averaged(target, design, entries)
    fitting = {
        (k, fold, seed): [
            key
            for key, place in places.items()
            if k in (None, key[0]) and fold in (None, key[1]) and seed in (None, place.fold.seed)
        ]
        for k, fold, seed in {(entry.k, entry.fold, entry.seed) for entry in entries}
    }
    for entry in entries:
        if entry.unit in averaged and entry.partition == Partition.TEST:
            seed = design.seeds[entry.fold or 0] if entry.seed is None else entry.seed
            if seed not in design.seeds:
                raise _no_such_fold(sheet, entry, design, target)
            for place in (place for place in places.values() if place.fold.seed == seed):
                place.tested.setdefault(entry.unit, []).append(entry)
            continue
        if not (keys := fitting[entry.k, entry.fold, entry.seed]):
            raise _no_such_fold(sheet, entry, design, target)
        if entry.partition != Partition.TEST:
            if not any(entry.unit in trains[key] for key in keys):
                raise UserError(
                    f"{sheet.at(entry)}: '{entry.name}' is marked as {entry.partition.name.lower()}"
                    f", but {places[keys[0]].title} does not train on it. {_OTHER_SPLITS}"
                )
            if entry.partition == Partition.VAL:
                places[keys[0]].validated.setdefault(entry.unit, []).append(entry)
            continue
        own = [key for key in keys if entry.unit in tests[key]]
        if not own:
            raise _not_tested(sheet, entry, target, entries, tests, places[keys[0]].title)
        if len(own) > 1:
            columns = "the columns 'k' and 'fold'" if own[0][0] else "a column 'fold'"
            raise UserError(
                f"{sheet.at(entry)}: '{target.title}' tests '{entry.name}' {len(own)} times, so "
                f"each row needs {columns}, as `slidebench splits` writes."
            )
        for key in own:
            places[key].tested.setdefault(entry.unit, []).append(entry)
    for key, place in places.items():
        lacking = sorted(tests[key] - place.tested.keys())
        if target.groups:  # predictions.csv has no row for a unit without any call.
            lacking = [
                unit for unit in lacking if is_known(target.labels[unit, target.counted]).any()
            ]
        if lacking:
            names = abbreviate((f"'{design.units[unit].id}'" for unit in lacking), 3)
            raise UserError(
                f"{sheet.title} has no prediction for {len(lacking)} of the {len(tests[key])} whom "
                f"{place.title} tests ({names}). Every encoder is scored on all of them, so add "
                "their rows."
            )
    return list(places.values())


def _averaged(target: TargetData, design: Design, entries: Sequence[Entry]) -> set[int]:
    """Returns the external units that have one row for each seed, as in predictions.csv. Such a
    row is the mean of the folds' models."""
    if target.folds[0].k:
        return set()
    external = {unit for units in target.cohorts.values() for unit in units.tolist()}
    return external - {entry.unit for entry in entries if (entry.fold or 0) >= len(design.seeds)}


def _fold_title(target: TargetData, number: int, fold: Fold) -> str:
    if fold.k:
        return f"draw {number} of '{target.title}' at k={fold.k}"
    return f"fold {number} of '{target.title}'" if len(target.folds) > 1 else f"'{target.title}'"


def _no_such_fold(sheet: Sheet, entry: Entry, design: Design, target: TargetData) -> UserError:
    if entry.seed is not None and entry.seed not in design.seeds:
        return UserError(
            f"{sheet.at(entry)}: the row is for seed {entry.seed}, and the task is split with "
            f"{seeds_text(design.seeds)}. Give each --seed that `slidebench splits` had."
        )
    sizes = list(dict.fromkeys(fold.k for fold in target.folds if fold.k))
    if entry.k is not None and entry.k not in sizes:
        known = f"has k = {abbreviate(sizes, 10)}" if sizes else "has no k"
        return UserError(f"{sheet.at(entry)}: k is {entry.k}, and '{target.title}' {known}.")
    order = ", one seed after another" if len(design.seeds) > 1 else ""
    last = max(number for number, _ in target.numbered_folds())
    return UserError(
        f"{sheet.at(entry)}: there is no fold {entry.fold}. Those of '{target.title}' are numbered "
        f"from 0 to {last}{order}."
    )


def _not_tested(
    sheet: Sheet,
    entry: Entry,
    target: TargetData,
    entries: Sequence[Entry],
    tests: dict[tuple[int | None, int], set[int]],
    place: str,
) -> UserError:
    tested = (e for e in entries if e.partition == Partition.TEST)
    if all(e.fold and e.unit in tests.get((e.k, e.fold - 1), ()) for e in tested):
        return UserError(f"{sheet.title} numbers its folds from 1. Number them from 0.")
    folds = sorted({number for (_, number), units in tests.items() if entry.unit in units})
    is_also_right = any(e.unit == entry.unit and e.fold in folds for e in entries)
    if folds and not is_also_right:
        return UserError(
            f"{sheet.at(entry)}: '{entry.name}' is given for fold {entry.fold}, but "
            f"'{target.title}' tests it in fold {abbreviate(folds)}. {_OTHER_SPLITS}"
        )
    return UserError(
        f"{sheet.at(entry)}: {place} does not test '{entry.name}'. Remove the rows of training and "
        "validation patients, or mark them as train or val in a column 'split'."
    )


def _twice(sheet: Sheet, design: Design, place: _Place, first: Entry, other: Entry) -> UserError:
    unit = design.units[first.unit].id
    if first.name != other.name:
        return UserError(
            f"{sheet.at(other)}: '{first.name}' and '{other.name}' are slides of one patient, "
            f"'{unit}', and the task scores patients. Give each patient one row, such as their "
            "slides' mean, or set `unit: slide` in the task."
        )
    return UserError(
        f"{sheet.at(other)}: '{unit}' has two different predictions for {place.title}. Keep one."
    )
