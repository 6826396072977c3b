"""This module adds fits to finished splits, to measure the variance from the training set.

One test set gets further fits on half-samples: a statistic varies between random halves of a sample
about as much as it does between whole samples. Cross-validation needs no further fits. Each of its
models also predicts patients whom the next one tests, to show how far they disagree.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.design import Design, TargetData
from slidebench.cohort.folds import (
    Fold,
    Indices,
    join_train_val,
    shuffled,
    stratified_folds,
    tuning_folds,
)
from slidebench.grouping import grouped

HALF_SAMPLES = 8
_FEWEST_TO_HALVE = 8
_MOST_CROSS_CHECKED = 200
_MOST_DRAW_OVERLAP = 0.5
"""Draws that share more of their patients cannot show how much other patients would differ."""


def with_training_variance(target: TargetData, design: Design) -> TargetData:
    """Gives each seed the folds that it would have alone. Only the first gets half-samples, since
    the variance that they measure is the same under every seed."""
    by_seed, folds = list(grouped(target.folds, lambda fold: fold.seed).values()), list[Fold]()
    for own in by_seed:
        is_one_test = are_one_test([fold.test for fold in own])
        folds += own if is_one_test else map(_with_cross_check, own, own[1:] + own[:1])
    half_samples = list(_half_samples(replace(target, folds=by_seed[0]), design))
    return replace(target, folds=folds, half_samples=half_samples)


def overlap(folds: Sequence[Fold]) -> float:
    """Returns the mean share of a fold's training units that another fold trains on too."""
    counts = np.bincount(np.concatenate([fold.train for fold in folds]))
    return float(counts @ (counts - 1) / (counts.sum() * (len(folds) - 1)))


def are_one_test(test_sets: Sequence[Indices]) -> bool:
    """Returns whether the test sets are all the same, as they are unless cross-validating."""
    return all(np.array_equal(rows, test_sets[0]) for rows in test_sets)


def _with_cross_check(fold: Fold, following: Fold) -> Fold:
    rows = np.intersect1d(following.test, fold.train)
    return replace(fold, cross_check=rows[:: 1 + len(rows) // _MOST_CROSS_CHECKED])


def _half_samples(target: TargetData, design: Design) -> Iterator[Fold]:
    patients = np.array(design.patients, object)
    strata = target.kind.strata(target.labels).astype(np.intp)
    for folds in grouped(target.folds, lambda fold: fold.k).values():
        # The last fold is the one whose pretrained encoder is at hand.
        last = folds[-1]
        if not are_one_test([fold.test for fold in folds]):
            if not target.cohorts:
                continue
            last = replace(last, test=last.test[:0])
        elif len(folds) > 1 and overlap(folds) <= _MOST_DRAW_OVERLAP:
            continue
        for number in range(1, HALF_SAMPLES + 1):
            yield _half_of(last, number, patients, strata)


def _half_of(fold: Fold, number: int, patients: NDArray[np.object_], strata: Indices) -> Fold:
    seed = f"half-sample {number}"

    def half(rows: Indices, pool: Indices) -> Indices:
        """A class with too few to halve is drawn anew from the `pool`, if that is large enough."""
        classes = np.unique(strata[rows], return_inverse=True)[1]
        is_kept = stratified_folds(classes, patients[rows].tolist(), 2, seed) == 0
        kept = []
        for stratum in np.unique(strata[rows]):
            is_member, others = strata[rows] == stratum, pool[strata[pool] == stratum]
            if (count := is_member.sum()) < _FEWEST_TO_HALVE and len(others) >= 2 * count:
                kept.append(others[shuffled(patients[others].tolist(), seed)[:count]])
            else:
                kept.append(rows[is_member & is_kept if is_kept[is_member].any() else is_member])
        return np.sort(np.concatenate(kept))

    # A few-shot draw comes from the units that its split offers for pretraining.
    pool = fold.pretrain if fold.k else fold.train_val[:0]
    if fold.given_validation or not fold.refit:
        train = half(fold.train_val[fold.inner_folds[0][0]], pool)
        train_val, inner = join_train_val(train, half(fold.validation, pool[:0]))
    else:
        train_val = half(fold.train_val, pool)
        classes = np.unique(strata[train_val], return_inverse=True)[1]
        inner = tuning_folds(classes, [patients[train_val].tolist()], seed)
    return replace(fold, train_val=train_val, inner_folds=inner, half_sample=number)
