"""Keeping weights from `pretrain` away from the patients that they were trained on."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from slidebench.cohort.design import Design
from slidebench.cohort.panel_shift import on_panels
from slidebench.errors import UserError
from slidebench.evaluation.plan import Plan
from slidebench.features.bags import marks_of
from slidebench.features.embeddings import MAX_READERS
from slidebench.models.provenance import Marks, ids_file, provenance_of, refuse_overlap
from slidebench.slides.known import each_slide
from slidebench.terminal import log


def refuse_seen_patients(plan: Plan, design: Design, by_content: bool = True) -> None:
    """The content is that which the plan has read so far."""
    task, new = plan.task.spec, []
    if task.split.new and plan.genomics:
        rows = on_panels(design, plan.genomics, task.split.new)
        new = [design.units[row].patient for row in rows]
    held_out = design.slides_of(design.tested_patients()), design.slides_of(new)
    marks = partial(content_marks, plan) if by_content else None
    for file in _weight_files(plan):
        refuse_overlap(file, *held_out, task.name, plan.cache, marks)


def has_own_weights(plan: Plan) -> bool:
    return any(map(provenance_of, _weight_files(plan)))


def overlap_notes(plan: Plan) -> Iterator[str]:
    """What the check could not see."""
    for file in _weight_files(plan):
        if (found := provenance_of(file)) is None:
            continue
        if found["format"] == 1:
            log.warning(
                "Whoever has %s can list its patients by guessing IDs. To rewrite it, repeat its "
                "`pretrain` command with --rewrite.",
                file,
            )
            yield "Pretrained weights were checked by ID alone, which misses renamed slides."
        elif not ids_file(found["salt"], plan.cache).exists():
            yield (
                "Pretrained weights from elsewhere were checked by content alone, which misses "
                "other slides of their patients."
            )


def content_marks(plan: Plan, slides: Sequence[str]) -> Marks:
    """A bag is read for its marks once, and the cache remembers them."""
    metadata_store = plan.cache.metadata

    def find(slide: str) -> list[str]:
        known = plan.slides.get(slide)
        marks = [f"file:{known.digest}"] if known and known.digest else []
        for source, metadata in plan.metadata.items():
            if (noted := metadata_store.get("marks", metadata[slide].key)) is None:
                metadata_store.put(
                    "marks", metadata[slide].key, noted := marks_of(source.load(slide))
                )
            marks += noted
        return marks

    found, failed = each_slide("Recognising slides", slides, find, MAX_READERS)
    if failed:
        slide, error = failed.popitem()
        raise UserError(f"The features of '{slide}' can no longer be read ({error}). Run again.")
    return found


def _weight_files(plan: Plan) -> list[Path]:
    files = (model.checkpoint.local() for model in plan.models if model.checkpoint)
    return list(dict.fromkeys(file for file in files if file))
