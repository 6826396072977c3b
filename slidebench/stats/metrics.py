"""This module has the built-in metrics' functions, which `targets.metrics` names. Each scores many
weightings of the units at once, as a bootstrap needs, over the classes that a weighting leaves."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Labels = NDArray[np.intp]
_WEIGHTS_AT_ONCE = 100_000


def auroc(
    labels: Labels, probabilities: Floats, weights: Floats, strata: Labels | None = None
) -> Floats:
    """The AUROC is macro one-vs-rest beyond two classes. With `strata`, only pairs in one count."""
    parts = [slice(None)] if strata is None else [strata == s for s in np.unique(strata)]
    areas = []
    for positive in scored_classes(probabilities.shape[1]):
        calls, scores = labels[None] == positive, probabilities[None, :, positive]
        wins, pairs = np.sum([_pairs(calls[:, p], scores[:, p], weights[:, p]) for p in parts], 0)
        with np.errstate(invalid="ignore"):
            areas.append(wins[:, 0] / pairs[:, 0])
    return mean_of_defined(np.array(areas))


def row_aurocs(calls: NDArray[Any], scores: NDArray[np.floating]) -> Floats:
    """Returns the AUROC of each row of [problems, units], or NaN for one that lacks a class."""
    wins, pairs = _pairs(calls, scores, np.ones((1, calls.shape[1])))
    with np.errstate(invalid="ignore"):
        return np.asarray(wins[0] / pairs[0])


def auprc(labels: Labels, probabilities: Floats, weights: Floats) -> Floats:
    """This is the average precision, with no interpolation. Tied units enter together."""
    areas = []
    for positive in scored_classes(probabilities.shape[1]):
        negated = -probabilities[:, positive]
        order = np.argsort(negated)
        is_positive = labels[order] == positive
        found, ranked = order[is_positive], negated[order]
        last_tied = np.searchsorted(ranked, negated[found], "right") - 1
        called = np.cumsum(weights[:, order], axis=1)[:, last_tied]
        hits = np.cumsum(weights[:, order] * is_positive, axis=1)[:, last_tied]
        precisions = hits / np.where(called > 0, called, 1)
        with np.errstate(invalid="ignore"):
            areas.append((weights[:, found] * precisions).sum(1) / weights[:, found].sum(1))
    # Where one class is left, any ranking is perfect.
    drawn = weights @ (labels[:, None] == np.arange(probabilities.shape[1]))
    return np.where(np.count_nonzero(drawn, axis=1) > 1, mean_of_defined(np.array(areas)), np.nan)


def f1(labels: Labels, probabilities: Floats, weights: Floats) -> Floats:
    """The most probable class is the one that is predicted."""
    classes = scored_classes(probabilities.shape[1])
    members, called = labels[:, None] == classes, probabilities.argmax(1)[:, None] == classes
    sizes = weights @ members
    sizes[sizes == 0] = np.nan
    return mean_of_defined((2 * (weights @ (members & called)) / (sizes + weights @ called)).T)


def brier(labels: Labels, probabilities: Floats, weights: Floats) -> Floats:
    """This is the squared error of the positive class's probability, or its sum over more than two
    classes."""
    classes = scored_classes(probabilities.shape[1])
    errors = probabilities[:, classes] - (labels[:, None] == classes)
    return _weighted_mean((errors**2).sum(axis=1), weights)


def map_at_5(labels: Labels, _: Floats, weights: Floats, retrieved: Labels) -> Floats:
    """`retrieved` is [units, models, ranks], the classes of each unit's neighbours, nearest first.
    As in Patho-Bench, the sum of the precisions at the hits is divided by the number of ranks."""
    is_hit = retrieved == labels[:, None, None]
    precisions = is_hit.cumsum(axis=2) / np.arange(1, retrieved.shape[2] + 1)
    return _weighted_mean((precisions * is_hit).mean(axis=(1, 2)), weights)


def balanced_accuracy(labels: Labels, probabilities: Floats, weights: Floats) -> Floats:
    members = labels[:, None] == np.arange(probabilities.shape[1])
    correct = members & (probabilities.argmax(axis=1) == labels)[:, None]
    with np.errstate(invalid="ignore"):
        return mean_of_defined(((weights @ correct) / (weights @ members)).T, least=2)


def weighted_kappa(labels: Labels, probabilities: Floats, weights: Floats) -> Floats:
    """This is Cohen's kappa, with quadratic weights over the classes in their order."""
    true, called = labels.astype(float), probabilities.argmax(1).astype(float)
    with np.errstate(invalid="ignore", divide="ignore"):
        disagreement = mse(true, called[:, None], weights)
        by_chance = disagreement + 2 * _covariance(true, called, weights)
        return np.asarray(1 - disagreement / by_chance)


def ppv_at_npv(labels: Labels, probabilities: Floats, weights: Floats, npv: float) -> Floats:
    """Returns the PPV at the threshold that rules out the most units while their NPV is at least
    `npv`. Where none does, nobody is ruled out, and this is the prevalence."""
    order = np.argsort(probabilities[:, 1])
    cuts = np.flatnonzero(np.diff(probabilities[order, 1]))
    out, missed = (np.cumsum(w[:, order], axis=1) for w in (weights, weights * labels))
    total, positives = out[:, -1:], missed[:, -1:]
    out, missed = (np.pad(sums[:, cuts], ((0, 0), (1, 0))) for sums in (out, missed))
    is_allowed = (out - missed >= npv * out - 1e-9) & (out < total)
    best = np.where(is_allowed, out, -1).argmax(axis=1)[:, None]
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.take_along_axis((positives - missed) / (total - out), best, 1)[:, 0]


def mse(labels: Floats, predicted: Floats, weights: Floats) -> Floats:
    return _weighted_mean((labels - predicted[:, 0]) ** 2, weights)


def mae(labels: Floats, predicted: Floats, weights: Floats) -> Floats:
    return _weighted_mean(np.abs(labels - predicted[:, 0]), weights)


def r2(labels: Floats, predicted: Floats, weights: Floats) -> Floats:
    with np.errstate(invalid="ignore", divide="ignore"):
        return 1 - mse(labels, predicted, weights) / _variance(labels, weights)


def pearson(labels: Floats, predicted: Floats, weights: Floats) -> Floats:
    """Predictions that do not vary score 0: they say nothing about the label."""
    spreads = _variance(labels, weights), _variance(predicted[:, 0], weights)
    correlation = _covariance(labels, predicted[:, 0], weights) / np.sqrt(spreads[0] * spreads[1])
    return np.where(np.isnan(spreads[1]) & np.isfinite(spreads[0]), 0, correlation)


def c_index(labels: Floats, risks: Floats, weights: Floats) -> Floats:
    """This is Harrell's C-index. An event precedes a later time, and a censoring at its own
    time."""
    keys = 2 * np.unique(labels[:, 0], return_inverse=True)[1] + (labels[:, 1] != 1)
    order = np.argsort(keys)
    keys, ranks = keys[order], np.unique(risks[order, 0], return_inverse=True)[1]
    count, events = len(keys), np.flatnonzero(keys % 2 == 0)
    first_later = np.searchsorted(keys, keys, "right")

    def outlivers(buckets: Labels, asking: Labels, offset: int = 0) -> _Pairs:
        """Pairs each asking event with the later units of its own bucket, or of a neighbour."""
        places = np.sort(buckets * count + np.arange(count))
        base = (buckets[asking] + offset) * count
        starts, ends = np.searchsorted(places, [base + first_later[asking], base + count])
        return _Pairs(order[asking], order[places % count], starts, ends)

    comparable, tied = outlivers(np.zeros_like(ranks), events), outlivers(ranks, events)
    # A lower rank first differs from a higher at one bit, so each concordant pair is met once.
    concordant = [
        outlivers(ranks >> bit, events[(ranks[events] >> bit) % 2 == 1], -1)
        for bit in range(int(ranks.max()).bit_length())
    ]
    indices = []
    for part in np.array_split(weights, min(len(weights), 1 + weights.size // _WEIGHTS_AT_ONCE)):
        wins = tied.weight(part) / 2 + sum(pairs.weight(part) for pairs in concordant)
        with np.errstate(invalid="ignore"):
            indices.append(wins / comparable.weight(part))
    return np.concatenate(indices)


def scored_classes(classes: int) -> Labels:
    """Of two classes only the positive one is scored. Of more, each is, against the rest."""
    return np.arange(1 if classes == 2 else 0, classes)


def mean_of_defined(values: NDArray[np.floating], least: int = 1) -> Floats:
    defined = np.isfinite(values).sum(axis=0)
    return np.where(defined >= least, np.nansum(values, axis=0) / np.maximum(defined, 1), np.nan)


@dataclass(frozen=True)
class _Pairs:
    """This pairs each of `firsts` with a run of `seconds`."""

    firsts: Labels
    seconds: Labels
    starts: Labels
    ends: Labels

    def weight(self, weights: Floats) -> Floats:
        sums = np.zeros((len(weights), len(self.seconds) + 1))
        np.cumsum(weights.take(self.seconds, 1), axis=1, out=sums[:, 1:])
        runs = sums.take(self.ends, 1) - sums.take(self.starts, 1)
        return np.asarray((weights.take(self.firsts, 1) * runs).sum(axis=1))


def _pairs(calls: NDArray[Any], scores: NDArray[np.floating], weights: Floats) -> list[Floats]:
    """Counts how often a positive outranks a negative, with ties as half, and all such pairs.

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


def _weighted_mean(values: Floats, weights: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.asarray(weights @ values / weights.sum(1))


def _covariance(first: Floats, second: Floats, weights: Floats) -> Floats:
    first, second = first - first.mean(), second - second.mean()
    with np.errstate(invalid="ignore"):
        shares = weights / weights.sum(1, keepdims=True)
    return np.asarray(shares @ (first * second) - (shares @ first) * (shares @ second))


def _variance(values: Floats, weights: Floats) -> Floats:
    """The variance is NaN where the values that were drawn are all the same."""
    variance = _covariance(values, values, weights)
    return np.where(variance > 1e-12 * values.var() + 1e-24 * values[0] ** 2, variance, np.nan)
