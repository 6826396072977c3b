"""This module reads pickles of plain lists, dicts, texts and NumPy arrays, and runs no code.

A pickle never gets NumPy's own constructors, which can be made to take bytes for pointers. It gets
the stand-ins below, which check what they are given.
"""

import math
import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from slidebench.errors import UserError

_PLAIN_DTYPE = re.compile(r"[biufSUO]\d{1,6}")
_DAMAGE = (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError)


class _Refused(Exception):
    """The pickle asks for something that is not on the list. The message names it."""


def read_pickle(file: IO[bytes], path: Path) -> Any:
    try:
        return _Unpickler(file).load()
    except _Refused as error:
        raise UserError(
            f"{path} holds a Python object ({error}), which is not loaded because it could run "
            "code. Save lists and plain arrays instead, or a table as .csv or .parquet."
        ) from error
    # NumPy raises a SystemError for a text whose bytes are no characters.
    except (*_DAMAGE, OverflowError, BufferError, SystemError) as error:
        raise UserError(f"{path} is damaged, or is not a pickle of plain arrays.") from error


def read_npy(file: IO[bytes], path: Path) -> NDArray[Any]:
    """Read one array. NumPy pickles an array of objects, as IDs from a data frame are."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    formats = np.lib.format
    header = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    if header(file)[2].hasobject:
        content = read_pickle(file, path)
        if not isinstance(content, np.ndarray):
            raise UserError(f"{path} is damaged, or is not a file of plain arrays.")
        return np.asarray(content)
    file.seek(0)
    return formats.read_array(file, allow_pickle=False)


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not _PLAIN_DTYPE.fullmatch(code):
            raise _Refused(f"numpy.dtype {code[:20]!r}")
        self.dtype = np.dtype("O" if code.startswith("O") else code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """Only the byte order is taken, since the rest could hide that an array holds objects."""
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        if self.size:  # NumPy would free memory of which the pickle may still hold a view.
            raise ValueError("the array is filled twice")
        version, shape, stated, is_fortran, content = state
        dtype = _dtype_of(stated)
        step = 1 if dtype.hasobject else max(dtype.itemsize, 1)
        if min(shape, default=0) < 0 or len(content) != math.prod(map(int, shape)) * step:
            raise ValueError("the array's content does not fit its shape")
        super().__setstate__((version, shape, dtype, is_fortran, content))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """It goes to a cluster's workers as an ordinary array."""
        return np.asarray(self).__reduce_ex__(protocol)


def _dtype_of(stated: object) -> np.dtype[Any]:
    if not isinstance(stated, _Dtype):
        raise TypeError("not a dtype")
    return stated.dtype


def _empty_array(*_: object) -> _Array:
    return _Array((0,), np.int8)


def _from_buffer(
    buffer: object, dtype: object, shape: Any, order: Any = "C", axes: Any = None
) -> NDArray[Any]:
    if not isinstance(buffer, bytes | bytearray):
        raise TypeError("not a buffer")
    flat = np.frombuffer(buffer, _dtype_of(dtype))  # NumPy refuses to make objects of bytes.
    array: NDArray[Any] = flat.reshape(shape, order=order if axes is None else "C")
    return array if axes is None else array.transpose(axes)


def _scalar(dtype: object, content: bytes) -> Any:
    return _from_buffer(content, dtype, ()).item() if content else ""


def _encode(text: str, encoding: str) -> bytes:
    """Protocol 2 has no bytes, and writes them as text."""
    if encoding != "latin1":
        raise _Refused("_codecs.encode")
    return text.encode("latin1")


def _no_bytes() -> bytes:
    return b""


_ALLOWED: dict[str, object] = {
    "numpy.ndarray": None,  # It is only ever an argument of `_reconstruct`.
    "numpy.dtype": _Dtype,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _encode,
    "__builtin__.bytes": _no_bytes,
    "collections.OrderedDict": OrderedDict,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # NumPy 2 renamed `core`.
        wanted = f"{module}.{name}".replace("numpy.core.", "numpy._core.")
        if wanted not in _ALLOWED:
            raise _Refused(f"{module}.{name}"[:100])
        return _ALLOWED[wanted]
