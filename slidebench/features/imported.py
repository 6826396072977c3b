"""Precomputed features, read where they lie: a folder of files, or one .npz."""

import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np

from slidebench.cache.keys import digest_of, key_of
from slidebench.cache.metadata import MetadataStore
from slidebench.errors import UserError, abbreviate
from slidebench.features.bags import BagMetadata, BagValues, StoredBag, summarise
from slidebench.features.formats import checked, is_from_extract, read_bag, tile_microns
from slidebench.filenames import FEATURE_SUFFIXES, walk
from slidebench.files import check_archive

_TOPIC = "bag-facts"
"""Earlier releases noted less, as `bags`. Their files are read once more."""


class Imported(ABC):
    entries: list[str]
    """What the table's slide IDs are matched against."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self.entry_of: dict[str, str] = {}

    @abstractmethod
    def load(self, slide: str) -> StoredBag: ...

    def tile_microns(self, slide: str) -> float | None:
        """None where positions are level-0 pixels."""
        return None

    def metadata(self, slide: str) -> BagMetadata:
        return _metadata_of(self.load(slide))


def _metadata_of(bag: StoredBag) -> BagMetadata:
    coords = None if bag.coords is None else digest_of(bag.coords.tobytes())
    layout = [bag.features.shape, bag.features.dtype.str, coords, bag.tile_size]
    tiles, width = bag.features.shape
    key = key_of(digest_of(np.ascontiguousarray(bag.features).data), layout)
    has_coords, values = bag.tile_size is not None, summarise(bag.features)
    return BagMetadata(key, tiles, width, has_coords, values=values, tissue_rule=bag.tissue_rule)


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
        noted = self._metadata_store.about_files(
            _TOPIC, [file], lambda: asdict(_metadata_of(read_bag(file)))
        )
        return BagMetadata(**noted | {"values": BagValues(**noted["values"])})

    def refuse_two_tissue_rules(self, metadata: Mapping[str, BagMetadata]) -> None:
        """`extract` leaves both in a folder if it is given only some of the slides again."""
        if not any(known.tissue_rule for known in metadata.values()):
            return
        unstated = (
            s for s, known in metadata.items() if known.has_coords and not known.tissue_rule
        )
        if earlier := [s for s in unstated if is_from_extract(self.path / self.entry_of[s])]:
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
        if (
            ids.ndim != 1
            or self._embeddings.ndim not in (2, 3)
            or len(ids) != len(self._embeddings)
        ):
            raise UserError(
                f"{path}: `slide_id` must be [n] and `embedding` [n, d] or [n, tiles, d], "
                f"not {list(ids.shape)} and {list(self._embeddings.shape)}."
            )
        self.entries = [entry.strip() for entry in ids.astype(str).tolist()]
        if repeated := [entry for entry, count in Counter(self.entries).items() if count > 1]:
            raise UserError(f"{path} lists some slides more than once: {abbreviate(repeated)}.")
        self._row = {entry: row for row, entry in enumerate(self.entries)}

    def load(self, slide: str) -> StoredBag:
        return StoredBag(checked(self._embeddings[self._row[self.entry_of[slide]]]))


def open_features(name: str, path: Path, metadata_store: MetadataStore) -> Imported:
    if path.is_dir():
        return FeatureFolder(name, path, metadata_store)
    if path.is_file() and path.suffix.lower() == ".npz":
        return FeatureArchive(name, path)
    state = "is not a folder or an .npz file" if path.exists() else "does not exist"
    raise UserError(f"The features '{name}' are at {path}, which {state}.")
