"""Which of the user's own files Python really runs, and on whose behalf."""

import os
import sys
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import RLock
from types import FrameType
from typing import Any

from slidebench.registry.helpers import STANDARD, is_library_file

_GENERATE_CODE = ("torch", "triton", "numba")
_LOAD_USERS_CODE = ("torch.hub", "torch.serialization")

_UNSORTED: deque[tuple[str, int | None, list[str]]] = deque()
"""A file, its time of change if it was run and not just read, and its callers, innermost first."""
_LOADED: set[tuple[tuple[Path, ...], Path]] = set()
_CHANGED_AT: dict[Path, int] = {}
_SORTING = RLock()


@cache
def watch() -> None:
    """An audit hook stays for good, so it is added only once the user's code is in play."""
    sys.addaudithook(_notice)


def loaded_by(files: set[Path], known: set[Path]) -> set[Path]:
    """The user's files that `files` have loaded so far, directly or not, short of `known` ones."""
    with _SORTING:
        while _UNSORTED:
            _sort(*_UNSORTED.popleft())
        unknown = [(callers[-1], file) for callers, file in _LOADED if file not in known]
    found: set[Path] = set()
    while files := {file for caller, file in unknown if caller in files} - found:
        found |= files
    return found


def _notice(event: str, arguments: tuple[Any, ...]) -> None:
    """Python calls this very often, and in the middle of imports, so it only takes a note."""
    if event == "exec":
        file = getattr(arguments[0], "co_filename", None)
    elif event == "import":  # Only a compiled module comes with its file.
        file = arguments[1]
    elif event == "open" and str(arguments[0]).endswith(".py") and arguments[1] == "r":
        file = str(arguments[0])  # As in `exec(open(file).read())`.
    else:
        return
    if file and not file.startswith("<"):
        with suppress(OSError, ValueError):
            is_run = event != "open"
            changed_at = Path(file).stat().st_mtime_ns if is_run else None
            callers = _callers(sys._getframe(1), is_run)
            _UNSORTED.append((_absolute(file), changed_at, callers))


def _callers(frame: FrameType | None, is_run: bool) -> list[str]:
    """Out to slidebench's call of a plugin, or to the top level of a module, which runs only once
    however many plugins import it."""
    callers: list[str] = []
    while frame:
        name, code = str(frame.f_globals.get("__name__")), frame.f_code
        top, frame = name.partition(".")[0], frame.f_back
        is_top_level = code.co_name == "<module>"
        if top == "slidebench" or (is_top_level and name == "__main__"):
            break
        if code.co_filename.startswith("<") or top == "pathlib":
            continue
        is_standard = top in sys.stdlib_module_names and code.co_filename.startswith(STANDARD)
        if not callers:
            # Tracebacks and compilers read source files, and compilers write and run their own.
            if not is_run and (is_standard or top in _GENERATE_CODE):
                break
            if top in _GENERATE_CODE and name not in _LOAD_USERS_CODE:
                break
        if not is_standard:
            callers.append(_absolute(code.co_filename))
        if is_top_level:
            break
    return callers


def _sort(name: str, changed_at: int | None, callers: list[str]) -> None:
    if (file := _own(name)) is None:
        return
    if changed_at is not None and _CHANGED_AT.get(file) != changed_at:
        # The file was edited, as in a notebook, and may no longer load what it did.
        _CHANGED_AT[file] = changed_at
        _LOADED.difference_update([each for each in _LOADED if file in each[0]])
    if own := tuple(filter(None, map(_own, callers))):
        _LOADED.add((own, file))


@cache
def _own(name: str) -> Path | None:
    return None if is_library_file(Path(name)) else Path(name).resolve()


def _absolute(file: str) -> str:
    return os.path.abspath(file)  # noqa: PTH100
