"""This module drafts a task from a table and the options of `init`, as commented YAML."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from slidebench.cohort.id_columns import names_patient, patient_in, placeholders
from slidebench.cohort.identity import Signs, ids_of, is_filled
from slidebench.errors import UserError, abbreviate
from slidebench.specs.task import Split
from slidebench.specs.yaml_file import as_yaml
from slidebench.tasks.infer_columns import (
    Candidate,
    LabelTable,
    candidate,
    find_roles,
    find_split,
    likeliest,
)
from slidebench.terminal import printable

_MAX_STEPS_UP = 2
_ABOUT = {
    "table": "One row a slide. Paths start at this file's folder.",
    "columns": "Splits keep each patient whole. A TCGA barcode stands for its patient. "
    "`site` is the hospital, not the organ.",
    "mpp": "Microns a pixel, for the files that state none.",
    "features": "Precomputed features, for --encoder NAME (embeddings) or mean:NAME (tiles).",
    "unit": "What gets a label and a prediction: patient or slide.",
    "targets": "`kind` is binary, multiclass, regression or survival. `map` lists the classes: "
    "write null after the colon for a value that is none.",
    "split": "Other designs: docs/tasks.md.",
}


@dataclass
class Draft:
    columns: dict[str, str]
    design: dict[str, Any] = field(default_factory=dict)
    """It has the keys `unit`, `targets` and `split`."""
    other_targets: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """These are the choices that the user should check."""


def draft_task(
    whole: LabelTable,
    present: LabelTable,
    given: dict[str, str],
    targets: Sequence[str],
    positive: str | None,
) -> Draft:
    """`present` has only those rows of `whole` whose slides were found."""
    notes: list[str] = []
    draft = Draft(find_roles(present, given, targets, notes), notes=notes)
    split, split_columns = find_split(present, notes)
    patients, id_columns = _patients(whole, present, draft, targets)
    taken = {*draft.columns.values(), *split_columns, *id_columns}
    usual = 2 if split else Split().folds
    positives = dict.fromkeys(targets, positive)
    found = {}
    for column in present.columns:
        is_free = column in targets or column not in taken
        if is_free and (c := candidate(present, column, patients, usual, positives.get(column))):
            found[column] = c
    chosen = _chosen(present, found, targets, notes)
    if positive and chosen[0].keys["kind"] != "binary":
        raise UserError(f"--positive needs two classes, and '{targets[0]}' holds numbers.")
    notes += dict.fromkeys(note for c in chosen for note in c.notes)
    draft.other_targets = _without_repeats(
        [c.keys for c in found.values()], [c.keys for c in chosen]
    )
    if by_slide := abbreviate(f"'{c.column}'" for c in chosen if c.is_by_slide):
        notes.append(f"A patient's slides differ in {by_slide}, so each slide is scored.")
    # One target's rare class is no reason to score the others on fewer folds.
    folds = min(usual, max(c.smallest_class or len(set(patients)) for c in chosen))
    if folds < usual:
        notes.append(f"A class has few patients, so there are only {folds} folds.")
    is_by_patient = "patient" in draft.columns and not by_slide
    draft.design = {
        "unit": "patient" if is_by_patient else "slide",
        "targets": _without_repeats([c.keys for c in chosen], []),
        "split": split or {"kind": "kfold", "folds": folds},
    }
    return draft


def task_text(
    content: Mapping[str, Any], other_targets: Sequence[Mapping[str, Any]], notes: Sequence[str]
) -> str:
    lines = [_comment("Written by `slidebench init`. Check it, and change what you like.")]
    lines += [_comment(f"- {note}") for note in notes]
    for key, value in content.items():
        if key in _ABOUT:
            lines += ["", _comment(_ABOUT[key])]
        if key == "targets":
            lines += ["targets:", *(f"  - {as_yaml(target)}" for target in value)]
            lines += [f"  # - {as_yaml(target)}" for target in other_targets]
        else:
            lines.append(f"# {key}:" if value is None else f"{key}: {as_yaml(value)}")
    return "\n".join(lines) + "\n"


def seen_from(file: Path, path: Path) -> str:
    """Returns `path` relative to `file` if the two lie near, so that they can move together."""
    whole = path.parent.resolve() / path.name
    relative = Path(os.path.relpath(whole, file.parent.resolve()))
    is_near = relative.parts.count("..") <= _MAX_STEPS_UP and not str(relative).startswith("~")
    return (relative if is_near else whole).as_posix()


def _without_repeats(
    targets: list[dict[str, Any]], known: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The two time columns of one survival target each give all of it."""
    return [keys for i, keys in enumerate(targets) if keys not in known + targets[:i]]


def _patients(
    whole: LabelTable, present: LabelTable, draft: Draft, targets: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Names the patient column that a run would choose. Returns the patient of each row of
    `present`, and all the columns that are surely IDs."""
    columns, slides = draft.columns, draft.columns["slide"]
    roles = [name for role, name in columns.items() if role not in ("slide", "patient", "sample")]
    ids = ids_of([row.cells for row in whole.rows], slides, [*targets, *roles])
    signs = Signs.of(ids, slides)
    # A column of remarks may quote a few barcodes.
    chosen = [c for c in signs.chosen(ids) if c == slides or names_patient(c) or is_filled(c, ids)]
    if "patient" not in columns and chosen:
        columns["patient"] = chosen[0]
        if others := [f"'{column}'" for column in chosen[1:] if column != slides]:
            draft.notes.append(f"The patient is read from '{chosen[0]}', not {abbreviate(others)}.")
        elif not signs.strong:
            draft.notes.append(f"Slides share IDs in '{chosen[0]}', so it is taken as the patient.")
    elif "patient" not in columns:
        draft.notes.append(
            "No patient column was found, so each slide counts as a patient. If some have "
            "several, scores will be too high: add `patient` under `columns`."
        )
    column = columns.get("patient", slides)
    unreal = {"", *placeholders(patient_in(row.cells[column]) for row in whole.rows)}
    own = [(patient_in(row.cells[column]), row.cells[slides]) for row in present.rows]
    found = [slide if patient in unreal else patient for patient, slide in own]
    return found, signs.strong


def _chosen(
    present: LabelTable, found: dict[str, Candidate], targets: Sequence[str], notes: list[str]
) -> list[Candidate]:
    if unusable := [column for column in targets if column not in found]:
        column = unusable[0]
        values = abbreviate(f"'{v}'" for v in dict.fromkeys(present.values(column))) or "nothing"
        raise UserError(
            f"'{column}' cannot be a target: the rows with a slide have {values} there. It needs "
            "numbers, or classes that several patients share."
        )
    if not found:
        raise UserError(f"{present.path} has no column of classes or numbers to predict.")
    if targets:
        return [found[column] for column in targets]
    chosen = likeliest(list(found.values()))
    notes.append(
        f"No --target was given, so the task predicts {abbreviate(c.column for c in chosen)}."
    )
    return chosen


def _comment(text: str) -> str:
    return textwrap.fill(printable(text), 100, initial_indent="# ", subsequent_indent="#   ")
