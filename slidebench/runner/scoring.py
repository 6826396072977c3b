"""From predictions to scores with their intervals."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.answers import Answer, Fit
from slidebench.cohort.questions import Design, Question, title_of
from slidebench.report.evidence import interval_of
from slidebench.report.record import (
    FEWEST_DESCRIBED,
    BiomarkerEvidence,
    BiomarkerScores,
    EvidencedScore,
)
from slidebench.runner.disagreement import training_share
from slidebench.runner.measuring import measure, refuse_single_patients
from slidebench.runner.resamples import Resamples
from slidebench.specs.task import TaskSpec
from slidebench.stats.biomarkers import PerBiomarker, score_biomarkers
from slidebench.stats.intervals import (
    FOLD_REPLICATES,
    REPLICATES,
    error_dof,
    least_margin,
    tail_margin,
)
from slidebench.stats.metrics import Floats, mean_of_defined
from slidebench.targets.kinds import TargetKind
from slidebench.targets.metrics import BUILT_IN, PPV_AT_NPV, WITHIN_STRATUM, Metric

_FEWEST_IN_A_FOLD = 3
_BIOMARKER_REPLICATES = 40
"""A panel has hundreds of biomarkers, and their tests need only a variance."""


def metrics_of(task: TaskSpec, kind: TargetKind, chosen: Metric | None) -> list[Metric]:
    """The one to rank by comes first. A metric that the task has not `chosen` adds nothing."""
    metrics = list(kind.metrics)
    if chosen and (chosen in metrics or kind.name in chosen.fits):
        metrics = [chosen, *(metric for metric in metrics if metric != chosen)]
    if task.clinical.npv and kind.has_positive and not kind.is_panel:
        metrics.append(PPV_AT_NPV)
    return metrics


@dataclass
class Scores:
    scores: list[EvidencedScore] = field(default_factory=list)
    by_biomarker: list[BiomarkerScores] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Measured:
    metric: Metric
    group: str | None
    values: Sequence[float]
    """For each fit."""
    resampled: Floats
    half_samples: Floats
    class_sizes: Sequence[int]


class Scorer:
    """It keeps only what all answers share. `about` names the run in each score. Resamples are
    secret, which is slow, only if the scores' replicates may be published."""

    def __init__(
        self,
        task: TaskSpec,
        design: Design,
        metric: Metric | None = None,
        about: dict[str, Any] | None = None,
        is_published: bool = True,
    ) -> None:
        self._task, self._design, self._metric = task, design, metric
        self._about = about or {"task": "", "encoder": "", "protocol": "", "synthetic": False}
        self._strata = design.strata() if task.columns.stratum else None
        self._resamples = cache(partial(Resamples.of, design, is_published=is_published))

    def digest(self, question: Question, cohort: str | None) -> str:
        """Of the units, labels and splits, in a form that may be published."""
        return self._resamples(cohort).published_digest(question, self._design, cohort)

    def score(self, answers: Iterable[Answer]) -> Scores:
        found = Scores()
        for answer in answers:
            question, cohort = answer.question, answer.external
            drawn = self._resamples(cohort)
            metrics = metrics_of(self._task, question.kind, self._metric)
            if question.groups:
                measured, tables = self._of_biomarkers(answer, drawn)
                found.by_biomarker += tables
            else:
                measured = list(self._of_target(answer, drawn, metrics))
            ranked, about = metrics[0], self._about | self._design_fields(answer)
            about |= {"resamples": drawn.key, "patients": drawn.patients}
            about["design"] = self.digest(question, cohort)
            if answer.is_one_test and not answer.half_samples and answer.draw_overlap is None:
                found.notes.append(
                    f"'{question.title}' could not be fitted on half of its training patients, so "
                    "its intervals and tests leave out the luck of the training set."
                )
            for each in measured:
                if np.isfinite(each.values).all():
                    found.scores.append(_score(answer, each, ranked=each.metric == ranked, **about))
                else:
                    found.notes.append(
                        f"'{title_of(question.name, each.group)}' has no {each.metric.name}: "
                        "a fold or cohort leaves it undefined."
                    )
        return found

    def _design_fields(self, answer: Answer) -> dict[str, Any]:
        if answer.is_one_test:
            return {"interval": "patient bootstrap", "draw_overlap": answer.draw_overlap}
        tests = sum(len(fit.units) for fit in answer.fits)
        ratio = {"test_to_train": tests / sum(fit.trained for fit in answer.fits)}
        # Sites differ by more than their patients show, and a fold's one or two positives hardly
        # vary under resampling. Only the folds then tell the error.
        if self._task.split.group == "site" or _has_few_in_a_fold(answer):
            return ratio | {"interval": "corrected resampled t"}
        share = round(training_share(answer), 2)
        return ratio | {"interval": "corrected patient bootstrap", "training_share": share}

    def _of_target(
        self, answer: Answer, drawn: Resamples, metrics: list[Metric]
    ) -> Iterator[_Measured]:
        question, tested = answer.question, answer.tested
        count = REPLICATES if answer.is_one_test else FOLD_REPLICATES
        members = question.kind.members(question.labels[tested], question.classes)
        sizes = drawn.patients_among(tested, members)
        if self._strata is not None and question.classes:
            metrics = [*metrics, WITHIN_STRATUM]

        def scored(metric: Metric, fit: Fit, weights: Floats | None = None) -> Floats:
            labels, outputs = question.labels[fit.units], fit.outputs.astype(float)
            weights = np.ones((1, len(fit.units))) if weights is None else weights
            options = self._options(metric, fit)
            return measure(metric, question.kind, labels, outputs, weights, **options)

        def resampled(metric: Metric, fit: Fit, value: float) -> Floats:
            draws = drawn.weights(fit, count)
            if metric.divides_by_variance and metric.vectorised and not answer.is_one_test:
                # A resample of a small fold may leave the labels next to no variance to divide
                # by. Going half of the way to it, and doubling the change, avoids that.
                return 2 * np.concatenate([scored(metric, fit, (1 + w) / 2) for w in draws]) - value
            return np.concatenate([scored(metric, fit, weights) for weights in draws])

        for metric in metrics:
            if metric.name not in BUILT_IN:
                _check_privacy(metric, answer, drawn)
            values = [scored(metric, fit)[0] for fit in answer.fits]
            by_fit = [resampled(metric, *pair) for pair in zip(answer.fits, values, strict=True)]
            halves = np.array([scored(metric, fit)[0] for fit in answer.half_samples])
            mean = mean_of_defined(np.array(by_fit))
            yield _Measured(metric, question.group, values, mean, halves, sizes)

    def _options(self, metric: Metric, fit: Fit) -> dict[str, Any]:
        """The two metrics that other keys of a task add take their arguments from those keys."""
        if metric is WITHIN_STRATUM:
            return {"strata": self._strata_of(fit)}
        return {"npv": self._task.clinical.npv} if metric is PPV_AT_NPV else {}

    def _of_biomarkers(
        self, answer: Answer, drawn: Resamples
    ) -> tuple[list[_Measured], list[BiomarkerScores]]:
        """Draws share a test set, so their mean is resampled over its patients."""
        question, is_one_test = answer.question, answer.is_one_test
        count = REPLICATES if is_one_test else FOLD_REPLICATES

        def scored(fits: list[Fit], weights: Floats) -> list[PerBiomarker]:
            labels = question.labels[fits[0].units][:, question.counted]
            scores = np.stack([fit.outputs for fit in fits])
            thresholds, strata = (
                np.array([fit.thresholds for fit in fits]),
                self._strata_of(fits[0]),
            )
            return list(score_biomarkers(labels, scores, thresholds, weights, strata))

        parts = [
            scored(fits, np.concatenate([*drawn.weights(fits[0], count)]))
            for fits in ([answer.fits] if is_one_test else [[fit] for fit in answer.fits])
        ]
        tested, measured, tables = answer.tested, [], []
        halves = (
            scored(answer.half_samples, np.ones((1, len(tested)))) if answer.half_samples else []
        )
        calls = question.labels[tested][:, question.counted]
        sizes = np.array([drawn.patients_among(tested, calls == call) for call in (0, 1)])
        for place, same in enumerate(zip(*parts, strict=True)):
            metric, by_fit = same[0].metric, np.concatenate([part.by_fit for part in same])
            by_half = halves[place].by_fit if halves else by_fit[:0]
            # A fold may lose a rare biomarker's positives, which leaves its score where it was.
            changes = np.mean(
                [np.nan_to_num(part.resampled - part.by_fit.mean(axis=0)) for part in same], axis=0
            )
            evidence = _biomarker_evidence(metric, by_fit, changes, by_half, sizes)
            table = [_rounded(row, 4) for row in by_fit]
            tables.append(
                BiomarkerScores(metric=metric.name, k=answer.k, values=table, evidence=[*evidence])
            )
            for group, members in question.groups.items():
                columns = np.isin(question.counted, members)
                values = mean_of_defined(by_fit[:, columns].T).tolist()
                means = [mean_of_defined(part.resampled[:, columns].T) for part in same]
                resampled, own = mean_of_defined(np.array(means)), sizes[:, columns].ravel()
                of_halves = mean_of_defined(by_half[:, columns].T)
                measured.append(
                    _Measured(metric, group, values, resampled, of_halves, own.tolist())
                )
        return measured, tables

    def _strata_of(self, fit: Fit) -> NDArray[np.intp] | None:
        return None if self._strata is None else self._strata[fit.units]


def _check_privacy(metric: Metric, answer: Answer, drawn: Resamples) -> None:
    question, fit = answer.question, answer.fits[0]
    labels, weights = question.labels[fit.units], next(drawn.weights(fit, FOLD_REPLICATES))
    refuse_single_patients(metric, question.kind, labels, fit.outputs.astype(float), weights)


def _biomarker_evidence(
    metric: Metric, by_fit: Floats, changes: Floats, by_half: NDArray[Any], sizes: NDArray[np.intp]
) -> Iterator[BiomarkerEvidence]:
    """The last axis of each array is the biomarker."""
    if metric is WITHIN_STRATUM:  # No table tests it biomarker by biomarker.
        return
    is_tested = (sizes.min(axis=0) >= FEWEST_DESCRIBED) & np.isfinite(by_fit).all(axis=0)
    for column in np.flatnonzero(is_tested).tolist():
        replicates = by_fit[:, column].mean() + changes[:_BIOMARKER_REPLICATES, column]
        yield BiomarkerEvidence(
            position=column,
            replicates=_rounded(replicates, 3),
            half_samples=_defined(by_half[:, column], 3),
            least_margin=round(least_margin(metric, sizes[:, column].tolist()) or 0, 4),
        )


def _has_few_in_a_fold(answer: Answer) -> bool:
    question = answer.question
    if not question.kind.concordance:
        return False
    sizes = [question.kind.count_events(question.labels[fit.units]) for fit in answer.fits]
    return bool(np.mean(sizes) < _FEWEST_IN_A_FOLD)


def _score(answer: Answer, measured: _Measured, **about: Any) -> EvidencedScore:
    question, metric, values = answer.question, measured.metric, measured.values
    if question.kind.is_continuous:
        about |= _of_long_tails(answer, metric)
    value = float(np.mean(values))
    score = EvidencedScore(
        **about,
        target=question.name,
        metric=metric.name,
        k=answer.k,
        group=measured.group,
        cohort=answer.cohort,
        value=value,
        ci_low=value,
        ci_high=value,
        n=len(answer.tested),
        folds=list(values) if len(values) > 1 else None,
        replicates=_rounded(measured.resampled, 5),
        half_samples=_defined(measured.half_samples, 5),
        least_margin=least_margin(metric, measured.class_sizes),
    )
    low, high = interval_of(score, metric)
    return score.model_copy(update={"ci_low": low, "ci_high": high})


def _of_long_tails(answer: Answer, metric: Metric) -> dict[str, float | None]:
    labels, predicted = answer.question.labels, np.zeros(len(answer.question.labels))
    for fit in answer.fits:
        predicted[fit.units] = fit.outputs[:, 0]
    errors = (labels - predicted)[answer.tested]
    margin = None
    if metric.has_tail_margin:
        trained = answer.question.folds[0].train
        margin = tail_margin(labels[np.union1d(trained, answer.tested)])
    dof = error_dof(metric, errors, is_cross_validated=not answer.is_one_test)
    # More digits could give away the value of the most extreme patient.
    return {"dof": float(f"{dof:.2g}"), "tail_margin": margin and float(f"{margin:.1g}")}


def _defined(values: Floats, digits: int) -> list[float] | None:
    """A half-sample that leaves the score undefined takes the mean of the others."""
    if not np.isfinite(values).any():
        return None
    filled = np.where(np.isfinite(values), values, np.nanmean(values))
    return [value for value in _rounded(filled, digits) if value is not None]


def _rounded(values: NDArray[np.floating[Any]], digits: int) -> list[float | None]:
    """To significant digits, since an error may be on any scale."""
    return [float(f"{v:.{digits}g}") if isfinite(v) else None for v in values.tolist()]
