"""From predictions to scores with their intervals."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import digest_of, key_of
from slidebench.cohort.answers import Answer, Fit
from slidebench.cohort.questions import Design, Question, title_of
from slidebench.report.record import BiomarkerScores, EvidencedScore
from slidebench.runner.resamples import Resamples
from slidebench.specs.task import TaskSpec
from slidebench.stats import outcomes
from slidebench.stats.biomarkers import score_biomarkers
from slidebench.stats.intervals import least_margin, score_interval
from slidebench.stats.metrics import (
    WITHIN_STRATUM,
    Floats,
    Metric,
    auroc,
    balanced_accuracy,
    mean_of_defined,
)

_OF_CLASSES: dict[str, Metric] = {"auroc": auroc, "balanced_accuracy": balanced_accuracy}
METRICS: dict[str, dict[str, Metric]] = {
    "binary": _OF_CLASSES,
    "multiclass": _OF_CLASSES,
    "biomarkers": _OF_CLASSES,
    "regression": {"pearson": outcomes.pearson, "mse": outcomes.mse, "r2": outcomes.r2},
    "survival": {"c_index": outcomes.c_index},
}
"""By the kind of target. The first is ranked by, unless the task names another."""

_COVARYING_REPLICATES = 200


def metrics_of(task: TaskSpec, kind: str) -> dict[str, Metric]:
    """The one to rank by comes first."""
    metrics = dict(METRICS[kind])
    if task.metric == "weighted_kappa" and kind in ("binary", "multiclass"):
        metrics[task.metric] = outcomes.weighted_kappa
    if task.clinical.npv and kind == "binary":
        metrics["ppv_at_npv"] = partial(outcomes.ppv_at_npv, npv=task.clinical.npv)
    return dict(sorted(metrics.items(), key=lambda item: item[0] != task.metric))


def design_digest(question: Question, design: Design, cohort: str | None = None) -> str:
    """Of what a score was fitted and tested on. Other cohorts and targets play no part."""
    parts = [
        rows
        for f in question.folds
        for rows in (f.train, question.cohorts.get(cohort or "", f.test))
    ]
    used = np.unique(np.concatenate(parts))
    places = [digest_of(np.searchsorted(used, rows).astype("<i4").tobytes()) for rows in parts]
    labels = question.labels[used]
    content = labels.astype("<f8" if labels.dtype.kind == "f" else "<i2").tobytes()
    units = [(design.units[row].id, design.units[row].patient) for row in used]
    return key_of(units, places, digest_of(content))


@dataclass
class Scores:
    scores: list[EvidencedScore] = field(default_factory=list)
    by_biomarker: list[BiomarkerScores] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Measured:
    metric: str
    group: str | None
    values: Sequence[float]
    """For each fit."""
    resampled: Floats | None
    class_sizes: Sequence[int]


class Scorer:
    """It keeps only what all answers share. `about` names the run in each score."""

    def __init__(self, task: TaskSpec, design: Design, about: dict[str, Any]) -> None:
        self._task, self._design, self._about = task, design, about
        self._strata = design.strata() if task.columns.stratum else None
        self._resamples = cache(partial(Resamples.of, design))

    def score(self, answers: Iterable[Answer]) -> Scores:
        found = Scores()
        for answer in answers:
            question = answer.question
            cohort = answer.cohort if answer.cohort in question.cohorts else None
            drawn, metrics = self._resamples(cohort), metrics_of(self._task, question.kind)
            if question.groups:
                measured, tables = self._of_biomarkers(answer, drawn)
                found.by_biomarker += tables
            else:
                measured = list(self._of_target(answer, drawn, metrics))
            digest, ranked = design_digest(question, self._design, cohort), next(iter(metrics))
            about = self._about | {"design": digest, "resamples": drawn.key}
            for each in measured:
                if np.isfinite(each.values).all():
                    found.scores.append(_score(answer, each, ranked=each.metric == ranked, **about))
                else:
                    found.notes.append(
                        f"'{title_of(question.name, each.group)}' has no {each.metric}: "
                        "a fold or cohort leaves it undefined."
                    )
        return found

    def _of_target(
        self, answer: Answer, drawn: Resamples, metrics: dict[str, Metric]
    ) -> Iterator[_Measured]:
        question, is_one_test, tested = answer.question, answer.is_one_test, answer.tested
        sizes = drawn.patients_among(tested, _members(question, tested))
        is_stratified = self._strata is not None and question.classes
        for place, name in enumerate([*metrics, *[WITHIN_STRATUM] * bool(is_stratified)]):
            values, resampled = [], []
            for fit in answer.fits:
                metric = metrics.get(name) or partial(auroc, strata=self._strata_of(fit))
                measure = partial(metric, question.labels[fit.units], fit.outputs.astype(float))
                values.append(measure(np.ones((1, len(fit.units))))[0])
                if is_one_test or place == 0:
                    draws = drawn.weights(fit, None if is_one_test else _COVARYING_REPLICATES)
                    resampled.append(np.concatenate([measure(weights) for weights in draws]))
            mean = mean_of_defined(np.array(resampled)) if resampled else None
            yield _Measured(name, question.group, values, mean, sizes)

    def _of_biomarkers(
        self, answer: Answer, drawn: Resamples
    ) -> tuple[list[_Measured], list[BiomarkerScores]]:
        """Draws share a test set, so their mean is resampled over its patients."""
        question, is_one_test, parts = answer.question, answer.is_one_test, []
        for fits in [answer.fits] if is_one_test else [[fit] for fit in answer.fits]:
            draws = drawn.weights(fits[0], None if is_one_test else _COVARYING_REPLICATES)
            labels = question.labels[fits[0].units][:, question.counted]
            scores = np.stack([fit.outputs for fit in fits])
            thresholds = np.array([fit.thresholds for fit in fits])
            weights, strata = np.concatenate([*draws]), self._strata_of(fits[0])
            parts.append(list(score_biomarkers(labels, scores, thresholds, weights, strata)))
        tested, measured, tables = answer.tested, [], []
        calls = question.labels[tested][:, question.counted]
        sizes = np.array([drawn.patients_among(tested, calls == call) for call in (0, 1)])
        for same in zip(*parts, strict=True):
            metric, by_fit = same[0].metric, np.concatenate([part.by_fit for part in same])
            table = [_rounded(row, 4) for row in by_fit]
            tables.append(BiomarkerScores(metric=metric, k=answer.k, values=table))
            for group, members in question.groups.items():
                columns = np.isin(question.counted, members)
                values = mean_of_defined(by_fit[:, columns].T).tolist()
                means = [mean_of_defined(part.resampled[:, columns].T) for part in same]
                resampled, own = mean_of_defined(np.array(means)), sizes[:, columns].ravel()
                measured.append(_Measured(metric, group, values, resampled, own.tolist()))
        return measured, tables

    def _strata_of(self, fit: Fit) -> NDArray[np.intp] | None:
        return None if self._strata is None else self._strata[fit.units]


def _members(question: Question, rows: NDArray[np.intp]) -> NDArray[np.bool_]:
    """[rows, classes]. Survival has one, the events, and a regression none."""
    labels = question.labels[rows]
    if question.kind == "survival":
        return np.asarray(labels[:, 1:] == 1)
    return np.asarray(labels[:, None] == np.arange(question.classes))


def _score(answer: Answer, measured: _Measured, **about: Any) -> EvidencedScore:
    metric, values, resampled = measured.metric, measured.values, measured.resampled
    tests = sum(len(fit.units) for fit in answer.fits)
    ratio = None if answer.is_one_test else tests / sum(fit.trained for fit in answer.fits)
    units, margin = len(answer.tested), least_margin(metric, measured.class_sizes)
    low, high = score_interval(metric, values, ratio, resampled, units, margin)
    return EvidencedScore(
        **about,
        target=answer.question.name,
        metric=metric,
        k=answer.k,
        group=measured.group,
        cohort=answer.cohort,
        value=float(np.mean(values)),
        ci_low=low,
        ci_high=high,
        n=units,
        interval="corrected resampled t" if ratio else "patient bootstrap",
        folds=list(values) if len(values) > 1 else None,
        test_to_train=ratio,
        replicates=None if resampled is None else _rounded(resampled, 5),
        least_margin=margin,
    )


def _rounded(values: NDArray[np.floating[Any]], digits: int) -> list[float | None]:
    """To significant digits, since an error may be on any scale."""
    return [float(f"{v:.{digits}g}") if isfinite(v) else None for v in values.tolist()]
