"""Classification metrics under many weightings of the units at once, which is all that a
bootstrap needs. Each averages over the classes that a weighting leaves."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Labels = NDArray[np.intp]


def auroc(
    labels: Labels, probabilities: Floats, weights: Floats, strata: Labels | None = None
) -> Floats:
    """Macro one-vs-rest for more than two classes. With `strata`, only pairs within one count."""
    parts = [slice(None)] if strata is None else [strata == each for each in np.unique(strata)]
    areas = []
    for each in [1] if probabilities.shape[1] == 2 else range(probabilities.shape[1]):
        counts = (_pairs(labels[p] == each, probabilities[p, each], weights[:, p]) for p in parts)
        wins, pairs = np.sum(list(counts), axis=0)
        with np.errstate(invalid="ignore"):
            areas.append(wins / pairs)
    return mean_of_defined(np.array(areas), least=1)


def balanced_accuracy(labels: Labels, probabilities: Floats, weights: Floats) -> Floats:
    members = labels[:, None] == np.arange(probabilities.shape[1])
    found = members & (probabilities.argmax(axis=1) == labels)[:, None]
    with np.errstate(invalid="ignore"):
        return mean_of_defined(((weights @ found) / (weights @ members)).T, least=2)


def _pairs(is_positive: NDArray[np.bool_], scores: Floats, weights: Floats) -> list[Floats]:
    """How often a positive outranks a negative, with ties counting half, and out of how many."""
    negatives = np.flatnonzero(~is_positive)
    negatives = negatives[np.argsort(scores[negatives])]
    below = np.zeros((len(weights), len(negatives) + 1))
    np.cumsum(weights[:, negatives], axis=1, out=below[:, 1:])
    ranked, positive = scores[negatives], weights[:, is_positive]
    beaten = below[:, np.searchsorted(ranked, scores[is_positive], "left")]
    beaten += below[:, np.searchsorted(ranked, scores[is_positive], "right")]
    return [(positive * beaten).sum(1) / 2, positive.sum(1) * below[:, -1]]


def mean_of_defined(values: NDArray[np.floating], least: int = 1) -> Floats:
    defined = np.isfinite(values).sum(axis=0)
    return np.where(defined >= least, np.nansum(values, axis=0) / np.maximum(defined, 1), np.nan)
