"""Giving each slide of a cohort the user's mask for it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from slidebench.cache.metadata import MetadataStore
from slidebench.errors import SlideError
from slidebench.slides.known import KnownSlide, each_slide
from slidebench.slides.masks import Mask
from slidebench.slides.masks.check import check_masks
from slidebench.slides.masks.find import find_masks
from slidebench.specs.task import Masks


def attach_masks(
    slides: Mapping[str, KnownSlide], folder: Path, spec: Masks, metadata_store: MetadataStore
) -> dict[str, SlideError]:
    """Returns the slides that cannot be used."""
    files = {name: slide.file for name, slide in slides.items() if slide.file}
    masks = find_masks(folder, files, spec.classes, spec.tissue_only)
    check_masks(masks, metadata_store)
    return _attach(slides, masks, spec, metadata_store)


def attach_remembered_masks(
    slides: Mapping[str, KnownSlide],
    folder: Path,
    spec: Masks,
    metadata_store: MetadataStore,
    remembered: Mapping[str, list[str]],
) -> dict[str, SlideError]:
    """For slides that are absent. `remembered` is what `memory_of` gave when they were here."""
    masks = {
        name: Mask(folder / file, spec.classes, spec.tissue_only, digest)
        for name, (file, digest) in remembered.items()
        if name in slides
    }
    return _attach(slides, masks, spec, metadata_store)


def memory_of(slides: Mapping[str, KnownSlide], folder: Path) -> dict[str, list[str | None]]:
    return {
        name: [slide.mask.path.relative_to(folder).as_posix(), slide.mask.digest]
        for name, slide in slides.items()
        if slide.mask
    }


def _attach(
    slides: Mapping[str, KnownSlide],
    masks: Mapping[str, Mask],
    spec: Masks,
    metadata_store: MetadataStore,
) -> dict[str, SlideError]:
    def attach(name: str) -> None:
        mask = masks[name]
        # A mask that is here may have been edited since it was remembered.
        if not mask.digest or mask.path.exists():
            mask = replace(mask, digest=metadata_store.digest([mask.path]))
        slides[name].mask = mask

    _, failures = each_slide("Fingerprinting masks", masks, attach)
    if spec.others == "leave_out":
        advice = (
            "to have its tissue detected, add `others: detect` under a task's `masks`, "
            "or `extract` it without --masks"
        )
        failures |= {name: SlideError("no mask", advice) for name in slides if name not in masks}
    return failures
