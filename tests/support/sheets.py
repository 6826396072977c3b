"""Simulated label sheets, read as a run reads them."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import slidebench
from slidebench import UserError
from slidebench.cohort.records import keep_scorable, read_cohort
from slidebench.cohort.splits import make_design
from slidebench.specs.yaml_file import read_yaml
from slidebench.tasks.loading import parse_task

SLIDES = [f"s{i:02}" for i in range(60)]
DAYS = [40 + 37 * i for i in range(60)]


def write_sheet(name="t.csv", **columns):
    """Also writes features for the column `slide`."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    slides = list(dict.fromkeys(columns["slide"]))
    np.savez("f.npz", slide_id=slides, embedding=np.random.default_rng(0).random((len(slides), 3)))


def write_task(**keys):
    task = {"table": "t.csv", "columns": {"slide": "slide"}, "features": {"f": "f.npz"}}
    task |= {"targets": [{"column": "y", "kind": "binary"}]} | keys
    Path("task.yaml").write_text(yaml.safe_dump(task))


def init(table="t.csv", **options):
    Path(options.get("out", "task.yaml")).unlink(missing_ok=True)
    return slidebench.init(table, features={"f": "f.npz"}, **options)


def spec(file="task.yaml"):
    return parse_task(read_yaml(Path(file)))


def cohort():
    return keep_scorable(task := spec(), read_cohort(task, Path), needs_labels=True)


def design():
    return make_design(spec(), cohort(), None, (0,))


def labels():
    """The first target's, by slide. A class is given by its name, and a missing one is left out."""
    found = design()
    target, by_slide = found.targets[0], {}
    for unit, label in zip(found.units, target.labels.tolist(), strict=True):
        if target.classes and label >= 0:
            by_slide |= dict.fromkeys(unit.slides, target.outputs[label])
        elif not target.classes and np.isfinite(label).all():
            by_slide |= dict.fromkeys(unit.slides, label)
    return by_slide


def add_line(message, key, which=0):
    """Does as a message says, and adds the line that it quotes to the task."""
    line = re.findall(f"`({key}: .*?)`", str(message))[which]
    Path("task.yaml").write_text(f"{Path('task.yaml').read_text()}{line}\n")


def cycle(*values):
    return [values[i % len(values)] for i in range(60)]


def sheet(name="t.csv", **columns):
    write_sheet(name, slide=SLIDES, **columns)


def refusal(match=None):
    with pytest.raises(UserError, match=match) as raised:
        design()
    return str(raised.value)
