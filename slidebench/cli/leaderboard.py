"""`leaderboard`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import slidebench
from slidebench.cli.options import Json, PaperStatistics

_CHECK = "Write nothing. Verify the records, and that the tables in --out match them."


def leaderboard(
    results: Annotated[list[Path], Argument(metavar="RESULTS_DIR...")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Gets the tables, a web page and figures.")
    ] = None,
    check: Annotated[bool, Option("--check", help=_CHECK)] = False,
    paper_statistics: PaperStatistics = False,
    json: Json = False,
) -> None:
    """Rank encoders, and test whether they differ."""
    found = slidebench.leaderboard(results, out, check, paper_statistics=paper_statistics)
    if json:
        print(found.to_json(), end="")
    elif not check:
        print(found)
