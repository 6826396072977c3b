"""How much of a cross-validated prediction is owed to the luck of the training patients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.answers import Answer, Outputs
from slidebench.cohort.questions import Question
from slidebench.cohort.training_luck import overlap
from slidebench.stats.metrics import Floats

_FEWEST_UNITS = 6
_LEAST_PROBABILITY = 1e-12


def training_share(answer: Answer) -> float:
    """The share of the predictions' variance, among units with the same label, that would change
    with other training patients. Where the models cannot show it, it is taken to be all of it.

    One of two models that are compared has seen the units. That moves its predictions towards
    their labels, which is taken out. Whatever else it does only raises the share.
    """
    question, shares = answer.question, []
    folds, fits = question.folds, answer.fits
    for place, (fold, fit) in enumerate(zip(folds, fits, strict=False)):
        following = (place + 1) % len(fits)
        rows, apart = fold.cross_check, 1 - overlap([fold, folds[following]])
        if fit.cross_check is None or len(rows) < _FEWEST_UNITS or not apart:
            continue
        held_out = fits[following].outputs[np.isin(fits[following].units, rows)]
        first, second = (
            _beyond_labels(question, question.labels[rows], outputs)
            for outputs in (fit.cross_check, held_out)
        )
        lengths = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
        correlations = (first * second).sum(axis=0) / np.maximum(lengths, np.finfo(float).tiny)
        shares.append((1 - correlations.mean()) / apart)
    return float(np.clip(np.mean(shares), 0, 1)) if shares else 1.0


def _beyond_labels(question: Question, labels: NDArray[Any], outputs: Outputs) -> Floats:
    """The residuals of a regression of the outputs, on the scale of logits, on the labels."""
    values = outputs.astype(float)
    if question.kind.is_panel:
        values = _log(values) - _log(1 - values)
        calls = labels[:, question.counted]
        for call in np.unique(calls):
            members = calls == call
            values -= members * (values * members).sum(axis=0) / np.maximum(members.sum(axis=0), 1)
        return values
    if question.classes:
        values = _log(values) - _log(values).mean(axis=1, keepdims=True)
        terms = np.eye(question.classes)[labels]
    else:
        terms = np.column_stack([np.ones(len(labels)), labels])
    return np.asarray(values - terms @ np.linalg.lstsq(terms, values, rcond=None)[0])


def _log(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, _LEAST_PROBABILITY))
