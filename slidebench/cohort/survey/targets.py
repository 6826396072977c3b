"""What a table's columns could be predicted as."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from slidebench.cohort.labels import find_classes, is_missing, meaning, number
from slidebench.cohort.placeholders import doubtful_classes
from slidebench.cohort.survey.follow_up import survival_keys
from slidebench.cohort.survey.sheet import Sheet
from slidebench.cohort.table import words
from slidebench.errors import UserError, some
from slidebench.specs.targets import Target

_MAX_GRADES = 10
_MAX_GUESSES = 3
_LEAST_LABELLED = 0.25
"""Of the fullest column's patients, the share that a guessed target must have."""
_MOST_LEFT_OUT = 0.1
"""The share of the patients whose rare classes may be left out to keep the usual folds."""
_LABEL_WORDS = {"label", "target", "class", "subtype", "diagnosis", "grade", "outcome", "response"}
_LABEL_WORDS |= {"histology", "oncotree"}
_CHROMOSOME_ARM = re.compile(r"(chr)?[ _]?([12]?\d|x)[pq]?", re.IGNORECASE)


@dataclass
class Candidate:
    column: str
    keys: dict[str, Any]
    """As under a task's `targets`."""
    is_by_slide: bool
    """Some patient's slides disagree."""
    labelled: int
    """How many patients have a value."""
    is_doubtful: bool = False
    smallest_class: int | None = None
    notes: list[str] = field(default_factory=list)


def candidate(
    sheet: Sheet, column: str, patients: Sequence[str], folds: int, positive: str | None = None
) -> Candidate | None:
    """None for a column that is constant, or that reads as IDs or free text. A class needs a
    patient for each of `folds`."""
    holders, spelling = defaultdict(set), dict[str, str]()
    for row, patient in zip(sheet.rows, patients, strict=True):
        if not is_missing(text := row.cells[column]):
            holders[key := meaning(text)].add(patient)
            spelling.setdefault(key, text)
    if "+" not in holders:
        holders.pop("-", None)
    labelled = len(set().union(*holders.values()))
    found = Candidate(column, {"column": column}, _overlap(list(holders.values())), labelled)
    numbers = [value for text in holders if (value := number(text)) is not None]
    common = {key: len(own) for key, own in holders.items() if len(own) > 1}
    is_classes = len(common) > 1 and sum(common.values()) * 2 > labelled
    is_graded = len(numbers) <= _MAX_GRADES and not any(value % 1 for value in numbers)
    if len(holders) > 2 and len(numbers) * 2 > len(holders) and not (is_classes and is_graded):
        survival = survival_keys(sheet, column, found.notes)
        found.keys = survival or found.keys | {"kind": "regression"}
        return found
    if is_classes:
        common = _frequent(common, folds)
    elif 2 <= len(holders) <= min(_MAX_GRADES, max(2, labelled / 2)):
        common = dict.fromkeys(holders, 1)  # Too few to score, as the report will say.
    else:
        return None
    found.is_by_slide = _overlap([holders[key] for key in common])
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
    if rare := [spelling[key] for key in holders if key not in common]:
        found.keys["map"] = found.keys.get("map", {}) | dict.fromkeys(rare, "NA")
        listed = some(f"'{text}'" for text in rare)
        found.notes.append(f"'{column}': too few patients have {listed}, so `map` leaves that out.")
    if len(numbers) == len(holders) and len(sure) > 2:
        found.notes.append(f"'{column}' is read as classes. For an amount, use `kind: regression`.")
    return found


def _frequent(sizes: dict[str, int], folds: int) -> dict[str, int]:
    """The classes that allow most folds, while two are left and few patients are lost."""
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


def likeliest(candidates: list[Candidate]) -> list[Candidate]:
    """The first few that are named like a label, or else of survival and classes, or else of
    amounts."""
    parts = ("event", "censored", "censored_time")
    used = {each.keys.get(key) for each in candidates for key in parts}
    found = [each for each in candidates if each.column not in used] or candidates
    most = max((each.labelled for each in found), default=0)
    found = [each for each in found if each.labelled >= _LEAST_LABELLED * most]
    found = [each for each in found if _names_a_label(each.column)] or found
    found = [each for each in found if not each.is_doubtful] or found
    found = [each for each in found if each.keys["kind"] != "regression"] or found
    return ([each for each in found if not each.is_by_slide] or found)[:_MAX_GUESSES]
