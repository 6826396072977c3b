"""This module reads a hand-typed YAML file into a spec, with errors that give the line."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from slidebench.errors import UserError, raise_all, suggest
from slidebench.files import read_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 16
_QUOTED_KEY = re.compile(r"`(\w+)(?:: (\w+))?`")
_PLAIN = re.compile(r"(?!null$)(?:\.*/|-?\w)[\w./-]*", re.ASCII | re.IGNORECASE)
_NULL = "tag:yaml.org,2002:null"
_HINTS = {
    "\\t": "Indent with spaces.",
    "double-quoted": "Close the quotes, and put a path with backslashes in 'single' ones.",
    "mapping values": "Check the indentation, and put quotes around a text that holds ': '.",
    "alias": "Put quotes around '*'.",
}

SpecT = TypeVar("SpecT", bound=BaseModel)
Location = tuple[str | int, ...]


@dataclass(frozen=True)
class YamlFile:
    path: Path
    content: dict[str, Any]
    lines: dict[Location, int]

    def at(self, *location: str | int) -> str:
        """Returns the file and line of a key, or of the nearest key around it."""
        found: Location = ()
        for part in location:  # A short form leaves a level out.
            found = (*found, part) if (*found, part) in self.lines else found
        return f"{self.path}, line {self.lines[found]}" if found else str(self.path)

    def naming(self, text: str) -> str:
        """Returns the file and line where a value, or else a key, is first written."""
        as_value = [at for at in self.lines if at[-1] != "name" and self._value(at) == text]
        as_key = [at for at in self.lines if at[-1] == text]
        return self.at(*next(iter(as_value + as_key), ()))

    def _value(self, location: Location) -> Any:
        value: Any = self.content
        for part in location:
            value = value.get(part) if isinstance(value, dict) else value[part]
        return value

    def parse(self, spec: type[SpecT], **defaults: Any) -> SpecT:
        try:
            return spec.model_validate(defaults | self.content)
        except ValidationError as error:
            # A misspelt key also shows up as a missing one.
            unknown = [detail for detail in error.errors() if detail["type"] == "extra_forbidden"]
            raise_all([self._explain(detail, spec) for detail in unknown or error.errors()])
            raise

    def _explain(self, error: ErrorDetails, spec: type[BaseModel]) -> str:
        location = error["loc"]
        names = (part for part in reversed(location) if isinstance(part, str))
        key = next((name for name in names if name not in ("", "[key]")), None)
        if error["type"] == "extra_forbidden":
            text = f"unknown key '{key}'. {_advice(str(key), _spec_at(spec, location[:-1]))}"
        elif error["type"] == "literal_error":
            choices = re.findall("'(.+?)'", error["ctx"]["expected"])
            word = str(error["input"])
            text = f"{key}: there is no '{word}'. {suggest(word, choices)}"
        elif error["type"] == "missing":
            text = f"the key '{key}' is missing."
        else:
            expected = {
                "model_type": "expected keys and values",
                "dict_type": "expected names and values, such as {name: value}",
                "float_parsing": "expected a number such as 0.5",
                "int_parsing": "expected a whole number",
                "string_type": "expected one value",
                "string_pattern_mismatch": "expected a name without spaces, or module:attribute",
                "tuple_type": "expected a list, each item after a dash",
            }.get(error["type"], error["msg"].removeprefix("Value error, "))
            found = f", not '{error['input']}'" if isinstance(error["input"], str) else ""
            text = f"{key}: {expected}{found}." if key else f"{expected}."
        if not location and (quoted := _QUOTED_KEY.search(text)):
            return f"{self.naming(quoted[2] or quoted[1])}: {text}"
        return f"{self.at(*location)}: {text}"


def read_yaml(path: Path, typed_keys: Sequence[str] = ()) -> YamlFile:
    """Values stay text, so that `007` and `no` survive, except below `typed_keys`."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a YAML file.")
    lines: dict[Location, int] = {}

    def convert(node: yaml.Node, location: Location) -> Any:
        if len(location) == 1 and location[0] in typed_keys:
            return yaml.SafeLoader("").construct_document(node)
        if isinstance(node, yaml.ScalarNode):
            return node.value.strip()
        if isinstance(node, yaml.SequenceNode):
            lines.update({(*location, i): v.start_mark.line + 1 for i, v in enumerate(node.value)})
            return [convert(item, (*location, i)) for i, item in enumerate(node.value)]
        mapping = {}
        for key, value in node.value:
            here, line = (*location, str(key.value)), key.start_mark.line + 1
            if here in lines:
                raise UserError(f"{path}, line {line}: the key '{key.value}' is given twice.")
            lines[here] = line
            if value.tag != _NULL:
                mapping[str(key.value)] = convert(value, here)
            elif location[-1:] == ("map",) or location[-2:-1] == ("recode",):
                mapping[str(key.value)] = ""  # There it says that a value is missing.
            elif ":" not in text[key.end_mark.index : value.end_mark.index]:
                raise UserError(
                    f"{path}, line {line}: '{key.value}' has no key. Put a list in square "
                    "brackets, and text that has a comma in quotes."
                )
        return mapping

    try:
        text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.
        _refuse_unbounded(text, path)
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} must hold `key: value` lines.")
        return YamlFile(path, convert(root, ()), lines)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, [error.context, error.problem]))
        hint = next((f" {hint}" for sign, hint in _HINTS.items() if sign in cause), "")
        raise UserError(f"{path}{line}: not valid YAML ({cause}).{hint}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} holds a control character, which YAML forbids.") from error


def as_yaml(value: Any) -> str:
    """Writes a value as one line of a task file."""
    if value is None:
        return "null"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_yaml(k)}: {as_yaml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_yaml, value)) + "]"
    if _PLAIN.fullmatch(text := str(value)):
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).strip()


def _refuse_unbounded(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        where = f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.AliasEvent):
            raise UserError(f"{where}: aliases (*name) are not supported. Write the value out.")
        if depth > MAX_DEPTH:
            raise UserError(f"{where}: nested more than {MAX_DEPTH} deep.")


def _spec_at(spec: type[BaseModel], location: Location) -> type[BaseModel]:
    keys = (part for part in location if isinstance(part, str))
    for key in keys:
        if field := spec.model_fields.get(key):
            spec = _spec_in(field.annotation) or spec
            if get_origin(field.annotation) is dict:
                next(keys, None)  # The user's name for an entry.
    return spec


def _spec_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_spec_in, get_args(annotation))), None)


def _advice(key: str, spec: type[BaseModel]) -> str:
    inner = {name: _spec_in(field.annotation) for name, field in spec.model_fields.items()}
    homes = [f"`{name}`" for name, part in inner.items() if part and key in part.model_fields]
    nearest = suggest(key, spec.model_fields)
    return f"{nearest} '{key}' may go under {' or '.join(homes)}." if homes else nearest
