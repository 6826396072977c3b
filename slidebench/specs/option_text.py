"""This module reads and writes options as users type them: a value, a list of values, and an
encoder with options in brackets, such as `abmil[dropout=0.25]:uni@10x`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from slidebench.errors import UserError

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|.', re.DOTALL)
_OPTIONS_START = re.compile(r"\[\s*[\w./-]+\s*=")
_DEPTH = {"[": 1, "{": 1, "]": -1, "}": -1}


@dataclass(frozen=True)
class Part:
    """A part of an encoder is one model. A tile encoder's `name` ends with any tiling."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        pairs = ",".join(f"{key}={value_text(value)}" for key, value in self.options.items())
        return f"{self.name}[{pairs}]" if pairs else self.name


def parse_value(text: str) -> Any:
    """Reads JSON, and takes anything else as a string."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text, parse_constant=str)
    except ValueError:
        return text


def parse_values(text: str) -> list[Any]:
    """Reads values with commas between them. A comma in brackets or double quotes parts nothing."""
    return [parse_value(item) for item in _items(text)]


def like_default(default: Any, value: Any, place: str) -> Any:
    """Returns the value if it has the type of the option's default. `place` says who gave it."""
    fits = type(value) is type(default) or (type(value), type(default)) == (int, float)
    if default is not None and value is not None and not fits:
        raise UserError(f"{place}: expected a value like {json.dumps(default)}, not {value!r}.")
    return value


def value_text(value: Any) -> str:
    """Writes a value so that it is read back the same, also in a list or in brackets."""
    if (
        isinstance(value, str)
        and re.fullmatch(r"[\w./@+-]+", value)
        and parse_value(value) == value
    ):
        return value
    return json.dumps(value, separators=(",", ":"))


def parse_encoder(text: str) -> tuple[Part, list[Part]]:
    """Returns the slide encoder of `SLIDE[:TILE[+TILE...]]`, and its tile encoders."""
    slide, rest = _take_part(text, ":", text)
    tiles: list[Part] = []
    while rest and (tiles or rest[1:].strip()):
        tile, rest = _take_part(rest[1:], "+", text)
        tiles.append(tile)
    return slide, tiles


def parse_tile(text: str) -> Part:
    return _take_part(text, "", text)[0]


def split_tiling(name: str) -> tuple[str, str]:
    """Splits `uni@10x@256px` before its first tiling. An @ in a folder's name is none."""
    tiling = re.search(r"(?:@[^@/\\]*)*\Z", name)
    assert tiling is not None
    return name[: tiling.start()], tiling[0]


def _take_part(text: str, separator: str, whole: str) -> tuple[Part, str]:
    """Returns the first part, and the rest from its separator on. Brackets hold options only where
    they end the model's name, so those in a file's path are left alone."""
    end = len(text.partition(separator)[0] if separator else text)
    for found in _OPTIONS_START.finditer(text, 0, end):
        start = found.start()
        close = next((start + i for i, _, depth in _depths(text[start:]) if not depth), None)
        if close is None:
            raise UserError(
                f"'{whole}' has a bracket that is not closed. A value with a lone bracket needs "
                'double quotes, as in [folder="a[b"].'
            )
        after = text[close + 1 :]
        tiling = after.partition(separator)[0] if separator else after
        if re.fullmatch(r"(@[^/\\\[]*)?\s*", tiling):
            name = text[:start].strip() + tiling.strip()
            return Part(name, _options(text[start + 1 : close], whole)), after[len(tiling) :]
    return Part(text[:end].strip()), text[end:]


def _options(text: str, whole: str) -> dict[str, Any]:
    options = {}
    for item in _items(text):
        key, _, value = (side.strip() for side in item.partition("="))
        if not key or not value:
            raise UserError(
                f"'{whole}': write each option as KEY=VALUE, not '{item}'. A value with a comma "
                "needs double quotes."
            )
        if key in options:
            raise UserError(f"'{whole}' gives '{key}' twice. Keep one.")
        options[key] = parse_value(value)
    return options


def _items(text: str) -> list[str]:
    cuts = [-1, *(i for i, token, depth in _depths(text) if token == "," and depth <= 0)]
    ends = [*cuts[1:], len(text)]
    return [text[cut + 1 : end].strip() for cut, end in zip(cuts, ends, strict=True)]


def _depths(text: str) -> Iterator[tuple[int, str, int]]:
    """Yields each character or quoted string, with its position and the brackets open after it."""
    depth = 0
    for token in _TOKEN.finditer(text):
        depth += _DEPTH.get(token[0], 0)
        yield token.start(), token[0], depth
