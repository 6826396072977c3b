"""What a leaderboard shows. Every format, the page and the figures are drawn from a `Board`.

Names are users' text, unescaped. Rows are referred to by `Row.name`, tasks by `Task.title`.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slidebench.grouping import grouped
from slidebench.results.record import Cost, ResultRecord, SiteEffect
from slidebench.targets.metrics import MetricDefinition

Exposure = Literal["seen", "unknown", "clean"]
MARKS: dict[Exposure, str] = {"seen": "†", "unknown": "?", "clean": ""}
LEGEND = {
    "seen": "pretrained on the task's cohort or institution",
    "unknown": "the pretraining data or the task's source is not stated",
    "clean": "no stated overlap",
}


def marked(row: str, exposure: Exposure) -> str:
    return f"{row} {MARKS[exposure]}".rstrip()


@dataclass(frozen=True)
class Contamination:
    state: Exposure
    reason: str
    """Such as "virchow2 saw MSKCC". Empty if clean."""


@dataclass(frozen=True)
class Row:
    """An encoder under one protocol."""

    name: str
    """The encoder's, with the protocol only where that tells two rows apart."""
    encoder: str
    protocol: str
    cost: Cost | None
    """None for a baseline that uses no encoder."""


class Comparison(NamedTuple):
    """`a` ranks above `b`, and the difference is a - b. Holm's family is the list that it is in."""

    a: str
    b: str
    difference: float
    ci_low: float
    ci_high: float
    test: str
    p: float
    p_adjusted: float


@dataclass(frozen=True)
class Entry:
    """One row's score in one column."""

    row: str
    value: float
    ci_low: float
    ci_high: float
    folds: list[float] | None
    """A value for each fold or draw."""
    letters: str
    """Rows that cannot be told apart share a letter."""
    contamination: Contamination


@dataclass(frozen=True, eq=False)
class Column:
    """One metric of one target, on the same patients for every row."""

    task: str
    title: str
    """The target with its tags: "TP53 in LUAD, CPTAC, k=8"."""
    target: str
    metric: str
    definition: MetricDefinition
    k: int | None
    group: str | None
    cohort: str | None
    n: int
    ranked: bool
    """Whether its task ranks by this metric. Suites hold only such columns."""
    interval: str
    entries: list[Entry]
    """Best first."""
    comparisons: list[Comparison]
    fold_tests: list[Comparison]
    """In cross-validation, the t-test over folds. It is shown beside them, and ranks nothing."""

    @property
    def lower_is_better(self) -> bool:
        return self.definition.lower_is_better


@dataclass(frozen=True, eq=False)
class BiomarkerComparison:
    """A test of each biomarker, as in Table 4 of the MARBLE paper. They are not adjusted, so
    nothing is ranked by them."""

    a: str
    b: str
    metric: str
    k: int | None
    group: str
    biomarkers: list[str]
    differences: NDArray[np.float64]
    """For each biomarker, the mean of a - b."""
    margins: NDArray[np.float64]
    """What a figure draws on each side of the difference. `margin_name` says what that is."""
    margin_name: str
    verdicts: NDArray[np.int8]
    """For each biomarker, 1 where `a` is better at 0.05, -1 where it is worse, and else 0."""
    test: str

    @property
    def better(self) -> float:
        """A share, from 0 to 1."""
        return float(np.mean(self.verdicts > 0))

    @property
    def worse(self) -> float:
        return float(np.mean(self.verdicts < 0))


@dataclass(frozen=True)
class Result:
    """One row on one task."""

    row: str
    command: str
    """Reproduces it. Quoted for a POSIX shell."""
    site_effects: list[SiteEffect]
    record: ResultRecord

    def site_effects_by_target(self) -> list[list[SiteEffect]]:
        """Each list ends with how well the embedding tells the site, where that is known."""
        of_site = grouped((e for e in self.site_effects if not e.target), lambda e: e.column)
        effects = (effect for effect in self.site_effects if effect.target)
        lots = grouped(effects, lambda e: (e.column, e.target, e.group)).values()
        return [own + of_site.get(own[0].column, []) for own in lots]


@dataclass(frozen=True, eq=False)
class Task:
    """A task under one design: the same patients, labels, splits and seed."""

    title: str
    """Unique on the board: the name, with the seed or design where there are several."""
    name: str
    description: str
    seed: int
    design: str
    synthetic: bool
    caveat: str
    source: list[str]
    columns: list[Column]
    results: list[Result]
    biomarkers: list[BiomarkerComparison]


@dataclass(frozen=True)
class Standing:
    """A row in a suite. One that lacks a task has no rank, mean or letters."""

    row: str
    rank: int | None
    mean: float | None
    ci_low: float | None
    ci_high: float | None
    mean_rank: float | None
    letters: str
    by_task: dict[str, float | None]
    """The mean over each task's columns."""
    contamination: dict[str, Contamination]
    """The worst over each task's columns, for the tasks that the row has."""

    @property
    def exposure(self) -> Exposure:
        states = {each.state for each in self.contamination.values()}
        return next((state for state in MARKS if state in states), "unknown")


@dataclass(frozen=True)
class Friedman:
    """Over independent cohorts, with Nemenyi's critical difference of mean ranks at 0.05."""

    statistic: float
    p: float
    cohorts: int
    critical_difference: float


@dataclass(frozen=True, eq=False)
class Suite:
    """One ranking: a suite's tasks that share a metric, a k, a biomarker group and a seed."""

    title: str
    """Unique on the board."""
    name: str
    metric: str
    k: int | None
    group: str | None
    seed: int
    synthetic: bool
    tasks: list[str]
    columns: list[Column]
    standings: list[Standing]
    """Best first."""
    test: str
    """The one that the letters come from."""
    comparisons: list[Comparison]
    """By that test."""
    wilcoxon: list[Comparison]
    """Across independent cohorts and, on request, across targets: a family for each `test`."""
    friedman: Friedman | None
    notes: list[str]

    @property
    def definition(self) -> MetricDefinition:
        return self.columns[0].definition

    @property
    def lower_is_better(self) -> bool:
        return self.definition.lower_is_better


@dataclass(frozen=True, eq=False)
class Board:
    rows: dict[str, Row]
    tasks: dict[str, Task]
    """By title."""
    suites: list[Suite]
    """Real ones first."""
    notes: list[str]
    metrics: dict[str, MetricDefinition]
