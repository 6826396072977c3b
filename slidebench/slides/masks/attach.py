"""This module gives each slide the user's mask of the same name, and stops a run before it starts
if the masks could be meant in two ways."""

import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from slidebench.cache.metadata import MetadataStore
from slidebench.errors import SlideError, UserError, abbreviate, raise_all, suggest
from slidebench.filenames import IMAGE_SUFFIXES, TIFF_SUFFIXES, walk, without_suffix
from slidebench.parallel import core_count, map_ahead, thread_pool
from slidebench.slides.discover import SlideFile
from slidebench.slides.known import KnownSlide, each_slide
from slidebench.slides.masks import (
    ALL,
    BACKGROUND,
    MASK_SUFFIXES,
    MASK_VERSION,
    UNREADABLE,
    Mask,
    Names,
    class_key,
    is_ambiguous,
    is_exclusion,
)
from slidebench.slides.masks.regions import read_regions
from slidebench.specs.task import Masks
from slidebench.specs.yaml_file import as_yaml
from slidebench.terminal import progress

_WORD = (
    r"(?:(?:tumou?r|binary)[ ._-]?)?masks?(?:_use)?|tissue|rois?|regions?|labels?|contours?"
    r"|annotations?|seg|segmentation"
)
_ENDING = re.compile(rf"(?:^|[ ._-]+)(?:{_WORD})$")
_SHORT_ENDING = re.compile(r"[ ._-]+masks?$")
_BEGINNING = re.compile(rf"^(?:{_WORD})[ ._-]+")

_SAMPLE = (1024, 1024)
_FILES_TO_LIST = 100
"""This many files are enough to list a cohort's classes in a message."""


def attach_masks(
    slides: Mapping[str, KnownSlide], folder: Path, spec: Masks, metadata_store: MetadataStore
) -> dict[str, SlideError]:
    """Set each slide's mask, and return an error for each slide that cannot be used."""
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
    """Set the masks of absent slides from what `memory_of` gave when they were here."""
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


def find_masks(
    folder: Path,
    slides: Mapping[str, SlideFile],
    classes: Sequence[str] = (),
    tissue_only: bool = False,
) -> dict[str, Mask]:
    """Return the mask of each whole slide that has one, by slide ID."""
    if not folder.is_dir():
        state = "is a file, not a folder" if folder.exists() else "does not exist"
        raise UserError(f"The masks folder {folder} {state}.")
    whole = {name: slide for name, slide in slides.items() if not slide.is_tile_folder}
    if slides and not whole:
        raise UserError("Masks choose tiles from whole slides, and these slides are already tiled.")
    files = _mask_files(folder, slides)
    index: dict[str, set[str]] = defaultdict(set)
    for name, slide in whole.items():
        for text in (PurePosixPath(name.replace("\\", "/")).name, slide.path.name):
            for form in (text, without_suffix(text)):
                index[_fold(form)].add(name)
    candidates: dict[str, dict[Path, tuple[int, bool]]] = defaultdict(dict)
    problems = []
    for file in files:
        named = next((index[form] for form in _slide_names(file) if form in index), set())
        fits = {name: _closeness(file.relative_to(folder), whole[name]) for name in named}
        best = [name for name in sorted(fits) if fits[name] == max(fits.values())]
        if len({whole[name].path for name in best}) > 1:
            problems.append(
                f"The mask {file} fits more than one slide: {abbreviate(best)}. "
                "Give it its slide's whole file name, or the same subfolder."
            )
        for name in best:
            candidates[name][file] = fits[name]
    masks = {}
    for name in whole:
        if not (paths := list(candidates[name])):
            continue
        # One name in several subfolders may belong to namesakes that are not in the cohort.
        if len({path.name for path in paths}) == 1:
            closest = max(candidates[name].values())
            paths = [path for path in paths if candidates[name][path] == closest]
        if len(paths) > 1:
            problems.append(
                f"The slide '{name}' has more than one mask: {abbreviate(paths)}. "
                "Remove one, or name a subfolder that holds one mask a slide."
            )
        masks[name] = Mask(paths[0], tuple(classes), tissue_only)
    raise_all(problems[:5])
    if whole and not masks:
        slide = next(iter(whole.values()))
        there = f"'{files[0].relative_to(folder)}'" if files else "no image, GeoJSON or XML file"
        raise UserError(
            f"No mask in {folder} is named after a slide. There is, for example, the slide "
            f"'{slide.path.name}', and that folder has {there}. Name a mask like "
            f"'{slide.name}_mask.png', '{slide.name}.geojson' or '{slide.name}.xml'."
        )
    return masks


def without_masks(slides: Sequence[SlideFile], folder: Path) -> list[SlideFile]:
    """Leave out the mask images of `folder` that were taken for slides. No file is opened."""
    place = folder.resolve()
    parents = {slide.path.parent for slide in slides}
    resolved = {parent: parent.resolve() for parent in parents}
    ranks = []
    highest: dict[str, int] = {}
    for slide in slides:
        is_in_folder = (resolved[slide.path.parent] / slide.path.name).is_relative_to(place)
        ranks.append(_format_rank(slide) if is_in_folder else 3)
        name = _fold(slide.name)
        highest[name] = max(ranks[-1], highest.get(name, 0))

    def is_mask(file: Path, rank: int) -> bool:
        own, *shorter = _slide_names(file)
        is_named_so = bool(_SHORT_ENDING.search(own.removesuffix("_use")))
        return is_named_so or highest.get(own, 0) > rank or any(n in highest for n in shorter)

    return [
        slide
        for slide, rank in zip(slides, ranks, strict=True)
        if rank > 1 or not any(is_mask(file, rank) for file in slide.files)
    ]


def check_masks(masks: Mapping[str, Mask], metadata_store: MetadataStore) -> None:
    """Refuse unknown or ambiguous classes. A damaged mask is left to fail its own slide."""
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


def _format_rank(slide: SlideFile) -> int:
    """Of two files with one name, the mask is a plain image rather than a TIFF, and either of
    them rather than a scanner's file."""
    name = slide.path.name.lower()
    if slide.is_tile_folder or name.endswith(IMAGE_SUFFIXES):
        return 0
    return 1 if name.endswith(TIFF_SUFFIXES) else 2


def _mask_files(folder: Path, slides: Mapping[str, SlideFile]) -> list[Path]:
    own = {slide.path.resolve() for slide in slides.values()}
    files = []
    for parent, names in walk(folder):
        paths = [parent / name for name in names if name.lower().endswith(MASK_SUFFIXES)]
        # `extract` names its thumbnails after the slides too.
        is_thumbnails = "thumbnails" in parent.relative_to(folder).parts
        if paths and not is_thumbnails and parent.resolve() not in own:
            files += [path for path in paths if path.resolve() not in own]
    return files


def _slide_names(file: Path) -> Iterator[str]:
    """Yield the names that a mask's slide could have, the fullest first."""
    name = _fold(file.name)
    stem = name.removesuffix(next((end for end in MASK_SUFFIXES if name.endswith(end)), ""))
    yield stem
    stems = [stem, _SHORT_ENDING.sub("", stem)]
    while (shorter := _ENDING.sub("", stem)) != stem:
        stems.append(stem := shorter)
    # A file that is only called mask.png has the name of its folder.
    stems.append(_BEGINNING.sub("", stem) or _fold(file.parent.name))
    forms = dict.fromkeys(form for text in stems for form in (text, without_suffix(text)))
    yield from list(forms)[1:]


def _closeness(relative: Path, slide: SlideFile) -> tuple[int, bool]:
    """Tell namesakes apart by the subfolders that they share, and then by letter case."""
    ours = [part for part in relative.parent.parts if without_suffix(part) == part]
    shared = 0
    for mine, its in zip(reversed(ours), reversed(slide.path.parent.parts), strict=False):
        if _fold(mine) != _fold(its):
            break
        shared += 1
    return shared, slide.name in relative.name


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()


def _contents(
    files: Sequence[Mask], metadata_store: MetadataStore
) -> Generator[list[Names] | SlideError, None, None]:
    workers = min(core_count(), 4)
    with thread_pool(workers) as pool, progress("Checking masks", len(files)) as advance:
        for content in map_ahead(pool, partial(_cached_names, metadata_store), files, workers):
            advance(1)
            yield content


def _cached_names(metadata_store: MetadataStore, mask: Mask) -> list[Names] | SlideError:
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
    """Refuse classes that fit no image, as each slide with an image mask would be left out."""
    kept = [name for name in files[0].classes if not name.startswith("-")]
    fits_images = any(n.isdigit() or n.startswith("#") or class_key(n) == ALL for n in kept)
    image = next((mask for mask in files if mask.is_image), None)
    if image and kept and not fits_images:
        raise UserError(
            f"{image.path} is an image, which has values and no class '{kept[0]}'. "
            f"Add the wanted value, as in `classes: {as_yaml([*files[0].classes, '255'])}`."
        )
