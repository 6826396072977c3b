"""The cache folder: shelves of HDF5 entries, each named by what it was computed from."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any, Self

from platformdirs import user_cache_path

from slidebench.cache.notes import Notes
from slidebench.files import hdf5_text, new_hdf5, open_hdf5, write_json

LAYOUT = "v1"
LABEL_FILE = "label.json"
_LABELLING = Lock()
_DAMAGED = (OSError, KeyError, TypeError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Shelf:
    """All that one model, or one protocol, has computed. A damaged entry counts as absent."""

    folder: Path
    label: str

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.h5"

    def entries(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.h5"))

    def facts(self, key: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads(hdf5_text(self.path(key), "facts")))
        except _DAMAGED:
            return None

    def arrays(self, key: str, *names: str) -> dict[str, Any] | None:
        """The named arrays, or all of them."""
        try:
            with open_hdf5(self.path(key)) as file:
                return {name: file[name][()] for name in names or file}
        except _DAMAGED:
            return None

    def put(self, key: str, arrays: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
        with _LABELLING:
            if not (self.folder / LABEL_FILE).exists():
                write_json(self.folder / LABEL_FILE, self.label)
        with new_hdf5(self.path(key)) as file:
            file.attrs["facts"] = json.dumps(facts)
            for name, values in arrays.items():
                file[name] = values


class Cache:
    def __init__(self, root: Path | str | None = None) -> None:
        chosen = root or os.environ.get("SLIDEBENCH_CACHE") or user_cache_path("slidebench")
        self.root = Path(chosen).expanduser()
        self.folder = self.root / LAYOUT
        self.notes = Notes(self.folder / "notes")
        self.runs = self.folder / "runs"
        """A folder for each run that has a cluster, while it lasts."""

    def shelf(self, kind: str, key: str, label: str) -> Shelf:
        folder = self.folder / kind / key
        with suppress(OSError):
            os.utime(folder / LABEL_FILE)  # `prune` reads this as the time of last use.
        return Shelf(folder, label)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.notes.save()
