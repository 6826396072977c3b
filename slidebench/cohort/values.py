"""This module turns the cells of a task's units into a target's array of labels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.design import Unit
from slidebench.cohort.labels import (
    Ambiguous,
    find_classes,
    flag,
    meaning,
    numbers,
    recoded,
    stated,
)
from slidebench.cohort.samples import Genomics
from slidebench.errors import Outcome, UserError, abbreviate
from slidebench.plugin.interface import UNKNOWN
from slidebench.specs.task import FollowUp, Target
from slidebench.targets.kinds import KINDS

Floats = NDArray[np.float64]


def labels_of(
    target: Target, units: Sequence[Unit], genomics: Genomics | None
) -> tuple[tuple[str, ...], NDArray[Any]]:
    """Returns the names of the target's outputs, and each unit's label."""
    if target.gene:
        assert genomics is not None
        rows = [genomics.row(unit.records[0]) for unit in units]
        calls = genomics.altered(target.gene, target.alterations)[rows]
        return ("wild type", "altered"), calls.astype(np.intp)
    kind = KINDS[target.kind]
    if kind.has_times:
        return (target.name,), follow_up(target, units, target.map)
    if target.threshold is not None:
        names = (f"below {target.threshold:g}", f"at least {target.threshold:g}")
        return names, _reaches(target, target.threshold, units)
    assert target.column is not None
    if kind.is_continuous:
        return (target.name,), numeric(target.column, units, target.map)
    recode, texts = recoded(target.map), _places(target.column, units)
    classes = find_classes(target, map(recode, texts))
    labels = _one_per_unit(target.column, units, lambda text: classes.index.get(recode(text)))
    return classes.names, np.array([UNKNOWN if i is None else i for i in labels], np.intp)


def is_known(labels: NDArray[Any]) -> NDArray[np.bool_]:
    if labels.dtype.kind != "f":
        return np.asarray(labels != UNKNOWN)
    return np.asarray(np.isfinite(labels).reshape(len(labels), -1).all(axis=1))


def numeric(column: str, units: Sequence[Unit], new_values: Mapping[str, str] = {}) -> Floats:
    """Returns each unit's number, or NaN. Each file may have its own decimal mark."""
    recode, values = recoded(new_values), dict[str, float]()
    by_file: dict[str, dict[str, str]] = {}
    for text, place in _places(column, units).items():
        by_file.setdefault(place.rpartition(",")[0], {})[recode(text)] = place
    for places in by_file.values():
        values |= numbers(column, places)
    return np.array(_one_per_unit(column, units, lambda text: values.get(recode(text))), np.float64)


def follow_up(spec: FollowUp, units: Sequence[Unit], new_values: Mapping[str, str] = {}) -> Floats:
    """Returns [units, 2]: the time, and 1 for an event or 0 for censoring. NaN is missing."""
    time_column, status_column = spec.columns[:2]
    recode = recoded(new_values)
    events, places = {}, _places(status_column, units)
    statuses = stated(map(recode, places))
    for text in places:
        if recode(text) not in statuses:
            continue
        if (said := flag(recode(text), is_event=bool(spec.event))) is None:
            raise Ambiguous(
                f"{places[text]}: '{recode(text)}' in '{status_column}' must be 1 or 0, or yes or "
                "no. Make it event, censored or null."
            )
        events[text] = said == bool(spec.event)
    seen = np.array(_one_per_unit(status_column, units, events.get), np.float64)
    times = numeric(time_column, units)
    if spec.censored_time:
        last_seen = numeric(spec.censored_time, units)
        times = np.where((seen == 0) & np.isfinite(last_seen), last_seen, times)
    return np.column_stack([times, seen])


def groups_of(column: str, units: Sequence[Unit]) -> dict[str, NDArray[np.bool_]]:
    """Returns a mask of the units with each value, under the value's first spelling."""
    names = {meaning(text): text for text in sorted(stated(_places(column, units)), reverse=True)}
    own = np.array(_one_per_unit(column, units, lambda text: names.get(meaning(text))), object)
    return {name: own == name for name in sorted(names.values())}


def _reaches(target: Target, threshold: float, units: Sequence[Unit]) -> NDArray[np.intp]:
    """A time that was censored before the threshold may yet have reached it."""
    if target.column:
        values = numeric(target.column, units, target.map)
        is_below = values < threshold
    else:
        values, events = follow_up(target, units, target.map).T
        is_below = (values < threshold) & (events == 1)
    return np.where(values >= threshold, 1, np.where(is_below, 0, UNKNOWN)).astype(np.intp)


def _places(column: str, units: Sequence[Unit]) -> dict[str, str]:
    return {r.cells[column]: r.place for unit in reversed(units) for r in unit.records}


def _one_per_unit(
    column: str, units: Sequence[Unit], read: Callable[[str], Outcome | None]
) -> list[Outcome | None]:
    values = []
    for unit in units:
        found = {read(record.cells[column]): record for record in unit.records}
        found.pop(None, None)
        if len(found) > 1:
            cells = abbreviate(f"'{r.cells[column]}' in {r.place}" for r in found.values())
            raise UserError(
                f"The patient '{unit.id}' has different values of '{column}' ({cells}). "
                "If the value belongs to the slide, set `unit: slide` in the task."
            )
        values.append(next(iter(found), None))
    return values
