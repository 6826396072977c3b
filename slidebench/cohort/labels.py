"""This module reads a cell's text as a class, a number, a yes or no, or a missing value."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

from slidebench.cohort.table import normalise_name
from slidebench.errors import UserError, abbreviate, suggest
from slidebench.grouping import grouped
from slidebench.specs.task import Target
from slidebench.targets.kinds import KINDS

_MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "<na>", "nan", "null", "missing", "unknown"}
    | {f"not {word}" for word in ("available", "applicable", "provided", "reported", "evaluated")}
    | {"not assessed", "not tested", "not done", "discrepancy", "pending"}
    | {"unk", "not known", "not evaluable", "no data", "unavailable"}
)
# Excel's errors in any language, such as #NV and #DIV/0!, and bare punctuation, such as GDC's '--.
_NO_VALUE = re.compile(r"#[¡¿]?[^\W\d]+([/.][^\W\d]+|/0)?[!?]?|/|(?!-$)[-'?._\u2013\u2014]+")
_YES = frozenset({"1", "yes", "y", "true", "t", "positive", "pos", "+", "present"})
_NO = frozenset({"0", "no", "n", "false", "f", "negative", "neg", "-", "absent"})
_MUTANT = frozenset({"mut", "mutant", "mutated"})
_WILD = frozenset({"wt", "wildtype", "wild type", "wild-type"})
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,]0{1,2}|(?:[.,]0+)?[eE]\+0+)")
_EVENT = frozenset({"dead", "deceased", "died", "event", "progressed", "progression", "recurred"})
_NO_EVENT = frozenset({"alive", "living", "censored", "censor"})
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_SPACED = re.compile(r"[+-]?\d{1,3}(\s\d{3})+([.,]\d+)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Ambiguous(UserError):
    """A table can be read in two ways. The message names the line that settles it."""


@lru_cache(maxsize=2**16)
def is_missing(text: str) -> bool:
    bare = re.sub(" ?/ ?", "/", normalise_name(text).strip("[]"))
    # pandas writes NaT, whereas NAT is normal adjacent tissue.
    return text == "NaT" or bare in _MISSING or _NO_VALUE.fullmatch(bare) is not None


def stated(cells: Iterable[str]) -> set[str]:
    """Returns a column's texts that are not missing. A dash is a value only beside a plus."""
    texts = {text for text in cells if not is_missing(text)}
    return texts if "+" in texts else texts - {"-"}


def meaning(text: str) -> str:
    """Returns the form in which values are compared. Spreadsheets write 1 as 1.0 or 1,0."""
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else normalise_name(text)


def number(text: str) -> float | None:
    bare = text.removesuffix("%").rstrip().replace("\N{MINUS SIGN}", "-")
    bare = re.sub(r"\s", "", bare) if _SPACED.fullmatch(bare) else bare
    return float(bare.replace(",", ".")) if _NUMBER.fullmatch(bare) else None


def numbers(column: str, places: Mapping[str, str]) -> dict[str, float]:
    """Maps a column's texts to their numbers, leaving out those that are missing."""
    values = {}
    for text in places:
        if is_missing(text) or text == "-":
            continue
        if (value := number(text)) is None:
            raise Ambiguous(
                f"{places[text]}: '{text}' in '{column}' is not a plain number, such as 1234.5. "
                "Correct it, or make it null under `recode`."
            )
        values[text] = value
    commas, dots = ([text for text in values if mark in text] for mark in ",.")
    whole = [value for text, value in values.items() if "," not in text and "." not in text]
    # Days such as 850 and 1.234: a lone dot is a decimal point unless its neighbours say not.
    dots_are_small = max(whole, default=0) >= 100 > max((values[t] for t in dots), default=0)
    if commas and dots:
        raise UserError(
            f"{places[commas[0]]}: '{column}' has both '{commas[0]}' and '{dots[0]}'. "
            "Use one decimal mark, and none between thousands."
        )
    marked = commas or (dots if dots_are_small else [])
    if marked and all(map(_GROUPED.fullmatch, marked)):
        raise UserError(
            f"{places[marked[0]]}: '{marked[0]}' in '{column}' may be thousands or a decimal. "
            "Save it without a mark between thousands, or with four decimals."
        )
    return values


def flag(text: str, is_event: bool) -> bool | None:
    """Tells whether a status cell says yes, in a column of events or else of censoring."""
    if (happened := outcome(text)) is not None:
        return happened == is_event
    word = meaning(text)
    return True if word in _YES else False if word in _NO else None


def outcome(text: str) -> bool | None:
    """Tells whether a status says in words, such as 1:DECEASED, that the event happened."""
    code, _, said = (meaning(part.strip()) for part in text.partition(":"))
    if (word := said or code) in _EVENT | _NO_EVENT:
        return word in _EVENT
    return {"1": True, "0": False}.get(code) if said else None


def yes_or_no(key: str) -> bool | None:
    """Reads a value, as `meaning` gives it, as a yes or a no in any of their usual words."""
    if key in _YES or key in _MUTANT or key in _EVENT:
        return True
    return False if key in _NO or key in _WILD or key in _NO_EVENT else None


def recoded(values: Mapping[str, str]) -> Callable[[str], str]:
    """Returns the map as a function. A value that it lacks stays, unless the map has `*`."""
    by_meaning = {meaning(old): new for old, new in values.items()}
    dash_is_missing = not any("+" in old for old in values)

    @cache
    def recode(text: str) -> str:
        is_kept = is_missing(text) or (text == "-" and dash_is_missing)
        otherwise = text if is_kept else by_meaning.get("*", text)
        return by_meaning.get(meaning(text), otherwise)

    return recode


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    """A binary target has the negative class first."""
    index: dict[str, int]
    """It maps a cell's text to its class, and has no missing values."""


def find_classes(target: Target, cells: Iterable[str]) -> Classes:
    spellings = grouped(sorted(stated(cells)), meaning)
    # Order matters to grades: that of the target's `map`, and then of numbers.
    mapped = {key: i for i, key in enumerate(dict.fromkeys(map(meaning, target.map.values())))}
    order = sorted(spellings, key=lambda k: (mapped.get(k, len(mapped)), number(k) or 0, k))
    groups = [spellings[key] for key in order]
    if KINDS[target.kind].has_positive:
        groups = _negative_then_positive(target, spellings)
    groups = [group for group in groups if group]
    index = {text: i for i, group in enumerate(groups) for text in group}
    return Classes(tuple(map(_name, groups)), index)


def _name(spellings: list[str]) -> str:
    return meaning(spellings[0]) if _WHOLE_NUMBER.fullmatch(spellings[0]) else spellings[0]


def _negative_then_positive(target: Target, spellings: dict[str, list[str]]) -> list[list[str]]:
    found = abbreviate(f"'{texts[0]}'" for texts in spellings.values())
    yes, no = _YES | _MUTANT, _NO | _WILD
    if is_plain := set(spellings) <= yes | no:
        classes = [[key for key in spellings if key in keys] for keys in (no, yes)]
    elif len(spellings) > 2:
        raise UserError(
            f"The binary target '{target.name}' has {len(spellings)} values: {found}. "
            "Leave out each that is no label with `map: {VALUE: null}`, or use `kind: multiclass`."
        )
    else:
        classes = [[key] for key in spellings]
    if target.positive is not None:
        positive = meaning(target.positive)
        if is_plain and positive in yes | no:
            classes = classes[::-1] if positive in no else classes
        elif positive in spellings or len(spellings) < 2:
            classes.sort(key=lambda keys: positive in keys)
        else:
            raise UserError(
                f"The target '{target.name}' has no value '{target.positive}' for `positive`. "
                + suggest(target.positive, [texts[0] for texts in spellings.values()])
            )
    elif not is_plain and len(spellings) == 2:
        raise UserError(
            f"Say which value of the target '{target.name}' is positive ({found}) "
            "by adding `positive: VALUE` to it."
        )
    return [[text for key in keys for text in spellings[key]] for keys in classes]
