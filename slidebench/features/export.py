"""This module writes cached features as the files that CLAM, TRIDENT and Patho-Bench read."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from slidebench.errors import SlideError
from slidebench.features.extracted import Extracted
from slidebench.features.formats import KEY_ATTRIBUTE, TISSUE_RULE_ATTRIBUTE
from slidebench.files import new_hdf5, open_hdf5, write_bytes
from slidebench.slides.preview import draw_grid


def export_slide(source: Extracted, slide: str, path: Path) -> None:
    metadata = source.metadata(slide)
    if path.exists() and _key_in(path) == metadata.key:
        return
    bag, stored = source.load(slide), source.stored(slide) or {}
    shared = {"name": slide, "savetodir": path.parent.name}
    with new_hdf5(path) as file:
        file.attrs.update({KEY_ATTRIBUTE: metadata.key, "lost_tiles": metadata.lost_tiles})
        file.attrs.update({name: stored[name] for name in ("precision", "decoding")})
        file["features"] = bag.features.astype(np.float32, copy=False)
        file["features"].attrs.update(shared | {"encoder": source.name})
        if bag.coords is not None:
            file.attrs[TISSUE_RULE_ATTRIBUTE] = source.slides[slide].tissue_rule
            file["coords"] = bag.coords
            file["coords"].attrs.update(shared | source.geometry(slide))


def export_thumbnail(source: Extracted, slide: str, path: Path) -> None:
    if picture := thumbnail(source, slide, draw_grid):
        write_bytes(path, picture)


def thumbnail(source: Extracted, slide: str, draw: Callable[..., bytes]) -> bytes | None:
    """Return the cached overview as a JPEG, on which `draw` has marked the tiles."""
    entry, geometry = source.entry(slide), source.geometry(slide)
    names = ["overview", "coords"] if geometry else ["overview"]
    if stored := source.namespace.arrays(entry, *names):
        return draw(stored["overview"].tobytes(), stored.get("coords", ()), geometry)
    return None


def refuse_foreign(path: Path) -> None:
    if path.exists() and _key_in(path) is None:
        raise SlideError("another tool's file is in the way", f"move {path} or change --out")


def is_own(path: Path) -> bool:
    return path.exists() and bool(_key_in(path))


def remove_outdated(source: Extracted, slide: str, path: Path) -> None:
    """Remove our own file for a slide that has since been replaced by one without features."""
    if slide not in source.failures and is_own(path):
        path.unlink()


def _key_in(path: Path) -> str | None:
    """Return the cache key in an exported file, or None if another tool wrote the file."""
    try:
        with open_hdf5(path) as file:
            key: str | None = file.attrs.get(KEY_ATTRIBUTE)
            return key
    except OSError:
        return "damaged"
