"""This package reads the user's own tissue masks and regions, which docs/masks.md describes."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from slidebench.filenames import IMAGE_SUFFIXES, TIFF_SUFFIXES

MASK_VERSION = 1
"""Raise this version when the same mask would cover other pixels."""

REGION_SUFFIXES = tuple(
    text + packing for text in (".geojson", ".json", ".xml") for packing in ("", ".gz", ".zip")
)
MASK_SUFFIXES = (".ome.tif", ".ome.tiff", *IMAGE_SUFFIXES, *TIFF_SUFFIXES, *REGION_SUFFIXES)

UNREADABLE = "unreadable mask"
TOO_LARGE = "mask too large"
MISFIT = "mask does not fit the slide"

ALL = "all"
UNCLASSIFIED = "unclassified"
BACKGROUND = ""
"""This is the class of an image's black or transparent pixels, which users choose as 0."""
_EXCLUSIONS = {"ignore", "exclude", "excluded", "exclusion"}
_WHITE = {"1", "255", "65535"}

Names = Sequence[str]
"""A region's names are its class, and then any others that choose it, such as its group's."""


@dataclass(frozen=True)
class Mask:
    path: Path
    classes: tuple[str, ...] = ()
    tissue_only: bool = False
    digest: str | None = None
    """The file's digest is set once it has been read."""

    @property
    def key_parts(self) -> list[object]:
        """List all that decides which pixels the mask covers."""
        classes = sorted({class_key(name) for name in self.classes})
        return [MASK_VERSION, self.digest, classes, self.tissue_only]

    @property
    def is_image(self) -> bool:
        return not self.path.name.lower().endswith(REGION_SUFFIXES)


class Selection:
    """A selection says whether `classes` keeps a region, cuts it out, or does neither."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.kept = {class_key(name) for name in classes if not name.startswith("-")}
        self.cut = {class_key(name[1:]) for name in classes if name.startswith("-")}
        self.keeps_all = not self.kept or ALL in self.kept
        self.only_cuts = bool(self.cut) and not self.kept
        """Then all of the slide is kept that is not cut out."""

    def keeps(self, names: Names) -> bool:
        if self.cuts(names):
            return False
        if self.only_cuts or not self.kept.isdisjoint(map(class_key, names)):
            return True
        return self.keeps_all and names[0] != BACKGROUND

    def cuts(self, names: Names) -> bool:
        if is_exclusion(names[0]) and class_key(names[0]) not in self.kept:
            return True
        return not self.cut.isdisjoint(map(class_key, names))


def class_key(name: str) -> str:
    """Normalise a class's spelling for comparison. QuPath ends some classes with a star."""
    words = unicodedata.normalize("NFC", name).casefold().split()
    return " ".join(words).rstrip("*").replace("tumour", "tumor")


def is_exclusion(name: str) -> bool:
    return class_key(name) in _EXCLUSIONS


def is_ambiguous(files: Iterable[Iterable[str]]) -> bool:
    """Tell whether files with these classes can be meant in two ways when none is named."""
    found: set[str] = set()
    for classes in files:
        keys = {class_key(name) for name in classes} - {BACKGROUND}
        # White on black says as little as a region without a class does.
        found |= {UNCLASSIFIED} if len(keys) == 1 and keys <= _WHITE else keys
    return len(found) > 1 or not found.isdisjoint(_EXCLUSIONS)
