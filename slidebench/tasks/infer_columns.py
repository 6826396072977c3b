"""This module guesses for `init` what a table's columns are: slides, sites, splits or targets."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from slidebench.cohort.ambiguous_labels import LAST_SEEN_WORDS, UNITS, One, are_dates, one_means
from slidebench.cohort.id_columns import ID_FILLERS, names_patient, patient_in
from slidebench.cohort.labels import find_classes, flag, is_missing, meaning, number, outcome
from slidebench.cohort.matching import Names
from slidebench.cohort.placeholders import doubtful_classes
from slidebench.cohort.records import SIDES, Partition
from slidebench.cohort.table import (
    HEADER_WITHIN,
    Row,
    is_workbook,
    normalise_name,
    read_table,
    readings,
    words,
)
from slidebench.errors import UserError, abbreviate, suggest
from slidebench.specs.task import Target

Lines = list[list[str]]

_SLIDE_WORDS = {"slide", "file", "filename", "wsi", "image"}
# A column's name has one of the first words, and none but those, the second and an ID's fillers.
_NAMES = {
    "site": (
        {"site", "center", "centre", "hospital", "institution", "provider", "lab", "tss"},
        {"data", "medical", "source", "tissue", "submitting", "study"},
    ),
    "scanner": ({"scanner"}, {"model", "type", "vendor"}),
    "mpp": ({"mpp", "microns"}, {"x", "slide", "per", "pixel", "um"}),
}
_SPLIT_WORDS = {"split", "set", "fold", "partition", "subset", "kfold", *SIDES}
_ENDPOINTS = {"os", "pfs", "dfs", "dss", "rfs", "dfi", "pfi"}
_TIME_WORDS = _ENDPOINTS | LAST_SEEN_WORDS | {"survival", "time", "death", "futime"}
_DEATH_WORDS = {"dead", "death", "died", "deceased", "vital", "alive", "living"}
_RELAPSE_WORDS = {"free", "progression", "recurrence", "relapse"}
_EITHER_WAY = {"censor", "censoring", "cens"}
"""Columns of these names have 1 for a death about as often as for censoring."""
_STATUS_WORDS = _DEATH_WORDS | _EITHER_WAY | {"event", "censored", "censorship", "cnsr"}
_MOST_STATUSES = 4
_MAX_GRADES = 10
_MAX_GUESSES = 3
_LEAST_LABELLED = 0.25
"""Of the fullest column's patients, the share that a guessed target must have."""
_MOST_LEFT_OUT = 0.1
"""The share of the patients whose rare classes may be left out to keep the usual folds."""
_LABEL_WORDS = {"label", "target", "class", "subtype", "diagnosis", "grade", "outcome", "response"}
_LABEL_WORDS |= {"histology", "oncotree"}
_CHROMOSOME_ARM = re.compile(r"(chr)?[ _]?([12]?\d|x)[pq]?", re.IGNORECASE)


@dataclass(frozen=True)
class LabelTable:
    """This is a table that no task describes yet."""

    path: Path
    rows: list[Row]
    sheet: str | None = None

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0].cells)

    def values(self, column: str) -> list[str]:
        return [row.cells[column] for row in self.rows if not is_missing(row.cells[column])]

    def column(self, name: str) -> str:
        """Returns a column's name as the table spells it."""
        for column in self.columns:
            if normalise_name(column) == normalise_name(name):
                return column
        advice = suggest(name, self.columns)
        raise UserError(f"{self.path} has no single column called '{name}'. {advice}")


@dataclass
class Candidate:
    """This is a column that could be a target."""

    column: str
    keys: dict[str, Any]
    """They are written as under a task's `targets`."""
    is_by_slide: bool
    """Some patient's slides disagree."""
    labelled: int
    """How many patients have a value."""
    is_doubtful: bool = False
    smallest_class: int | None = None
    notes: list[str] = field(default_factory=list)


def read_label_table(path: Path, sheet: str | None, files: Names) -> LabelTable:
    tops = {
        name: [cells for _, cells in islice(lines, HEADER_WITHIN) if any(cells)]
        for name, lines in readings(path, sheet).items()
    }
    if not (filled := {name: top for name, top in tops.items() if top}):
        raise UserError(f"The table {path} is empty.")
    if is_workbook(path):
        fitting = [n for n, top in filled.items() if any(files.find(c) for r in top for c in r)]
        if len(fitting := fitting or list(filled)) > 1:
            raise UserError(
                f"{path} has the sheets {abbreviate(fitting)}. Choose one with --sheet."
            )
        name, sheet = fitting[0], sheet or (fitting[0] if len(tops) > 1 else None)
    else:
        name, sheet = max(filled, key=lambda separator: _evenness(filled[separator])), None
    header = max(filled[name], key=_likeness_to_a_header)
    counts = Counter(map(normalise_name, header))
    columns = [column for column in header if column and counts[normalise_name(column)] == 1]
    return LabelTable(path, read_table(path, columns, (), sheet), sheet)


def slide_column(table: LabelTable, files: Names, examples: Sequence[str]) -> str:
    """Returns the column that names most files."""
    found = {c: [files.find(row.cells[c]) for row in table.rows] for c in table.columns}
    counts = {c: len({min(names) for names in hits if names}) for c, hits in found.items()}
    if not (most := max(counts.values(), default=0)):
        cells = abbreviate((f"'{cell}'" for cell in table.rows[0].cells.values()), 8)
        raise UserError(
            f"No column of {table.path} names the files. Its first row has {cells}, and a file is "
            f"called '{examples[0]}'. Give each slide a row with its file's name."
        )
    best = [column for column in table.columns if counts[column] == most]
    best = [column for column in best if words(column) & _SLIDE_WORDS] or best
    if any(found[column] != found[best[0]] for column in best):
        raise UserError(
            f"The columns {abbreviate(best)} of {table.path} name the files equally well, and "
            "disagree. Choose with --column slide=NAME."
        )
    return best[0]


def slides_and_patients(
    table: LabelTable, files: Names, examples: Sequence[str], given: Mapping[str, str]
) -> tuple[str, dict[str, str]]:
    """Returns the slide column, and each slide's likely patient, for features that are by patient.
    Such features are named by the patient column, which must not pass for that of the slides."""
    patient = given.get("patient") or next(filter(names_patient, table.columns), None)
    slide = given.get("slide") or slide_column(table, files, examples)
    if slide == patient and "slide" not in given:
        patients = len(set(table.values(slide)))
        named = (column for column in table.columns if words(column) & _SLIDE_WORDS)
        finer = (column for column in named if len(set(table.values(column))) > patients)
        slide = next(finer, slide)
    pairs = ((row.cells[slide], row.cells[patient or slide]) for row in table.rows)
    return slide, {name: patient_in(cell) for name, cell in sorted(pairs) if name}


def find_roles(
    table: LabelTable, given: dict[str, str], targets: Collection[str], notes: list[str]
) -> dict[str, str]:
    """Adds the site, scanner and resolution columns to `given`, which has the slide column."""
    roles = dict(given)
    for role, (telling, allowed) in _NAMES.items():
        fitting = [
            column
            for column in table.columns
            if words(column) & telling
            and words(column) <= telling | allowed | ID_FILLERS
            and table.values(column)
            and column not in targets
            and column != given.get("patient")
        ]
        if role == "mpp":
            fitting = [c for c in fitting if all(map(number, table.values(c)))]
        if fitting and role not in given:
            roles[role] = fitting[0]
            if len(fitting) > 1:
                notes.append(
                    f"The {role} is read from '{fitting[0]}', not {abbreviate(fitting[1:])}."
                )
    return roles


def find_split(table: LabelTable, notes: list[str]) -> tuple[dict[str, Any] | None, list[str]]:
    """Returns the table's own split if it has one, and all the columns that speak of one."""
    usable, others = [], []
    for column in table.columns:
        partitions = {SIDES.get(normalise_name(value)) for value in set(table.values(column))}
        if {Partition.TRAIN, Partition.TEST} <= partitions and None not in partitions:
            usable.append(column)
        elif Partition.TRAIN in partitions or _names_a_split(column):
            others.append(column)
            notes.append(f"'{column}' is not used: a split has train, test and perhaps val, only.")
    if len(usable) == 1:
        return {"kind": "fixed", "column": usable[0]}, usable + others
    return ({"kind": "given", "columns": usable} if usable else None), usable + others


def candidate(
    table: LabelTable, column: str, patients: Sequence[str], folds: int, positive: str | None = None
) -> Candidate | None:
    """Returns None for a column that is constant, or that reads as IDs or free text. A class needs
    a patient for each of `folds`."""
    patients_of, spelling = defaultdict(set), dict[str, str]()
    for row, patient in zip(table.rows, patients, strict=True):
        if not is_missing(text := row.cells[column]):
            patients_of[key := meaning(text)].add(patient)
            spelling.setdefault(key, text)
    if "+" not in patients_of:
        patients_of.pop("-", None)
    labelled = len(set().union(*patients_of.values()))
    found = Candidate(column, {"column": column}, _overlap(list(patients_of.values())), labelled)
    numbers = [value for text in patients_of if (value := number(text)) is not None]
    common = {key: len(own) for key, own in patients_of.items() if len(own) > 1}
    is_classes = len(common) > 1 and sum(common.values()) * 2 > labelled
    is_graded = len(numbers) <= _MAX_GRADES and not any(value % 1 for value in numbers)
    if (
        len(patients_of) > 2
        and len(numbers) * 2 > len(patients_of)
        and not (is_classes and is_graded)
    ):
        survival = _survival_keys(table, column, found.notes)
        found.keys = survival or found.keys | {"kind": "regression"}
        return found
    if is_classes:
        common = _frequent(common, folds)
    elif 2 <= len(patients_of) <= min(_MAX_GRADES, max(2, labelled / 2)):
        common = dict.fromkeys(patients_of, 1)  # Too few to score, as the report will say.
    else:
        return None
    found.is_by_slide = _overlap([patients_of[key] for key in common])
    found.smallest_class = max(2, min(common.values()))
    classes = [spelling[key] for key in common]
    # The kind is the one that holds if these are missing. The report asks whether they are.
    doubtful = set(doubtful_classes(classes)) - {positive}
    if _CHROMOSOME_ARM.fullmatch(column) and set(common) == {"-1", "0", "1"}:
        doubtful = set()  # Loss, no change and gain. Elsewhere -1 may be a missing yes or no.
    found.is_doubtful = bool(doubtful)
    sure = [text for text in classes if text not in doubtful]
    found.keys |= _class_keys(column, sure if len(sure) > 1 else classes, positive, found.notes)
    if found.keys["kind"] == "multiclass":
        # No rule finds every placeholder, so the task shows what was taken for a class.
        names = find_classes(Target.model_validate(found.keys), sure).names
        found.keys["map"] = {name: name for name in names}
    if rare := [spelling[key] for key in patients_of if key not in common]:
        found.keys["map"] = found.keys.get("map", {}) | dict.fromkeys(rare, "NA")
        listed = abbreviate(f"'{text}'" for text in rare)
        found.notes.append(f"'{column}': too few patients have {listed}, so `map` leaves that out.")
    if len(numbers) == len(patients_of) and len(sure) > 2:
        found.notes.append(f"'{column}' is read as classes. For an amount, use `kind: regression`.")
    return found


def likeliest(candidates: list[Candidate]) -> list[Candidate]:
    """Returns the first few, preferring label-like names, and then all kinds to regression."""
    parts = ("event", "censored", "censored_time")
    used = {c.keys.get(key) for c in candidates for key in parts}
    found = [c for c in candidates if c.column not in used] or candidates
    most = max((c.labelled for c in found), default=0)
    found = [c for c in found if c.labelled >= _LEAST_LABELLED * most]
    found = [c for c in found if _names_a_label(c.column)] or found
    found = [c for c in found if not c.is_doubtful] or found
    found = [c for c in found if c.keys["kind"] != "regression"] or found
    return ([c for c in found if not c.is_by_slide] or found)[:_MAX_GUESSES]


def _evenness(lines: Lines) -> tuple[int, int]:
    widths = Counter(len(cells) for cells in lines if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _likeness_to_a_header(cells: list[str]) -> int:
    return sum(bool(cell) and number(cell) is None for cell in cells)


def _names_a_split(column: str) -> bool:
    own = {word.rstrip("0123456789") for word in words(column)} - {"", "is", "in", "cv", "k"}
    return bool(own) and own <= _SPLIT_WORDS


def _survival_keys(table: LabelTable, time: str, notes: list[str]) -> dict[str, Any] | None:
    if not words(time) & _TIME_WORDS:
        return None
    if not (status := _status(table, time)):
        notes.append(f"If '{time}' is follow-up, use `kind: survival` with `time` and `event`.")
        return None
    is_worded = _is_worded(table, status)
    # For a name that goes either way, `event` makes a run stop and ask.
    is_open = words(status) & _EITHER_WAY and not words(status) & {"0", "1"}
    one = one_means(status)
    key = "censored" if one is One.CENSORING and not (is_worded or is_open) else "event"
    if not is_worded and (key == "censored" or one in (One.EVENT, One.UNSAID)):
        said = "was censored" if key == "censored" else "had the event"
        notes.append(f"1 in '{status}' is taken to mean that the patient {said}. Check that.")
    keys = {"kind": "survival", "time": time, key: status}
    if pair := _death_and_last_seen(table, time, status, key):
        keys |= {"time": pair[0], "censored_time": pair[1]}
        notes.append(f"The time is '{pair[0]}' for the dead, and '{pair[1]}' for the living.")
    return keys


def _is_worded(table: LabelTable, column: str) -> bool:
    return all(outcome(value) is not None for value in set(table.values(column)))


def _status(table: LabelTable, time: str) -> str | None:
    own = words(time)
    is_overall = not own & (_ENDPOINTS | _RELAPSE_WORDS) - {"os"}
    named = [
        column
        for column in table.columns
        if words(column) & _STATUS_WORDS or words(column) - {"status"} <= own
        if words(column) & _ENDPOINTS <= (own if own & _ENDPOINTS else _ENDPOINTS)
        if is_overall or words(column) & own & _ENDPOINTS or not words(column) & _DEATH_WORDS
        if 0 < len(set(map(meaning, table.values(column)))) <= _MOST_STATUSES
    ]
    readable = [c for c in named if all(flag(v, True) is not None for v in set(table.values(c)))]
    # A status with other codes, such as 1 and 2, is taken too, so that the report asks about them.
    found = readable or [column for column in named if "cause" not in words(column)]
    found = [column for column in found if words(column) & own - {"to", "of"}] or found
    if len(found) > 1 and is_overall:
        found = [column for column in found if _is_worded(table, column)]
    return found[0] if len(found) == 1 else None


def _death_and_last_seen(
    table: LabelTable, time: str, status: str, key: str
) -> tuple[str, str] | None:
    """GDC gives the dead and the living their times in two columns, of which `time` is one."""

    def fullest(telling: set[str], is_dead: bool) -> str | None:
        is_event = key == "event"
        rows = [r for r in table.rows if flag(r.cells[status], is_event) == (is_dead == is_event)]
        times = {
            column: [value for row in rows if (value := number(row.cells[column])) is not None]
            for column in table.columns
            if words(column) & telling and words(column) & UNITS == words(time) & UNITS
        }
        usable = [c for c, own in times.items() if len(set(own)) > 2 and not are_dates(own)]
        return max(usable, key=lambda column: (len(times[column]), column == time), default=None)

    death, last_seen = fullest({"death"}, True), fullest(LAST_SEEN_WORDS, False)
    if death and last_seen and death != last_seen and time in (death, last_seen):
        return death, last_seen
    return None


def _frequent(sizes: dict[str, int], folds: int) -> dict[str, int]:
    """Keeps the classes that allow most folds, while two are left and few patients are lost."""
    for least in range(folds, 2, -1):
        kept = {key: size for key, size in sizes.items() if size >= least}
        if len(kept) > 1 and sum(kept.values()) >= (1 - _MOST_LEFT_OUT) * sum(sizes.values()):
            return kept
    return sizes


def _overlap(groups: list[set[str]]) -> bool:
    return sum(map(len, groups)) > len(set().union(*groups))


def _class_keys(
    column: str, classes: list[str], positive: str | None, notes: list[str]
) -> dict[str, Any]:
    keys = {"kind": "binary"} | ({"positive": positive} if positive else {})
    try:
        find_classes(Target.model_validate({"column": column} | keys), classes)
    except UserError:
        if positive:
            raise
        if len(classes) == 2:
            notes.append(
                f"'{column}' does not say whether '{classes[0]}' or '{classes[1]}' is positive, so "
                "both are scored alike. To choose, use `kind: binary` with `positive: VALUE`."
            )
        return {"kind": "multiclass"}
    return keys


def _names_a_label(column: str) -> bool:
    return bool(words(column) & _LABEL_WORDS) and not words(column) & {"age", "year", "days"}
