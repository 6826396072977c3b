"""This module has the commands `cache info` and `cache prune`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option, Typer

from slidebench.cli.options import Command, Json, print_json
from slidebench.errors import UserError, suggest
from slidebench.terminal import size_text, table

app = Typer(help="Look at the cache, or free its space.", no_args_is_help=True)


@app.command(cls=Command)
def info(json: Json = False) -> None:
    """Show what the cache holds. SLIDEBENCH_CACHE sets its folder."""
    from slidebench.cache.store import Cache, usage

    cache = Cache()
    namespaces = usage(cache)
    total = sum(namespace.size for namespace in namespaces)
    if json:
        listed = [asdict(namespace) | {"kind": namespace.kind} for namespace in namespaces]
        print_json({"folder": cache.root, "size": total, "shelves": listed})
        return
    print(f"{cache.root}: {size_text(total)}")
    if namespaces:
        rows = (
            [n.kind, n.label, n.entries, size_text(n.size), int(n.idle_days)] for n in namespaces
        )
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
    from slidebench.cache import store

    cache = store.Cache()
    namespaces = store.usage(cache)
    labels = {namespace.label for namespace in namespaces}
    if (unknown := min(set(name or ()) - labels, default=None)) is not None:
        raise UserError(f"The cache has nothing called '{unknown}'. {suggest(unknown, labels)}")
    is_selecting = everything or name or unused_for is not None
    selected = [
        namespace
        for namespace in namespaces
        if is_selecting
        and namespace.label in (name or labels)
        and namespace.idle_days >= (unused_for or 0)
    ]
    hint = "" if is_selecting else " To remove finished work, use --name, --unused-for or --all."
    print(f"Freed {size_text(store.prune(cache, selected))}.{hint}")
