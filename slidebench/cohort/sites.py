"""Further designs that show how much of a score is owed to the site or the scanner."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from slidebench.cohort.design import design_or_reasons
from slidebench.cohort.questions import Design, Question, units_of
from slidebench.cohort.records import Cohort, Record, Side, nearest_given_sides
from slidebench.cohort.samples import Genomics
from slidebench.specs.targets import Target
from slidebench.specs.task import Split, TaskSpec

Column = Literal["site", "scanner"]

_FOLDS = 5
_MAX_PREDICTED_SITES = 20


@dataclass(frozen=True)
class SiteDesigns:
    """All cross-validate the patients who are not set aside for testing."""

    column: Column
    sites: int
    mixed: Design
    held_out: Design
    of_site: Design
    """The target is the site itself, among the largest."""


def site_designs(
    task: TaskSpec, cohort: Cohort, genomics: Genomics | None, seed: int
) -> Iterator[SiteDesigns]:
    if not task.site_effects or not task.targets or task.asks_all_biomarkers:
        return

    def design(records: list[Record], split: Split, **changes: object) -> Design:
        changed = task.model_copy(update={"split": split, **changes})
        return design_or_reasons(changed, Cohort(records), genomics, seed)

    developed = _not_only_tested(cohort.records)
    columns: tuple[Column, ...] = ("site", "scanner")
    for column in columns:
        records = [
            replace(record, site=site, side=None)
            for record in developed
            if (site := getattr(record, column))
        ]
        if (sites := len({record.site for record in records})) < 2:
            continue
        folds = task.split.folds if task.split.kind == "kfold" else _FOLDS
        mixed, held_out = _mixed_and_held_out(partial(design, records), folds, sites)
        targets = (Target(name=column, kind="multiclass", column=column),)
        labelled = _labelled_by_site(records, column)
        of_site = design(labelled, Split(), targets=targets, by=None, genomics=None)
        yield SiteDesigns(column, sites, mixed, held_out, of_site)


def _not_only_tested(records: list[Record]) -> list[Record]:
    """Under given folds, the patients whom some fold trains or validates on."""
    if not records or not records[0].given_sides:
        return [record for record in records if record.side != Side.TEST]
    folds = (nearest_given_sides(records, fold) for fold in range(len(records[0].given_sides)))
    trained = {patient for sides in folds for patient, side in sides.items() if side != Side.TEST}
    return [record for record in records if record.patient in trained]


def _mixed_and_held_out(
    design: Callable[[Split], Design], folds: int, sites: int
) -> tuple[Design, Design]:
    """Each target gets as many folds as its sites allow, and as many when they are mixed: a
    smaller training set would also lower the score."""
    whole = design(Split(folds=folds))
    mixed, held_out = {q.title: q for q in whole.questions}, dict[str, Question]()
    for count in range(min(folds, sites), 1, -1):
        if not (waiting := mixed.keys() - held_out.keys()):
            break
        by_site = design(Split(folds=count, group="site")).questions
        held_out |= (found := {q.title: q for q in by_site if q.title in waiting})
        if found and count < folds:
            mixed |= {q.title: q for q in design(Split(folds=count)).questions if q.title in found}
    in_order = [held_out[title] for title in mixed if title in held_out]
    return Design(whole.units, [*mixed.values()]), Design(whole.units, in_order)


def _labelled_by_site(records: list[Record], column: Column) -> list[Record]:
    units = [u for u in units_of(Cohort(records)) if len({r.site for r in u.records}) == 1]
    patients = Counter(
        site for site, _ in sorted({(u.records[0].site or "", u.patient) for u in units})
    )
    # By number, since a site's code may read as a missing value.
    largest = patients.most_common(_MAX_PREDICTED_SITES)
    numbers = {site: str(i) for i, (site, count) in enumerate(largest) if count >= _FOLDS}
    return [
        replace(record, cells={column: numbers[record.site]})
        for unit in units
        for record in unit.records
        if record.site in numbers
    ]
