"""Keys come from reading source, which can miss a file. Nothing is cached if such a file ran."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from slidebench.errors import UserError, abbreviate
from slidebench.plugin.code import source_of
from slidebench.plugin.dependencies import (
    DECLARATION,
    Module,
    is_library_file,
    loaded_by,
    watch,
)
from slidebench.plugin.local import all_helpers, keyed_code
from slidebench.plugin.specs import CodeSpec


@dataclass
class _Covered:
    counted: set[Path]
    known: set[Path]
    unfound: set[str]
    optional: set[Path]


_COVERED: dict[str, _Covered] = {}
"""What each spec's first key in this run covers. A later key may cover more, because running the
code changes Python's path, but results may still be stored under the first."""
_NAMED_BY_OPTIONS: dict[Path, set[Path]] = {}
"""For a plugin's file, those that it loads with some options and not with others."""


def forget_keys() -> None:
    """A new run takes new keys."""
    _COVERED.clear()


def refuse_untracked(*specs: CodeSpec) -> None:
    """Call it after a plugin's code has run, and before what it gave is cached."""
    for spec in specs:
        if (covered := _covered(spec)) and (missed := _ran(covered) - covered.known):
            raise UserError(_advice(spec, sorted(missed)))


def _covered(spec: CodeSpec) -> _Covered | None:
    if not (code := keyed_code(spec)):
        return None
    if (name := repr([code, spec.options])) not in _COVERED:
        try:
            helpers, plain = all_helpers(code, spec.options), all_helpers(code, {})
        except UserError:  # Code that has no file gets no key either.
            return None
        if helpers.counted:
            watch()
        known = helpers.files
        optional = _NAMED_BY_OPTIONS.setdefault(source_of(spec.build), set())
        optional |= known - plain.files
        counted = {module.file for module in helpers.counted if module.file}
        _COVERED[name] = _Covered(counted, known, helpers.unfound, optional)
    return _COVERED.get(name)


def _ran(covered: _Covered) -> set[Path]:
    ran = loaded_by(covered.counted, covered.known | covered.optional)
    # Python does not run a module again that other code has imported in the meantime.
    for name in list(covered.unfound):
        if file := getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None):
            if Path(file).is_file() and not is_library_file(Path(file)):
                ran.add(Path(file).resolve())
            else:
                covered.unfound.discard(name)
    return ran


def _advice(spec: CodeSpec, missed: list[Path]) -> str:
    plugin = source_of(spec.build).resolve()
    paths = [_as_written(_package_of(file, plugin), plugin.parent) for file in missed]
    declared = Module.at(plugin.stem, plugin).imports.declared
    line = json.dumps(list(dict.fromkeys([*declared, *paths])), ensure_ascii=False)
    return (
        f"{spec.name} runs {abbreviate(missed, 3)}, where an edit would go unnoticed and old "
        f"results would be served. Put this line in {plugin}, outside any function:\n"
        f"{DECLARATION} = {line}"
    )


def _package_of(place: Path, plugin: Path) -> Path:
    """A package may load more of its files later, so it is listed whole."""
    while (place.parent / "__init__.py").is_file() and not plugin.is_relative_to(place.parent):
        place = place.parent
    return place


def _as_written(place: Path, folder: Path) -> str:
    """Words a path so that the line still holds when the project moves."""
    home = Path.home().resolve()
    if place.is_relative_to(folder) or not home.is_relative_to(os.path.commonpath([place, folder])):
        return os.path.relpath(place, folder)
    return f"~/{place.relative_to(home)}" if place.is_relative_to(home) else str(place)
