"""A task that is a dict, with DataFrames for tables, is saved in the cache as ordinary files. It is
then read as any other task is, and a later command can open its result again."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from slidebench.cache.keys import digest_of
from slidebench.cache.store import Cache
from slidebench.errors import UserError
from slidebench.files import as_path, write_bytes
from slidebench.specs.yaml_file import MAX_DEPTH, YamlFile, read_yaml

TaskLike = Path | str | Mapping[str, Any]

_FOLDER = "from-python"
_TASK_FILE = "task.yaml"


def task_reference(task: object, cache: Cache) -> Path | str:
    """Returns what --task would be given for this task."""
    if isinstance(task, str):
        return task
    if is_frame(task):
        raise UserError(
            "A DataFrame is only a task's table. Give a dict with the keys of a task file, as in "
            "{'table': frame, 'columns': {...}, 'features': {...}, 'targets': [...]}."
        )
    if not isinstance(task, Mapping):
        return as_path(task, "A task", "a name, a file or a dict")
    text = yaml.safe_dump(_plain(task, ("task",), cache), sort_keys=False, allow_unicode=True)
    return _saved(text.encode(), _TASK_FILE, cache)


def read_saved_task(file: Path) -> YamlFile | None:
    """Returns a task that was a dict, or None for any other file. Its user knows no lines."""
    if file.name != _TASK_FILE or file.parent.parent.name != _FOLDER:
        return None
    return replace(read_yaml(file), path=Path("The task's dict"), lines={})


def is_frame(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def frame_as_csv(frame: Any) -> bytes:
    if frame.empty:
        raise UserError("The DataFrame has no rows or no columns.")
    if frame.columns.nlevels > 1:
        raise UserError("The DataFrame has several levels of columns. Give each column one name.")
    # An index is a column too, unless it only numbers the rows or repeats a column.
    names = [name for name in frame.index.names if name is not None]
    has_ids = names or frame.index.dtype.kind not in "iu"
    if has_ids and not set(names or ["index"]) & set(frame.columns):
        frame = frame.reset_index()
    # One missing value turns a column's whole numbers into floats, and the ID 7 into 7.0.
    return str(frame.convert_dtypes().to_csv(index=False, lineterminator="\n")).encode()


def _plain(value: Any, keys: tuple[object, ...], cache: Cache) -> Any:
    """Returns the value as YAML can hold it, with a file in the place of each DataFrame."""
    if len(keys) > MAX_DEPTH:
        raise UserError(f"The task's dict is nested more than {MAX_DEPTH} deep.")
    if is_frame(value):
        return str(_saved(frame_as_csv(value), "table.csv", cache))
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item, (*keys, key), cache) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, (*keys, place), cache) for place, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None:
        return None
    if isinstance(value, str | int | float):
        return str(value)
    place = "task" + "".join(f"[{key!r}]" for key in keys[1:])
    raise UserError(
        f"{place} is a {type(value).__name__}. A task holds texts, numbers, paths, lists, dicts "
        "and DataFrames."
    )


def _saved(content: bytes, name: str, cache: Cache) -> Path:
    file = (cache.folder / _FOLDER / digest_of(content) / name).absolute()
    if not file.is_file() or file.read_bytes() != content:
        write_bytes(file, content)
    return file
