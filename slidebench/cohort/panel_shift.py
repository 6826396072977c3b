"""This module makes one target of all of a study's biomarkers, and the panel-shift split."""

from dataclasses import replace

import numpy as np

from slidebench.cohort.design import Design, TargetData, TargetSkipped
from slidebench.cohort.folds import Fold, Indices, join_train_val, shuffled
from slidebench.cohort.samples import Genomics
from slidebench.errors import abbreviate
from slidebench.plugin.interface import UNKNOWN
from slidebench.specs.task import Split
from slidebench.targets.kinds import BIOMARKERS

NAME = "biomarkers"
IN_DISTRIBUTION, OUT_OF_DISTRIBUTION, ALL = "in-distribution", "out-of-distribution", "all"


def biomarker_target(
    design: Design,
    genomics: Genomics,
    split: Split,
    folds: list[Fold],
    min_positives: int,
    notes: list[str],
) -> TargetData:
    """Returns the target, with the biomarkers that count chosen once, from validation and test. One
    that a small draw has no positive for stays in, and is scored."""
    study = genomics.study
    calls = study.calls[[genomics.row(unit.records[0]) for unit in design.units]]
    if not all(fold.inner_folds for fold in folds):
        raise TargetSkipped("there are too few patients to set some aside for validation")
    folds = [
        replace(
            f,
            inner_folds=f.inner_folds[:1],
            refit=False,
            pretrain=np.setdiff1d(f.pretrain, f.validation),
        )
        for f in folds
    ]
    counted = np.ones(calls.shape[1], bool)
    for rows in {r.tobytes(): r for fold in folds for r in (fold.validation, fold.test)}.values():
        counted &= ((calls[rows] == 1).sum(0) >= min_positives) & (calls[rows] == 0).any(0)
    if not counted.any():
        raise TargetSkipped(f"none has {min_positives} positive(s) in both validation and test")
    groups = {ALL: counted}
    if split.kind == "panel_shift":
        old = genomics.genes_of(*split.older)
        is_old = np.array([biomarker.gene in old for biomarker in study.biomarkers])
        # An older patient's copy number may come from a wider assay, which would get round k.
        calls[np.ix_(on_panels(design, genomics, *split.older), ~is_old)] = UNKNOWN
        groups = {
            IN_DISTRIBUTION: counted & is_old,
            OUT_OF_DISTRIBUTION: counted & ~is_old,
        } | groups
        notes.append(
            f"{(~is_old).sum()} biomarkers are new in {split.new}, and "
            f"{(counted & ~is_old).sum()} of them count."
        )
    notes.append(
        f"{counted.sum()} of {len(counted)} biomarkers count. The other {(~counted).sum()} lack "
        f"{min_positives} positive(s) and a negative in validation or test."
    )
    columns = {name: np.flatnonzero(mask) for name, mask in groups.items() if mask.any()}
    return TargetData(NAME, BIOMARKERS, tuple(map(str, study.biomarkers)), calls, folds, columns)


def on_panels(design: Design, genomics: Genomics, *names: str | None) -> Indices:
    panels = (genomics.study.panels[genomics.row(unit.records[0])] for unit in design.units)
    return np.flatnonzero([panel in names for panel in panels])


def panel_shift_folds(
    design: Design, genomics: Genomics, split: Split, seed: int, notes: list[str]
) -> list[Fold]:
    """Each fold trains on all older patients and k on the new panel. A draw's sizes are nested."""
    older, new = on_panels(design, genomics, *split.older), on_panels(design, genomics, split.new)
    pretrain = on_panels(design, genomics, *split.pretrain)
    if not len(pretrain):
        raise TargetSkipped(f"no patient is on {abbreviate(split.pretrain)}")

    def in_order(rows: Indices, purpose: str) -> Indices:
        return rows[shuffled([design.units[row].id for row in rows], purpose)]

    tested, validated = (round(s * len(new) if s < 1 else s) for s in (split.test, split.val))
    test, validation, pool = np.split(in_order(new, "held out"), [tested, tested + validated])
    sizes = sorted({k for k in split.k if k <= len(pool)})
    left = f"{len(pool)} of the {len(new)} patients on {split.new} are left beside val and test"
    if not sizes or not tested or not validated:
        raise TargetSkipped(f"{left}, and k is {abbreviate(split.k)}")
    if too_large := [k for k in split.k if k > len(pool)]:
        notes.append(f"k = {abbreviate(too_large)} is left out: {left}.")
    orders = [in_order(pool, f"{seed}:draw {draw}") for draw in range(split.draws)]
    folds = []
    for k in sizes:
        for order in orders:
            train = np.sort(np.concatenate([older, order[:k]]))
            train_val, inner = join_train_val(train, np.sort(validation))
            folds.append(Fold(train_val, np.sort(test), inner, pretrain, False, k, len(validation)))
    return folds
