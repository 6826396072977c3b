"""The third stage splits the final cohort, by `cohort/splits.py`: once as the task asks, and again
in the ways that show how much of a score is owed to the site or the scanner."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from slidebench.cohort.design import Design, Keep, TargetData, units_of
from slidebench.cohort.records import Cohort, Partition, Record, resolve_given_partitions
from slidebench.cohort.samples import Genomics
from slidebench.cohort.seeds import Seeds
from slidebench.cohort.splits import design_or_reasons, make_design
from slidebench.errors import abbreviate
from slidebench.evaluation.checks import overlap_notes, refuse_seen_patients
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.prepare import CohortData
from slidebench.specs.task import Split, Target, TaskSpec
from slidebench.terminal import log

Column = Literal["site", "scanner"]

_FOLDS = 5
_MAX_PREDICTED_SITES = 20
_MOST_LINES = 6


@dataclass(frozen=True)
class SiteDesigns:
    """These designs all cross-validate the patients who are not set aside for testing."""

    column: Column
    sites: int
    mixed: Design
    held_out: Design
    of_site: Design
    """The target is the site itself, among the largest."""

    def to_fit(self, encoder: Encoder) -> dict[str, Design]:
        """Returns the designs that the encoder is fitted on, by the question that each answers."""
        checkpoint = encoder.model.checkpoint
        if checkpoint and checkpoint.history:
            return {}  # Our own weights may have been pretrained on these very patients.
        designs = {"sites mixed": self.mixed, "sites held out": self.held_out}
        if encoder.protocol.probes_site and encoder.is_frozen:
            # With many sites, tuning would cost more than the task itself.
            untuned = [
                replace(target, folds=[replace(fold, inner_folds=[]) for fold in target.folds])
                for target in self.of_site.targets
            ]
            designs["site from embedding"] = replace(self.of_site, targets=untuned)
        return {question: design for question, design in designs.items() if design.targets}


@dataclass(frozen=True)
class Designs:
    """Every encoder of a task is fitted on these designs."""

    main: Design
    by_site: Sequence[SiteDesigns]


def make_designs(data: CohortData, seeds: Seeds, keep_models: Keep) -> Designs:
    """Splits the cohort, and stops if an encoder's weights have seen a tested patient."""
    plan, task = data.plan, data.plan.task.spec
    design = make_design(task, data.cohort, plan.genomics, seeds)
    refuse_seen_patients(plan, design, data)
    notes = [*design.notes, *dict.fromkeys(overlap_notes(plan))]
    # Site effects are a check on the task, and not worth many more trainings for each seed.
    by_site = list(site_designs(task, data.cohort, plan.genomics, seeds[0]))
    if by_site and len(seeds) > 1:
        notes.append(f"Site effects are those of seed {seeds[0]} alone.")
    for designs in by_site:
        scored = {target.title for target in designs.held_out.targets}
        if lost := [f"'{t.title}'" for t in designs.mixed.targets if t.title not in scored]:
            titles = abbreviate(lost)
            notes.append(f"Too few {designs.column}s have the labels to hold any out for {titles}.")
    _log_first(log.info, notes, "notes")
    skips = [f"Skipped '{name}': {why}." for name, why in design.skipped.items()]
    _log_first(log.warning, skips, "skipped targets")
    return Designs(replace(design, notes=notes, keep_models=keep_models), by_site)


def site_designs(
    task: TaskSpec, cohort: Cohort, genomics: Genomics | None, seed: int
) -> Iterator[SiteDesigns]:
    if not task.site_effects or not task.targets or task.asks_all_biomarkers:
        return

    def design(records: list[Record], split: Split, **changes: object) -> Design:
        changed = task.model_copy(update={"split": split, **changes})
        return design_or_reasons(changed, Cohort(records), genomics, (seed,))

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
    """Under given folds, these are the patients whom some fold trains or validates on."""
    if not records or not records[0].given_partitions:
        return [record for record in records if record.partition != Partition.TEST]
    trained = {
        patient
        for fold in range(len(records[0].given_partitions))
        for patient, partition in resolve_given_partitions(records, fold).items()
        if partition != Partition.TEST
    }
    return [record for record in records if record.patient in trained]


def _mixed_and_held_out(
    design: Callable[[Split], Design], folds: int, sites: int
) -> tuple[Design, Design]:
    """Each target gets as many folds as its sites allow, and as many when they are mixed: a
    smaller training set would also lower the score."""
    whole = design(Split(folds=folds))
    mixed, held_out = {t.title: t for t in whole.targets}, dict[str, TargetData]()
    for count in range(min(folds, sites), 1, -1):
        if not (waiting := mixed.keys() - held_out.keys()):
            break
        by_site = design(Split(folds=count, group="site")).targets
        found = {t.title: t for t in by_site if t.title in waiting}
        held_out |= found
        if found and count < folds:
            mixed |= {t.title: t for t in design(Split(folds=count)).targets if t.title in found}
    in_order = [held_out[title] for title in mixed if title in held_out]
    empty = Design(whole.units, seeds=whole.seeds)
    return replace(empty, targets=[*mixed.values()]), replace(empty, targets=in_order)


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


def _log_first(say: Callable[..., None], lines: Sequence[str], what: str) -> None:
    shown = lines if len(lines) <= _MOST_LINES else lines[: _MOST_LINES // 2]
    for line in shown:
        say("%s", line)
    if more := len(lines) - len(shown):
        say("%d more %s are in result.json, and --dry-run lists them.", more, what)
