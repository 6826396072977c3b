"""The files of the user's own code that a plugin's code may run. Libraries are left out."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import all_suffixes
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from pathlib import Path

from slidebench.registry.hooks import GROUP
from slidebench.registry.imports import Imports, imports_in

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_FRAMEWORKS = {
    "slidebench",
    "slidebench_plugins",
    "slidebench_tasks",
    "numpy",
    "torch",
    "torchvision",
}
_ALWAYS_LIBRARIES = sys.stdlib_module_names | _FRAMEWORKS
STANDARD = f"{Path(os.__file__).parent}{os.sep}"
"""The standard library's folder."""


@dataclass(frozen=True)
class Module:
    name: str
    file: Path | None
    """None for a package without an `__init__.py`."""
    folders: tuple[Path, ...] = ()
    """Where a package's modules lie."""

    @classmethod
    def at(cls, name: str, file: Path) -> "Module":
        return cls(name, file.resolve(), (file.parent,) if file.stem == "__init__" else ())

    @property
    def is_library(self) -> bool:
        place = self.folders[0] if self.folders else self.file
        depth = self.name.count(".")
        if place is None or depth >= len(place.parents):
            return False
        top, folder = self.name.partition(".")[0], place.parents[depth]
        if top in _ALWAYS_LIBRARIES:
            return True
        return folder.name in _LIBRARY_FOLDERS and top not in _own_installs(folder)

    @property
    def imports(self) -> Imports:
        if self.file and self.file.suffix == ".py":
            return imports_in(self.file.read_bytes())
        return Imports()


@dataclass(frozen=True)
class Helpers:
    counted: set[Module]
    passed_over: set[Module]
    """They run too, but have no bearing on the code."""
    unfound: set[str]
    """Imported names that are a library's, or were nowhere to be found."""


def helpers_of(
    roots: Sequence[Module], folders: Sequence[Path], options: Mapping[str, object]
) -> Helpers:
    """`roots` and all that they import, anywhere in their files. `folders` are searched before
    Python's path, and `options` may name modules for code that imports by name."""
    finder = _Finder(list(folders), [text for text in options.values() if isinstance(text, str)])
    # Python also runs the packages around a module. They often gather a plugin's other models,
    # whose edits should not cost this one its features.
    run = finder.reach(roots, with_packages=True)
    used = finder.reach(roots, with_packages=False)
    counted = used | {module for module in run - used if module.imports.has_effects}
    return Helpers(counted, run - counted, finder.unfound - {module.name for module in run})


def is_library_file(file: Path) -> bool:
    """Also the code that PyTorch Hub and Transformers have downloaded."""
    for place in (file, *file.parents):
        if place.parent.name in _LIBRARY_FOLDERS:
            top = place.name.partition(".")[0]
            return top in _ALWAYS_LIBRARIES or top not in _own_installs(place.parent)
    packages = (sys.modules.get(name) for name in _FRAMEWORKS)
    homes = [STANDARD, *(home for package in packages for home in getattr(package, "__path__", ()))]
    if hub := getattr(sys.modules.get("torch.hub"), "get_dir", None):
        homes.append(Path(hub()).absolute())
    return "transformers_modules" in file.parts or any(map(file.is_relative_to, homes))


def places_named(file: Path, texts: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The folders and the Python files that these strings in `file` may stand for."""
    starts = (file.parent, file.parent.parent, Path.cwd())
    places = [start / text for text in ["", *texts] for start in starts]
    folders = list(dict.fromkeys(place.resolve() for place in places if _is(Path.is_dir, place)))
    if b"hub.load" in file.read_bytes():
        places += [folder / "hubconf.py" for folder in folders]
    return folders, [
        place for place in places if place.suffix == ".py" and _is(Path.is_file, place)
    ]


@cache
def _own_installs(folder: Path) -> set[str]:
    own = filter(_is_own, distributions(path=[str(folder)]))
    lines = (line for package in own for line in (package.read_text("RECORD") or "").splitlines())
    return {re.split(r"[/.,]", line)[0] for line in lines}


def _is_own(package: Distribution) -> bool:
    """A plugin, or what was installed from a folder or a repository."""
    if package.entry_points.select(group=GROUP):
        return True
    if "conda" in (package.read_text("INSTALLER") or ""):  # It keeps its build folder's address.
        return False
    return bool(re.search('"(dir|vcs)_info"', package.read_text("direct_url.json") or ""))


@dataclass
class _Finder:
    folders: list[Path]
    options: list[str]
    unfound: set[str] = field(default_factory=set)
    _known: dict[tuple[str, int], list[list[Module]]] = field(default_factory=dict)

    def reach(self, roots: Sequence[Module], with_packages: bool) -> set[Module]:
        found, waiting = set(roots), list(roots)
        while waiting:
            module = waiting.pop(0)
            chains = self._chains(module.name) if with_packages else ()
            around = [package for chain in chains for package in chain[:-1]]
            for other in (*self._imported_by(module), *around):
                if other not in found:
                    found.add(other)
                    waiting.append(other)
        return found

    def _imported_by(self, module: Module) -> Iterator[Module]:
        imports = module.imports
        if module.file:
            for path in imports.declared:
                yield from self._declared(module.file.parent, path)
        texts = [*imports.texts, *self.options] if imports.texts else []
        if module.file and texts:
            folders, files = places_named(module.file, texts)
            self.folders += [folder for folder in folders if folder not in self.folders]
            yield from (Module.at(file.stem, file) for file in files)
        package = module.name if module.folders else module.name.rpartition(".")[0]
        names = [text.partition(":")[0] for text in texts if re.fullmatch(r"[\w.:]+", text)]
        for name in (*imports.modules, *names):
            with suppress(ImportError):  # A relative import outside a package.
                chains = self._chains(absolute := resolve_name(name, package))
                is_import = imports.imports_by_name or name in imports.modules
                if is_import and not chains:
                    self.unfound.update(accumulate(absolute.split("."), "{}.{}".format))
                for *_, found in chains:
                    yield found
                    if name in names and found.name != name:  # The rest is known at run time.
                        yield from _inside(found)

    def _declared(self, folder: Path, path: str) -> Iterator[Module]:
        """A file, or all Python files in a folder. Their imports are looked up beside it."""
        place = (folder / os.path.expanduser(path)).resolve()  # noqa: PTH111
        if place.parent not in self.folders:
            self.folders.append(place.parent)
        for file in sorted(place.rglob("*.py")) if _is(Path.is_dir, place) else [place]:
            parts = file.relative_to(place.parent).with_suffix("").parts
            if _is(Path.is_file, file):
                yield Module.at(".".join(parts).removesuffix(".__init__"), file)

    def _chains(self, name: str) -> list[list[Module]]:
        if (asked := (name, len(self.folders))) not in self._known:
            self._known[asked] = list(self._look_up(name))
        return self._known[asked]

    def _look_up(self, name: str) -> Iterator[list[Module]]:
        """The packages of a dotted name and then its module, as far as they exist. Where several
        folders have the name, only running the code would tell which one counts."""
        top, *rest = name.split(".")
        for first in self._tops(top):
            chain = [first]
            for part in rest:
                if (inner := _find(f"{chain[-1].name}.{part}", chain[-1].folders)) is None:
                    break
                chain.append(inner)
            yield chain

    def _tops(self, name: str) -> list[Module]:
        if name in _ALWAYS_LIBRARIES or not name.isidentifier():
            return []
        found = [module for folder in self.folders if (module := _find(name, [folder]))]
        # A bare folder hides no installed package.
        if not any(module.file for module in found) and (installed := _on_path(name)):
            found.append(installed)
        return [module for module in found if not module.is_library]


def _on_path(name: str) -> Module | None:
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec and spec.origin and _is(Path.is_file, Path(spec.origin)):
        folders = tuple(map(Path, spec.submodule_search_locations or ()))
        return Module(name, Path(spec.origin).resolve(), folders)
    if spec and spec.submodule_search_locations:
        return Module(name, None, tuple(map(Path, spec.submodule_search_locations)))
    return None


def _find(name: str, folders: Sequence[Path]) -> Module | None:
    part = name.rpartition(".")[2]
    if not part.isidentifier():
        return None
    for folder in folders:
        for file in (f"{part}/__init__.py", *(part + suffix for suffix in all_suffixes())):
            if _is(Path.is_file, folder / file):
                return Module.at(name, folder / file)
    bare = tuple(folder / part for folder in folders if _is(Path.is_dir, folder / part))
    return Module(name, None, bare) if bare else None


def _inside(package: Module) -> Iterator[Module]:
    for folder in package.folders:
        for file in sorted([*folder.glob("*.py"), *folder.glob("*/__init__.py")]):
            part = file.parent.name if file.parent != folder else file.stem
            if part != "__init__":
                yield Module.at(f"{package.name}.{part}", file)


def _is(test: Callable[[Path], bool], path: Path) -> bool:
    """A string from the code may be too long for a path, or name a place that is closed to us."""
    try:
        return test(path)
    except OSError:
        return False
