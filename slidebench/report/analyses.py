"""The clinical analyses in a result. Like the rest of it, they describe no single patient."""

from typing import Literal

from pydantic import Field

from slidebench.specs.base import Spec


class Estimate(Spec):
    value: float
    ci_low: float
    ci_high: float

    def __str__(self) -> str:
        return f"{self.value:#.3g} ({self.ci_low:#.3g}-{self.ci_high:#.3g})"


class Finding(Spec):
    n: int | Literal["a few", "all but a few"]
    """The patients who have all that it needs. A few are one to four."""
    reason: str | None = None
    """Why figures are missing."""


class ScoreGroup(Spec):
    n: int | None
    """None where the split's own `n` is not a number."""
    events_at_least: int | None = None
    """The events, rounded down to a multiple of five."""
    median_reached: bool | None = None
    smoothed_median: float | None = None
    """The mean of the five event times around the median. None if there are not five."""
    events: int | None = None
    median_survival: float | None = None
    """Only records of versions 1 and 2 have these two. They are exact, and are never shown."""


class MedianSplit(Finding):
    low: ScoreGroup | None = None
    high: ScoreGroup | None = None
    hazard_ratio: Estimate | None = None
    """Of high scores to low."""
    log_rank_p: float | None = None


class MarkerCombination(Finding):
    marker: str
    metric: Literal["auroc", "c_index"]
    direction: Literal["higher", "lower", "varies by fold", "higher (assumed)"] | None = None
    """Which of its values go with the positive class or the event, among training patients."""
    score_alone: Estimate | None = None
    marker_alone: Estimate | None = None
    combined: Estimate | None = None
    gain: Estimate | None = None
    """Combined less the marker alone, paired."""


class Term(Spec):
    column: str | None
    """None for the score."""
    contrast: str
    """`per SD`, or a category against the commonest."""
    ratio: Estimate
    p: float


class Adjustment(Finding):
    ratio: Literal["odds", "hazard"]
    terms: list[Term] = Field(default_factory=list)
    """The score comes first. A covariate that does not vary has none."""


class Analysis(Spec):
    target: str
    group: str | None = None
    cohort: str | None = None
    n: int
    """The patients tested."""
    errors: Literal["cross-validated", "held out"] | None = None
    """Which standard errors its p-values and intervals use. It is None in records of versions 1
    and 2, whose figures are not calibrated and may describe one patient, and are never shown."""
    median_split: MedianSplit | None = None
    markers: list[MarkerCombination] = Field(default_factory=list)
    adjustment: Adjustment | None = None
