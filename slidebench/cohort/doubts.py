"""Labels that can be read in two ways. Each refusal names the line that settles it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from slidebench.cohort.labels import Ambiguous, flag, meaning, number, outcome, recoded, stated
from slidebench.cohort.placeholders import doubtful_classes, doubtful_numbers, unknown_others
from slidebench.cohort.table import plain, words
from slidebench.errors import some
from slidebench.specs.targets import FollowUp, Target
from slidebench.specs.task import TaskSpec
from slidebench.specs.yaml_file import as_yaml

CENSORED_WORDS = {"censored", "censorship", "censor", "censoring", "cens", "cnsr"}
CENSORED_WORDS |= {"alive", "living"}
EVENT_WORDS = {"event", "dead", "death", "died", "deceased"}
_LEGENDS = (
    re.compile(r"(?P<word>[a-z]+) ?[=:] ?(?P<code>[01])\b"),
    re.compile(r"\b(?P<code>[01]) ?[=:,-]? ?(?P<word>[a-z]+)"),
)
_CENTURY_IN_DAYS = 36_525
_MOST_UNEVEN = 0.3
"""By how much the share without a time may differ between events and the censored."""


class Labelled(Protocol):
    @property
    def patient(self) -> str: ...
    @property
    def cells(self) -> Mapping[str, str]: ...
    @property
    def place(self) -> str: ...


def refuse_doubtful_labels(task: TaskSpec, records: Sequence[Labelled]) -> None:
    for target in task.targets:
        if target.time:
            _check_follow_up(task, target, target.map, records)
        elif target.column:
            _check_column(task, target.column, target, records)
    if task.clinical.survival.time:
        _check_follow_up(task, task.clinical.survival, {}, records)
    for column in (*task.clinical.markers, *task.clinical.covariates):
        _check_column(task, column, None, records)


def refuse_unknown_others(
    column: str, places: Mapping[str, str], new_values: Mapping[str, str], where: str
) -> None:
    """`places` has a place for each of the column's texts."""
    if not stated([other := new_values.get("*", "")]):
        return
    named = set(map(meaning, new_values))
    if found := unknown_others([text for text in stated(places) if meaning(text) not in named]):
        line = as_yaml(dict.fromkeys(found[:100], other))[1:-1]
        raise Ambiguous(
            f"{places[found[0]]}: \"*\" would turn {_listed(found)} in '{column}' into '{other}', "
            f"and cannot tell a label from a missing value. Add `{line}` to {where}, with null "
            "for each that is missing."
        )


def _listed(texts: Collection[str]) -> str:
    return some(f"'{text}'" for text in texts)


def _places(column: str, records: Sequence[Labelled]) -> dict[str, str]:
    return {record.cells[column]: record.place for record in reversed(records)}


def _written(task: TaskSpec, column: str, new_values: Mapping[str, str]) -> set[str]:
    """The values that a target's map or any `recode` gives to a column."""
    maps = [new_values]
    for table in task.tables.values():
        maps += [values for name, values in table.recode.items() if plain(name) == plain(column)]
    return stated(new for values in maps for new in values.values())


def _check_column(
    task: TaskSpec, column: str, target: Target | None, records: Sequence[Labelled]
) -> None:
    """Without a target, the column holds amounts."""
    places, new_values = _places(column, records), target.map if target else {}
    where = f"the `map` of the target '{target.name}'" if target else ""
    refuse_unknown_others(column, places, new_values, where)
    recode = recoded(new_values)
    held = Counter(text for text, _ in {(recode(r.cells[column]), r.patient) for r in records})
    has_classes = target and target.kind != "regression" and target.threshold is None
    found = doubtful_classes(stated(held)) if has_classes else doubtful_numbers(held)
    # The user has seen any value that the task names.
    named = set(map(meaning, _written(task, column, new_values)))
    named |= {meaning(target.positive)} if target and target.positive else set()
    if found := [text for text in found if meaning(text) not in named]:
        missing = as_yaml({column: dict.fromkeys(found)})
        kept = as_yaml({column: {text: text for text in found}})
        raise Ambiguous(
            f"{places[found[0]]}: {_listed(found)} in '{column}' may stand for a missing value. "
            f"If so, add `recode: {missing}` to the task. If not, add `recode: {kept}`."
        )


def one_means_event(column: str) -> bool | None:
    """What a status column's name says that 1 means. A legend, as in `Censor (alive=0; dead=1)`,
    goes before the rest of the name."""
    for legend in _LEGENDS:
        entries = [(outcome(each["word"]), each["code"]) for each in legend.finditer(plain(column))]
        said = {happened == (code == "1") for happened, code in entries if happened is not None}
        if len(said) == 1:
            return said.pop()
    is_event, is_censored = (bool(words(column) & own) for own in (EVENT_WORDS, CENSORED_WORDS))
    return None if is_event == is_censored else is_event


def are_dates(times: Collection[float]) -> bool:
    """Years, Excel's day numbers, or dates such as 20150301."""
    if not times:
        return False
    least, most = min(times), max(times)
    return 1900 <= least < most <= 2100 or least > _CENTURY_IN_DAYS / 2 or most > _CENTURY_IN_DAYS


def _check_follow_up(
    task: TaskSpec, spec: FollowUp, new_values: Mapping[str, str], records: Sequence[Labelled]
) -> None:
    time, status, *_ = spec.columns
    places, recode = _places(status, records), recoded(new_values)
    refuse_unknown_others(status, places, new_values, "the target's `map`")
    is_bare = any(outcome(text) is None for text in stated(places))
    is_inverted = one_means_event(status) == (not spec.event)
    if is_bare and is_inverted and not _written(task, status, new_values):
        key, other = ("event", "censored") if spec.event else ("censored", "event")
        one, zero = ("the event", "censoring") if spec.event else ("censoring", "the event")
        meant = {text: key if flag(text, True) else other for text in sorted(stated(places))}
        raise Ambiguous(
            f"`{key}` takes 1 in '{status}' for {one}, but that name suggests {zero}. If 1 marks "
            f"{zero}, write `{other}: {as_yaml(status)}` in its place. If it marks {one}, add "
            f"`recode: {as_yaml({status: meant})}` to the task."
        )
    says = {text: flag(recode(text), bool(spec.event)) for text in places}
    by_event = {
        happened: [r for r in records if says[r.cells[status]] == (happened == bool(spec.event))]
        for happened in (True, False)
    }
    if spec.censored_time:
        _check_times(task, time, by_event[True])
        _check_times(task, spec.censored_time, by_event[False])
    else:
        _check_times(task, time, records)
    _refuse_uneven_times(spec, by_event[True], by_event[False])


def _check_times(task: TaskSpec, column: str, records: Sequence[Labelled]) -> None:
    places = _places(column, records)
    times = {text: value for text in places if (value := number(text)) is not None}
    if negative := [text for text, value in times.items() if value < 0]:
        line = as_yaml({column: dict.fromkeys(negative)})
        raise Ambiguous(
            f"{places[negative[0]]}: '{column}' is negative. Correct it, or leave such times out "
            f"by adding `recode: {line}` to the task."
        )
    _check_column(task, column, None, records)
    if are_dates(times.values()):
        latest = max(times, key=times.__getitem__)
        raise Ambiguous(
            f"{places[latest]}: '{latest}' in '{column}' looks like a date. Follow-up needs a "
            "duration: add a column of the days or months since its start, and name that."
        )


def _refuse_uneven_times(
    spec: FollowUp, events: Sequence[Labelled], censored: Sequence[Labelled]
) -> None:
    """To drop most of the living, or of the dead, would score another question."""

    def untimed(records: Sequence[Labelled], *columns: str | None) -> tuple[int, int]:
        timed = {r.patient for c in columns if c for r in records if stated([r.cells[c]])}
        patients = len({record.patient for record in records})
        return patients - len(timed), patients

    counts = {
        "patients with the event": untimed(events, spec.time),
        "censored patients": untimed(censored, spec.time, spec.censored_time),
    }
    shares = {who: lacking / max(1, total) for who, (lacking, total) in counts.items()}
    for who, (lacking, total) in counts.items():
        if lacking >= min(5, total) and shares[who] - min(shares.values()) > _MOST_UNEVEN:
            raise Ambiguous(
                f"{lacking} of the {total} {who} have no '{spec.time}', and leaving them out "
                "would bias the score. `time` needs the column with the time of the event, and "
                "`censored_time` beside it the one with the last follow-up, as in "
                "`time: days_to_death, censored_time: days_to_last_follow_up`."
            )
