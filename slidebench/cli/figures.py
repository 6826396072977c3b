"""`figures`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import slidebench
from slidebench.cli.options import PaperStatistics
from slidebench.report.tables import printable

_KINDS = (
    "Only these: scores, ranks, heat-map, curves, biomarkers, roc, confusion, scatter, survival, "
    "tsne, members."
)


def figures(
    results: Annotated[list[Path], Argument(metavar="RESULTS_DIR...")],
    out: Annotated[Path, Option(metavar="DIR", help="Those that show patients go in private/.")],
    task: Annotated[list[str] | None, Option(metavar="NAME", help="Only these tasks.")] = None,
    target: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only these targets or biomarkers.")
    ] = None,
    encoder: Annotated[list[str] | None, Option(metavar="E", help="Only these encoders.")] = None,
    kind: Annotated[list[str] | None, Option("--kind", metavar="KIND", help=_KINDS)] = None,
    formats: Annotated[
        list[str] | None, Option("--format", metavar="pdf|svg|png", help="Default: pdf.")
    ] = None,
    paper_statistics: PaperStatistics = False,
) -> None:
    """Draw figures for a paper. Options may be repeated, and * in a name stands for anything."""
    only = {"tasks": task, "targets": target, "encoders": encoder, "kinds": kind}
    chosen = {name: values or () for name, values in only.items()}
    chosen["formats"] = formats or ["pdf"]
    for path in slidebench.figures(results, out, paper_statistics=paper_statistics, **chosen):
        print(printable(str(path)))
