"""What the name of a 0/1 status column says that 1 means."""

import re
from enum import Enum

from slidebench.cohort.labels import outcome

_CENSORING = "cens|cnsr|alive|living|surviv(?!al)"
_DEATH = "event|dead|death|died|deceased"
_OTHER_EVENT = "progress|recur|relaps|mortal"
_NEGATION = re.compile(
    r"\b(no|not|non|never|without|ned|absen\w+|inver\w+|rever\w+)\b|free"
    rf"|(no|not|non|un)({_CENSORING}|{_DEATH}|{_OTHER_EVENT})"
)
_HARMLESS = re.compile(r"[a-z]+ ?free ?(?=survival|interval)|\b1 (y|yr|year)\b|\byes no$")


class One(Enum):
    EVENT = "the event"
    CENSORING = "censoring"
    UNSAID = "unsaid"
    UNCLEAR = "unclear"
    """The name has a legend or a negation that was not understood in full."""


def one_means(column: str) -> One:
    """A legend, as in `Censor (alive=0; dead=1)`, goes before the rest of the name."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).casefold()
    name = _HARMLESS.sub("", " ".join(re.findall(r"[^\W\d_]+|\d+", spaced)))
    if not (codes := [part for part in name.split() if part in ("0", "1")]):
        return _by_words(name)
    # A legend is understood only if it ends the name, and has one known word for each code.
    parts = name.replace("no event", "censored").split()
    head, legend = " ".join(parts[: -2 * len(codes)]), parts[-2 * len(codes) :]
    pairs = [sorted(legend[i : i + 2]) for i in range(0, len(legend) - 1, 2)]
    is_legend = len(codes) > 1 or re.search("[=:]", column)
    if not is_legend or sorted(code for code, _ in pairs) != sorted(codes) or len(codes) > 2:
        return One.UNCLEAR
    if all(word == ("yes" if code == "1" else "no") for code, word in pairs):
        return _by_words(head)
    said = {
        None if (is_event := _is_event(w)) is None else is_event == (c == "1") for c, w in pairs
    }
    if len(said) > 1 or None in said or _NEGATION.search(head) or re.search(r"\b2\b", head):
        return One.UNCLEAR
    return One.EVENT if said.pop() else One.CENSORING


def _is_event(word: str) -> bool | None:
    return {"death": True, "survival": False}.get(word, outcome(word))


def _by_words(name: str) -> One:
    is_censoring, is_death = re.search(_CENSORING, name), re.search(_DEATH, name)
    if _NEGATION.search(name) or (is_censoring and is_death):
        return One.UNCLEAR
    if is_censoring:
        return One.CENSORING
    if is_death or re.search(_OTHER_EVENT, name):
        return One.EVENT
    # 1 under `survival` may well be a survivor.
    return One.UNCLEAR if "survival" in name and "status" not in name else One.UNSAID
