"""This module reads a given split from files in CLAM's layouts, which have one file a fold.

`splits_0.csv` lists IDs under the columns train, val and test. `splits_0_bool.csv` has a row for
each ID, with True or False under the same columns.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from slidebench.cohort.id_columns import patient_in
from slidebench.cohort.labels import is_missing, meaning, yes_or_no
from slidebench.cohort.matching import Names
from slidebench.cohort.records import SIDES, Cohort, Partition
from slidebench.cohort.table import HEADER_WITHIN, filled_lines, normalise_name, readings
from slidebench.errors import UserError, abbreviate
from slidebench.terminal import log

_NAME = re.compile(r"splits?_(\d+)(_bool)?\.csv", re.IGNORECASE)


def _files_in(places: Sequence[Path]) -> list[Path]:
    """Returns a file for each fold. A folder stands for its `splits_N.csv`, in the order of N."""
    files = []
    for place in places:
        if not place.exists():
            raise UserError(f"The split's file or folder {place} does not exist.")
        if not place.is_dir():
            files.append(place)
            continue
        names = filter(None, (_NAME.fullmatch(file.name) for file in place.iterdir()))
        # Of a fold's two forms, the plain one comes last and stays.
        by_fold = {int(n[1]): place / n[0] for n in sorted(names, key=lambda n: not n[2])}
        if not by_fold:
            raise UserError(f"{place} holds no file such as splits_0.csv or splits_0_bool.csv.")
        files += [by_fold[number] for number in sorted(by_fold)]
    return files


def with_split_files(cohort: Cohort, places: Sequence[Path]) -> Cohort:
    """Gives each slide its partition in each fold, as the columns of a given split would."""
    if not (files := _files_in(places)):
        return cohort
    patient_of = {record.slide: record.patient for record in cohort.records}
    index, dropped = _Slides(patient_of), Names(cohort.filtered)
    folds: list[dict[str, Partition]] = []
    unknown: dict[str, None] = {}
    twice = set()
    for file in files:
        listed, fold = list(_listed(file)), dict[str, Partition]()
        found = {name: index.find(name, file) for name, _ in listed}
        strangers = [name for name in found if not found[name] and not dropped.find(name)]
        if len(strangers) * 2 > len(found):
            raise UserError(
                f"{len(strangers)} of the {len(found)} IDs in {file} are not in the table. It has, "
                f"for example, '{strangers[0]}', and the table '{next(iter(patient_of), '')}'."
            )
        unknown |= dict.fromkeys(strangers)
        for name, partition in listed:
            for slide in found[name]:
                if fold.setdefault(slide, partition) != partition:
                    twice.add(slide)
                    fold[slide] = max(fold[slide], partition)
        if fold in folds:
            raise UserError(
                f"{files[folds.index(fold)]} and {file} hold the same split, which would count as "
                "two folds. Keep one."
            )
        folds.append(fold)
    partitions = {slide: tuple(fold.get(slide) for fold in folds) for slide in patient_of}
    if unknown:
        log.warning("The split's files list IDs that have no row: %s.", abbreviate(unknown, 3))
    unused = sum(set(own) == {None} for own in partitions.values())
    counts = {
        "ID(s) in the split's files have no row in the table": len(unknown),
        "slide(s) are in none of the split's files": unused,
        "slide(s) in two sets of one file stay in the one nearest to test": len(twice),
    }
    notes = [f"{count} {what}." for what, count in counts.items() if count]
    records = [replace(r, given_partitions=partitions[r.slide]) for r in cohort.records]
    return replace(cohort, records=records).with_notes(*notes)


class _Slides:
    """This index finds the slides that an ID stands for: one slide, or all of a patient's."""

    def __init__(self, patient_of: dict[str, str]) -> None:
        self._names = Names(patient_of)
        self._by_patient: dict[str, set[str]] = defaultdict(set)
        self._by_number: dict[int, set[str]] = defaultdict(set)
        for slide, patient in patient_of.items():
            self._by_patient[patient].add(slide)
            if slide.isdecimal():
                self._by_number[int(slide)].add(slide)

    def find(self, name: str, file: Path) -> set[str]:
        slides = self._names.find(name)
        # pandas pads the shorter columns, and so writes the ID 007 as 7.0.
        if not slides and meaning(name).isdecimal():
            slides = self._by_number.get(int(meaning(name)), set())
        if len(slides) > 1:
            raise UserError(f"{file}: '{name}' fits several slides: {abbreviate(sorted(slides))}.")
        # A TCGA slide that the table lacks must not stand for its patient's other slides.
        patient = patient_in(name)
        is_patient = patient and meaning(patient) == meaning(name)
        return slides or (self._by_patient.get(patient, set()) if is_patient else set())


def _listed(file: Path) -> Iterator[tuple[str, Partition]]:
    """Yields each ID in a file of either layout, with its set."""
    header, rows = _table(file)
    sides = {
        at: SIDES[name] for at, name in enumerate(map(normalise_name, header)) if name in SIDES
    }
    cells = [(line, row + [""] * (len(header) - len(row))) for line, row in rows]
    texts = {meaning(row[at]) for _, row in cells for at in sides} - {""}
    if Partition.TEST not in sides.values():
        raise UserError(
            f"{file} has no column 'test'. If its 'val' is what you test on, rename it."
        )
    if texts.isdisjoint({"true", "false"}) and not texts <= {"0", "1"}:
        for _, row in cells:
            yield from ((row[at], side) for at, side in sides.items() if not is_missing(row[at]))
        return
    others = [at for at in range(len(header)) if at not in sides and any(r[at] for _, r in cells)]
    if not others:
        raise UserError(f"{file} has True and False, and no column of IDs before them.")
    # A file that was saved again has gained row numbers, which come before the IDs.
    ids = max((at for at in others if at < min(sides)), default=others[0])
    for line, row in cells:
        for at, side in sides.items():
            if row[at] and yes_or_no(meaning(row[at])) is None:
                raise UserError(f"{file}, line {line}: '{row[at]}' must be True or False.")
            if yes_or_no(meaning(row[at])):
                yield row[ids], side


def _table(file: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The IDs' column may have no name, so the header is the first line that names two sets."""
    for lines in readings(file).values():
        for _, header in islice(lines, HEADER_WITHIN):
            named = {SIDES.get(normalise_name(cell)) for cell in header} - {None}
            if Partition.TRAIN in named and len(named) > 1:
                if rows := list(filled_lines(file, header, lines)):
                    return header, rows
                raise UserError(f"The table {file} has a header and no rows.")
    raise UserError(f"{file} needs the columns train, val and test, as in CLAM's splits_0.csv.")
