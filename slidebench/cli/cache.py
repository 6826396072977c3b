"""`cache info` and `cache prune`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option, Typer

from slidebench.cli.command import Command
from slidebench.cli.options import Json, print_json
from slidebench.errors import UserError, suggest
from slidebench.report.tables import size_text, table

app = Typer(help="Look at the cache, or free its space.", no_args_is_help=True)


@app.command(cls=Command)
def info(json: Json = False) -> None:
    """Show what the cache holds. SLIDEBENCH_CACHE sets its folder."""
    from slidebench.cache.housekeeping import survey
    from slidebench.cache.store import Cache

    cache = Cache()
    shelves = survey(cache)
    total = sum(shelf.size for shelf in shelves)
    if json:
        listed = [asdict(shelf) | {"kind": shelf.kind} for shelf in shelves]
        print_json({"folder": cache.root, "size": total, "shelves": listed})
        return
    print(f"{cache.root}: {size_text(total)}")
    if shelves:
        rows = ([s.kind, s.label, s.entries, size_text(s.size), int(s.idle_days)] for s in shelves)
        print(table(["kind", "name", "files", "size", "days unused"], rows))


@app.command(cls=Command)
def prune(
    name: Annotated[
        list[str] | None,
        Option("--name", metavar="NAME", help="Only this name, as `info` shows it."),
    ] = None,
    unused_for: Annotated[
        float | None, Option(min=0, metavar="DAYS", help="Only what no run has used for so long.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="All that was computed.")] = False,
) -> None:
    """Remove half-written files, and whatever the options select."""
    from slidebench.cache import housekeeping
    from slidebench.cache.store import Cache

    cache = Cache()
    shelves = housekeeping.survey(cache)
    labels = {shelf.label for shelf in shelves}
    for unknown in set(name or ()) - labels:
        raise UserError(f"The cache has nothing called '{unknown}'. {suggest(unknown, labels)}")
    is_selecting = everything or name or unused_for is not None
    doomed = [
        shelf
        for shelf in shelves
        if is_selecting and shelf.label in (name or labels) and shelf.idle_days >= (unused_for or 0)
    ]
    hint = "" if is_selecting else " To remove finished work, use --name, --unused-for or --all."
    print(f"Freed {size_text(housekeeping.prune(cache, doomed))}.{hint}")
