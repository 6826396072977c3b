"""This module has the options that several commands share, and the class of every command."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand, TyperOption

from slidebench.errors import UserError, raise_all
from slidebench.specs.option_text import parse_value

Cluster = Annotated[
    str | None,
    Option(metavar="WHERE", help="local:N, slurm, slurm:FILE or a dask scheduler's address."),
]
Data = Annotated[
    Path | None,
    Option(metavar="DIR", help="The folder with built-in tasks' cohorts. [env: SLIDEBENCH_DATA]"),
]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, mps, cuda or cuda:N.")]
Exact = Annotated[bool, Option("--exact", help="Use float32 and OpenSlide only. Slower.")]
Fast = Annotated[
    bool, Option("--fast", help="Use int8 and decode tiles at reduced size. Changes the features.")
]
Full = Annotated[bool, Option("--full", help="Print every table, not only a screenful.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Plugins = Annotated[
    list[Path] | None, Option("--plugin", metavar="FILE", help="A local .py or YAML plugin.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change an option. NAME.KEY picks one spec."),
]
WeightFiles = Annotated[
    list[str] | None, Option("--weights", metavar="NAME=PATH", help="Use this checkpoint.")
]
PaperStatistics = Annotated[
    bool,
    Option(
        "--paper-statistics", help="Show the papers' own spreads and tests, which are too narrow."
    ),
]


class Command(TyperCommand):
    """A command refuses a repeated option that takes one value, where typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        options = Counter(option for option in given if isinstance(option, TyperOption))
        raise_all(
            [
                f"{option.opts[0]} takes one value, and was given {count} times. "
                "Keep one, or run the command once for each."
                for option, count in options.items()
                if count > 1 and not option.multiple and not option.is_flag
            ]
        )
        return super().parse_args(ctx, args)


def parse_pairs(texts: list[str] | None, option: str, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or ():
        key, _, value = text.partition("=")
        if not key or not value:
            raise UserError(f"Write {option} as {form}, not '{text}'.")
        if key in found:
            raise UserError(f"{option} gives '{key}' twice. Keep one.")
        found[key] = value
    return found


def model_choices(
    weights: list[str] | None, plugins: list[Path] | None, settings: list[str] | None = None
) -> dict[str, Any]:
    """Turn --weights, --plugin and --set into keyword arguments of the Python API."""
    texts = parse_pairs(settings, "--set", "KEY=VALUE")
    options = {key: parse_value(text) for key, text in texts.items()}
    files = parse_pairs(weights, "--weights", "NAME=PATH")
    chosen = {"weights": files, "plugins": plugins, "options": options}
    return {name: value for name, value in chosen.items() if value}


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, default=str))
