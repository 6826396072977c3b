"""This module knows how slides and their feature files are named on disk."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff")
OPENSLIDE_SUFFIXES = (".svs", ".ndpi", ".scn", ".bif", ".svslide", ".avs", ".dcm")
_OTHER_SUFFIXES = (".ome.tif", ".ome.tiff", ".mrxs", ".vms", ".vmu", ".czi", ".vsi")
_UNREAD_SUFFIXES = (".isyntax", ".kfb", ".sdpc")
"""Nothing here reads these. They are listed so that they get a reason, not silence."""
SLIDE_SUFFIXES = (
    _OTHER_SUFFIXES + IMAGE_SUFFIXES + TIFF_SUFFIXES + OPENSLIDE_SUFFIXES + _UNREAD_SUFFIXES
)
HDF5_SUFFIXES = (".h5", ".hdf5")
TORCH_SUFFIXES = (".pt", ".pth")
NUMPY_SUFFIXES = (".npy", ".npz")
FEATURE_SUFFIXES = HDF5_SUFFIXES + TORCH_SUFFIXES + NUMPY_SUFFIXES
_suffixes: tuple[str, ...] = SLIDE_SUFFIXES + FEATURE_SUFFIXES
"""Where one ends with another, the longer comes first."""


def add_suffixes(suffixes: Iterable[str]) -> None:
    """A plugin's suffixes come off names wherever IDs are compared, as the built-in ones do."""
    global _suffixes
    _suffixes = tuple(sorted({*_suffixes, *suffixes}, key=len, reverse=True))


def without_suffix(name: str) -> str:
    """Only a known suffix goes, since IDs hold dots too."""
    if not (lower := name.lower()).endswith(_suffixes):
        return name
    return name[: -len(next(suffix for suffix in _suffixes if lower.endswith(suffix)))]


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder below `root` with its visible files, in order, following links once."""
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        if (place := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(place)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield Path(folder), sorted(name for name in names if not name.startswith("."))
