"""Classification metrics under many weightings of the units at once, which is all that a
bootstrap needs. Each averages over the classes that a weighting leaves."""

from typing import Any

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
        calls, scores = labels[None] == each, probabilities[None, :, each]
        wins, pairs = np.sum([_pairs(calls[:, p], scores[:, p], weights[:, p]) for p in parts], 0)
        with np.errstate(invalid="ignore"):
            areas.append(wins[:, 0] / pairs[:, 0])
    return mean_of_defined(np.array(areas))


def row_aurocs(calls: NDArray[Any], scores: NDArray[np.floating]) -> Floats:
    """The AUROC of each row of [problems, units], or NaN for one that lacks a class."""
    wins, pairs = _pairs(calls, scores, np.ones((1, calls.shape[1])))
    with np.errstate(invalid="ignore"):
        return np.asarray(wins[0] / pairs[0])


def balanced_accuracy(labels: Labels, probabilities: Floats, weights: Floats) -> Floats:
    members = labels[:, None] == np.arange(probabilities.shape[1])
    found = members & (probabilities.argmax(axis=1) == labels)[:, None]
    with np.errstate(invalid="ignore"):
        return mean_of_defined(((weights @ found) / (weights @ members)).T, least=2)


def _pairs(calls: NDArray[Any], scores: NDArray[np.floating], weights: Floats) -> list[Floats]:
    """How often a positive outranks a negative, with ties counting half, and out of how many.

    `calls` and `scores` are [problems, units], and a call that is neither 0 nor 1 is left out.
    Both counts are [weightings, problems]. The problems are sorted and then laid end to end.
    """
    order = scores.argsort(axis=1)
    starts = np.arange(len(order) + 1) * order.shape[1]
    places = order + starts[:-1, None]
    ranked, calls = scores.take(places), calls.take(places)
    is_higher = np.ones(order.shape, bool)
    is_higher[:, 1:] = ranked[:, 1:] != ranked[:, :-1]
    levels = is_higher.cumsum()
    negatives, positives = np.flatnonzero(calls == 0), np.flatnonzero(calls == 1)

    below = np.zeros((len(weights), len(negatives) + 1))
    np.cumsum(weights[:, order.take(negatives)], axis=1, out=below[:, 1:])
    rivals, own = levels[negatives], levels[positives]
    beaten = below[:, rivals.searchsorted(own, "left")]
    beaten += below[:, rivals.searchsorted(own, "right")]

    positive, edges = weights[:, order.take(positives)], positives.searchsorted(starts)
    drawn, earlier = _sums(positive, edges), below[:, negatives.searchsorted(starts)]
    wins = _sums(positive * beaten, edges) / 2 - drawn * earlier[:, :-1]
    return [wins, drawn * np.diff(earlier)]


def _sums(values: Floats, edges: Labels) -> Floats:
    """Sums the columns between each edge and the next, of which there may be none."""
    sums, is_filled = np.zeros((len(values), len(edges) - 1)), np.diff(edges) > 0
    sums[:, is_filled] = np.add.reduceat(values, edges[:-1][is_filled], axis=1)
    return sums


def mean_of_defined(values: NDArray[np.floating], least: int = 1) -> Floats:
    defined = np.isfinite(values).sum(axis=0)
    return np.where(defined >= least, np.nansum(values, axis=0) / np.maximum(defined, 1), np.nan)
