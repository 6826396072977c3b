"""What a source file imports, read without running it."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

_LOADS_BY_TEXT = re.compile(
    rb"import_module|__import__|sys\.path|addsitedir|spec_from_file_location|run_path|hub\.load"
)
DECLARATION = "SLIDEBENCH_HELPERS"
_NEVER_RUNS = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")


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
