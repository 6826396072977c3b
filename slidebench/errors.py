"""This module holds the errors that a user can act on, and helpers for wording them."""

from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class UserError(Exception):
    """This is a mistake in what the user gave. The message names the cause and the fix."""


class DataAbsent(UserError):
    """A task's cohort is not there at all. A suite goes on without that task."""


class ContractError(UserError):
    """A plugin's model does not take or give what the interface asks, whatever the data."""


class Diverged(UserError):
    """A fit's loss or outputs are not finite. Where options are tuned, that candidate loses."""


class SlideError(UserError):
    """One slide cannot be used. `reason` may be published; `detail` may name files.
    A final error follows from the slide's pixels, so trying again would not help."""

    def __init__(self, reason: str, detail: str = "", is_final: bool = False) -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason, self.detail, self.is_final = reason, detail, is_final

    def bare(self) -> "SlideError":
        """Returns a copy to keep, since the traceback would hold on to the slide's pixels."""
        return SlideError(self.reason, self.detail, self.is_final)


class Problems(UserError):
    """This error lists several mistakes at once, so that one round of fixes is enough."""

    def __init__(self, problems: Sequence[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        listed = f"{len(self.problems)} problems:" + "".join(f"\n- {p}" for p in self.problems)
        super().__init__(listed if len(self.problems) > 1 else self.problems[0])


def abbreviate(items: Iterable[object], limit: int = 5) -> str:
    """Lists the first few items, and says how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known name, or else the known names."""
    names = {name.casefold(): name for name in known}
    if close := get_close_matches(word.casefold(), names, n=1):
        return f"Did you mean '{names[close[0]]}'?"
    return f"Choose from: {abbreviate(names.values(), 30)}." if names else "There are none."


def problems_of(error: UserError) -> list[str]:
    return error.problems if isinstance(error, Problems) else [str(error)]


def raise_all(problems: Sequence[str]) -> None:
    if problems:
        raise Problems(problems)


def attempt_all(work: Callable[[Item], Outcome], items: Iterable[Item]) -> list[Outcome]:
    """Goes on past a user's mistake, and raises them all at the end."""
    outcomes, problems = [], []
    for item in items:
        try:
            outcomes.append(work(item))
        except UserError as error:
            problems += problems_of(error)
    raise_all(problems)
    return outcomes
