"""This module refuses labels that can be read in two ways, and names the line that settles it."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol, TypeVar

from slidebench.cohort.labels import Ambiguous, flag, meaning, number, outcome, recoded, stated
from slidebench.cohort.placeholders import doubtful_classes, doubtful_numbers, unknown_others
from slidebench.cohort.table import normalise_name, words
from slidebench.errors import abbreviate
from slidebench.specs.task import FollowUp, Table, Target, TaskSpec
from slidebench.specs.yaml_file import as_yaml
from slidebench.targets.kinds import KINDS

NewValues = Mapping[str, str | None]
_CENSORING = "cens|cnsr|alive|living|surviv(?!al)"
_DEATH = "event|dead|death|died|deceased"
_OTHER_EVENT = "progress|recur|relaps|mortal"
_NEGATION = re.compile(
    r"\b(no|not|non|never|without|ned|absen\w+|inver\w+|rever\w+)\b|free"
    rf"|(no|not|non|un)({_CENSORING}|{_DEATH}|{_OTHER_EVENT})"
)
_HARMLESS = re.compile(r"[a-z]+ ?free ?(?=survival|interval)|\b1 (y|yr|year)\b|\byes no$")
LAST_SEEN_WORDS = {"followup", "follow", "contact", "fu"}
UNITS = {"days", "weeks", "months", "years"}
_CENTURY_IN_DAYS = 36_525
_MOST_UNEVEN = 0.3
"""The share without a time may differ by this much between the events and the censored."""
_MOST_IN_A_LINE = 100


class _Cells(Protocol):
    @property
    def cells(self) -> Mapping[str, str]: ...
    @property
    def place(self) -> str: ...


class _PatientCells(_Cells, Protocol):
    @property
    def patient(self) -> str: ...
    @property
    def cohort(self) -> str | None: ...


Row = TypeVar("Row", bound=_Cells)


class One(Enum):
    """This is what a status column's name says that 1 stands for."""

    EVENT = "the event"
    CENSORING = "censoring"
    UNSAID = "unsaid"
    UNCLEAR = "unclear"
    """The name has a legend or a negation that was not understood in full."""


@dataclass(frozen=True)
class _Doubt:
    """This is a finding about a column's values that a `recode` would settle."""

    finding: str
    column: str
    tables: Sequence[str]
    """These tables may hold the values."""
    left_out: Sequence[str] = ()
    can_be_kept: bool = False
    flags: Mapping[str, bool] = field(default_factory=dict)
    """The values of a status that could go either way, and whether each is a 1 or a yes."""

    def new_values(self, keeps: bool = False, one_is_event: bool = True) -> NewValues:
        values: dict[str, str | None] = {}
        for text, is_one in self.flags.items():
            values[text] = "event" if is_one == one_is_event else "censored"
        return values | {t: t if keeps and self.can_be_kept else None for t in self.left_out}


def refuse_doubtful_labels(task: TaskSpec, records: Sequence[_PatientCells]) -> None:
    """Raises all of the doubts at once, so that one edit of the task is enough."""
    findings, doubts = list[str](), list[_Doubt]()
    for target in task.targets:
        if target.map:
            column = target.column or target.columns[1]
            where = f"the `map` of the target '{target.name}'"
            findings += wildcard_problems(column, places_of(column, records), target.map, where)
        if target.column:
            doubts += _column_doubts(task, target.column, target, records)
    for spec, new_values in _follow_ups(task):
        doubts += _status_doubts(task, spec, new_values, records)
        doubts += _time_doubts(task, spec, new_values, records)
    for column in (*task.clinical.markers, *task.clinical.covariates):
        doubts += _column_doubts(task, column, None, records)
    if doubts:
        findings += [*(doubt.finding for doubt in doubts), _remedy(task, doubts)]
    if findings:
        raise Ambiguous(" ".join(dict.fromkeys(findings)))
    for spec, new_values in _follow_ups(task):
        _refuse_uneven_times(spec, *_events_and_censored(spec, new_values, records))


def refuse_early_deaths(task: TaskSpec, rows: Sequence[_Cells]) -> None:
    """The last visit of the dead is not their death. `rows` also have the columns that
    `may_time_death`, whether or not the task names them."""
    columns = {column for row in rows for column in row.cells}
    for spec, new_values in _follow_ups(task):
        time = spec.columns[0]
        if not words(time) & LAST_SEEN_WORDS or "death" in words(time):
            continue
        events, censored = _events_and_censored(spec, new_values, rows)
        for death in sorted(filter(may_time_death, columns)):
            pairs = [(r, number(r.cells[time]), number(r.cells.get(death, ""))) for r in events]
            early = [row for row, seen, died in pairs if seen is not None and seen < (died or 0)]
            # If the censored die too, the event is something else.
            others = sum((number(row.cells.get(death, "")) or 0) > 0 for row in censored)
            if len(early) > others and len((words(death) | words(time)) & UNITS) < 2:
                keys = as_yaml({"time": death, "censored_time": time})[1:-1]
                raise Ambiguous(
                    f"{early[0].place}: '{time}' ends before '{death}', as in {len(early)} row(s) "
                    f"with the event. Write `{keys}` in place of the `time`."
                )


def wildcard_problems(
    column: str, places: Mapping[str, str], new_values: Mapping[str, str], where: str
) -> list[str]:
    """Returns a message if a map's `*` takes in values that it may not be meant for."""
    if not stated([other := new_values.get("*", "")]):
        return []
    named = set(map(meaning, new_values))
    found = unknown_others([t for t in stated(places) if meaning(t) not in named], new_values)
    if not found:
        return []
    line = as_yaml(dict.fromkeys(found[:_MOST_IN_A_LINE]))[1:-1]
    return [
        f"{places[found[0]]}: \"*\" would turn {_quoted(found)} in '{column}' into '{other}', "
        f"which may not be meant. Add `{line}` to {where}, with the new value in place of "
        "null for each that is not missing."
    ]


def one_means(column: str) -> One:
    """Reads a column's name. A legend, as in `Censor (alive=0; dead=1)`, overrules the rest."""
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
    said = {_says_one_is_event(code, word) for code, word in pairs}
    if len(said) > 1 or None in said or _NEGATION.search(head) or re.search(r"\b2\b", head):
        return One.UNCLEAR
    return One.EVENT if said.pop() else One.CENSORING


def may_time_death(column: str) -> bool:
    own = words(column)
    return "death" in own and bool(own & (UNITS | {"time"})) and "age" not in own


def are_dates(times: Collection[float]) -> bool:
    """Tells whether times look like years, Excel's day numbers, or dates such as 20150301."""
    if not times:
        return False
    least, most = min(times), max(times)
    return 1900 <= least < most <= 2100 or least > _CENTURY_IN_DAYS / 2 or most > _CENTURY_IN_DAYS


def places_of(column: str, records: Sequence[_Cells]) -> dict[str, str]:
    """Returns the file and line in which each of a column's texts first stands."""
    return {record.cells[column]: record.place for record in reversed(records)}


def _quoted(texts: Collection[str]) -> str:
    return abbreviate(f"'{text}'" for text in texts)


def _follow_ups(task: TaskSpec) -> list[tuple[FollowUp, Mapping[str, str]]]:
    """Returns each follow-up of the task, with the map of its status column."""
    specs: list[tuple[FollowUp, Mapping[str, str]]] = [(t, t.map) for t in task.targets]
    return [(spec, values) for spec, values in (*specs, (task.clinical.survival, {})) if spec.time]


def _recode_of(table: Table, column: str) -> dict[str, str]:
    maps = [m for name, m in table.recode.items() if normalise_name(name) == normalise_name(column)]
    return {meaning(old): new for values in maps for old, new in values.items()}


def _tables_holding(
    task: TaskSpec, column: str, texts: Collection[str], records: Sequence[_PatientCells]
) -> list[str]:
    """Returns the tables that these cells may be from. A record names only an external one."""
    wanted, external = set(texts), {record.cohort for record in records}
    cohorts = {record.cohort for record in records if record.cells[column] in wanted}
    own = [name for name, t in task.table.items() if name not in external and not t.optional]
    return [name for name in task.table if name in cohorts or (None in cohorts and name in own)]


def _doubt(
    task: TaskSpec,
    column: str,
    records: Sequence[_PatientCells],
    texts: Sequence[str],
    why: str,
    can_be_kept: bool = False,
) -> Iterator[_Doubt]:
    if texts:
        place = next(record.place for record in records if record.cells[column] == texts[0])
        finding = f"{place}: {_quoted(texts)} in '{column}' {why}."
        tables = _tables_holding(task, column, texts, records)
        yield _Doubt(finding, column, tables, texts[:_MOST_IN_A_LINE], can_be_kept)


def _column_doubts(
    task: TaskSpec, column: str, target: Target | None, records: Sequence[_PatientCells]
) -> Iterator[_Doubt]:
    """Without a target, the column holds amounts, or groups that are not checked."""
    new_values = target.map if target else {}
    recode = recoded(new_values)
    patients = Counter(text for text, _ in {(recode(r.cells[column]), r.patient) for r in records})
    if target and not KINDS[target.kind].is_continuous and target.threshold is None:
        found = _unlikely_classes(target, stated(patients))
    else:
        found = sorted(doubtful_numbers(patients))
        if target:
            yield from _words_among_amounts(task, column, new_values, records)
    # The user has seen any value that the task names.
    maps = [new_values, *(_recode_of(table, column) for table in task.tables.values())]
    named = {meaning(new) for values in maps for new in values.values()}
    named |= {meaning(target.positive)} if target and target.positive else set()
    found = [text for text in found if meaning(text) not in named]
    why = "may stand for a missing value"
    is_binary = target and KINDS[target.kind].has_positive and target.threshold is None
    if found and is_binary and len(set(map(meaning, stated(patients)))) > 2:
        why += " (a third class needs `kind: multiclass`)"
    yield from _doubt(task, column, records, found, why, can_be_kept=True)


def _unlikely_classes(target: Target, texts: Collection[str]) -> list[str]:
    spelt = {meaning(text): text for text in sorted(texts)}
    if sum(meaning(old) == meaning(new) for old, new in target.map.items()) > 1:
        return list(spelt.values())  # The map lists the classes, so it must name every value.
    found = {meaning(text) for text in doubtful_classes(texts)}
    if KINDS[target.kind].has_positive:
        found |= {"-1"} & set(spelt)
    elif set(spelt) - found == {"0", "1"}:
        found -= {"-1"}  # Loss, no change and gain: 0 and 1 alone would be `kind: binary`.
    return [spelt[key] for key in sorted(found)]


def _words_among_amounts(
    task: TaskSpec, column: str, new_values: Mapping[str, str], records: Sequence[_PatientCells]
) -> Iterator[_Doubt]:
    recode, texts = recoded(new_values), stated(places_of(column, records)) - {"-"}
    found = sorted(text for text in texts if recode(text) == text and number(text) is None)
    yield from _doubt(task, column, records, found, "is not a plain number, such as 1234.5")


def _status_doubts(
    task: TaskSpec, spec: FollowUp, new_values: Mapping[str, str], records: Sequence[_PatientCells]
) -> Iterator[_Doubt]:
    status, recode, mapped = spec.columns[1], recoded(new_values), set(map(meaning, new_values))
    texts = sorted(stated(places_of(status, records)))
    own = [text for text in texts if mapped.isdisjoint({meaning(text), "*"})]
    unread = [text for text in own if flag(text, True) is None]
    bare = {t: bool(flag(t, True)) for t in own if outcome(t) is None and t not in unread}
    read = {t: said for t in texts if (said := flag(recode(t), bool(spec.event))) is not None}
    if len(set(read.values())) == 1 and (unread or len(bare) < len(read)):
        # Beside 2 and no 0, the 1 is no yes.
        unread, bare = sorted([*unread, *bare]), {}
    why = "must be 1 or 0, or yes or no, unless `recode` makes it event or censored"
    yield from _doubt(task, status, records, unread, why)
    taken, said_by_name = One.EVENT if spec.event else One.CENSORING, one_means(status)
    if said_by_name in (taken, One.UNSAID):
        return
    tables = [
        name
        for name in _tables_holding(task, status, bare, records)
        if not all(_is_explained(text, _recode_of(task.tables[name], status)) for text in bare)
    ]
    if tables:
        key, other = ("event", "censored") if spec.event else ("censored", "event")
        finding = f"`{key}` takes 1 in '{status}' for {taken.value}, but that name "
        if said_by_name is One.UNCLEAR:
            finding += "may say otherwise."
        else:
            line = f"`{other}: {as_yaml(status)}`"
            finding += f"suggests {said_by_name.value}. If so, write {line} in its place."
        yield _Doubt(finding, status, tables, flags=bare)


def _is_explained(text: str, recode: Mapping[str, str]) -> bool:
    """Tells whether the task's `recode` put a 0 or 1 there, and not the table."""
    sources = [old for old, new in recode.items() if meaning(new) == meaning(text)]
    is_named = meaning(text) in recode or "*" in recode
    return is_named or any(outcome(old) is not None for old in sources)


def _events_and_censored(
    spec: FollowUp, new_values: Mapping[str, str], records: Sequence[Row]
) -> tuple[list[Row], list[Row]]:
    status, recode, is_event = spec.columns[1], recoded(new_values), bool(spec.event)
    says = {text: flag(recode(text), is_event) for text in places_of(status, records)}
    events = [record for record in records if says[record.cells[status]] is is_event]
    return events, [record for record in records if says[record.cells[status]] is (not is_event)]


def _time_doubts(
    task: TaskSpec, spec: FollowUp, new_values: Mapping[str, str], records: Sequence[_PatientCells]
) -> Iterator[_Doubt]:
    used = {spec.columns[0]: records}
    if spec.censored_time:
        events, censored = _events_and_censored(spec, new_values, records)
        used = {spec.columns[0]: events, spec.censored_time: censored}
    for column, own in used.items():
        yield from _words_among_amounts(task, column, {}, records)
        places = places_of(column, own)
        times = {text: value for text in places if (value := number(text)) is not None}
        negative = sorted(text for text, value in times.items() if value < 0)
        yield from _doubt(task, column, own, negative, "is negative")
        rest = [record for record in own if times.get(record.cells[column], 0) >= 0]
        codes = list(_column_doubts(task, column, None, rest))
        yield from codes
        if not codes and not negative and are_dates(times.values()):
            latest = max(times, key=times.__getitem__)
            raise Ambiguous(
                f"{places[latest]}: '{latest}' in '{column}' looks like a date. Follow-up needs a "
                "duration: add a column of the days or months since its start, and name that."
            )


def _refuse_uneven_times(
    spec: FollowUp, events: Sequence[_PatientCells], censored: Sequence[_PatientCells]
) -> None:
    """Stops if most of the living, or of the dead, would be dropped for lack of a time."""

    def untimed(records: Sequence[_PatientCells], *columns: str | None) -> tuple[int, int]:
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


def _remedy(task: TaskSpec, doubts: Sequence[_Doubt]) -> str:
    """Returns advice with the one `recode` that settles all of the doubts."""

    def edits(**choice: bool) -> str:
        return _edits(task, [(doubt, doubt.new_values(**choice)) for doubt in doubts])

    can_keep = any(doubt.can_be_kept for doubt in doubts)
    if statuses := {normalise_name(doubt.column) for doubt in doubts if doubt.flags}:
        text = (
            f"If 1 marks the event, {edits()}. If it marks censoring, {edits(one_is_event=False)}."
        )
        if len(statuses) > 1:
            text += " Where the columns differ in that, swap the two words."
        if can_keep:
            text += " To keep a value that is not missing, write it in place of its null."
        return text
    kept = f" To keep what may be missing, {edits(keeps=True)}." if can_keep else ""
    return f"To leave such values out, {edits()}.{kept}"


def _edits(task: TaskSpec, changes: Sequence[tuple[_Doubt, NewValues]]) -> str:
    """A table with its own `recode` does not read the task's, so it needs its own line."""
    lines: dict[str | None, dict[str, NewValues]] = {}
    for name, table in task.tables.items():
        owner = name if "recode" in task.table[name].model_fields_set else None
        for doubt, new_values in changes:
            if name not in doubt.tables:
                continue
            line = lines.setdefault(owner, dict(table.recode))
            spellings = (c for c in line if normalise_name(c) == normalise_name(doubt.column))
            column = next(spellings, doubt.column)
            line[column] = _merged(line.get(column, {}), new_values)
    edits = []
    for owner, line in lines.items():
        recode = {c: {old: new or None for old, new in own.items()} for c, own in line.items()}
        text = f"`recode: {as_yaml(recode)}`"
        if owner is not None:
            edits.append(f"replace the `recode` of the table '{owner}' with {text}")
        elif "recode" in task.model_fields_set:
            edits.append(f"replace the task's `recode` with {text}")
        else:
            edits.append(f"add {text} to the task")
    return ", and ".join(edits)


def _merged(present: NewValues, added: NewValues) -> NewValues:
    """`added` speaks of the cells as `present` leaves them, and a cell is recoded only once."""
    by_meaning = {meaning(old): new for old, new in added.items()}
    merged = {old: by_meaning.get(meaning(new or ""), new) for old, new in present.items()}
    named = set(map(meaning, present))
    return merged | {o: new for o, new in added.items() if named.isdisjoint({meaning(o), "*"})}


def _says_one_is_event(code: str, word: str) -> bool | None:
    is_event = {"death": True, "survival": False}.get(word, outcome(word))
    return None if is_event is None else is_event == (code == "1")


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
