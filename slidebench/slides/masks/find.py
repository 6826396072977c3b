"""Matching mask files to slides by name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from slidebench.errors import UserError, abbreviate, raise_all
from slidebench.filenames import IMAGE_SUFFIXES, TIFF_SUFFIXES, walk, without_suffix
from slidebench.slides.discover import SlideFile
from slidebench.slides.masks import MASK_SUFFIXES, Mask

_WORD = (
    r"(?:(?:tumou?r|binary)[ ._-]?)?masks?(?:_use)?|tissue|rois?|regions?|labels?|contours?"
    r"|annotations?|seg|segmentation"
)
_ENDING = re.compile(rf"(?:^|[ ._-]+)(?:{_WORD})$")
_SHORT_ENDING = re.compile(r"[ ._-]+masks?$")
_BEGINNING = re.compile(rf"^(?:{_WORD})[ ._-]+")


def find_masks(
    folder: Path,
    slides: Mapping[str, SlideFile],
    classes: Sequence[str] = (),
    tissue_only: bool = False,
) -> dict[str, Mask]:
    """By slide ID, for the whole slides that have one."""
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
        fits = {name: _fit(file.relative_to(folder), whole[name]) for name in named}
        best = [name for name in sorted(fits) if fits[name] == max(fits.values())]
        if len({whole[name].path for name in best}) > 1:
            problems.append(
                f"The mask {file} fits more than one slide: {abbreviate(best)}. "
                "Give it its slide's whole file name, or the same subfolder."
            )
        for name in best:
            candidates[name][file] = fits[name]
    masks = {}
    for name in (name for name in whole if name in candidates):
        paths = list(candidates[name])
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
    """Leaves out the mask images of `folder` that were taken for slides. No file is opened."""
    place = folder.resolve()
    parents = {slide.path.parent for slide in slides}
    resolved = {parent: parent.resolve() for parent in parents}
    ranks = [
        _rank(slide) if (resolved[slide.path.parent] / slide.path.name).is_relative_to(place) else 3
        for slide in slides
    ]
    highest: dict[str, int] = {}
    for slide, rank in zip(slides, ranks, strict=True):
        highest[_fold(slide.name)] = max(rank, highest.get(_fold(slide.name), 0))

    def is_mask(file: Path, rank: int) -> bool:
        own, *shorter = _slide_names(file)
        is_named_so = bool(_SHORT_ENDING.search(own.removesuffix("_use")))
        return is_named_so or highest.get(own, 0) > rank or any(n in highest for n in shorter)

    return [
        slide
        for slide, rank in zip(slides, ranks, strict=True)
        if rank > 1 or not any(is_mask(file, rank) for file in slide.files)
    ]


def _rank(slide: SlideFile) -> int:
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
    """The names that its slide could have, the fullest first."""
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


def _fit(relative: Path, slide: SlideFile) -> tuple[int, bool]:
    """Tells namesakes apart: by the subfolders that they share, and then by letter case."""
    ours = [part for part in relative.parent.parts if without_suffix(part) == part]
    shared = 0
    for mine, its in zip(reversed(ours), reversed(slide.path.parent.parts), strict=False):
        if _fold(mine) != _fold(its):
            break
        shared += 1
    return shared, slide.name in relative.name


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()
