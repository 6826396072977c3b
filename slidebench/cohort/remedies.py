"""The one `recode` that settles all of a task's doubtful values, and where it goes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from slidebench.cohort.labels import meaning
from slidebench.cohort.table import plain
from slidebench.specs.task import TaskSpec
from slidebench.specs.yaml_file import as_yaml

NewValues = Mapping[str, str | None]


@dataclass(frozen=True)
class Doubt:
    finding: str
    column: str
    tables: Sequence[str]
    """The names of those that may hold the values."""
    left_out: Sequence[str] = ()
    can_be_kept: bool = False
    flags: Mapping[str, bool] = field(default_factory=dict)
    """The values of a status that could go either way, and whether each is a 1 or a yes."""

    def new_values(self, keeps: bool = False, one_is_event: bool = True) -> NewValues:
        flags = {
            t: "event" if is_one == one_is_event else "censored" for t, is_one in self.flags.items()
        }
        return flags | {t: t if keeps and self.can_be_kept else None for t in self.left_out}


def remedy(task: TaskSpec, doubts: Sequence[Doubt]) -> str:
    def edits(**choice: bool) -> str:
        return _edits(task, [(doubt, doubt.new_values(**choice)) for doubt in doubts])

    can_keep = any(doubt.can_be_kept for doubt in doubts)
    if statuses := {plain(doubt.column) for doubt in doubts if doubt.flags}:
        return (
            f"If 1 marks the event, {edits()}. If it marks censoring, {edits(one_is_event=False)}."
            + " Where the columns differ in that, swap the two words." * (len(statuses) > 1)
            + " To keep a value that is not missing, write it in place of its null." * can_keep
        )
    kept = f" To keep what may be missing, {edits(keeps=True)}." if can_keep else ""
    return f"To leave such values out, {edits()}.{kept}"


def _edits(task: TaskSpec, changes: Sequence[tuple[Doubt, NewValues]]) -> str:
    """A table with its own `recode` does not read the task's, so it needs its own line."""
    lines: dict[str | None, dict[str, NewValues]] = {}
    for name, table in task.tables.items():
        owner = name if "recode" in task.table[name].model_fields_set else None
        for doubt, new_values in (change for change in changes if name in change[0].tables):
            line = lines.setdefault(owner, dict(table.recode))
            column = next((c for c in line if plain(c) == plain(doubt.column)), doubt.column)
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
