"""The columns that give the site, the resolution and the split."""

from collections.abc import Collection
from typing import Any

from slidebench.cohort.id_names import ID_FILLERS
from slidebench.cohort.labels import number
from slidebench.cohort.records import SIDES, Side
from slidebench.cohort.survey.sheet import Sheet
from slidebench.cohort.table import plain, words
from slidebench.errors import some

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


def find_roles(
    sheet: Sheet, given: dict[str, str], targets: Collection[str], notes: list[str]
) -> dict[str, str]:
    """`given` has the slide column at least."""
    roles = dict(given)
    for role, (telling, allowed) in _NAMES.items():
        fitting = [
            column
            for column in sheet.columns
            if words(column) & telling
            and words(column) <= telling | allowed | ID_FILLERS
            and sheet.values(column)
            and column not in targets
            and column != given.get("patient")
        ]
        if role == "mpp":
            fitting = [c for c in fitting if all(map(number, sheet.values(c)))]
        if fitting and role not in given:
            roles[role] = fitting[0]
            if len(fitting) > 1:
                notes.append(f"The {role} is read from '{fitting[0]}', not {some(fitting[1:])}.")
    return roles


def _names_a_split(column: str) -> bool:
    own = {word.rstrip("0123456789") for word in words(column)} - {"", "is", "in", "cv", "k"}
    return bool(own) and own <= _SPLIT_WORDS


def find_split(sheet: Sheet, notes: list[str]) -> tuple[dict[str, Any] | None, list[str]]:
    """The table's own split if it has one, and all the columns that speak of one."""
    usable, others = [], []
    for column in sheet.columns:
        sides = {SIDES.get(plain(value)) for value in set(sheet.values(column))}
        if {Side.TRAIN, Side.TEST} <= sides and None not in sides:
            usable.append(column)
        elif Side.TRAIN in sides or _names_a_split(column):
            others.append(column)
            notes.append(f"'{column}' is not used: a split has train, test and perhaps val, only.")
    if len(usable) == 1:
        return {"kind": "fixed", "column": usable[0]}, usable + others
    return ({"kind": "given", "columns": usable} if usable else None), usable + others
