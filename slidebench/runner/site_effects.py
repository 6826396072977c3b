"""How much of an encoder's score is owed to the site or the scanner."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slidebench.cohort.answers import Answer
from slidebench.cohort.questions import Design
from slidebench.cohort.sites import SiteDesigns
from slidebench.errors import UserError, some
from slidebench.progress import log
from slidebench.report.record import SiteEffect
from slidebench.runner.answering import answers_from_strata
from slidebench.runner.encoders import Encoder
from slidebench.runner.fitting import Fitter
from slidebench.runner.plan import Plan
from slidebench.runner.scoring import Scorer
from slidebench.specs.task import Split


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
        scored = {question.title for question in each.held_out.questions}
        if titles := some(f"'{q.title}'" for q in each.mixed.questions if q.title not in scored):
            notes.append(f"Too few {each.column}s have the labels to hold any out for {titles}.")
    return notes


def _answers(
    plan: Plan, encoder: Encoder, each: SiteDesigns, seed: int, device: str
) -> Iterator[tuple[str, Design, list[Answer]]]:
    sites = np.unique([str(unit.records[0].site) for unit in each.mixed.units], return_inverse=True)
    yield "label from site", each.mixed, answers_from_strata(each.mixed, sites[1])
    for question, design in fitted_designs(encoder, each):
        if not encoder.is_frozen:
            log.info(
                "%s: '%s' by %s takes up to %d more trainings. `site_effects: false` saves them.",
                *(encoder.name, question, each.column, sum(len(q.folds) for q in design.questions)),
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
            replace(question, folds=[replace(fold, tuning=[]) for fold in question.folds])
            for question in each.of_site.questions
        ]
        designs["site from embedding"] = replace(each.of_site, questions=untuned)
    return [(question, design) for question, design in designs.items() if design.questions]


def _scored(
    plan: Plan, each: SiteDesigns, question: Any, design: Design, answers: list[Answer]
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
            sites=len(design.questions[0].outputs) if is_of_site else each.sites,
            question=question,
            target=None if is_of_site else score.target,
            **score.model_dump(include={"group", "metric", "value", "ci_low", "ci_high"}),
        )
