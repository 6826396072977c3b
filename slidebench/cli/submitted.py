"""This module has the commands for a model that runs elsewhere: `splits` and `score`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import slidebench
from slidebench.cli.options import Data, Full, Json, Plugins, print_json
from slidebench.terminal import log, printable

Task = Annotated[str, Option(metavar="NAME|FILE", help="A built-in task's name, or a YAML file.")]
Seed = Annotated[
    list[int] | None,
    Option(min=0, metavar="N", help="As for `run`. Default: 0, or that of --like."),
]
Like = Annotated[
    Path | None, Option(metavar="RESULT", help="Take exactly the slides of this result of `run`.")
]


def splits(
    task: Task,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Gets a row for each unit and fold.")],
    data: Data = None,
    seed: Seed = None,
    like: Like = None,
    plugin: Plugins = None,
) -> None:
    """Write who is in train, val and test, to train a model elsewhere."""
    rows = slidebench.splits(
        task, out, data=data, seed=seed or None, like=like, plugins=plugin or ()
    )
    fits = len(rows.drop_duplicates(["target", "group", "k", "fold"]))
    done = f"{rows['unit'].nunique():,} units in {fits:,} split(s)"
    print(printable(f"{out}: {done} (private: it names patients)"))


def score(
    task: Task,
    predictions: Annotated[
        Path, Option(metavar="FILE", help="A table, such as that of `splits` with scores added.")
    ],
    name: Annotated[str, Option("--name", metavar="NAME", help="The model's name on the board.")],
    data: Data = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where results go.")] = Path("results"),
    seed: Seed = None,
    like: Like = None,
    plugin: Plugins = None,
    full: Full = False,
    json: Json = False,
) -> None:
    """Score predictions that were made elsewhere."""
    results = slidebench.score(
        task,
        predictions,
        name,
        data=data,
        out=out,
        seed=seed or None,
        like=like,
        plugins=plugin or (),
    )
    log.info("Results are in %s.", out)
    if json:
        print_json(results.plain())
    else:
        print(results.table(full=full))
