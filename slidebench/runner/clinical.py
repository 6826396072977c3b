"""The analyses that a task's `clinical` key asks for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from slidebench.cohort.answers import Answer
from slidebench.cohort.questions import Design, Question
from slidebench.cohort.splits import Indices
from slidebench.cohort.values import is_known
from slidebench.errors import attempt_all
from slidebench.progress import log
from slidebench.report.analyses import Analysis, Finding, MarkerCombination, MedianSplit
from slidebench.runner.clinical_columns import Patients
from slidebench.runner.clinical_findings import (
    FEWEST,
    adjustment,
    median_split,
    with_marker,
)
from slidebench.specs.targets import Clinical
from slidebench.stats.markers import direction
from slidebench.stats.metrics import Floats
from slidebench.stats.survival import correlation_with_hazard, patient_scores

AnyFinding = TypeVar("AnyFinding", bound=Finding)


def check_clinical(clinical: Clinical, design: Design) -> None:
    """Finds a bad cell before any heavy work."""
    if not clinical.columns:
        return
    patients = Patients(design)
    readings: list[Callable[[], object]] = [
        *([partial(patients.follow_up, clinical.survival)] if clinical.survival.time else []),
        *(partial(patients.marker, column) for column in clinical.markers),
        *(partial(patients.covariate, column) for column in clinical.covariates),
    ]
    attempt_all(lambda read: read(), readings)
    if not any(_is_analysed(clinical, question) for question in design.questions):
        log.warning(
            "`clinical` gives no analysis here. It needs a binary or survival target (or, for "
            "`survival`, a regression), and a split that does not limit the labels to k."
        )


def analyse(clinical: Clinical, design: Design, answers: list[Answer]) -> list[Analysis]:
    answers = [answer for answer in answers if _is_analysed(clinical, answer.question)]
    analyses = map(_Analyst(clinical, design).analyse, answers) if answers else []
    return [analysis for analysis in analyses if analysis.n >= FEWEST]


def _is_analysed(clinical: Clinical, question: Question) -> bool:
    kind = question.kind
    # Markers and covariates need a concordance. Follow-up also serves to split a regression.
    is_asked = (
        clinical.columns if kind.concordance else kind.is_continuous and clinical.survival.time
    )
    return bool(kind.has_times or is_asked) and question.folds[0].k is None


def _without_small_counts(finding: AnyFinding, tested: int) -> AnyFinding:
    """Hides how many patients have what the finding needs, where only a few have or lack it."""
    assert isinstance(finding.n, int)
    if not any(0 < count < FEWEST for count in (finding.n, tested - finding.n)):
        return finding
    update: dict[str, Any] = {"n": "a few" if finding.n < FEWEST else "all but a few"}
    if isinstance(finding, MedianSplit) and finding.low and finding.high:
        update["low"] = finding.low.model_copy(update={"n": None})
        update["high"] = finding.high.model_copy(update={"n": None})
    return finding.model_copy(update=update)


class _Analyst:
    def __init__(self, clinical: Clinical, design: Design) -> None:
        self.patients = patients = Patients(design)
        self.follow_up = patients.follow_up(clinical.survival) if clinical.survival.time else None
        self.markers = {column: patients.marker(column) for column in clinical.markers}
        self.covariates = [*map(patients.covariate, dict.fromkeys(clinical.covariates))]

    def analyse(self, answer: Answer) -> Analysis:
        question, fits = answer.question, answer.fits
        tested, scores = patient_scores(
            np.concatenate([self.patients.of_unit[fit.units] for fit in fits]),
            np.repeat(np.arange(len(fits)), [len(fit.units) for fit in fits]),
            np.concatenate([fit.outputs[:, -1] for fit in fits]),
        )
        trained = self.patients.of_unit[np.concatenate([fold.train for fold in question.folds])]
        overlap = float(np.isin(tested, trained).any())
        labels = self.patients.labels(question)
        outcomes, split, markers, adjusted = labels[tested], None, [], None
        if question.kind.has_times:
            split = median_split(scores, outcomes, overlap)
        elif self.follow_up is not None:
            follow_up = self.follow_up[tested]
            known = is_known(outcomes) & is_known(follow_up)
            likeness = correlation_with_hazard(outcomes[known], follow_up[known])
            split = median_split(scores, follow_up, overlap * likeness)
        if question.kind.concordance:
            markers = self._with_markers(answer, labels, tested, scores, overlap)
            if covariates := [replace(c, values=c.values[tested]) for c in self.covariates]:
                adjusted = adjustment(question.kind, scores, covariates, outcomes, overlap)
        return Analysis(
            target=question.name,
            group=question.group,
            cohort=answer.cohort,
            n=len(tested),
            errors="cross-validated" if overlap else "held out",
            median_split=split and _without_small_counts(split, len(tested)),
            markers=[_without_small_counts(marker, len(tested)) for marker in markers],
            adjustment=adjusted and _without_small_counts(adjusted, len(tested)),
        )

    def _with_markers(
        self, answer: Answer, labels: Floats, tested: Indices, scores: Floats, overlap: float
    ) -> list[MarkerCombination]:
        """The same score on two nearly equal sets of patients would tell about the few in only one
        of them. The first such set is the main score's."""
        found, scored = [], [np.ones(len(tested), bool)]
        for name, values in self.markers.items():
            signs = self._directions(answer, labels, values)[tested]
            combination = with_marker(
                answer.question.kind, name, scores, values[tested], signs, labels[tested], overlap
            )
            known = is_known(values[tested]) & is_known(labels[tested])
            if not any(0 < (known != other).sum() < FEWEST for other in scored):
                scored.append(known)
            elif combination.score_alone:
                reason = (
                    f"the score alone is withheld beside '{name}', as it is given for nearly the "
                    "same patients"
                )
                combination = combination.model_copy(update={"score_alone": None, "reason": reason})
            found.append(combination)
        return found

    def _directions(self, answer: Answer, labels: Floats, marker: Floats) -> Floats:
        """For each patient, the marker's mean direction where the models that tested them were
        trained."""
        owners, trains = self.patients.of_unit, [fold.train for fold in answer.question.folds]
        if len(answer.fits) < len(trains):
            trains = [np.concatenate(trains)]  # The fold models were averaged.
        kind = answer.question.kind
        is_usable = is_known(labels) & is_known(marker)
        totals, counts = np.zeros((2, len(marker)))
        for fit, train in zip(answer.fits, trains, strict=True):
            known = np.unique(owners[train][is_usable[owners[train]]])
            tested = np.unique(owners[fit.units])
            is_enough = kind.count_events(labels[known]) >= FEWEST
            sign = direction(kind, labels[known], marker[known]) if is_enough else np.nan
            totals[tested] += sign
            counts[tested] += 1
        return np.asarray(totals / counts.clip(1))
