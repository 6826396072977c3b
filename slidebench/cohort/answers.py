"""A question's predictions, in the lots that each give one score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.questions import Question
from slidebench.cohort.splits import Indices
from slidebench.cohort.training_luck import overlap

Outputs = NDArray[np.floating[Any]]

DEVELOPMENT = "development"


@dataclass(frozen=True)
class Fit:
    """One model's predictions, or the mean of the fold models'."""

    units: Indices
    outputs: Outputs
    """[units, outputs that count]."""
    trained: int
    thresholds: Outputs | None = None
    """For biomarkers, from the validation units."""
    cross_check: Outputs | None = None
    """For its fold's `cross_check` units."""


@dataclass(frozen=True)
class Answer:
    """The folds of a cross-validation, the draws of one k, or one fit on one test set."""

    question: Question
    fits: list[Fit]
    k: int | None = None
    cohort: str | None = None
    half_samples: list[Fit] = field(default_factory=list)
    """The same test set, predicted by models that saw half of the training patients."""
    draw_overlap: float | None = None

    @property
    def external(self) -> str | None:
        """Its cohort, if that is one of the question's `cohorts`."""
        return self.cohort if self.cohort in self.question.cohorts else None

    @property
    def tested(self) -> Indices:
        return np.unique(np.concatenate([fit.units for fit in self.fits]))

    @property
    def is_one_test(self) -> bool:
        return all(np.array_equal(fit.units, self.fits[0].units) for fit in self.fits)


def answers_of(question: Question, fits: Sequence[Fit]) -> Iterator[Answer]:
    """`fits` has the predictions for `question.tested(fold)` of each of `question.all_folds`."""
    pairs = list(zip(question.all_folds, fits, strict=True))
    for k in dict.fromkeys(fold.k for fold in question.folds):
        own = [(fold, fit) for fold, fit in pairs if fold.k == k and not fold.half_sample]
        halves = [fit for fold, fit in pairs if fold.k == k and fold.half_sample]
        shared = None if halves or len(own) < 2 else overlap([fold for fold, _ in own])
        halves = halves if all(np.isfinite(fit.outputs).all() for fit in halves) else []
        is_cross_validation = k is None and len(own) > 1
        name = (DEVELOPMENT if is_cross_validation else "test") if question.cohorts else None
        if len(test := own[0][0].test):
            answer = Answer(question, [_part(fit, fold.test) for fold, fit in own], k, name)
            if answer.is_one_test:
                parts = [_part(fit, test) for fit in halves]
                answer = replace(answer, half_samples=parts, draw_overlap=shared)
            yield answer
        for cohort, units in question.cohorts.items():
            parts = [_part(fit, units) for _, fit in own]
            if is_cross_validation:
                mean = np.mean([part.outputs for part in parts], axis=0)
                parts = [Fit(units, mean, parts[0].trained)]
            yield Answer(question, parts, k, cohort, [_part(fit, units) for fit in halves], shared)


def _part(fit: Fit, units: Indices) -> Fit:
    return replace(fit, units=units, outputs=fit.outputs[np.isin(fit.units, units)])
