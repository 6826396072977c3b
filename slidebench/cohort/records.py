"""This module turns a task's table into a `Cohort`, which has one checked record a slide."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

from slidebench.cohort.ambiguous_labels import refuse_doubtful_labels
from slidebench.cohort.id_columns import names_patient, placeholders
from slidebench.cohort.identity import (
    NO_SIGN,
    LabelRow,
    Signs,
    copy_slides,
    one_spelling,
    refuse_split_patients,
)
from slidebench.cohort.labels import is_missing, meaning, number, recoded
from slidebench.cohort.rows import TRAITS, RowReader
from slidebench.cohort.table import normalise_name
from slidebench.errors import UserError, abbreviate
from slidebench.grouping import grouped
from slidebench.specs.task import WHOLE_TABLE, Table, TaskSpec
from slidebench.terminal import log

_TWO_PARTITIONS = "patient is also on a side nearer to test"
_COPY = "same content as another slide"


class Partition(IntEnum):
    TRAIN = 0
    VAL = 1
    TEST = 2


SIDES = {
    **dict.fromkeys(("train", "training", "development"), Partition.TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation"), Partition.VAL),
    **dict.fromkeys(("test", "testing"), Partition.TEST),
}


@dataclass(frozen=True)
class Record:
    slide: str
    patient: str
    unit: str
    site: str | None
    scanner: str | None
    partition: Partition | None
    cohort: str | None
    """The external cohort that it belongs to. Its partition is then the test set."""
    given_partitions: tuple[Partition | None, ...]
    mpp: float | None
    cells: dict[str, str]
    """Those that targets and clinical analyses read."""
    sample: str | None
    traits: dict[str, str]
    """Its stratum, cancer and organ, where known."""
    place: str = field(compare=False)

    @property
    def precedence(self) -> tuple[int, str]:
        """A patient stays only where this is highest, which is nearest to the test set."""
        return self.partition or Partition.TRAIN, self.cohort or ""


@dataclass(frozen=True)
class Exclusion:
    """An exclusion says why a slide is left out. Only its `reason` may be published."""

    slide: str
    reason: str
    detail: str = ""
    is_failure: bool = False
    """The slide could not be used, though the task asks for it."""


@dataclass(frozen=True)
class Cohort:
    """A cohort has the slides that are still in a task, and says why the others are not."""

    records: Sequence[Record]
    excluded: Sequence[Exclusion] = ()
    notes: Sequence[str] = ()
    slides_are_patients: bool = False
    """Slides that are split had no sign of identity, so each was taken as its own patient."""
    filtered: Sequence[str] = ()
    """The slides whose rows `where` dropped."""

    @property
    def slide_ids(self) -> list[str]:
        return [record.slide for record in self.records]

    def without(self, exclusions: Iterable[Exclusion]) -> "Cohort":
        """Returns the cohort less these slides. Only a slide's first exclusion is kept."""
        first = {exclusion.slide: exclusion for exclusion in reversed(list(exclusions))}
        excluded = [first[record.slide] for record in self.records if record.slide in first]
        records = [record for record in self.records if record.slide not in first]
        return replace(self, records=records, excluded=[*self.excluded, *excluded])

    def with_notes(self, *notes: str) -> "Cohort":
        return replace(self, notes=[*self.notes, *notes])


def read_cohort(
    task: TaskSpec, path: Callable[[str], Path], named_at: Callable[[str], str] | None = None
) -> Cohort:
    records: dict[str, Record] = {}
    excluded: list[Exclusion] = []
    notes: list[str] = []
    reader = RowReader(task, path, named_at, notes)
    tables = {}
    for name, table in task.tables.items():
        if table.optional and (absent := [f for f in files_of(table) if not path(f).exists()]):
            lacking = abbreviate(Path(file).name for file in absent)
            notes.append(f"The cohort {name} is left out: {lacking} is absent.")
        else:
            tables[name] = table
    rows_of, signs = reader.read(tables)
    for rows in rows_of.values():
        _drop_placeholders([row for row in rows if not row.is_anonymous])
    _settle_patients(task, [row for rows in rows_of.values() for row in rows if row.slide], signs)
    wanted, is_by_patient = task.label_columns, task.unit == "patient" and task.names("patient")
    split: list[LabelRow] = []
    for name, rows in rows_of.items():
        for row in rows:
            if not row.slide:
                excluded.append(Exclusion("", "row has no slide ID", row.place))
                continue
            record = _record(task, row, name, wanted, is_by_patient)
            records[row.slide] = _one_of(records.get(row.slide, record), record, excluded)
            if not record.cohort:
                split.append(row)
    # Where files are named after their patients, the task says so by naming one column for both.
    is_declared = task.columns.patient == task.columns.slide and names_patient(task.columns.slide)
    is_copied = not is_declared and copy_slides(split)
    slides_are_patients = is_copied or any(row.is_anonymous for row in split)
    if slides_are_patients:
        notes.append(NO_SIGN)
    ordered = [records[slide] for slide in sorted(records)]
    cohort = Cohort(ordered, excluded, notes, slides_are_patients, reader.filtered)
    # Such a slide could belong to a patient in another partition.
    return cohort.without(
        Exclusion(r.slide, "no patient ID", r.place) for r in ordered if not r.patient
    )


def files_of(table: Table) -> list[str]:
    return [*table.file, *(join.file for join in table.join)]


def keep_scorable(task: TaskSpec, cohort: Cohort, needs_labels: bool) -> Cohort:
    """Leaves out what the split has no place for, and units without any label."""
    if task.has_partitions:
        if cohort.records and all(record.partition is None for record in cohort.records):
            raise UserError(
                f"The split column '{task.split.column}' is empty. Fill it with train, val and "
                "test, or write `split: {kind: kfold}`."
            )
        cohort = cohort.without(_in_two_partitions(cohort.records))
    if task.split.group == "site":
        unsited = (r for r in cohort.records if r.site is None and r.partition != Partition.TEST)
        cohort = cohort.without(Exclusion(record.slide, "no site") for record in unsited)
    if not cohort.records and cohort.excluded:
        reasons = abbreviate(dict.fromkeys(exclusion.reason for exclusion in cohort.excluded))
        raise UserError(f"No slide of '{task.name}' is left ({reasons}).")
    if needs_labels:
        refuse_doubtful_labels(task, cohort.records)
    if task.genomics or not needs_labels:
        return cohort
    labelled = set()
    for target in task.targets:
        # A `map` may give a value to an empty cell.
        recode = recoded(target.map if target.column else {})
        labelled |= {
            r.unit
            for r in cohort.records
            for column in filter(None, (target.columns[0], target.censored_time))
            if not (is_missing(r.cells[column]) and is_missing(recode(r.cells[column])))
        }
    return cohort.without(
        Exclusion(r.slide, "no label") for r in cohort.records if r.unit not in labelled
    )


def _record(
    task: TaskSpec, row: LabelRow, table: str, wanted: list[str], is_by_patient: bool
) -> Record:
    def cell(column: str | None) -> str | None:
        return None if column is None or is_missing(row.cells[column]) else row.cells[column]

    def partition_in(column: str | None) -> Partition | None:
        if (text := cell(column)) and normalise_name(text) not in SIDES:
            raise UserError(f"{row.place}: the split '{text}' must be train, val, test or empty.")
        return SIDES[normalise_name(text)] if text else None

    def origin(column: str | None) -> str | None:
        # `NA` is a real TCGA site code, so only an empty cell is a missing site.
        return (column and normalise_name(row.cells[column])) or None

    columns, is_whole = task.columns, table == WHOLE_TABLE
    if (mpp := cell(columns.mpp)) and (number(mpp) or 0) <= 0:
        raise UserError(f"{row.place}: '{mpp}' is not a number of microns a pixel, such as 0.25.")
    named = {trait: getattr(columns, trait) or trait for trait in TRAITS}
    traits = {trait: cell(column) for trait, column in named.items() if column in row.cells}
    return Record(
        slide=row.slide,
        patient=row.patient,
        unit=row.patient if is_by_patient else row.slide,
        site=origin(columns.site),
        scanner=origin(columns.scanner),
        partition=partition_in(task.split.column)
        if is_whole
        else SIDES.get(normalise_name(table), Partition.TEST),
        cohort=None if is_whole or normalise_name(table) in SIDES else table,
        given_partitions=tuple(map(partition_in, task.split.columns)),
        mpp=number(mpp) if mpp else task.mpp,
        cells={column: row.cells[column] for column in wanted},
        sample=row.sample,
        traits={trait: meaning(text) for trait, text in traits.items() if text},
        place=row.place,
    )


def _one_of(earlier: Record, later: Record, excluded: list[Exclusion]) -> Record:
    if earlier == later:
        return earlier
    moved = replace(earlier, partition=later.partition, cohort=later.cohort)
    if moved != later or earlier.partition is None or later.partition is None:
        raise UserError(
            f"{earlier.place} and {later.place} give the slide '{later.slide}' different values. "
            "Keep one row a slide."
        )
    dropped, kept = sorted((earlier, later), key=lambda record: record.precedence)
    excluded.append(Exclusion(dropped.slide, _TWO_PARTITIONS, dropped.place))
    return kept


def _drop_placeholders(rows: list[LabelRow]) -> None:
    if unreal := placeholders(row.patient for row in rows):
        log.warning(
            "Taken as no patient ID: %s.", abbreviate(f"'{text}'" for text in sorted(unreal))
        )
    for row in rows:
        if row.patient in unreal:
            row.patient = ""


def _settle_patients(task: TaskSpec, rows: list[LabelRow], signs: Signs) -> None:
    """Gives each patient one spelling, and checks that no other sign makes two of them one."""
    # Slides' own IDs are file names, in which 007 and 7 differ.
    identified = [row for row in rows if not row.is_anonymous]
    spelt = one_spelling(identified, task)
    for row in identified:
        row.patient = spelt.get(row.patient, "")
    refuse_split_patients([row for row in rows if row.patient], signs, task)


def _in_two_partitions(records: Sequence[Record]) -> list[Exclusion]:
    nearest = {r.patient: r for r in sorted(records, key=lambda record: record.precedence)}
    found = []
    for record in records:
        kept = nearest[record.patient]
        if record.partition is None:
            found.append(Exclusion(record.slide, "not in the split"))
        elif record.precedence != kept.precedence:
            name = kept.cohort or Partition(kept.precedence[0]).name.lower()
            found.append(
                Exclusion(record.slide, _TWO_PARTITIONS, f"{record.patient} stays in {name}")
            )
    return found


def resolve_given_partitions(records: Sequence[Record], fold: int) -> dict[str, Partition]:
    """Returns each patient's partition in a given fold. Of several, it is the nearest to test."""
    nearest: dict[str, Partition] = {}
    for record in records:
        if (partition := record.given_partitions[fold]) is not None:
            nearest[record.patient] = max(partition, nearest.get(record.patient, partition))
    return nearest


def copies(
    records: Sequence[Record], digests: dict[str, str], is_per_patient: bool = False
) -> list[Exclusion]:
    """One file under several IDs counts once. Under two patients, nobody knows whose it is.
    What is given per patient is shared by that patient's slides, and is no copy."""
    found = []
    for first, *others in grouped(records, lambda record: digests[record.slide]).values():
        if any(record.patient != first.patient for record in others):
            found.append(Exclusion(first.slide, _COPY, others[0].slide))
        elif is_per_patient:
            continue
        found += [Exclusion(record.slide, _COPY, first.slide) for record in others]
    return found
