"""This module remembers small values that are slow to find again, such as a large file's digest."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from threading import RLock
from typing import Any

from slidebench.cache.keys import files_digest, key_of
from slidebench.files import write_json

_SAVE_EVERY_S = 30


def state_of(paths: Sequence[Path]) -> str:
    stats = [(path.name, path.stat()) for path in paths]
    # The change time catches a copy that kept the old size and modification time.
    return key_of([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])


class MetadataStore:
    """This is a key-value store in JSON files. Two writers can lose a value, never corrupt one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._shards: dict[str, dict[str, Any]] = {}
        self._unsaved: dict[str, dict[str, Any]] = {}
        self._saved_at = time.monotonic()
        self._lock = RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets what has been saved."""
        return MetadataStore, (self.folder,)

    def get(self, topic: str, subject: Any) -> Any:
        key = key_of(subject)
        with self._lock:
            return self._shard(f"{topic}-{key[0]}").get(key)

    def put(self, topic: str, subject: Any, value: Any) -> None:
        key = key_of(subject)
        name = f"{topic}-{key[0]}"
        with self._lock:
            if self._shard(name).get(key) != value:
                self._shard(name)[key] = value
                self._unsaved.setdefault(name, {})[key] = value
            if time.monotonic() - self._saved_at > _SAVE_EVERY_S:
                self.save()

    def about_files(self, topic: str, paths: Sequence[Path], find: Callable[[], Any]) -> Any:
        """Returns what `find` does. Unless None, it is kept until a file changes or moves."""
        state = state_of(paths)
        if (entry := self.get(topic, _absolute(paths[0]))) and entry["state"] == state:
            return entry["value"]
        if (value := find()) is not None:
            self.put_about(topic, paths, state, value)
        return value

    def put_about(self, topic: str, paths: Sequence[Path], state: str, value: Any) -> None:
        """Stores a value about the files, whose `state` was taken before they were read."""
        self.put(topic, _absolute(paths[0]), {"state": state, "value": value})

    def digest(self, paths: Sequence[Path]) -> str:
        return str(self.about_files("digests", paths, lambda: files_digest(paths)))

    def known_digest(self, paths: Sequence[Path]) -> str | None:
        known: str | None = self.about_files("digests", paths, lambda: None)
        return known

    def save(self) -> None:
        # A read-only cache still serves what it holds.
        with self._lock, suppress(OSError):
            self._saved_at = time.monotonic()
            while self._unsaved:
                name, entries = next(iter(self._unsaved.items()))
                write_json(self.folder / f"{name}.json", self._read(name) | entries)
                del self._unsaved[name]

    def _shard(self, name: str) -> dict[str, Any]:
        if name not in self._shards:
            self._shards[name] = self._read(name)
        return self._shards[name]

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / f"{name}.json").read_bytes()))
        except (OSError, ValueError):
            return {}


def _absolute(path: Path) -> str:
    """Returns `str(path.absolute())` without parsing the path again for each slide."""
    return str(path) if path.is_absolute() else os.path.join(os.getcwd(), path)  # noqa: PTH109, PTH118
