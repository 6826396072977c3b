"""This module digests code that has no file to read, such as a class in a notebook.

The digest covers the bytecode, and every value that it reaches through names, defaults and
closures. A library's code counts by its name and version. Where anything cannot be followed, the
digest is random, so that the cache has nothing under it.
"""

import dis
import hashlib
import sys
import uuid
from collections.abc import Iterator
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from slidebench.plugin.dependencies import is_library_file

_ATOMS = (type(None), type(...), bool, int, float, complex, str)
_LOOK_UPS = {"globals", "eval", "exec", "__import__"}
"""With these, code can reach what none of its names shows."""
_UNUSED = {"__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "_abc_impl"}
_UNUSED |= {"__annotations__", "__firstlineno__", "__dataclass_fields__", "__dataclass_params__"}


class _Unfollowed(Exception):
    pass


def content_digest(value: object) -> str:
    digest = _Digest()
    try:
        digest.add(value)
    except Exception:  # An object may refuse to be taken apart in any way.
        return uuid.uuid4().hex
    return digest.state.hexdigest()[:32]


class _Digest:
    def __init__(self) -> None:
        self.state = hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}
        """It holds each object, so that no other can get its `id`."""

    def add(self, value: Any) -> None:
        if type(value) in _ATOMS:
            self._write(repr(value).encode())
        elif type(value) in (bytes, bytearray):
            self._write(b"bytes")
            self._write(value)
        elif type(value) is not tuple and id(value) in self._seen:
            self._write(b"again %d" % self._seen[id(value)][0])
        else:
            if type(value) is not tuple:  # Python shares equal tuples only at times.
                self._seen[id(value)] = len(self._seen), value
            self._write(b"(" + type(value).__name__.encode())
            for part in _parts(value):
                self.add(part)
            self._write(b")")

    def _write(self, content: bytes) -> None:
        self.state.update(len(content).to_bytes(8))
        self.state.update(content)


def _parts(value: Any) -> Iterator[Any]:
    """Yields all that the value's behaviour depends on."""
    torch = sys.modules.get("torch")
    if type(value) in (tuple, list):
        yield from value
    elif type(value) is dict:
        yield from value.items()
    elif type(value) in (set, frozenset):
        yield from sorted(value, key=repr)
    elif torch and isinstance(value, torch.Tensor):
        yield str(value.dtype), tuple(value.shape), value.requires_grad
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, ModuleType):
        yield value.__name__, _release(value.__name__)
        if not _is_library(value.__name__):
            yield {name: item for name, item in vars(value).items() if not name.startswith("__")}
    elif isinstance(value, type):
        yield value.__qualname__, _release(value.__module__)
        if not _is_library(value.__module__):
            yield value.__bases__
            yield {name: item for name, item in vars(value).items() if name not in _UNUSED}
    elif isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_flags
        yield value.co_argcount, value.co_kwonlyargcount, value.co_exceptiontable
    elif isinstance(value, MethodType):
        yield value.__func__, value.__self__
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget, value.fset
    elif isinstance(value, cached_property):
        yield value.func
    elif isinstance(reduced := value.__reduce_ex__(4), str):  # It is known by its name.
        yield reduced, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)
    else:
        yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    module = str(function.__globals__.get("__name__"))
    # A library's decorator keeps the user's function in its closure.
    yield tuple(cell.cell_contents for cell in function.__closure__ or ())
    if _is_library(module):
        yield function.__code__.co_qualname, module, _release(module)
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)
    for step in _instructions(function.__code__):
        name = step.argval
        if step.opname == "IMPORT_NAME" and not _is_library(name):
            raise _Unfollowed
        is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        if (is_global and name in _LOOK_UPS) or name == "import_module":
            raise _Unfollowed
        if is_global and name in function.__globals__:
            yield name, function.__globals__[name]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _release(module: str) -> str | None:
    if not _is_library(module):
        return None
    top = module.partition(".")[0]
    return f"{module} {getattr(sys.modules.get(top), '__version__', '')}"


@cache
def _is_library(module: str) -> bool:
    if (top := module.partition(".")[0]) in sys.stdlib_module_names:
        return True
    try:
        found = None if top == "__main__" else find_spec(top)
    except (ImportError, ValueError):
        return False
    return bool(found and found.origin and is_library_file(Path(found.origin)))
