"""A question's predictions, in the lots that each give one score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.questions import Question
from slidebench.cohort.splits import Indices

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


@dataclass(frozen=True)
class Answer:
    """The folds of a cross-validation, the draws of one k, or one fit on one test set."""

    question: Question
    fits: list[Fit]
    k: int | None = None
    cohort: str | None = None

    @property
    def tested(self) -> Indices:
        return np.unique(np.concatenate([fit.units for fit in self.fits]))

    @property
    def is_one_test(self) -> bool:
        return all(np.array_equal(fit.units, self.fits[0].units) for fit in self.fits)


def answers_of(question: Question, fits: Sequence[Fit]) -> Iterator[Answer]:
    """`fits` has each fold's predictions for `question.tested(fold)`."""
    for k in dict.fromkeys(fold.k for fold in question.folds):
        own = [(f, fit) for f, fit in zip(question.folds, fits, strict=True) if f.k == k]
        is_cross_validation = k is None and len(own) > 1
        name = (DEVELOPMENT if is_cross_validation else "test") if question.cohorts else None
        if len(own[0][0].test):
            yield Answer(question, [_part(fit, fold.test) for fold, fit in own], k, name)
        for cohort, units in question.cohorts.items():
            parts = [_part(fit, units) for _, fit in own]
            if is_cross_validation:
                mean = np.mean([part.outputs for part in parts], axis=0)
                parts = [Fit(units, mean, parts[0].trained)]
            yield Answer(question, parts, k, cohort)


def _part(fit: Fit, units: Indices) -> Fit:
    return Fit(units, fit.outputs[np.isin(fit.units, units)], fit.trained, fit.thresholds)
