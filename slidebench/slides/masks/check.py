"""Stops a run before it starts if its masks could be meant in two ways."""

import shlex
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from functools import partial

from slidebench.cache.metadata import MetadataStore
from slidebench.errors import SlideError, UserError, abbreviate, raise_all, suggest
from slidebench.parallel import core_count, map_ahead, thread_pool
from slidebench.slides.masks import (
    ALL,
    BACKGROUND,
    MASK_VERSION,
    UNREADABLE,
    Mask,
    Names,
    class_key,
    is_ambiguous,
    is_exclusion,
)
from slidebench.slides.masks.regions import read_regions
from slidebench.specs.yaml_file import as_yaml
from slidebench.terminal import progress

_SAMPLE = (1024, 1024)
_FILES_TO_LIST = 100
"""Enough to list a cohort's classes in a message."""


def check_masks(masks: Mapping[str, Mask], metadata_store: MetadataStore) -> None:
    """The masks share their `classes`. One that is damaged is left to fail its own slide."""
    if not masks:
        return
    files = list(masks.values())
    named = [name.removeprefix("-") for name in files[0].classes if class_key(name) != ALL]
    unseen = {class_key(name) for name in named}
    kinds: Counter[frozenset[str]] = Counter()
    known: set[str] = set()
    errors, has_area = [], False
    with closing(_contents(files, metadata_store)) as contents:
        for content in contents:
            if isinstance(content, SlideError):
                errors.append(content)
                continue
            kinds[frozenset(names[0] for names in content)] += 1
            has_area |= any(names[0] != BACKGROUND for names in content)
            known.update(name for names in content for name in names if name != BACKGROUND)
            unseen -= {class_key(name) for names in content for name in names}
            if files[0].classes and not unseen and has_area:
                break
            if not files[0].classes and kinds.total() >= _FILES_TO_LIST and is_ambiguous(kinds):
                break
    if not kinds:
        raise UserError(f"None of the masks can be read. For example, {errors[0].detail}.")
    if not has_area:
        raise UserError(
            f"The masks, such as {files[0].path}, are empty or hold only points and lines."
        )
    raise_all(
        [
            f"No mask has the class '{name}'. {suggest(name, sorted(known))}"
            for name in named
            if class_key(name) in unseen
        ]
    )
    if not files[0].classes and is_ambiguous(kinds):
        raise UserError(_ask_for_classes(kinds))
    _refuse_names_for_images(files)


def _contents(
    files: Sequence[Mask], metadata_store: MetadataStore
) -> Generator[list[Names] | SlideError, None, None]:
    workers = min(core_count(), 4)
    with thread_pool(workers) as pool, progress("Checking masks", len(files)) as advance:
        for content in map_ahead(pool, partial(_remembered, metadata_store), files, workers):
            advance(1)
            yield content


def _remembered(metadata_store: MetadataStore, mask: Mask) -> list[Names] | SlideError:
    try:
        topic = f"masks-{MASK_VERSION}"
        return list(metadata_store.about_files(topic, [mask.path], partial(_names_in, mask)))
    except SlideError as error:
        return error.bare()
    except OSError as error:
        return SlideError(UNREADABLE, str(error))


def _names_in(mask: Mask) -> list[list[str]]:
    if mask.is_image:
        from slidebench.slides.masks.images import read_labels

        return [list(names) for names in read_labels(mask.path, _SAMPLE).names.values()]
    return sorted(map(list, {tuple(region.names) for region in read_regions(mask.path)}))


def _ask_for_classes(kinds: Counter[frozenset[str]]) -> str:
    counts: Counter[str] = Counter()
    for classes, files in kinds.items():
        counts.update(dict.fromkeys(sorted(classes - {BACKGROUND}), files))
    listed = abbreviate((f"{name} (in {count})" for name, count in counts.most_common()), 20)
    wanted = [name for name, _ in counts.most_common() if not is_exclusion(name)]
    cut = [name for name in counts if is_exclusion(name)]
    example = wanted[0] if wanted else f"-{cut[0]}"
    keys, flags = f"classes: {as_yaml([example])}", f"--mask-class {shlex.quote(example)}"
    if wanted:
        effect = f"`{ALL}` stands for every class"
        effect += f", and {abbreviate(cut)} is then cut out." if cut else "."
    else:
        keys, flags = f"{keys}, tissue_only: true", f"{flags} --tissue-only"
        effect = "That keeps the tissue outside these regions."
    return (
        f"The masks could be meant in more than one way. Of {kinds.total()} read, their classes or "
        f"values are: {listed}. Name the ones to take tiles from, as in "
        f"`masks: {{path: FOLDER, {keys}}}` in the task, or {flags} for `extract`. {effect}"
    )


def _refuse_names_for_images(files: Sequence[Mask]) -> None:
    """Otherwise each slide whose mask is an image would be left out."""
    kept = [name for name in files[0].classes if not name.startswith("-")]
    fits_images = any(n.isdigit() or n.startswith("#") or class_key(n) == ALL for n in kept)
    image = next((mask for mask in files if mask.is_image), None)
    if image and kept and not fits_images:
        raise UserError(
            f"{image.path} is an image, which has values and no class '{kept[0]}'. "
            f"Add the wanted value, as in `classes: {as_yaml([*files[0].classes, '255'])}`."
        )
