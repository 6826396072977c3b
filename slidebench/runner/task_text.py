"""A new task as commented YAML."""

import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slidebench.report.tables import printable
from slidebench.specs.yaml_file import as_yaml

_MAX_STEPS_UP = 2
_ABOUT = {
    "table": "One row a slide. Paths start at this file's folder.",
    "columns": "Splits keep each patient whole. A TCGA barcode stands for its patient. "
    "`site` is the hospital, not the organ.",
    "mpp": "Microns a pixel, for the files that state none.",
    "features": "Precomputed features, used as in --encoder mean:NAME.",
    "unit": "What gets a label and a prediction: patient or slide.",
    "targets": "`kind` is binary, multiclass, regression or survival. `map` lists the classes: "
    "write null after the colon for a value that is none.",
    "split": "Other designs: docs/tasks.md.",
}


def task_text(
    content: Mapping[str, Any], other_targets: Sequence[Mapping[str, Any]], notes: Sequence[str]
) -> str:
    lines = [_comment("Written by `slidebench init`. Check it, and change what you like.")]
    lines += [_comment(f"- {note}") for note in notes]
    for key, value in content.items():
        lines += ["", _comment(_ABOUT[key])] if key in _ABOUT else []
        if key == "targets":
            lines += ["targets:", *(f"  - {as_yaml(target)}" for target in value)]
            lines += [f"  # - {as_yaml(target)}" for target in other_targets]
        else:
            lines.append(f"# {key}:" if value is None else f"{key}: {as_yaml(value)}")
    return "\n".join(lines) + "\n"


def seen_from(file: Path, path: Path) -> str:
    """Relative where the two lie near each other, so that they can move together."""
    whole = path.parent.resolve() / path.name
    relative = Path(os.path.relpath(whole, file.parent.resolve()))
    is_near = relative.parts.count("..") <= _MAX_STEPS_UP and not str(relative).startswith("~")
    return (relative if is_near else whole).as_posix()


def _comment(text: str) -> str:
    return textwrap.fill(printable(text), 100, initial_indent="# ", subsequent_indent="#   ")
