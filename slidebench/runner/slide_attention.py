"""The attention that a result's model pays to one slide's tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from slidebench.cache.keys import key_of
from slidebench.cohort.matching import Names
from slidebench.errors import SlideError, UserError, some, suggest
from slidebench.features.attention import (
    TileScores,
    refuse_without_attention,
    score_grids,
    shifts_for,
)
from slidebench.features.bags import BagFacts, BagSource, StoredBag
from slidebench.features.embeddings import state_in
from slidebench.features.extracted import Extracted
from slidebench.models.device import pick_device, true_float32
from slidebench.progress import log
from slidebench.registry.code import load_code
from slidebench.runner.fitting import Fitter
from slidebench.runner.plan import Plan
from slidebench.runner.readiness import extract_for
from slidebench.runner.reopening import StoredResult
from slidebench.runner.tested_model import fold_testing, model_of_fold
from slidebench.slides.known import TISSUE_RULE


def find_slide(plan: Plan, text: str) -> str:
    found = {text} if text in plan.slide_ids else Names(plan.slide_ids).find(text)
    if len(found) == 1:
        return found.pop()
    if reasons := [each.reason for each in plan.cohort.excluded if each.slide == text]:
        raise UserError(f"'{text}' was left out of this result: {reasons[0]}.")
    found = found or {record.slide for record in plan.cohort.records if record.patient == text}
    advice = f"Name one of: {some(sorted(found))}." if found else suggest(text, plan.slide_ids)
    raise UserError(f"The result has no slide '{text}'. {advice}")


def attention_on(
    result: StoredResult, plan: Plan, slide: str, steps: int, target: str | None, device: str
) -> tuple[list[TileScores], list[str]]:
    """For each input, and notes on the model. All checks come before the overlapping tiles."""
    (encoder,) = plan.encoders
    spec, sources = encoder.model.spec, plan.sources_of(encoder)
    if isinstance(build := load_code(spec.build), type):
        refuse_without_attention(build, spec)
    design, keys = result.checked_design(plan)
    is_trained = not encoder.is_frozen
    tested = fold_testing(plan, design, slide, target) if is_trained else None
    extract_for(plan.extracted, [slide], device)
    facts = [source.facts(slide) for source in sources]
    _refuse_unplaced(plan, slide, sources, facts)
    widths, notes = [each.width for each in facts], []
    module = encoder.model.start(widths, seed=0)
    refuse_without_attention(module, spec)
    if not tested:
        precision = result.record.embedding_precision or "float32"
        result.check_encoder([key_of(state_in(precision, encoder.model.key(widths)), keys)])
    if steps > 1:
        log.info(
            "%.0f%% overlap takes %d times the tiles, about %s for each tile encoder: %d more "
            "grids, each extracted and cached as a slide. A lower --overlap is quicker.",
            *(100 - 100 / steps, steps**2, f"{steps**2 * facts[0].tiles:,}", steps**2 - 1),
        )
    if tested:
        wanted = plan.slide_ids
        plan.extract_here(device)
        plan.read_extracted()
        if lost := set(wanted) - set(plan.slide_ids):
            raise UserError(f"The model was trained with {some(sorted(lost))}, now unreadable.")
        fitter = Fitter(plan, encoder, design, result.request.seed, device)
        module, note = model_of_fold(fitter, result, *tested)
        notes.append(note)
    grids = _grids(plan, slide, steps, device)
    with true_float32():
        return score_grids(module, spec, grids, pick_device(device)), notes


def _refuse_unplaced(
    plan: Plan, slide: str, sources: Sequence[BagSource], facts: Sequence[BagFacts]
) -> None:
    is_ready_cut = slide in plan.slides and plan.slides[slide].is_ready_cut
    for source, known in zip(sources, facts, strict=True):
        is_imported = not isinstance(source, Extracted)
        if is_imported and (is_ready_cut or not known.has_coords):
            raise UserError(
                f"The features '{source.name}' do not say where on a whole slide the tiles of "
                f"'{slide}' lie. Use .h5 files with `coords`, or a tile encoder on the slides."
            )


def _grids(plan: Plan, slide: str, steps: int, device: str) -> Iterator[list[StoredBag]]:
    """The run's own grid first. The pipeline takes each of the others for a slide."""
    sources = plan.sources_of(plan.encoders[0])
    moved = {
        f"{slide} +{x:.2g},{y:.2g}": replace(
            plan.slides[slide], shift=(x, y), tissue_rule=TISSUE_RULE
        )
        for x, y in shifts_for(steps)[1:]
    }
    others = [source.of(moved) for source in sources if isinstance(source, Extracted)]
    extract_for(others, list(moved), device)
    for error in (error for source in others for error in source.failures.values()):
        raise SlideError(f"'{slide}': {error.reason}", error.detail)
    yield [source.load(slide) for source in sources]
    for name in moved:
        # On a small slide, a moved grid may have no whole tile.
        if all("shape" in (source.stored(name) or ()) for source in others):
            yield [source.load(name) for source in others]
