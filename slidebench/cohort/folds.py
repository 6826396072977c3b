"""Folds that keep groups whole. They depend on IDs, labels and the seed, and on nothing else:
not on the order of rows, nor on a library's random numbers."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
TUNING_FOLDS = 5
_LONGEST_RUN = 1000


@dataclass(frozen=True)
class Fold:
    train_val: Indices
    """Training and validation units."""
    test: Indices
    inner_folds: list[tuple[Indices, Indices]]
    """Pairs of training and validation units, as positions in `train_val`."""
    pretrain: Indices
    """The units that pretraining may see."""
    refit: bool = True
    """Whether validation units may be fitted on, once they have chosen the settings."""
    k: int | None = None
    given_validation: int = 0
    """How many of `train_val` the split itself set aside for validation."""
    cross_check: Indices = field(default_factory=lambda: np.empty(0, np.intp))
    """Training units that the next fold tests. Their predictions are never scored."""
    half_sample: int = 0
    """From 1, where this trains on half of another fold's patients."""

    @property
    def validation(self) -> Indices:
        return self.train_val[self.inner_folds[0][1]]

    @property
    def train(self) -> Indices:
        return self.train_val if self.refit else self.train_val[self.inner_folds[0][0]]


def shuffled(names: Sequence[str], seed: int | str) -> Indices:
    lots = [hashlib.sha256(f"{seed}:{name}".encode()).digest() for name in names]
    return np.array(sorted(range(len(names)), key=lots.__getitem__), np.intp)


def stratified_folds(
    labels: Indices, groups: Sequence[str], folds: int, seed: int | str
) -> Indices:
    """Each unit's fold. Groups go, weightiest first, to the fold with least of their classes."""
    places = {name: place for place, name in enumerate(dict.fromkeys(groups))}
    group_of = np.array([places[name] for name in groups], np.intp)
    counts = np.zeros((len(places), labels.max() + 1))
    np.add.at(counts, (group_of, labels), 1)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    order = shuffled(list(places), seed)
    order = order[np.lexsort((shares.argmax(axis=1)[order], -shares.max(axis=1)[order]))]
    starts_run = np.asarray(np.diff(counts[order], axis=0, prepend=-1).any(axis=1))
    starts_run[::_LONGEST_RUN] = True
    loads, sizes = np.zeros((folds, counts.shape[1])), np.zeros(folds)
    fold_of, each = np.empty(len(places), np.intp), np.arange(folds)
    # Among like groups a fold's claims to one more only weaken, so one sort deals them all.
    for run in np.split(order, np.flatnonzero(starts_run)[1:]):
        added = np.empty((folds, len(run) + 1, counts.shape[1]))
        added[:, 0], added[:, 1:] = loads, shares[run[0]]
        later_loads = added.cumsum(axis=1)
        later_sizes = sizes[:, None] + counts[run[0]].sum() * np.arange(len(run) + 1)
        crowding = (later_loads * shares[run[0]]).sum(axis=2)
        claims = np.lexsort((later_sizes.ravel(), crowding.ravel()))[: len(run)]
        fold_of[run] = claims // (len(run) + 1)
        taken = np.bincount(fold_of[run], minlength=folds)
        loads, sizes = later_loads[each, taken], later_sizes[each, taken]
    return fold_of[group_of]


def tuning_folds(
    labels: Indices, groupings: Sequence[Sequence[str]], seed: int | str
) -> list[tuple[Indices, Indices]]:
    """Inner folds under the first grouping, and with as many folds, as lets every class be
    fitted and validated. With too few patients for that there are none."""
    for groups in groupings:
        for folds in range(TUNING_FOLDS, 1, -1):
            fold_of = stratified_folds(labels, groups, folds, seed)
            if len(np.unique(labels * folds + fold_of)) == (labels.max() + 1) * folds:
                return [
                    (np.flatnonzero(fold_of != f), np.flatnonzero(fold_of == f))
                    for f in range(folds)
                ]
    return []


def site_groups(patient_sites: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Each patient's group of sites. A patient seen at two sites ties them together."""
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
