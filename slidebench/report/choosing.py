"""This module picks the tasks, targets or encoders that a user names."""

import re
from collections.abc import Iterable, Sequence

from slidebench.errors import raise_all, suggest

Names = Sequence[str] | str


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def matching(what: str, patterns: Names, known: Iterable[str]) -> list[str]:
    """Returns the known names that match a pattern, or all of them if there is no pattern."""
    names, matches = list(dict.fromkeys(known)), {}
    for pattern in listed(patterns) or ["*"]:
        expression = ".*".join(map(re.escape, pattern.split("*")))
        matches[pattern] = [name for name in names if re.fullmatch(expression, name, re.S)]
    raise_all([f"There is no {what} '{p}'. {suggest(p, names)}" for p in matches if not matches[p]])
    return list(dict.fromkeys(name for matched in matches.values() for name in matched))
