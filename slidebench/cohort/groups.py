"""The groups of a task's `by` column, within which its targets are fitted."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.labels import meaning
from slidebench.cohort.questions import Design
from slidebench.cohort.values import groups_of
from slidebench.specs.targets import Target

Mask = NDArray[np.bool_]

MIN_GROUP = 5
"""Patients. Fewer give no score, and so rare a value may be a stray cell's text."""


def large_groups(column: str, design: Design) -> dict[str, Mask]:
    patients = np.array([unit.patient for unit in design.units], object)
    groups = {
        name: members
        for name, members in groups_of(column, design.units).items()
        if len(set(patients[members])) >= MIN_GROUP
    }
    if left := len(patients) - sum(members.sum() for members in groups.values()):
        design.notes.append(
            f"{left} of {len(patients)} are in no group: their '{column}' is missing, or under "
            f"{MIN_GROUP} patients have it."
        )
    return groups


def groups_for(
    target: Target, groups: dict[str, Mask] | None, units: int
) -> Iterator[tuple[str | None, Mask]]:
    if groups is None:
        yield None, np.ones(units, bool)
        return
    by_meaning = {meaning(name): members for name, members in groups.items()}
    for name in {meaning(name): name for name in target.within}.values() or groups:
        yield name, by_meaning.get(meaning(name), np.zeros(units, bool))
