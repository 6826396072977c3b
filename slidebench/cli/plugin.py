"""`plugin new` and `plugin check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import slidebench
from slidebench.cli.command import Command
from slidebench.cli.options import Device, Plugins, WeightFiles, model_choices
from slidebench.report.tables import printable, table

app = Typer(help="Start a plugin, or test one.", no_args_is_help=True)


@app.command(cls=Command)
def new(name: str) -> None:
    """Write an installable package with working examples to ./NAME."""
    from slidebench.runner.scaffold import write_package

    write_package(name, Path(name))
    print(
        f"Wrote {name}/. Next:\n"
        f"  pip install -e ./{name}\n"
        f"  slidebench plugin check slidebench-{name}\n"
        f"  slidebench run --encoder mean:{name} --encoder {name}-pool --task {name}-demo"
    )


@app.command(cls=Command)
def check(
    name: Annotated[
        str,
        Argument(help="A model, a slide reader, an installed package, a plugin file or a hub id."),
    ],
    weights: WeightFiles = None,
    plugin: Plugins = None,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Check the architecture without its checkpoint.")
    ] = False,
    slide: Annotated[
        Path | None, Option(metavar="FILE", help="A slide to check a slide reader on.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Test a model's output or a slide reader's pixels. Exits with 1 if a check fails."""
    shared = model_choices(weights, plugin)
    report = slidebench.check(
        name, random_weights=random_weights, slide=slide, device=device, **shared
    )
    for model, findings in report.items():
        rows = ([f.check, "ok" if f.passed else "FAILED", f.detail] for f in findings)
        print(table([printable(model), "", ""], rows), end="\n\n")
    if not all(finding.passed for findings in report.values() for finding in findings):
        raise Exit(1)
