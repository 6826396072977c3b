"""The parts of a design."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.folds import Fold, Indices
from slidebench.cohort.records import Cohort, Record
from slidebench.grouping import grouped
from slidebench.targets.kinds import TargetKind


class TargetSkipped(Exception):
    """Why a target cannot be scored. A class's name may be a stray cell's text, so only the
    user sees `classes`."""

    def __init__(self, reason: str, classes: str = "") -> None:
        super().__init__(f"{reason} ({classes})" if classes else reason)
        self.reason, self.classes = reason, classes


@dataclass(frozen=True)
class Unit:
    """What gets one label and one prediction."""

    id: str
    records: tuple[Record, ...]

    @property
    def patient(self) -> str:
        return self.records[0].patient

    @property
    def slides(self) -> tuple[str, ...]:
        return tuple(record.slide for record in self.records)

    def trait(self, name: str) -> str | None:
        """None unless its slides agree."""
        values = {record.traits.get(name) for record in self.records} - {None}
        return values.pop() if len(values) == 1 else None


@dataclass(frozen=True)
class TargetData:
    name: str
    kind: TargetKind
    outputs: tuple[str, ...]
    """The classes, the biomarkers, or the name of the one value."""
    labels: NDArray[Any]
    """For each unit of the design, as in `TrainingData`. A missing number is NaN."""
    folds: list[Fold]
    groups: dict[str, Indices] = field(default_factory=dict)
    """The biomarkers that count, in the groups that are averaged."""
    cohorts: dict[str, Indices] = field(default_factory=dict)
    """Units that every fold's model predicts, beside its own test units."""
    group: str | None = None
    """The value of the task's `by` column."""
    half_samples: list[Fold] = field(default_factory=list)
    """They add to a score's error, and nothing to the score."""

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
        """In bytes that are the same on every machine."""
        if self.labels.dtype.kind == "f":
            return np.where(np.isnan(self.labels), np.nan, self.labels).astype("<f8")
        return self.labels.astype("<i2")

    @property
    def counted(self) -> Indices:
        """The outputs that are scored."""
        return np.unique(np.concatenate([*self.groups.values()] or [np.arange(len(self.outputs))]))

    def tested(self, fold: Fold) -> Indices:
        return np.concatenate([fold.test, *self.cohorts.values()])

    def predicted(self, fold: Fold) -> Indices:
        """The tested units, the cross-check and, where thresholds are needed, validation."""
        validation = [fold.validation] if self.groups else []
        return np.concatenate([self.tested(fold), fold.cross_check, *validation])


def title_of(target: str, group: str | None) -> str:
    return f"{target} in {group}" if group else target


@dataclass(frozen=True)
class Design:
    units: list[Unit]
    targets: list[TargetData] = field(default_factory=list)
    skipped: dict[str, TargetSkipped] = field(default_factory=dict)
    """Why a target cannot be scored, by its name."""
    notes: list[str] = field(default_factory=list)

    @property
    def patients(self) -> list[str]:
        """Each unit's."""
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
        """The patients of one of the questions' `cohorts`, or else those whom the folds test.
        Where the folds test nobody, it is those whom they train on."""
        parts = [q.cohorts[cohort] for q in self.targets if cohort and cohort in q.cohorts]
        folds = [fold for target in self.targets for fold in target.folds]
        parts = (
            parts or [fold.test for fold in folds if len(fold.test)] or [f.train_val for f in folds]
        )
        return sorted({self.units[row].patient for row in np.unique(np.concatenate(parts))})

    def tested_patients(self) -> list[str]:
        rows = {row for q in self.targets for fold in q.folds for row in q.tested(fold).tolist()}
        return sorted({self.units[row].patient for row in rows})


def units_of(cohort: Cohort) -> list[Unit]:
    records = grouped(cohort.records, lambda record: record.unit)
    return [Unit(name, tuple(records[name])) for name in sorted(records)]
