"""What `init` found, by reading the cohort as a run will."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from slidebench.cohort.design import design_or_reasons
from slidebench.cohort.questions import Question
from slidebench.cohort.records import Cohort, keep_scorable
from slidebench.cohort.values import is_known
from slidebench.errors import some
from slidebench.report.tables import printable
from slidebench.specs.task import TaskSpec


@dataclass
class InitReport:
    task: Path
    columns: dict[str, str] = field(default_factory=dict)
    split: str = ""
    patients: int = 0
    slides: int = 0
    targets: dict[str, str] = field(default_factory=dict)
    resolutions: dict[str, int] = field(default_factory=dict)
    """Slides by their microns a pixel."""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """Rows by reason."""
    files_without_row: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What must be put right before all of it runs."""

    def describe(self, task: TaskSpec) -> None:
        self.columns = task.columns.model_dump(exclude_none=True)
        split = task.split
        self.split = some(split.columns) or split.column or f"{split.folds} folds"

    def count(self, task: TaskSpec, cohort: Cohort) -> None:
        keep_scorable(task, cohort, needs_labels=True)
        design = design_or_reasons(task, cohort, None, seed=0)
        self.patients = len({record.patient for record in cohort.records})
        self.slides = len(cohort.records)
        self.targets = {q.name: _summary(q, task.unit) for q in design.questions}
        for each in cohort.excluded:
            self.left_out.setdefault(each.reason, []).append(each.slide or each.detail)
        self.problems += [
            f"'{name}' cannot be scored: {why}." for name, why in design.skipped.items()
        ]

    def __str__(self) -> str:
        unmatched = self.files_without_row
        lines = [f"{self.patients:,} patients, {self.slides:,} slides"] if self.slides else []
        lines += [
            "Columns: " + some((f"{role} = {name}" for role, name in self.columns.items()), 10),
            f"Split: {self.split}",
            *(f"Target {name}: {summary}" for name, summary in self.targets.items()),
        ]
        if self.resolutions:
            lines.append("Resolution: " + some(f"{r} ({n:,})" for r, n in self.resolutions.items()))
        for reason, rows in self.left_out.items():
            lines.append(f"Rows left out ({reason}): {len(rows):,} ({some(rows, 3)})")
        if unmatched:
            lines.append(f"Files with no row: {len(unmatched):,} ({some(unmatched, 3)})")
        lines += [f"Check: {note}" for note in self.notes]
        lines += [f"To fix: {problem}" for problem in self.problems]
        return "\n".join(map(printable, [*lines, f"Wrote {self.task}"]))


def _summary(question: Question, unit: str) -> str:
    labels = question.labels[is_known(question.labels)]
    if question.kind.has_times:
        details = f"{int(labels[:, 1].sum()):,} events"
    elif question.kind.is_continuous:
        details = f"from {labels.min():g} to {labels.max():g}"
    else:
        counts = sorted(Counter(labels.tolist()).items())
        details = some((f"{question.outputs[index]} ({n:,})" for index, n in counts), 12)
        if question.kind.has_positive:
            details += f"; {question.outputs[1]} is positive"
    return f"{question.kind.name}, {len(labels):,} {unit}s; {details}"
