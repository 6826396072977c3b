"""The cache folder holds namespaces of HDF5 entries, each named by what it was computed from."""

import json
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any, Self

from platformdirs import user_cache_path

from slidebench.cache.metadata import MetadataStore
from slidebench.files import PARTIAL, hdf5_text, new_hdf5, open_hdf5, remove_abandoned, write_json

_LAYOUT = "v1"
_LABEL_FILE = "label.json"
_LABELLING = Lock()
_DAMAGED = (OSError, KeyError, TypeError, ValueError, RuntimeError)
_DAY_S = 86_400
_SNAPSHOT_ABANDONED_AFTER_S = 90 * _DAY_S
_RUN_ABANDONED_AFTER_S = 30 * _DAY_S
"""A run may wait long in a queue."""


@dataclass(frozen=True)
class Namespace:
    """A namespace holds all that one model or protocol computed. A damaged entry is absent."""

    folder: Path
    label: str

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.h5"

    def entries(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.h5"))

    def metadata(self, key: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads(hdf5_text(self.path(key), "facts")))
        except _DAMAGED:
            return None

    def arrays(self, key: str, *names: str) -> dict[str, Any] | None:
        """Returns the named arrays, or all of them."""
        try:
            with open_hdf5(self.path(key)) as file:
                return {name: file[name][()] for name in names or file}
        except _DAMAGED:
            return None

    def put(self, key: str, arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
        with _LABELLING:
            if not (self.folder / _LABEL_FILE).exists():
                write_json(self.folder / _LABEL_FILE, self.label)
        with new_hdf5(self.path(key)) as file:
            file.attrs["facts"] = json.dumps(metadata)
            for name, values in arrays.items():
                file[name] = values


class Cache:
    def __init__(self, root: Path | str | None = None) -> None:
        chosen = root or os.environ.get("SLIDEBENCH_CACHE") or user_cache_path("slidebench")
        self.root = Path(chosen).expanduser()
        self.folder = self.root / _LAYOUT
        self.metadata = MetadataStore(self.folder / "notes")
        self.runs = self.folder / "runs"
        """Each run that has a cluster keeps a folder here while it lasts."""

    def namespace(self, kind: str, key: str, label: str) -> Namespace:
        folder = self.folder / kind / key
        with suppress(OSError):
            os.utime(folder / _LABEL_FILE)  # `prune` reads this as the time of last use.
        return Namespace(folder, label)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.metadata.save()


@dataclass(frozen=True)
class NamespaceUsage:
    folder: Path
    label: str
    entries: int
    size: int
    idle_days: float

    @property
    def kind(self) -> str:
        return self.folder.parent.name


def usage(cache: Cache) -> list[NamespaceUsage]:
    uses = []
    for label in cache.folder.glob(f"*/*/{_LABEL_FILE}"):
        sizes = [entry.stat().st_size for entry in label.parent.glob("*.h5")]
        idle_days = (time.time() - label.stat().st_mtime) / _DAY_S
        try:
            name = str(json.loads(label.read_bytes()))
        except ValueError:
            name = "(unnamed)"
        uses.append(NamespaceUsage(label.parent, name, len(sizes), sum(sizes), idle_days))
    return sorted(uses, key=lambda use: (use.kind, use.label))


def prune(cache: Cache, namespaces: Sequence[NamespaceUsage]) -> int:
    """Removes the namespaces and what killed runs left half written. Returns the bytes freed."""
    freed = sum(namespace.size for namespace in namespaces)
    for namespace in namespaces:
        shutil.rmtree(namespace.folder)
    freed += remove_abandoned(cache.folder.rglob(f".*{PARTIAL}"))
    freed += remove_abandoned(cache.folder.glob("training/*.pt"), _SNAPSHOT_ABANDONED_AFTER_S)
    return freed + remove_abandoned(cache.runs.glob("*"), _RUN_ABANDONED_AFTER_S)
