"""A plugin's results are keyed by the user's own files that its code may run.

Those files are found by reading imports, without running anything. Libraries are left out. An audit
hook also records which files Python really runs, and on whose behalf, so that a miss is noticed.
"""

# A string from the code may be too long for a path, or name a closed place, where pathlib raises.
# ruff: noqa: PTH100, PTH111, PTH112, PTH113
import ast
import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.machinery import all_suffixes
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from os.path import abspath, expanduser, isdir, isfile
from pathlib import Path
from threading import RLock
from types import FrameType
from typing import Any

from slidebench.plugin.hooks import GROUP

_LOADS_BY_TEXT = re.compile(
    rb"import_module|__import__|sys\.path|addsitedir|spec_from_file_location|run_path|hub\.load"
)
DECLARATION = "SLIDEBENCH_HELPERS"
_NEVER_RUNS = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")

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
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}{os.sep}"

_GENERATE_CODE = ("torch", "triton", "numba")
_LOAD_USERS_CODE = ("torch.hub", "torch.serialization")

_UNSORTED: deque[tuple[str, int | None, list[str]]] = deque()
"""A file, its time of change if it was run and not just read, and its callers, innermost first."""
_LOADED: set[tuple[tuple[Path, ...], Path]] = set()
_CHANGED_AT: dict[Path, int] = {}
_SORTING = RLock()


@dataclass(frozen=True)
class Imports:
    modules: tuple[str, ...] = ()
    """Dotted names, with leading dots if relative. The last part may be an attribute."""
    texts: tuple[str, ...] = ()
    """In a file that loads code by name or path, the strings that may be those."""
    has_effects: bool = False
    """Importing it changes something outside it, as entering a model in a registry does."""
    imports_by_name: bool = False
    declared: tuple[str, ...] = ()
    """The paths that it lists as its helpers."""


@lru_cache(maxsize=4096)
def imports_in(source: bytes) -> Imports:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Importing it will say what is wrong.
        return Imports()
    nodes = list(_nodes(tree))
    modules = [name for node in nodes for name in _modules(node)]
    texts = (
        [text for node in nodes for text in _texts(node)] if _LOADS_BY_TEXT.search(source) else []
    )
    return Imports(
        tuple(modules),
        tuple(dict.fromkeys(texts)),
        _has_effects(tree),
        imports_by_name=b"import_module" in source or b"__import__" in source,
        declared=tuple(path for node in tree.body for path in _declared(node)),
    )


def _declared(node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == DECLARATION:
        for path in getattr(node.value, "elts", [node.value]):
            if isinstance(path, ast.Constant) and isinstance(path.value, str):
                yield path.value


def _nodes(tree: ast.AST) -> Iterator[ast.AST]:
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        waiting += _children(node)


def _children(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_RUNS:
        return list(node.orelse)
    return list(ast.iter_child_nodes(node))


def _modules(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        for alias in node.names:
            yield alias.name
            if not alias.asname:  # `import a.b` also gives all that `a` has.
                yield alias.name.partition(".")[0]
    elif isinstance(node, ast.ImportFrom):
        start = "." * node.level + (f"{node.module}." if node.module else "")
        yield from (start + alias.name for alias in node.names)


def _texts(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.Call | ast.BinOp):  # A path may be joined from several strings.
        parts = [n for n in ast.walk(node) if isinstance(n, ast.Constant)]
        parts.sort(key=lambda part: (part.lineno, part.col_offset))
        yield "/".join(part.value for part in parts if isinstance(part.value, str))


def _has_effects(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return any("regist" in ast.unparse(decorator).lower() for decorator in node.decorator_list)
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Call)
    if isinstance(node, ast.Assign):
        return any(isinstance(target, ast.Attribute | ast.Subscript) for target in node.targets)
    return any(map(_has_effects, _children(node)))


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
    files: set[Path]
    """All that run, with those that have no bearing on the code."""
    unfound: set[str]
    """Imported names that are a library's, or were nowhere to be found."""


def helpers_of(
    roots: Sequence[Module], folders: Sequence[Path], options: Mapping[str, object]
) -> Helpers:
    """Returns `roots` and all that they import, anywhere in their files. `folders` are searched
    before Python's path, and `options` may name modules for code that imports by name."""
    finder = _Finder(list(folders), [text for text in options.values() if isinstance(text, str)])
    # Python also runs the packages around a module. They often gather a plugin's other models,
    # whose edits should not cost this one its features.
    run = finder.reach(roots, with_packages=True)
    used = finder.reach(roots, with_packages=False)
    counted = used | {module for module in run - used if module.imports.has_effects}
    files = {module.file for module in run | used if module.file}
    return Helpers(counted, files, finder.unfound - {module.name for module in run})


def is_library_file(file: Path) -> bool:
    """The code that PyTorch Hub and Transformers have downloaded counts as a library too."""
    for place in (file, *file.parents):
        if place.parent.name in _LIBRARY_FOLDERS:
            top = place.name.partition(".")[0]
            return top in _ALWAYS_LIBRARIES or top not in _own_installs(place.parent)
    packages = (sys.modules.get(name) for name in _FRAMEWORKS)
    homes: list[Path | str] = [_STANDARD_LIBRARY]
    homes += [home for package in packages if package for home in package.__path__]
    if hub := getattr(sys.modules.get("torch.hub"), "get_dir", None):
        homes.append(Path(hub()).absolute())
    return "transformers_modules" in file.parts or any(map(file.is_relative_to, homes))


def places_named(file: Path, texts: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """Returns the folders and Python files that these strings in `file` may stand for."""
    starts = (file.parent, file.parent.parent, Path.cwd())
    places = [start / text for text in ["", *texts] for start in starts]
    folders = list(dict.fromkeys(place.resolve() for place in places if isdir(place)))
    if b"hub.load" in file.read_bytes():
        places += [folder / "hubconf.py" for folder in folders]
    return folders, [place for place in places if place.suffix == ".py" and isfile(place)]


@cache
def _own_installs(folder: Path) -> set[str]:
    own = filter(_is_own, distributions(path=[str(folder)]))
    lines = (line for package in own for line in (package.read_text("RECORD") or "").splitlines())
    return {re.split(r"[/.,]", line)[0] for line in lines}


def _is_own(package: Distribution) -> bool:
    """The user's own packages are plugins, and what was installed from a folder or a repository."""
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
        """Yields a file, or all Python files in a folder. Their imports are looked up beside it."""
        place = (folder / expanduser(path)).resolve()
        if place.parent not in self.folders:
            self.folders.append(place.parent)
        for file in sorted(place.rglob("*.py")) if isdir(place) else [place]:
            parts = file.relative_to(place.parent).with_suffix("").parts
            if isfile(file):
                yield Module.at(".".join(parts).removesuffix(".__init__"), file)

    def _chains(self, name: str) -> list[list[Module]]:
        if (asked := (name, len(self.folders))) not in self._known:
            self._known[asked] = list(self._look_up(name))
        return self._known[asked]

    def _look_up(self, name: str) -> Iterator[list[Module]]:
        """Yields the packages of a dotted name and then its module, as far as they exist. Where
        several folders have the name, only running the code would tell which one counts."""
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
    if spec is None:
        return None
    file = Path(spec.origin).resolve() if spec.origin and isfile(spec.origin) else None
    folders = tuple(map(Path, spec.submodule_search_locations or ()))
    return Module(name, file, folders) if file or folders else None


def _find(name: str, folders: Sequence[Path]) -> Module | None:
    part = name.rpartition(".")[2]
    if not part.isidentifier():
        return None
    for folder in folders:
        for file in (f"{part}/__init__.py", *(part + suffix for suffix in all_suffixes())):
            if isfile(folder / file):
                return Module.at(name, folder / file)
    bare = tuple(folder / part for folder in folders if isdir(folder / part))
    return Module(name, None, bare) if bare else None


def _inside(package: Module) -> Iterator[Module]:
    for folder in package.folders:
        for file in sorted([*folder.glob("*.py"), *folder.glob("*/__init__.py")]):
            part = file.parent.name if file.parent != folder else file.stem
            if part != "__init__":
                yield Module.at(f"{package.name}.{part}", file)


@cache
def watch() -> None:
    """An audit hook stays for good, so it is added only once the user's code is in play."""
    sys.addaudithook(_notice)


def loaded_by(files: set[Path], known: set[Path]) -> set[Path]:
    """Returns the files beyond the `known` ones that `files` have loaded, directly or not."""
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
            _UNSORTED.append((abspath(file), changed_at, callers))


def _callers(frame: FrameType | None, is_run: bool) -> list[str]:
    """Returns the calling files, out to slidebench's call of a plugin or to a module's top level,
    which runs only once however many plugins import it."""
    callers: list[str] = []
    while frame:
        name, code = str(frame.f_globals.get("__name__")), frame.f_code
        top, frame = name.partition(".")[0], frame.f_back
        is_top_level = code.co_name == "<module>"
        if top == "slidebench" or (is_top_level and name == "__main__"):
            break
        if code.co_filename.startswith("<") or top == "pathlib":
            continue
        is_standard = top in sys.stdlib_module_names and code.co_filename.startswith(
            _STANDARD_LIBRARY
        )
        if not callers:
            # Tracebacks and compilers read source files, and compilers write and run their own.
            if not is_run and (is_standard or top in _GENERATE_CODE):
                break
            if top in _GENERATE_CODE and name not in _LOAD_USERS_CODE:
                break
        if not is_standard:
            callers.append(abspath(code.co_filename))
        if is_top_level:
            break
    return callers


def _sort(name: str, changed_at: int | None, callers: list[str]) -> None:
    if (file := _own(name)) is None:
        return
    if changed_at is not None and _CHANGED_AT.get(file) != changed_at:
        # The file was edited, as in a notebook, and may no longer load what it did.
        _CHANGED_AT[file] = changed_at
        _LOADED.difference_update([load for load in _LOADED if file in load[0]])
    if own := tuple(filter(None, map(_own, callers))):
        _LOADED.add((own, file))


@cache
def _own(name: str) -> Path | None:
    return None if is_library_file(Path(name)) else Path(name).resolve()
