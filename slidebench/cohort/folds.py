"""A target's folds under each kind of split."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort.questions import Design, Unanswerable
from slidebench.cohort.records import Side, nearest_given_sides
from slidebench.cohort.splits import (
    Fold,
    Indices,
    shuffled,
    site_groups,
    stratified_folds,
    tuning_folds,
)
from slidebench.contracts import UNKNOWN
from slidebench.errors import some
from slidebench.specs.task import TaskSpec

Classes = tuple[str, ...]

_NO_SIDE, _EXTERNAL = -1, 3
_TEST_PARTS = 20


def absent(labels: Indices, classes: Classes) -> str:
    present = set(labels.tolist())
    return some(f"'{name}'" for index, name in enumerate(classes) if index not in present)


class Splitter:
    def __init__(self, task: TaskSpec, design: Design, seed: int) -> None:
        self.task, self.design, self.seed = task, design, seed
        firsts = [unit.records[0] for unit in design.units]
        self._patients = np.array([record.patient for record in firsts], object)
        self._cohorts = np.array([record.cohort for record in firsts], object)
        self._sides = np.array([_EXTERNAL if r.cohort else r.side or Side.TRAIN for r in firsts])
        self.is_internal: NDArray[np.bool_] = self._sides != _EXTERNAL

    def folds(self, labels: Indices, classes: Classes, title: str) -> list[Fold]:
        """For a continuous target, `labels` are only strata."""
        match self.task.split.kind:
            case "fixed":
                return [self._fixed(labels, classes, self._sides)]
            case "given":
                return [*self._given(labels, classes)]
            case "few_shot":
                return self._few_shot(labels, classes, title)
        repeats = range(self.task.split.repeats)
        seeds = [f"{self.seed}:repeat {each}" if each else self.seed for each in repeats]
        return [fold for seed in seeds for fold in self._kfold(labels, classes, seed)]

    def cohorts(self, known: NDArray[np.bool_]) -> dict[str, Indices]:
        """Whom every fold's model predicts."""
        members = {name: self._cohorts == name for name in self.task.table if name != "test"}
        if self.task.split.kind == "kfold":
            members = {"test": self._sides == Side.TEST} | members
        return {name: np.flatnonzero(own & known) for name, own in members.items() if own.any()}

    def holders(self, members: NDArray[np.bool_]) -> int:
        """How many of the groups that cross-validation keeps whole have such a unit."""
        return len(set(self._groupings[0][members & (self._sides < Side.TEST)]))

    @cached_property
    def _groupings(self) -> list[NDArray[np.object_]]:
        if self.task.split.group != "site":
            return [self._patients]
        records = (r for unit in self.design.units for r in unit.records if r.side != Side.TEST)
        sites = site_groups([(record.patient, str(record.site)) for record in records])
        return [np.array([sites.get(name) for name in self._patients], object), self._patients]

    def _kfold(self, labels: Indices, classes: Classes, seed: int | str) -> list[Fold]:
        split, groupings = self.task.split, self._groupings
        known = np.flatnonzero((labels != UNKNOWN) & (self._sides < Side.TEST))
        for index, name in enumerate(classes):
            if (holders := self.holders(labels == index)) < split.folds:
                raise Unanswerable(
                    f"a class is in {holders} {split.group}(s), too few for {split.folds} folds. "
                    "Lower `folds`, or empty that class's cells",
                    f"'{name}'",
                )
        fold_of = stratified_folds(labels[known], groupings[0][known].tolist(), split.folds, seed)
        folds = []
        for fold in range(split.folds):
            train, test = known[fold_of != fold], known[fold_of == fold]
            if lacking := absent(labels[test], classes):
                why = f"fold {fold + 1} would test none of a class. Lower `folds`"
                raise Unanswerable(why, lacking)
            inner = tuning_folds(labels[train], [g[train].tolist() for g in groupings], seed)
            folds.append(Fold(train, test, inner, pretrain=train))
        return folds

    def _fixed(self, labels: Indices, classes: Classes, sides: Indices) -> Fold:
        known = labels != UNKNOWN
        train = np.flatnonzero(known & np.isin(sides, [Side.TRAIN, Side.VAL]))
        test = np.flatnonzero(known & (sides == Side.TEST))
        fit, validate = (np.flatnonzero(sides[train] == side) for side in (Side.TRAIN, Side.VAL))
        if lacking := absent(labels[train[fit]], classes):
            raise Unanswerable("the train split lacks a class", lacking)
        if lone := absent(
            np.flatnonzero(np.bincount(labels[known & self.is_internal]) > 1), classes
        ):
            raise Unanswerable("a class has one member. Empty its cell", lone)
        least, is_expected = min(2, len(classes)), len(test) or _EXTERNAL not in sides
        if is_expected and len(set(labels[test].tolist())) < least:
            raise Unanswerable("the test split is empty or has one class")
        offered = np.flatnonzero(sides == Side.TRAIN)
        if len(set(labels[train[validate]].tolist())) >= least:
            return Fold(train, test, [(fit, validate)], offered, given_validation=len(validate))
        return Fold(train, test, self._inner(labels, train), offered)

    def _given(self, labels: Indices, classes: Classes) -> Iterator[Fold]:
        for column, sides in zip(self.task.split.columns, self._given_sides, strict=True):
            try:
                yield self._fixed(labels, classes, sides)
            except Unanswerable as why:
                raise Unanswerable(f"under '{column}', {why.reason}", why.classes) from None

    def _inner(self, labels: Indices, train: Indices) -> list[tuple[Indices, Indices]]:
        return tuning_folds(labels[train], [self._patients[train].tolist()], self.seed)

    @cached_property
    def _given_sides(self) -> list[Indices]:
        units, found, moved = self.design.units, [], set()
        records = [record for unit in units for record in unit.records]
        for fold in range(len(self.task.split.columns)):
            nearest, sides = nearest_given_sides(records, fold), np.full(len(units), _NO_SIDE)
            for row, unit in enumerate(units):
                for side in {record.given_sides[fold] for record in unit.records} - {None}:
                    if side == nearest[unit.patient]:
                        sides[row] = side
                    else:
                        moved.add(unit.patient)
            found.append(sides)
        if moved:
            note = (
                f"{len(moved)} patient(s) on two sides of a fold stay on the one nearest to test."
            )
            self.design.notes.append(note)
        return found

    def _few_shot(self, labels: Indices, classes: Classes, title: str) -> list[Fold]:
        """k units of each class. Within a draw, a larger k adds to a smaller."""
        split = self.task.split
        sides = self._sides if self.task.has_sides else self._held_out(labels)
        whole = self._fixed(labels, classes, sides)
        validation = whole.validation if whole.given_validation else whole.train[:0]
        pool = np.flatnonzero((labels != UNKNOWN) & (sides == Side.TRAIN))
        fewest = np.bincount(labels[pool]).min()
        why = f"its smallest class has {fewest} to train on"
        if too_large := [k for k in split.k if k > fewest]:
            if len(too_large) == len(split.k):
                raise Unanswerable(f"{why}, and k is {some(split.k)}")
            self.design.notes.append(f"'{title}': k = {some(too_large)} is left out, as {why}.")
        names = [self.design.units[row].id for row in pool]
        orders = [pool[shuffled(names, f"{self.seed}:draw {d}")] for d in range(split.draws)]
        folds = []
        for k in sorted(set(split.k) - set(too_large)):
            for order in orders:
                fit = np.sort(
                    np.concatenate([order[labels[order] == c][:k] for c in range(len(classes))])
                )
                train = np.concatenate([fit, validation])
                pair = np.arange(len(fit)), np.arange(len(fit), len(train))
                tuning = [pair] if len(validation) else self._inner(labels, fit)
                is_refit = not len(validation)
                folds.append(
                    Fold(train, whole.test, tuning, whole.pretrain, is_refit, k, len(validation))
                )
        return folds

    def _held_out(self, labels: Indices) -> Indices:
        known, share = np.flatnonzero(labels != UNKNOWN), self.task.split.test
        share = share if share < 1 else share / len(known)
        part = stratified_folds(
            labels[known], self._patients[known].tolist(), _TEST_PARTS, self.seed
        )
        # Spread over the parts, since a small class fills only neighbouring ones.
        is_test = np.floor((part + 1) * share) > np.floor(part * share)
        sides = np.full(len(labels), _NO_SIDE)
        sides[known] = np.where(is_test, Side.TEST, Side.TRAIN)
        return sides
