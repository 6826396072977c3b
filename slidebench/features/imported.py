"""This module reads precomputed features where they lie, in a folder or in one .npz file, and finds
the bags whose values cannot be features like the rest of the cohort's."""

import math
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import digest_of, key_of
from slidebench.cache.metadata import MetadataStore
from slidebench.errors import SlideError, UserError, abbreviate
from slidebench.features.bags import (
    MIN_EMBEDDING_WIDTH,
    ROWS_AT_ONCE,
    BagMetadata,
    BagValues,
    StoredBag,
)
from slidebench.features.formats import as_feature_matrix, is_from_extract, read_bag, tile_microns
from slidebench.filenames import FEATURE_SUFFIXES, walk
from slidebench.files import check_archive

_TOPIC = "bag-facts"
"""Earlier releases stored less metadata, under `bags`, so their files are read once more."""
_MIN_REPEATED_TILES = 16
_MIN_SCALE, _MAX_SCALE = 1e-12, 1e12
"""Beyond these scales, sums of squares do not fit float32."""
_EMBEDDING_FACTOR = 10
"""Slides' HIPT, CTransPath and TITAN features lie within a factor of two of their median."""
_MEASUREMENT_FACTOR = 10_000
_MAX_SPREADS = 10
"""This is about eight standard deviations of the log scale, as sums over tiles vary widely."""


class Imported(ABC):
    entries: list[str]
    """The label table's slide IDs are matched against these file names or archive IDs."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.entry_of: dict[str, str] = {}

    @abstractmethod
    def load(self, slide: str) -> StoredBag: ...

    def tile_microns(self, slide: str) -> float | None:
        """Return a tile's side in microns, or None if positions are in level-0 pixels."""
        return None

    def metadata(self, slide: str) -> BagMetadata:
        return _metadata_of(self.load(slide))


class FeatureFolder(Imported):
    def __init__(self, name: str, path: Path, metadata_store: MetadataStore) -> None:
        super().__init__(name, path)
        self._metadata_store = metadata_store
        files = {
            folder / name
            for folder, names in walk(path)
            for name in names
            if name.lower().endswith(FEATURE_SUFFIXES)
        }
        # CLAM writes each slide twice, and only its .h5 has the positions.
        twins = {
            f.parent.parent / "pt_files" / f"{f.stem}.pt" for f in files if f.match("h5_files/*")
        }
        self.entries = sorted(file.relative_to(path).as_posix() for file in files - twins)
        if not self.entries:
            raise UserError(f"The features folder {path} holds no .h5 or .pt file.")

    def load(self, slide: str) -> StoredBag:
        return read_bag(self.path / self.entry_of[slide])

    def tile_microns(self, slide: str) -> float | None:
        return tile_microns(self.path / self.entry_of[slide])

    def metadata(self, slide: str) -> BagMetadata:
        file = self.path / self.entry_of[slide]
        stored = self._metadata_store.about_files(
            _TOPIC, [file], lambda: asdict(_metadata_of(read_bag(file)))
        )
        return BagMetadata(**stored | {"values": BagValues(**stored["values"])})

    def refuse_two_tissue_rules(self, metadata: Mapping[str, BagMetadata]) -> None:
        """Refuse a folder in which `extract` has redone only some slides under a newer rule."""
        if not any(bag.tissue_rule for bag in metadata.values()):
            return
        earlier = [
            slide
            for slide, bag in metadata.items()
            if bag.has_coords
            and not bag.tissue_rule
            and is_from_extract(self.path / self.entry_of[slide])
        ]
        if earlier:
            raise UserError(
                f"In {self.path}, {len(earlier):,} slide(s) were extracted under an earlier tissue "
                f"rule than the others ({abbreviate(earlier, 3)}), and a model could learn the "
                "difference. Extract them again, which encodes only the tiles that they lack, and "
                "delete the files of any that `extract` now refuses."
            )


class FeatureArchive(Imported):
    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name, path)
        try:
            check_archive(path)
            with np.load(path, allow_pickle=False) as archive:
                if not {"slide_id", "embedding"} <= set(archive):
                    raise UserError(
                        f"{path} needs `slide_id` and `embedding`, not {abbreviate(archive)}."
                    )
                ids, self._embeddings = archive["slide_id"], archive["embedding"]
        except MemoryError as error:
            raise UserError(
                f"{path} declares more than fits in memory. Save an .h5 file for each slide."
            ) from error
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(
                f"Cannot read {path} ({error}). Save plain arrays with numpy.savez, "
                "the IDs as `numpy.array(ids, dtype=str)`."
            ) from error
        is_per_slide = self._embeddings.ndim in (2, 3)
        if ids.ndim != 1 or not is_per_slide or len(ids) != len(self._embeddings):
            raise UserError(
                f"{path}: `slide_id` must be [n] and `embedding` [n, d] or [n, tiles, d], "
                f"not {list(ids.shape)} and {list(self._embeddings.shape)}."
            )
        self.entries = [entry.strip() for entry in ids.astype(str).tolist()]
        if repeated := [entry for entry, count in Counter(self.entries).items() if count > 1]:
            raise UserError(f"{path} lists some slides more than once: {abbreviate(repeated)}.")
        self._row = {entry: row for row, entry in enumerate(self.entries)}

    def load(self, slide: str) -> StoredBag:
        return StoredBag(as_feature_matrix(self._embeddings[self._row[self.entry_of[slide]]]))


def open_features(name: str, path: Path, metadata_store: MetadataStore) -> Imported:
    if path.is_dir():
        return FeatureFolder(name, path, metadata_store)
    if path.is_file() and path.suffix.lower() == ".npz":
        return FeatureArchive(name, path)
    state = "is not a folder or an .npz file" if path.exists() else "does not exist"
    raise UserError(f"The features '{name}' are at {path}, which {state}.")


def implausible(bags: Mapping[str, BagValues], width: int) -> dict[str, SlideError]:
    """Return an error for each slide whose features are constant or out of scale. One such bag is
    enough to spoil the standardisation of all the others."""
    varied = [bag for bag in bags.values() if not bag.is_constant]
    is_counts = 2 * sum(bag.is_counts for bag in varied) > len(varied)
    is_embedding = width >= MIN_EMBEDDING_WIDTH and not is_counts
    tiles_differ = 2 * sum(bag.repeats_one_tile for bag in varied) <= len(varied)
    faults = {}
    for slide, bag in bags.items():
        if is_embedding and bag.is_constant:
            faults[slide] = SlideError("features are constant", "all its values are the same")
        elif is_embedding and tiles_differ and bag.repeats_one_tile:
            faults[slide] = SlideError("features are constant", "all its tiles are the same")
        elif bag.scale > _MAX_SCALE or (is_embedding and bag.scale < _MIN_SCALE):
            size = f"above {_MAX_SCALE:g}" if bag.scale > _MAX_SCALE else f"below {_MIN_SCALE:g}"
            faults[slide] = SlideError("features are out of scale", f"their size is {size}")
    scales = {slide: bag.scale for slide, bag in bags.items() if bag.scale and slide not in faults}
    return (faults | _out_of_scale(scales, is_embedding)) if scales else faults


def summarise(features: NDArray[np.floating]) -> BagValues:
    squares = 0.0
    with np.errstate(over="ignore", under="ignore"):
        for start in range(0, len(features), ROWS_AT_ONCE):
            rows = features[start : start + ROWS_AT_ONCE].astype(np.float32, copy=False)
            squares += float(np.vdot(rows, rows))
    first = features[0]
    is_one_tile = bool((features[-1] == first).all() and (features == first).all())
    return BagValues(
        scale=min(math.sqrt(squares / features.size), 2 * _MAX_SCALE),
        is_constant=is_one_tile and bool((first == first[0]).all()),
        repeats_one_tile=is_one_tile and len(features) >= _MIN_REPEATED_TILES,
        is_counts=bool(2 * np.count_nonzero(first) <= len(first) and not (first % 1).any()),
    )


def _metadata_of(bag: StoredBag) -> BagMetadata:
    coords = None if bag.coords is None else digest_of(bag.coords.tobytes())
    layout = [bag.features.shape, bag.features.dtype.str, coords, bag.tile_size]
    tiles, width = bag.features.shape
    key = key_of(digest_of(np.ascontiguousarray(bag.features).data), layout)
    has_coords, values = bag.tile_size is not None, summarise(bag.features)
    return BagMetadata(key, tiles, width, has_coords, values=values, tissue_rule=bag.tissue_rule)


def _out_of_scale(scales: Mapping[str, float], is_embedding: bool) -> dict[str, SlideError]:
    usual = median_low(scales.values())
    logs = {slide: math.log(scale / usual) for slide, scale in scales.items()}
    factor = _EMBEDDING_FACTOR if is_embedding else _MEASUREMENT_FACTOR
    # The range of the densest third stays small even if half of the cohort has another scale.
    ordered = np.sort(list(logs.values()))
    third = len(ordered) // 3
    spread = (ordered[third:] - ordered[: len(ordered) - third]).min()
    limit = max(math.log(factor), _MAX_SPREADS * spread)
    return {
        slide: SlideError(
            "features are out of scale", f"their size is {math.exp(log):.2g} times the usual"
        )
        for slide, log in logs.items()
        if log > limit or (is_embedding and log < -limit)
    }
