"""This module decides which slides are one patient's, for `run` and `init` alike.

A sign of identity is a column that is named like a patient's ID or holds TCGA barcodes. Any other
column of IDs is a weak sign, which counts only if it groups the rows as patients would. No two
patients may share a sign.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from slidebench.cohort.id_columns import (
    Named,
    first_spellings,
    id_parts,
    named,
    names_patient,
    names_person,
    patient_in,
    placeholders,
)
from slidebench.cohort.labels import Ambiguous
from slidebench.cohort.table import normalise_name, words
from slidebench.filenames import without_suffix
from slidebench.genomics.tcga import patient_barcode
from slidebench.specs.task import TaskSpec
from slidebench.specs.yaml_file import as_yaml

Ids = dict[str, str]
"""A row's IDs by column. An empty cell gives an empty ID."""

_USUAL_NAMES = ["patient_id", "patient id", "patientid", "patient"]
_USUAL_NAMES += [n.replace("patient", who) for who in ("case", "subject") for n in _USUAL_NAMES]
_USUAL_NAMES += ["case_submitter_id", "submitter_id", "bcr_patient_barcode"]
_LEAST_IDS = 6
_MOST_CATEGORIES = 14
"""So few values are more likely stains, hospitals or diagnoses than people."""
_FRACTION = re.compile(r"-?\d*[.,]\d+")

NO_SIGN = (
    "Slides with no sign of whose they are were each taken as a patient. If a patient has several, "
    "they may be on both sides of a split, which inflates scores."
)


@dataclass(frozen=True)
class _GroupLimits:
    """A weak sign counts only while its average group has no more rows than these."""

    to_choose: float
    to_stop: float
    to_overrule: float
    """This stops a run although the table has a column that is surely of people."""


_GROUP_LIMITS = {
    Named.PATIENT_AND_MORE: _GroupLimits(math.inf, math.inf, math.inf),
    Named.RECORD: _GroupLimits(12, 12, 5),
    None: _GroupLimits(12, 12, 5),  # It starts each slide's ID.
    Named.ABOUT_PATIENT: _GroupLimits(0, 12, 0),
    Named.OTHER_ID: _GroupLimits(2, 5, 2),
}


@dataclass
class LabelRow:
    slide: str
    patient: str
    """It is empty where the table should name a patient, and does not."""
    is_anonymous: bool
    """Nothing tells whose slide it is, so it stands for its patient."""
    ids: Ids
    sample: str | None
    cells: dict[str, str]
    place: str
    """The file and line."""
    pattern_error: str = ""
    """This says why a pattern gave no ID. It matters only if `where` keeps the row."""


def ids_of(rows: Sequence[Mapping[str, str]], slides: str, taken: Collection[str]) -> list[Ids]:
    """Returns the IDs in each row of one file. The `taken` columns hold something else."""
    found: list[Ids] = [{} for _ in rows]
    others, names = {normalise_name(column) for column in taken}, [row[slides] for row in rows]
    for column in rows[0]:
        if normalise_name(column) in others:
            continue
        cells = [row[column] for row in rows]
        if column != slides and _holds_ids(column, cells, names):
            own = list(map(patient_in, cells))
            unreal = placeholders(own)
            for ids, text in zip(found, own, strict=True):
                ids[column] = "" if text in unreal else text
        elif "tcga" in "".join(cells).lower():
            for ids, cell in zip(found, cells, strict=True):
                if barcode := patient_barcode(cell):
                    ids[column] = barcode
            if column != slides and is_filled(column, found):
                for ids, cell in zip(found, cells, strict=True):
                    if not patient_in(cell):
                        ids[column] = ""
    return found


def _holds_ids(column: str, cells: Sequence[str], slides: Sequence[str]) -> bool:
    if names_patient(column):
        return True
    if any(all(c == str(i) for i, c in enumerate(cells, first)) for first in (0, 1)):
        return False  # It counts the rows.
    if all(cell and slide.startswith(cell) for cell, slide in zip(cells, slides, strict=True)):
        return True
    if named(column) is Named.ABOUT_PATIENT:
        values = set(map(patient_in, cells)) - {""}
        coded = [text for text in values if re.search(r"\d", text)]
        return 2 * len(coded) > len(values) and not any(map(_FRACTION.fullmatch, coded))
    return named(column) is not None


@dataclass(frozen=True)
class Signs:
    strong: list[str]
    """The best comes first: it leaves out fewest slides, and then keeps most together."""
    weak: list[str]
    partial: Collection[str] = ()
    """Some file lacks these columns, so the task cannot name them."""

    @classmethod
    def of(cls, rows: Sequence[Ids], slides: str) -> "Signs":
        cells: dict[str, list[str]] = defaultdict(list)
        for ids in rows:
            for column in filter(ids.get, ids):
                cells[column].append(ids[column])
        counts = {column: len(set(own)) for column, own in cells.items()}

        def rank(column: str) -> tuple[int, int, int, bool]:
            # A row without the column takes the next, but one with an empty ID is left out.
            gaps = sum(ids.get(column) == "" for ids in rows)
            usual = [*_USUAL_NAMES, normalise_name(column)].index(normalise_name(column))
            return gaps, counts[column] - len(cells[column]), usual, column != slides

        ranked = sorted(cells, key=rank)
        telling = [c for c in ranked if names_patient(c) or all(map(patient_barcode, cells[c]))]
        # `case` may mean case or control, and `case_no` may count one patient's visits.
        least = min(_LEAST_IDS, max((counts[column] for column in telling), default=0))
        strong = [
            column
            for column in telling
            if counts[column] >= (least if len(words(column)) > 1 else max(3, least))
            or patient_barcode(cells[column][0])
        ]
        return cls(strong, [column for column in ranked if column not in telling])

    def chosen(self, rows: Sequence[Ids]) -> list[str]:
        """Where the task names no patient, a row's is in the first of these that it has."""
        numbered = [str(number) for number in range(len(rows))]
        grouping = (
            column
            for column in self.weak
            if is_filled(column, rows)
            and _groups_as_people(column, rows, numbered, _GROUP_LIMITS[named(column)].to_choose)
        )
        return self.strong or list(grouping)[:1]


def is_filled(column: str, rows: Sequence[Ids]) -> bool:
    return 2 * sum(bool(ids.get(column)) for ids in rows) > len(rows)


def _groups_as_people(
    column: str, rows: Sequence[Ids], members: Sequence[str], most: float
) -> bool:
    """Tells whether a weak sign puts each member in one of many small groups."""
    pairs = {
        (ids[column], member) for ids, member in zip(rows, members, strict=True) if ids.get(column)
    }
    groups = len({group for group, _ in pairs})
    is_nested = len(pairs) == len({member for _, member in pairs})
    are_many = groups > min(_MOST_CATEGORIES, len(pairs) / 2) or most == math.inf
    return is_nested and are_many and _LEAST_IDS <= groups < len(pairs) <= most * groups


def copy_slides(rows: Sequence[LabelRow]) -> bool:
    """Tells whether the patients' IDs only repeat the slides', and so say nothing."""

    def stem(text: str) -> str:
        return without_suffix(PureWindowsPath(text).name).casefold()

    own = [row for row in rows if row.patient and not patient_barcode(row.patient)]
    is_one_each = len({row.patient for row in own}) == len({row.slide for row in own})
    return bool(own) and is_one_each and all(stem(r.patient) == stem(r.slide) for r in own)


def _advice(task: TaskSpec, **settled: object) -> str:
    """A task has one `identity`, so the line holds what the task has settled already."""
    keys = task.identity.model_dump(mode="json", exclude_defaults=True) | settled
    line = f"`identity: {as_yaml(keys)}`"
    if "identity" in task.model_fields_set:
        return f"replace the task's `identity` with {line}"
    return f"add {line} to the task"


def one_spelling(rows: Sequence[LabelRow], task: TaskSpec) -> dict[str, str]:
    """Maps each spelling to its patient's ID. A sole spelling stays, as folds follow from it."""
    first = {row.patient: row for row in reversed(rows) if row.patient}
    spelt = _spellings(first, task)
    if not task.identity.spellings and (others := sorted(t for t in spelt if spelt[t] != t)):
        # The answer holds for all such pairs, so the most doubtful one is shown.
        other = min(others, key=lambda text: id_parts(text) == id_parts(spelt[text]))
        one = spelt[other]
        raise Ambiguous(
            f"'{one}' ({first[one].place}) and '{other}' ({first[other].place}) may be one "
            f"patient. If all such IDs are, {_advice(task, spellings='same')}. "
            f"If none are, {_advice(task, spellings='different')}."
        )
    return spelt


def _spellings(ids: Collection[str], task: TaskSpec) -> dict[str, str]:
    return {t: t for t in ids} if task.identity.spellings == "different" else first_spellings(ids)


def refuse_split_patients(rows: Sequence[LabelRow], signs: Signs, task: TaskSpec) -> None:
    """Stops if two patients share a sign."""
    ids, patients = [row.ids for row in rows], [row.patient for row in rows]
    people = (c for c in signs.strong if names_person(c) and is_filled(c, ids))
    is_sure = (any(people) and not copy_slides(rows)) or all(map(patient_barcode, patients))

    def counts(column: str) -> bool:
        sizes = _GROUP_LIMITS[named(column)]
        most = sizes.to_overrule if is_sure else sizes.to_stop
        return _groups_as_people(column, ids, patients, most)

    holders: dict[tuple[str, str], LabelRow] = {}
    for column in signs.strong + signs.weak:
        values = {row.ids.get(column, "") for row in rows} - {""}
        if column not in signs.strong and not counts(column):
            values = set(filter(patient_barcode, values))
        spelt = _spellings(values, task)
        for row in rows:
            if row.ids.get(column) not in spelt:
                continue
            shared = spelt[row.ids[column]]
            # A barcode means the same in every column.
            first = holders.setdefault(("" if patient_barcode(shared) else column, shared), row)
            if first.patient != row.patient:
                raise Ambiguous(
                    f"'{first.patient}' ({first.place}) and '{row.patient}' ({row.place}) count as "
                    f"two patients, but share '{row.ids[column]}' in '{column}'. If they are one, "
                    f"{_naming(column, ids, signs)}. If '{column}' says nothing of the patient, "
                    f"{_advice(task, ignore=[*task.identity.ignore, column])}."
                )


def _naming(column: str, rows: Sequence[Ids], signs: Signs) -> str:
    if column in signs.partial:
        return "give them one ID"
    gaps = sum(ids.get(column) == "" for ids in rows)
    cost = f" (this leaves out the slides with no ID there: {gaps})" if gaps else ""
    return (
        f"write `patient: {as_yaml(column)}` under `columns`, in place of any other patient "
        f"column or pattern{cost}"
    )
