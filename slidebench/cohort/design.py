"""Who is tested on what: a cohort's units, and each target's labels and folds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cohort import biomarkers
from slidebench.cohort.folds import Splitter, absent
from slidebench.cohort.groups import MIN_GROUP, Mask, groups_for, large_groups
from slidebench.cohort.questions import Design, Question, Unanswerable, title_of, units_of
from slidebench.cohort.records import Cohort
from slidebench.cohort.samples import Genomics
from slidebench.cohort.splits import Fold
from slidebench.cohort.training_luck import with_training_luck
from slidebench.cohort.values import is_known, labels_of
from slidebench.contracts import UNKNOWN
from slidebench.errors import UserError, some, suggest
from slidebench.specs.targets import Target
from slidebench.specs.task import TaskSpec
from slidebench.targets.kinds import KINDS, TargetKind

_MIN_REGRESSION_FOLD = 3


def make_design(task: TaskSpec, cohort: Cohort, genomics: Genomics | None, seed: int) -> Design:
    if cohort.records and all(record.cohort for record in cohort.records):
        raise UserError(
            f"The task '{task.name}' has only external cohorts ({some(task.table)}). Name the "
            "table to train on `train`, or list the files without names to pool them."
        )
    design = design_or_reasons(task, cohort, genomics, seed)
    if not design.questions and not design.skipped:
        raise UserError(
            f"No value of '{task.by}' has {MIN_GROUP} patients or more. "
            "`by` needs a column of groups, such as the cancer type."
        )
    if not design.questions:
        reasons = some((f"'{name}': {why}" for name, why in design.skipped.items()), 10)
        raise UserError(f"No target of the task '{task.name}' can be scored. {reasons}.")
    return design


def design_or_reasons(
    task: TaskSpec, cohort: Cohort, genomics: Genomics | None, seed: int
) -> Design:
    design = Design(units_of(cohort))
    splitter = Splitter(task, design, seed)
    groups = large_groups(task.by, design) if task.by else None
    for target in task.targets:
        outputs, labels = labels_of(target, design.units, genomics)
        for group, members in groups_for(target, groups, len(labels)):
            try:
                if groups is not None and not members.any():
                    why = f"under {MIN_GROUP} patients have this value of '{task.by}'"
                    raise Unanswerable(why, suggest(str(group), groups))
                question = _question(target, group, outputs, labels, members, splitter)
                design.questions.append(question)
            except Unanswerable as reason:
                design.skipped[title_of(target.name, group)] = reason
    if genomics and task.asks_all_biomarkers:
        try:
            folds = _biomarker_folds(design, genomics, splitter)
            design.questions.append(
                biomarkers.biomarker_question(
                    design, genomics, task.split, folds, task.min_positives
                )
            )
        except Unanswerable as reason:
            design.skipped[biomarkers.NAME] = reason
    design.questions[:] = [with_training_luck(each, design) for each in design.questions]
    return design


def _question(
    target: Target,
    group: str | None,
    outputs: tuple[str, ...],
    labels: NDArray[Any],
    members: Mask,
    splitter: Splitter,
) -> Question:
    title, known = title_of(target.name, group), is_known(labels) & members
    notes, internal = splitter.design.notes, known & splitter.is_internal
    if not internal.any():
        raise Unanswerable(
            "only external cohorts have a label" if known.any() else "nobody has a label"
        )
    missing, foreign = int(members.sum() - known.sum()), 0
    kind = KINDS[target.kind]
    if kind.has_classes:
        present = np.unique(labels[internal])
        foreign = int((known & ~np.isin(labels, present)).sum())
        known &= np.isin(labels, present)
        outputs = tuple(outputs[index] for index in present)
        labels = strata = np.where(known, np.searchsorted(present, labels), UNKNOWN)
        _check_classes(kind, labels[internal], len(outputs), splitter.task.min_positives)
        folds = splitter.folds(strata, outputs, title)

        def is_scorable(rows: Any) -> bool:
            return len(np.unique(strata[rows])) > 1
    else:
        labels = labels.copy()
        labels[~known] = np.nan
        strata, names = _strata(kind, labels, known, splitter)
        folds = splitter.folds(strata, names, title)

        def is_scorable(rows: Any) -> bool:
            return _varies(kind, labels[rows])

        if not all(is_scorable(rows) for f in folds for rows in (f.fitted, f.test) if len(rows)):
            raise Unanswerable("a fold or side has too few different values, or no event")
    cohorts = splitter.cohorts(known)
    for name in [name for name, rows in cohorts.items() if not is_scorable(rows)]:
        notes.append(f"'{title}' is not scored on {name}: too few labels.")
        del cohorts[name]
    if not cohorts and not len(folds[0].test):
        raise Unanswerable("nobody with a label is on the test side")
    if missing:
        notes.append(f"'{title}' has no label for {missing} of {members.sum()}.")
    if foreign:
        notes.append(f"'{title}' leaves out {foreign} whose class only external cohorts have.")
    question = Question(target.name, kind, outputs, labels, folds, {}, cohorts, group)
    if kind.has_classes and not kind.has_positive:
        notes += _untested_classes(question)
    return question


def _untested_classes(question: Question) -> Iterator[str]:
    tests = {fold.test.tobytes(): fold.test for fold in question.folds if len(fold.test)}
    places = {"test" if len(tests) == 1 else "some fold's test": [*tests.values()]}
    for place, parts in (places | {n: [rows] for n, rows in question.cohorts.items()}).items():
        found = [set(question.labels[rows].tolist()) for rows in parts]
        if found and (lacking := absent(np.array([*set.intersection(*found)]), question.outputs)):
            yield f"'{question.title}' is scored without {lacking} in {place}, which has none."


def _check_classes(kind: TargetKind, labels: NDArray[Any], classes: int, least: int) -> None:
    if classes < 2:
        raise Unanswerable(f"it needs two classes and has {classes}")
    if kind.has_positive and (positives := int((labels == 1).sum())) < least:
        raise Unanswerable(f"it has {positives} positive(s), and `min_positives` is {least}")


def _strata(
    kind: TargetKind, labels: NDArray[Any], known: Mask, splitter: Splitter
) -> tuple[NDArray[np.intp], tuple[str, ...]]:
    """Survival folds share out the events. Those of a regression are not stratified."""
    if (split := splitter.task.split).kind == "kfold":
        censored = known & (labels[:, 1] == 0 if kind.has_times else False)
        if (holders := splitter.holders(known & ~censored)) < split.folds:
            what = "an event" if kind.has_times else "a label"
            raise Unanswerable(
                f"{holders} {split.group}(s) have {what}, too few for {split.folds} folds"
            )
        if splitter.holders(censored) >= split.folds:
            return np.where(known, censored, UNKNOWN).astype(np.intp), ("event", "censored")
    return np.where(known, 0, UNKNOWN).astype(np.intp), ("labelled",)


def _varies(kind: TargetKind, labels: NDArray[Any]) -> bool:
    if not kind.has_times:
        return len(labels) >= _MIN_REGRESSION_FOLD and bool(np.ptp(labels))
    times, is_event = labels[:, 0], labels[:, 1] == 1
    return bool(is_event.any() and times[is_event].min() < times.max())


def _biomarker_folds(design: Design, genomics: Genomics, splitter: Splitter) -> list[Fold]:
    split, everyone = splitter.task.split, np.ones(len(design.units), bool)
    if split.kind == "panel_shift":
        return biomarkers.panel_shift_folds(design, genomics, split, splitter.seed)
    if splitter.cohorts(everyone):
        raise Unanswerable("external cohorts need each `gene` named under `targets`")
    # No folds could be stratified by hundreds of labels at once.
    return splitter.folds(np.zeros(len(everyone), np.intp), ("unit",), biomarkers.NAME)
