"""For an encoder that a run trained: the model of a fold in which a patient was tested."""

from typing import Any

import numpy as np
import torch
from torch import nn

from slidebench.cache.keys import key_of, spec_key
from slidebench.cohort.questions import Design, Question
from slidebench.cohort.splits import Fold
from slidebench.errors import UserError, some, suggest
from slidebench.models.build import state_digest
from slidebench.progress import log
from slidebench.runner.fitting import Fitter
from slidebench.runner.plan import Plan
from slidebench.runner.reopening import StoredResult

_SAME_PREDICTION = 1e-3


def fold_testing(
    plan: Plan, design: Design, slide: str, target: str | None
) -> tuple[Question, int]:
    """The first, among those with the most training labels."""
    questions = [q for q in design.questions if q.kind.label_kind in plan.encoders[0].protocol.fits]
    if target and target not in (names := [question.name for question in questions]):
        raise UserError(f"The result has no target '{target}'. {suggest(target, names)}")
    questions = [question for question in questions if target in (None, question.name)]
    row = next((i for i, unit in enumerate(design.units) if slide in unit.slides), None)
    for question in questions:
        if found := [i for i, fold in enumerate(question.folds) if row in question.tested(fold)]:
            return question, max(found, key=lambda i: question.folds[i].k or 0)
    tested = [design.units[i].slides[0] for i in questions[0].tested(questions[0].folds[0])]
    raise UserError(
        f"No fold tested '{slide}', and this encoder is trained in the run, so its attention "
        f"there would be no test of it. Choose a tested slide: {some(tested, 3)}."
    )


def model_of_fold(
    fitter: Fitter, result: StoredResult, question: Question, number: int
) -> tuple[nn.Module, str]:
    """By the run's own steps: the model, and a sentence that says which it is."""
    for each in (each for asked in fitter.questions for each in asked.folds):
        fitter.prepare(each)
    result.check_encoder(fitter.states)
    fitter.prepare(fold := question.folds[number])
    module, protocol, plan = fitter.new_encoder(), fitter.encoder.protocol, fitter.plan
    which = f"The model is that of fold {number} of '{question.title}', which tested this patient"
    if not protocol.trains_encoder:
        return module, f"{which}, as it was pretrained there."
    shelf = plan.cache.shelf("finetuned", spec_key(protocol), protocol.name)
    key = key_of(result.record.digests, fitter.seed, plan.exact, question.title, number)
    state, facts = shelf.arrays(key), shelf.facts(key)
    if state is None or facts is None:
        log.info("A run keeps no fine-tuned weights, so fold %d is fitted again.", number)
        state, facts = _refit(fitter, question, fold, module)
        shelf.put(key, state, facts)
    module.load_state_dict({name: torch.as_tensor(values) for name, values in state.items()})
    return module, f"{which}, fitted again from its seed. {_agreement(facts['difference'])}"


def _refit(
    fitter: Fitter, question: Question, fold: Fold, untrained: nn.Module
) -> tuple[dict[str, Any], dict[str, Any]]:
    made: list[nn.Module] = []

    def new_encoder() -> nn.Module:
        made.append(fitter.new_encoder())
        return made[-1]

    found, earlier = fitter.refit(question, fold, new_encoder)
    is_random = fitter.encoder.is_untrained and not fitter.encoder.pretrains
    if len(made) != 1 or (is_random and state_digest(made[0].cpu()) == state_digest(untrained)):
        raise UserError(
            f"The protocol {fitter.encoder.protocol.name} does not train the one module that "
            "`new_encoder()` gives it, so there is no model to draw."
        )
    state = {name: each.numpy(force=True) for name, each in made[0].state_dict().items()}
    return state, {"difference": None if earlier is None else float(np.abs(earlier - found).max())}


def _agreement(difference: float | None) -> str:
    if difference is None:
        return "The cache lacks the run's predictions, so the two fits were not compared."
    if difference <= _SAME_PREDICTION:
        return "It gives the run's predictions."
    return f"Its predictions differ from the run's by up to {difference:.2g}, as on other hardware."
