"""`init`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import slidebench
from slidebench.cli.options import Json, Plugins, pairs, print_json
from slidebench.report.tables import printable

Many = list[str] | None


def init(
    table: Annotated[Path, Argument(metavar="TABLE", help="One row a slide: .csv, .tsv or .xlsx.")],
    slides: Annotated[Path | None, Option(metavar="DIR", help="The slides' folder.")] = None,
    target: Annotated[Many, Option(metavar="COLUMN", help="What to predict. Repeatable.")] = None,
    out: Annotated[Path, Option(metavar="FILE", help="Never overwritten.")] = Path("task.yaml"),
    features: Annotated[Many, Option(metavar="NAME=PATH", help="Precomputed features.")] = None,
    column: Annotated[Many, Option(metavar="ROLE=NAME", help="Such as patient=MRN.")] = None,
    positive: Annotated[str | None, Option(metavar="VALUE", help="The positive class.")] = None,
    mpp: Annotated[float | None, Option(metavar="UM", help="For files that state none.")] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The workbook's sheet.")] = None,
    plugin: Plugins = None,
    json: Json = False,
) -> None:
    """Write a task for your own cohort."""
    imported = pairs(features, "--features", "NAME=PATH")
    report = slidebench.init(
        table,
        slides,
        target=target or (),
        out=out,
        features=imported,
        columns=pairs(column, "--column", "ROLE=NAME"),
        positive=positive,
        mpp=mpp,
        sheet=sheet,
        plugins=plugin or (),
    )
    encoder = f"mean:{next(iter(imported), 'resnet50')}"
    plugins = [word for file in plugin or () for word in ("--plugin", str(file))]
    command = shlex.join(["slidebench", "run", "--encoder", encoder, "--task", str(out), *plugins])
    print_json(asdict(report)) if json else print(f"{report}\nNext: {printable(command)}")
