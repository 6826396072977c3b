"""How much of an encoder's score is owed to the site or the scanner."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from slidebench.cohort.design import Design, TargetData, units_of
from slidebench.cohort.records import Cohort, Partition, Record, resolve_given_partitions
from slidebench.cohort.samples import Genomics
from slidebench.cohort.splits import design_or_reasons
from slidebench.errors import UserError, abbreviate
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.fit import Fitter, answers_from_strata
from slidebench.evaluation.plan import Plan
from slidebench.evaluation.score import Scorer
from slidebench.results.predictions import Predictions
from slidebench.results.record import SiteEffect
from slidebench.specs.task import Split, Target, TaskSpec
from slidebench.terminal import log

# @@ Further designs that show how much of a score is owed to the site or the scanner.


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
            replace(record, site=site, partition=None)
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


def _not_only_tested(records: Sequence[Record]) -> list[Record]:
    """Under given folds, the patients whom some fold trains or validates on."""
    if not records or not records[0].given_partitions:
        return [record for record in records if record.partition != Partition.TEST]
    folds = (
        resolve_given_partitions(records, fold) for fold in range(len(records[0].given_partitions))
    )
    trained = {
        patient for sides in folds for patient, side in sides.items() if side != Partition.TEST
    }
    return [record for record in records if record.patient in trained]


def _mixed_and_held_out(
    design: Callable[[Split], Design], folds: int, sites: int
) -> tuple[Design, Design]:
    """Each target gets as many folds as its sites allow, and as many when they are mixed: a
    smaller training set would also lower the score."""
    whole = design(Split(folds=folds))
    mixed, held_out = {q.title: q for q in whole.targets}, dict[str, TargetData]()
    for count in range(min(folds, sites), 1, -1):
        if not (waiting := mixed.keys() - held_out.keys()):
            break
        by_site = design(Split(folds=count, group="site")).targets
        held_out |= (found := {q.title: q for q in by_site if q.title in waiting})
        if found and count < folds:
            mixed |= {q.title: q for q in design(Split(folds=count)).targets if q.title in found}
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


def site_effects(
    plan: Plan, encoder: Encoder, designs: Sequence[SiteDesigns], seed: int, device: str
) -> list[SiteEffect]:
    return [
        effect
        for each in designs
        for question, design, answers in _answers(plan, encoder, each, seed, device)
        for effect in _scored(plan, each, question, design, answers)
    ]


def site_notes(designs: Sequence[SiteDesigns]) -> list[str]:
    notes = []
    for each in designs:
        scored = {target.title for target in each.held_out.targets}
        if titles := abbreviate(
            f"'{q.title}'" for q in each.mixed.targets if q.title not in scored
        ):
            notes.append(f"Too few {each.column}s have the labels to hold any out for {titles}.")
    return notes


def _answers(
    plan: Plan, encoder: Encoder, each: SiteDesigns, seed: int, device: str
) -> Iterator[tuple[str, Design, list[Predictions]]]:
    sites = np.unique([str(unit.records[0].site) for unit in each.mixed.units], return_inverse=True)
    yield "label from site", each.mixed, answers_from_strata(each.mixed, sites[1])
    for question, design in fitted_designs(encoder, each):
        if not encoder.is_frozen:
            log.info(
                "%s: '%s' by %s takes up to %d more trainings. `site_effects: false` saves them.",
                *(encoder.name, question, each.column, sum(len(q.folds) for q in design.targets)),
            )
        try:
            answers = Fitter(plan, encoder, design, seed, device).evaluate().answers
        except UserError as error:  # The task's own scores must not be lost to it.
            log.warning("%s has no '%s' by %s. %s", encoder.name, question, each.column, error)
        else:
            yield question, design, answers


def fitted_designs(encoder: Encoder, each: SiteDesigns) -> list[tuple[str, Design]]:
    checkpoint = encoder.model.checkpoint
    if checkpoint and checkpoint.history:
        return []  # Our own weights may have been pretrained on these very patients.
    designs = {"sites mixed": each.mixed, "sites held out": each.held_out}
    if encoder.protocol.probes_site and encoder.is_frozen:
        # Untuned: with many sites, tuning would cost more than the task itself.
        untuned = [
            replace(target, folds=[replace(fold, inner_folds=[]) for fold in target.folds])
            for target in each.of_site.targets
        ]
        designs["site from embedding"] = replace(each.of_site, targets=untuned)
    return [(question, design) for question, design in designs.items() if design.targets]


def _scored(
    plan: Plan, each: SiteDesigns, question: Any, design: Design, answers: list[Predictions]
) -> Iterator[SiteEffect]:
    is_of_site, task = question == "site from embedding", plan.task.spec
    split = Split(group="site" if question == "sites held out" else "patient")
    metric = None if is_of_site else plan.task.metric
    spec = task.model_copy(update={"split": split})
    # Where sites are mixed as in the task itself, its own resamples give its own interval.
    scorer = Scorer(spec, design, metric, is_published=not is_of_site)
    for score in (score for score in scorer.score(answers).scores if score.ranked):
        yield SiteEffect(
            column=each.column,
            sites=len(design.targets[0].outputs) if is_of_site else each.sites,
            question=question,
            target=None if is_of_site else score.target,
            **score.model_dump(include={"group", "metric", "value", "ci_low", "ci_high"}),
        )
