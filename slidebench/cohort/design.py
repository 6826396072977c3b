"""This module holds the result of splitting: a `Design` has the units, labels and folds."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.folds import Fold, Indices
from slidebench.cohort.records import Cohort, Record
from slidebench.cohort.seeds import Seeds
from slidebench.grouping import grouped
from slidebench.targets.kinds import TargetKind

Keep = Literal["auto", "all", "none"]


class TargetSkipped(Exception):
    """This says why a target cannot be scored. Only the user sees `classes`, since a class's name
    may be a stray cell's text."""

    def __init__(self, reason: str, classes: str = "") -> None:
        super().__init__(f"{reason} ({classes})" if classes else reason)
        self.reason, self.classes = reason, classes


@dataclass(frozen=True)
class Unit:
    """A unit is a patient or a slide: it gets one label and one prediction."""

    id: str
    records: tuple[Record, ...]

    @property
    def patient(self) -> str:
        return self.records[0].patient

    @property
    def slides(self) -> tuple[str, ...]:
        return tuple(record.slide for record in self.records)

    def trait(self, name: str) -> str | None:
        """Returns the unit's stratum, cancer or organ, or None unless its slides agree."""
        values = {record.traits.get(name) for record in self.records} - {None}
        return values.pop() if len(values) == 1 else None


@dataclass(frozen=True)
class TargetData:
    """This is one target as it is fitted: its labels and its folds."""

    name: str
    kind: TargetKind
    outputs: tuple[str, ...]
    """The classes, the biomarkers, or the name of the one value."""
    labels: NDArray[Any]
    """Each unit of the design has one, as in `TrainingData`. A missing number is NaN."""
    folds: list[Fold]
    """Where a run has several seeds, each has as many, and the lowest seed's come first."""
    groups: dict[str, Indices] = field(default_factory=dict)
    """The biomarkers that count, in the groups that are averaged."""
    cohorts: dict[str, Indices] = field(default_factory=dict)
    """Units that every fold's model predicts, beside its own test units."""
    group: str | None = None
    """The value of the task's `by` column."""
    half_samples: list[Fold] = field(default_factory=list)
    """These folds add to a score's standard error, and nothing to the score."""

    @property
    def all_folds(self) -> list[Fold]:
        return self.folds + self.half_samples

    @property
    def title(self) -> str:
        return title_of(self.name, self.group)

    @property
    def classes(self) -> int:
        if self.kind.is_panel:
            return 2
        return len(self.outputs) if self.kind.has_classes else 0

    @property
    def portable_labels(self) -> NDArray[Any]:
        """The labels are given in bytes that are the same on every machine."""
        if self.labels.dtype.kind == "f":
            return np.where(np.isnan(self.labels), np.nan, self.labels).astype("<f8")
        return self.labels.astype("<i2")

    @property
    def counted(self) -> Indices:
        """Only the outputs at these positions are scored."""
        return np.unique(np.concatenate([*self.groups.values()] or [np.arange(len(self.outputs))]))

    def numbered_folds(self) -> list[tuple[int, Fold]]:
        """Returns each fold with its number. Each k counts from 0, and on through the seeds."""
        numbers: dict[int | None, Iterator[int]] = defaultdict(count)
        return [(next(numbers[fold.k]), fold) for fold in self.folds]

    def tested(self, fold: Fold) -> Indices:
        return np.concatenate([fold.test, *self.cohorts.values()])

    def predicted(self, fold: Fold) -> Indices:
        """Returns the tested and cross-checked units, and validation if thresholds are needed."""
        validation = [fold.validation] if self.groups else []
        return np.concatenate([self.tested(fold), fold.cross_check, *validation])


def title_of(target: str, group: str | None) -> str:
    return f"{target} in {group}" if group else target


@dataclass(frozen=True)
class Design:
    units: Sequence[Unit]
    targets: Sequence[TargetData] = ()
    skipped: Mapping[str, TargetSkipped] = field(default_factory=dict)
    """Why a target cannot be scored, by its name."""
    notes: Sequence[str] = ()
    seeds: Seeds = (0,)
    keep_models: Keep = "none"
    """Only the design that gives a task's scores keeps its folds' models."""

    @property
    def patients(self) -> list[str]:
        return [unit.patient for unit in self.units]

    def strata(self) -> Indices:
        names = np.array([unit.trait("stratum") or "" for unit in self.units], dtype=object)
        return np.unique(names, return_inverse=True)[1]

    def slides_of(self, patients: Collection[str] | None = None) -> dict[str, list[str]]:
        slides: dict[str, list[str]] = defaultdict(list)
        wanted = None if patients is None else set(patients)
        for unit in self.units:
            if wanted is None or unit.patient in wanted:
                slides[unit.patient] += unit.slides
        return slides

    def population(self, cohort: str | None) -> list[str]:
        """Returns the patients of the external `cohort`, or else those whom the folds test. Where
        the folds test nobody, it returns those whom they train on."""
        external = [t.cohorts[cohort] for t in self.targets if cohort and cohort in t.cohorts]
        folds = [fold for target in self.targets for fold in target.folds]
        tested = [fold.test for fold in folds if len(fold.test)]
        return self._patients_in(external or tested or [fold.train_val for fold in folds])

    def tested_patients(self) -> list[str]:
        return self._patients_in([t.tested(fold) for t in self.targets for fold in t.folds])

    def _patients_in(self, parts: list[Indices]) -> list[str]:
        rows = {row for part in parts for row in part.tolist()}
        return sorted({self.units[row].patient for row in rows})


def units_of(cohort: Cohort) -> list[Unit]:
    records = grouped(cohort.records, lambda record: record.unit)
    return [Unit(name, tuple(records[name])) for name in sorted(records)]
