"""This module holds the arithmetic that `splits.py` uses to deal patients or sites into folds.

A fold depends on IDs, labels and the seed, not on the order of rows or a library's random
numbers.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
_INNER_FOLDS = 5
_LONGEST_RUN = 1000


@dataclass(frozen=True)
class Fold:
    train_val: Indices
    """Training and validation units."""
    test: Indices
    inner_folds: list[tuple[Indices, Indices]]
    """Each is a pair of training and validation units, as positions in `train_val`."""
    pretrain: Indices
    """The units that pretraining may see."""
    refit: bool = True
    """Whether validation units may be fitted on, once they have chosen the settings."""
    k: int | None = None
    """The size of a few-shot draw."""
    given_validation: int = 0
    """How many of `train_val` the split itself set aside for validation."""
    cross_check: Indices = field(default_factory=lambda: np.empty(0, np.intp))
    """Training units that the next fold tests. Their predictions are never scored."""
    half_sample: int = 0
    """A fold that trains on half of another's patients is numbered from 1. Others have 0."""
    seed: int = 0
    """The run's seed that made this fold, and that its pretraining starts from."""

    @property
    def training_seed(self) -> int:
        """Half-samples differ in their seed too, so that they show the luck of training itself."""
        return self.seed + self.half_sample

    @property
    def pretraining(self) -> tuple[bytes, int]:
        """Folds in which this is equal share one pretrained encoder."""
        return self.pretrain.tobytes(), self.seed

    @property
    def validation(self) -> Indices:
        return self.train_val[self.inner_folds[0][1]]

    @property
    def train(self) -> Indices:
        return self.train_val if self.refit else self.train_val[self.inner_folds[0][0]]


def shuffled(names: Sequence[str], seed: int | str) -> Indices:
    digests = [hashlib.sha256(f"{seed}:{name}".encode()).digest() for name in names]
    return np.array(sorted(range(len(names)), key=digests.__getitem__), np.intp)


def stratified_folds(
    labels: Indices, groups: Sequence[str], folds: int, seed: int | str
) -> Indices:
    """Returns each unit's fold. Groups go, largest first, to the fold with least of their class."""
    positions = {name: position for position, name in enumerate(dict.fromkeys(groups))}
    group_of = np.array([positions[name] for name in groups], np.intp)
    counts = np.zeros((len(positions), labels.max() + 1))
    np.add.at(counts, (group_of, labels), 1)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    order = shuffled(list(positions), seed)
    order = order[np.lexsort((shares.argmax(axis=1)[order], -shares.max(axis=1)[order]))]
    starts_run = np.asarray(np.diff(counts[order], axis=0, prepend=-1).any(axis=1))
    starts_run[::_LONGEST_RUN] = True
    loads, sizes = np.zeros((folds, counts.shape[1])), np.zeros(folds)
    fold_of, every_fold = np.empty(len(positions), np.intp), np.arange(folds)
    # A run is of groups with equal counts. Each one makes its fold fuller, so one sort deals all.
    for run in np.split(order, np.flatnonzero(starts_run)[1:]):
        added = np.empty((folds, len(run) + 1, counts.shape[1]))
        added[:, 0], added[:, 1:] = loads, shares[run[0]]
        later_loads = added.cumsum(axis=1)
        later_sizes = sizes[:, None] + counts[run[0]].sum() * np.arange(len(run) + 1)
        crowding = (later_loads * shares[run[0]]).sum(axis=2)
        best = np.lexsort((later_sizes.ravel(), crowding.ravel()))[: len(run)]
        fold_of[run] = best // (len(run) + 1)
        taken = np.bincount(fold_of[run], minlength=folds)
        loads, sizes = later_loads[every_fold, taken], later_sizes[every_fold, taken]
    return fold_of[group_of]


def tuning_folds(
    labels: Indices, groupings: Sequence[Sequence[str]], seed: int | str
) -> list[tuple[Indices, Indices]]:
    """Returns inner folds that train and validate on every class, or none if patients are too few.
    It takes the first grouping, and the most folds, for which that holds."""
    for groups in groupings:
        for folds in range(_INNER_FOLDS, 1, -1):
            fold_of = stratified_folds(labels, groups, folds, seed)
            if len(np.unique(labels * folds + fold_of)) == (labels.max() + 1) * folds:
                return [
                    (np.flatnonzero(fold_of != f), np.flatnonzero(fold_of == f))
                    for f in range(folds)
                ]
    return []


def join_train_val(train: Indices, val: Indices) -> tuple[Indices, list[tuple[Indices, Indices]]]:
    """Returns the `train_val` and `inner_folds` of a fold with one validation set."""
    positions = np.arange(len(train) + len(val))
    return np.concatenate([train, val]), [(positions[: len(train)], positions[len(train) :])]


def site_groups(patient_sites: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Returns each patient's group of sites. A patient seen at two sites ties them together."""
    joined_to: dict[str, str] = {}

    def root(site: str) -> str:
        while site in joined_to:
            site = joined_to[site]
        return site

    home: dict[str, str] = {}
    for patient, site in patient_sites:
        first, second = sorted((root(home.setdefault(patient, site)), root(site)))
        if first != second:
            joined_to[second] = first
    return {patient: root(site) for patient, site in home.items()}
