"""From each fold's outputs to the answers that are scored."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.answers import Answer, Fit, Outputs, answers_of
from slidebench.cohort.questions import Design, Question
from slidebench.cohort.splits import Fold
from slidebench.progress import progress
from slidebench.stats.baseline import predict_from_stratum
from slidebench.stats.biomarkers import youden_thresholds


def answers_from_strata(design: Design, strata: NDArray[np.intp]) -> list[Answer]:
    def predict(question: Question, fold: Fold) -> Outputs:
        known, wanted = strata[fold.fitted], strata[question.predicted(fold)]
        labels = question.labels[fold.fitted]
        return predict_from_stratum(question.kind, labels, question.classes, known, wanted)

    return answers_from(
        design.questions, "a baseline", starmap(predict, fits_asked(design.questions))
    )


def fits_asked(questions: Iterable[Question]) -> list[tuple[Question, Fold]]:
    return [(question, fold) for question in questions for fold in question.all_folds]


def answers_from(
    questions: Sequence[Question], label: str, outputs: Iterator[Outputs]
) -> list[Answer]:
    answers: list[Answer] = []
    with progress(f"Fitting {label}", sum(len(q.all_folds) for q in questions)) as advance:
        for question in questions:
            fits = []
            for fold in question.all_folds:
                fits.append(as_fit(question, fold, next(outputs)))
                advance(1)
            answers += answers_of(question, fits)
    return answers


def as_fit(question: Question, fold: Fold, outputs: Outputs) -> Fit:
    tested, counted, thresholds = question.tested(fold), question.counted, None
    checked = len(tested) + len(fold.cross_check)
    if question.groups:
        calls = question.labels[fold.validation][:, counted]
        thresholds = youden_thresholds(calls, outputs[checked:, counted])
    own, cross_check = outputs[: len(tested), counted], outputs[len(tested) : checked, counted]
    return Fit(tested, own, len(fold.fitted), thresholds, cross_check)
