"""The columns that make a time into a survival target."""

from typing import Any

from slidebench.cohort.doubts import LAST_SEEN_WORDS, UNITS, are_dates
from slidebench.cohort.labels import flag, meaning, number, outcome
from slidebench.cohort.status_names import One, one_means
from slidebench.cohort.survey.sheet import Sheet
from slidebench.cohort.table import words

_ENDPOINTS = {"os", "pfs", "dfs", "dss", "rfs", "dfi", "pfi"}
_TIME_WORDS = _ENDPOINTS | LAST_SEEN_WORDS | {"survival", "time", "death", "futime"}
_DEATH_WORDS = {"dead", "death", "died", "deceased", "vital", "alive", "living"}
_RELAPSE_WORDS = {"free", "progression", "recurrence", "relapse"}
_EITHER_WAY = {"censor", "censoring", "cens"}
"""Columns of these names have 1 for a death about as often as for censoring."""
_STATUS_WORDS = _DEATH_WORDS | _EITHER_WAY | {"event", "censored", "censorship", "cnsr"}
_MOST_STATUSES = 4


def survival_keys(sheet: Sheet, time: str, notes: list[str]) -> dict[str, Any] | None:
    if not words(time) & _TIME_WORDS:
        return None
    if not (status := _status(sheet, time)):
        notes.append(f"If '{time}' is follow-up, use `kind: survival` with `time` and `event`.")
        return None
    is_worded = _is_worded(sheet, status)
    # For a name that goes either way, `event` makes a run stop and ask.
    is_open = words(status) & _EITHER_WAY and not words(status) & {"0", "1"}
    one = one_means(status)
    key = "censored" if one is One.CENSORING and not (is_worded or is_open) else "event"
    if not is_worded and (key == "censored" or one in (One.EVENT, One.UNSAID)):
        said = "was censored" if key == "censored" else "had the event"
        notes.append(f"1 in '{status}' is taken to mean that the patient {said}. Check that.")
    keys = {"kind": "survival", "time": time, key: status}
    if pair := _death_and_last_seen(sheet, time, status, key):
        keys |= {"time": pair[0], "censored_time": pair[1]}
        notes.append(f"The time is '{pair[0]}' for the dead, and '{pair[1]}' for the living.")
    return keys


def _is_worded(sheet: Sheet, column: str) -> bool:
    return all(outcome(value) is not None for value in set(sheet.values(column)))


def _status(sheet: Sheet, time: str) -> str | None:
    own = words(time)
    is_overall = not own & (_ENDPOINTS | _RELAPSE_WORDS) - {"os"}
    named = [
        column
        for column in sheet.columns
        if words(column) & _STATUS_WORDS or words(column) - {"status"} <= own
        if words(column) & _ENDPOINTS <= (own if own & _ENDPOINTS else _ENDPOINTS)
        if is_overall or words(column) & own & _ENDPOINTS or not words(column) & _DEATH_WORDS
        if 0 < len(set(map(meaning, sheet.values(column)))) <= _MOST_STATUSES
    ]
    readable = [c for c in named if all(flag(v, True) is not None for v in set(sheet.values(c)))]
    # A status with other codes, such as 1 and 2, is taken too, so that the report asks about them.
    found = readable or [column for column in named if "cause" not in words(column)]
    found = [column for column in found if words(column) & own - {"to", "of"}] or found
    if len(found) > 1 and is_overall:
        found = [column for column in found if _is_worded(sheet, column)]
    return found[0] if len(found) == 1 else None


def _death_and_last_seen(sheet: Sheet, time: str, status: str, key: str) -> tuple[str, str] | None:
    """GDC gives the dead and the living their times in two columns, of which `time` is one."""

    def fullest(telling: set[str], is_dead: bool) -> str | None:
        is_event = key == "event"
        rows = [r for r in sheet.rows if flag(r.cells[status], is_event) == (is_dead == is_event)]
        times = {
            column: [value for row in rows if (value := number(row.cells[column])) is not None]
            for column in sheet.columns
            if words(column) & telling and words(column) & UNITS == words(time) & UNITS
        }
        usable = [c for c, own in times.items() if len(set(own)) > 2 and not are_dates(own)]
        return max(usable, key=lambda column: (len(times[column]), column == time), default=None)

    death, last_seen = fullest({"death"}, True), fullest(LAST_SEEN_WORDS, False)
    if death and last_seen and death != last_seen and time in (death, last_seen):
        return death, last_seen
    return None
