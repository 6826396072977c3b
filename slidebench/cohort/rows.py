"""This module reads a task's label files as rows: renamed, joined, filtered and recoded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from slidebench.cohort.ambiguous_labels import (
    may_time_death,
    places_of,
    refuse_early_deaths,
    wildcard_problems,
)
from slidebench.cohort.id_columns import named, names_patient, patient_in
from slidebench.cohort.identity import Ids, LabelRow, Signs, ids_of
from slidebench.cohort.labels import Ambiguous, is_missing, meaning, recoded
from slidebench.cohort.table import Row, normalise_name, read_table
from slidebench.errors import UserError, abbreviate, suggest
from slidebench.filenames import without_suffix
from slidebench.genomics.tcga import patient_barcode, sample_key
from slidebench.specs.task import Join, Table, TaskSpec
from slidebench.terminal import log

_COMPARABLE: dict[str, Callable[[str], str]] = {
    "slide": without_suffix,
    "sample": sample_key,
    "patient": patient_in,
}
TRAITS = ("stratum", "cancer", "organ")
_WIDE = 300
"""A table with more columns is a matrix of genes or features, too large to hold whole."""


@dataclass(frozen=True)
class _File:
    path: Path
    spelt: dict[str, str]
    """This maps the task's name for each column to the file's."""
    rows: list[Row]
    ids: list[Ids]
    columns: set[str]
    """These were searched for IDs. The names are normalised."""


class _JoinedFile:
    """This is a further file, whose columns are added to a table's rows."""

    def __init__(self, join: Join, path: Path, named_at: Callable[[str], str] | None) -> None:
        self.join, self._path = join, path
        ((self._role, key),) = join.keys.items()
        self._rows: dict[str, Row] = {}
        self._asked: set[str] = set()
        rows = read_table(path, [key, *join.columns], (), join.sheet, named_at)
        for row in rows:
            if not (name := _COMPARABLE[self._role](row.cells[key])):
                continue
            earlier = self._rows.setdefault(name, row)
            if any(meaning(earlier.cells[c]) != meaning(row.cells[c]) for c in join.columns):
                raise UserError(
                    f"{path}: lines {earlier.line} and {row.line} give '{row.cells[key]}' "
                    f"different values. Keep one row a {self._role}."
                )

    def cells_for(self, ids: Mapping[str, str]) -> dict[str, str]:
        name = _COMPARABLE[self._role](ids.get(self._role, ids["slide"]))
        self._asked.add(name)
        row = self._rows.get(name)
        return {column: row.cells[column] for column in self.join.columns} if row else {}

    def refuse_poor_match(self) -> None:
        asked, offered = self._asked - {""}, self._rows.keys()
        if (matched := len(asked & offered)) * 2 < max(1, min(len(asked), len(offered))):
            raise UserError(
                f"Only {matched} of the table's {len(asked)} {self._role} IDs are in {self._path}. "
                f"It has, for example, '{min(offered - asked, default='')}', and the table "
                f"'{min(asked - offered, default='')}'."
            )


@dataclass
class RowReader:
    task: TaskSpec
    path: Callable[[str], Path]
    named_at: Callable[[str], str] | None
    notes: list[str]
    filtered: list[str] = field(default_factory=list)
    """The slides that `where` dropped."""
    _id_columns: dict[str, str] = field(default_factory=dict)
    """Each keeps one spelling, since files may differ in letter case."""

    def read(self, tables: Mapping[str, Table]) -> tuple[dict[str, list[LabelRow]], Signs]:
        """Returns each table's rows, and the signs of identity in all of them."""
        files = {name: [self._file(t, file) for file in t.file] for name, t in tables.items()}
        ids = [ids for own in files.values() for file in own for ids in file.ids]
        signs = Signs.of(ids, self._id_column(self.task.columns.slide))
        headers = [file.columns for own in files.values() for file in own]
        found = signs.strong + signs.weak
        partial = [c for c in found if any(normalise_name(c) not in h for h in headers)]
        signs, chosen = replace(signs, partial=partial), signs.chosen(ids)
        return {name: self._rows(t, files[name], chosen) for name, t in tables.items()}, signs

    def _id_column(self, name: str) -> str:
        return self._id_columns.setdefault(normalise_name(name), name)

    def _file(self, table: Table, file: str) -> _File:
        task, path = self.task, self.path(file)
        joined = {normalise_name(column): column for join in table.join for column in join.columns}
        spelt = self._spellings(table)
        spelt = {name: own and joined.get(normalise_name(own), own) for name, own in spelt.items()}
        own = [c for c in dict.fromkeys(spelt.values()) if c and normalise_name(c) not in joined]
        if (slides := spelt[task.columns.slide]) not in own:
            raise UserError(
                f"{path} needs its own '{task.columns.slide}': not in `lacks` or a `join`."
            )

        def is_wanted(column: str, first: Row) -> bool:
            cell = first.cells[column]
            may_be_id = (
                named(column) or first.cells[slides].startswith(cell) or patient_barcode(cell)
            )
            return len(first.cells) <= _WIDE or bool(may_be_id) or may_time_death(column)

        rows = read_table(path, own, TRAITS[1:], table.sheet, self.named_at, is_wanted)
        roles = task.columns.model_dump(exclude={"slide", "patient", "sample"}, exclude_none=True)
        taken = [spelt[column] for column in (*roles.values(), *task.label_columns)]
        found = ids_of([row.cells for row in rows], slides, [*taken, *task.identity.ignore])
        names = {column: self._id_column(column) for column in rows[0].cells}
        found = [{names[column]: ids[column] for column in ids} for ids in found]
        used = [column for column in (*own, *TRAITS[1:]) if column in names]
        used += filter(may_time_death, names)
        rows = [Row(row.line, {column: row.cells[column] for column in used}) for row in rows]
        return _File(path, spelt, rows, found, set(map(normalise_name, names)))

    def _rows(self, table: Table, files: Sequence[_File], chosen: Sequence[str]) -> list[LabelRow]:
        joins = [_JoinedFile(join, self.path(join.file), self.named_at) for join in table.join]
        rows = [row for file in files for row in self._file_rows(table, file, joins, chosen)]
        for joined in joins:
            joined.refuse_poor_match()
        for column, values in table.where.items():
            rows = self._where(rows, column, values)
        for row in rows:
            if row.pattern_error:
                raise UserError(f"{row.place}: {row.pattern_error}")
        for column, new_values in table.recode.items():
            recode = recoded(new_values)
            wanted = normalise_name(column)
            names = [name for name in self._spellings(table) if normalise_name(name) == wanted]
            if set(names) & set(self.task.label_columns):
                places, where = places_of(column, rows), "that column's `recode`"
                if problems := wildcard_problems(column, places, new_values, where):
                    raise Ambiguous(problems[0])
            for row in rows:
                row.cells.update({name: recode(row.cells[name]) for name in names})
                if self.task.columns.patient in names and row.patient:
                    row.patient = patient_in(recode(row.patient))
        refuse_early_deaths(self.task, rows)
        return rows

    def _file_rows(
        self, table: Table, file: _File, joins: Sequence[_JoinedFile], chosen: Sequence[str]
    ) -> Iterator[LabelRow]:
        columns = self.task.columns
        slides, patients, samples = (
            file.spelt.get(c or "") for c in (columns.slide, columns.patient, columns.sample)
        )
        assert slides is not None
        if not patients and not table.patterns.patient:
            self._note_patients(file, chosen, slides)
        # The slide column gives a patient only by a barcode. Without one, other signs serve.
        has_barcodes = any(self._id_column(slides) in ids for ids in file.ids)
        is_unnamed = not patients or (patients == slides and has_barcodes)
        is_by_slide = patients == slides and not names_patient(slides)
        for row, row_ids in zip(file.rows, file.ids, strict=True):
            cells = row.cells | {column: "" for joined in joins for column in joined.join.columns}
            derived, pattern_error = _ids_from_patterns(table, cells[slides])
            sign = next((row_ids[c] for c in chosen if c in row_ids), None) if is_unnamed else None
            known = {"patient": derived["slide"] if sign is None else sign} if is_unnamed else {}
            for joined in joins:  # One may give the ID that the next is joined by.
                cells |= joined.cells_for(_ids(known | derived, cells, patients, samples))
            ids = _ids(known | derived, cells, patients, samples)
            is_anonymous = (is_unnamed or is_by_slide) and sign is None and "patient" not in derived
            cells |= {name: cells[column] if column else "" for name, column in file.spelt.items()}
            yield LabelRow(
                slide=ids["slide"],
                patient=ids["patient"],
                is_anonymous=is_anonymous,
                ids=row_ids,
                sample=ids.get("sample"),
                cells=cells,
                place=f"{file.path}, line {row.line}",
                pattern_error=pattern_error,
            )

    def _spellings(self, table: Table) -> dict[str, str]:
        """Maps the task's columns to the table's names, which are empty where it lacks one."""
        task = self.task
        asked = [*task.columns.model_dump().values(), task.split.column, *task.split.columns]
        asked += task.label_columns
        used: list[str] = [*filter(None, asked), *table.where, *table.recode]
        changes = table.rename | dict.fromkeys(table.lacks, "")
        if unused := [n for n in changes if normalise_name(n) not in map(normalise_name, used)]:
            name = unused[0]
            where = f"{self.named_at(name)}: " if self.named_at else ""
            raise UserError(
                f"{where}`rename` and `lacks` start from the task's columns, and it uses no "
                f"'{name}'. {suggest(name, used)}"
            )
        by_name = {normalise_name(name): new for name, new in changes.items()}
        return {name: by_name.get(normalise_name(name), name) for name in used}

    def _where(self, rows: list[LabelRow], column: str, values: Sequence[str]) -> list[LabelRow]:
        present = {meaning(text): text for text in {row.cells[column] for row in rows}}
        kept = {meaning(value) for value in values}
        if absent := [value for value in values if meaning(value) not in present]:
            listed = abbreviate((f"'{value}'" for value in absent), 10)
            if kept.isdisjoint(present):
                where = f"{self.named_at(absent[0])}: " if self.named_at else ""
                advice = suggest(absent[0], sorted(present.values()))
                raise UserError(f"{where}no row has {listed} under '{column}'. {advice}")
            # Notes are published, and these values may be patients' IDs.
            log.warning("No row has %s under '%s'.", listed, column)
            self.notes.append(f"No row has {len(absent)} of the `where` values of '{column}'.")
        self.filtered += [row.slide for row in rows if meaning(row.cells[column]) not in kept]
        return [row for row in rows if meaning(row.cells[column]) in kept]

    def _note_patients(self, file: _File, chosen: Sequence[str], slides: str) -> None:
        column = next((c for c in chosen if any(c in ids for ids in file.ids)), slides)
        note = f"The task names no patient column; splits keep each '{column}' whole."
        is_own_column = normalise_name(column) != normalise_name(slides)
        if is_own_column and not self.task.genomics and note not in self.notes:
            self.notes.append(note)


def _ids_from_patterns(table: Table, written: str) -> tuple[dict[str, str], str]:
    ids, pattern_error = {"slide": written}, ""
    for role, pattern in table.patterns if written else ():
        if pattern and (found := pattern.apply(written)):
            ids[role] = patient_in(found) if role == "patient" else found
        elif pattern:
            pattern_error = f"'{written}' does not fit the {role} pattern {pattern.match}."
    return ids, pattern_error


def _ids(
    known: dict[str, str], cells: dict[str, str], patients: str | None, samples: str | None
) -> dict[str, str]:
    """Returns a row's slide, patient and sample: as `known`, or else from their columns."""
    patient = {"patient": patient_in(cells[patients])} if patients else {}
    sample = {"sample": cells[samples]} if samples and not is_missing(cells[samples]) else {}
    return patient | sample | known
