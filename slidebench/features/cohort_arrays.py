"""This module reads a cohort's embeddings from named arrays: .npz, .h5, .pt or a pickle."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.errors import UserError, abbreviate
from slidebench.features.cohort_file import FeatureFile, Rows, as_id
from slidebench.features.formats import npz_arrays
from slidebench.features.pickles import read_pickle
from slidebench.files import check_unpacked, open_hdf5

_KEYS = "the file's keys"
_MAX_AXES = 3


def read_npz(file: FeatureFile) -> Rows:
    """Where the arrays have the stated names, or the usual ones, the others are not read."""
    spec = file.spec
    wanted = {spec.ids or f"{spec.per or 'slide'}_id", *(spec.values or ["embedding"])}
    arrays = npz_arrays(file.path, lambda names: wanted if wanted <= set(names) else names)
    return _rows(file, arrays)


def read_hdf5(file: FeatureFile) -> Rows:
    import h5py

    with open_hdf5(file.path) as opened:
        members: dict[str, Any] = {}
        opened.visititems(members.__setitem__)
        # Its blocks mix labels with features, and it pickles texts.
        if any("pandas_type" in member.attrs for member in members.values()):
            raise UserError(f"{file.path} is a pandas store. Save the table as .parquet or .csv.")
        datasets = {name: item for name, item in members.items() if isinstance(item, h5py.Dataset)}
        check_unpacked(file.path, sum(dataset.nbytes for dataset in datasets.values()))
        arrays = {name: np.asarray(dataset[()]) for name, dataset in datasets.items()}
        stated = dict(opened.attrs)
    is_from_embed = {"encoder", "task", "synthetic"} <= set(stated)
    unit = str(stated.get("unit")) if is_from_embed else None
    return replace(
        _rows(file, arrays),
        per="patient" if unit == "patient" else "slide" if unit == "slide" else None,
        synthetic=bool(stated.get("synthetic")),
        made_by=as_id(stated["encoder"]) if is_from_embed else None,
    )


def read_pickled(file: FeatureFile) -> Rows:
    with file.path.open("rb") as opened:
        return _rows(file, _named_arrays(file, read_pickle(opened, file.path)))


def read_torch(file: FeatureFile) -> Rows:
    from slidebench.models.checkpoint import read_tensors

    return _rows(file, _named_arrays(file, read_tensors(file.path)))


def _named_arrays(file: FeatureFile, content: object) -> dict[str, NDArray[Any]]:
    """Turn a dict's lists and tensors into arrays. A list of arrays becomes one of objects."""
    if not isinstance(content, Mapping):
        raise UserError(f"{file.path} must hold a dict, such as one of `ids` and `embeddings`.")
    size = 0

    def as_array(value: Any, depth: int) -> NDArray[Any]:
        nonlocal size
        is_list = isinstance(value, list | tuple)
        # A small file can repeat one stored list or number any number of times.
        size += 8 * len(value) if is_list else getattr(value, "nbytes", 0)
        check_unpacked(file.path, size)
        if hasattr(value, "numpy"):
            value = (value.float() if value.is_floating_point() else value).numpy(force=True)
        if not is_list:
            return np.asarray(value)
        if set(map(type, value)) <= {int, float}:
            return np.array(value)
        if depth == _MAX_AXES:
            raise ValueError("its lists are nested too deeply")
        is_flat = all(isinstance(item, str | bytes | int | float | None) for item in value)
        items = value if is_flat else [as_array(item, depth + 1) for item in value]
        return np.array(items) if depth > 1 and not is_flat else np.fromiter(items, object)

    return {as_id(name): as_array(value, 1) for name, value in content.items()}


def _rows(file: FeatureFile, arrays: Mapping[str, NDArray[Any]]) -> Rows:
    spec = file.spec
    filled = {name: array for name, array in arrays.items() if array.ndim and array.size}
    lists = {name: array.ravel() for name, array in filled.items() if _is_list(array)}
    tables = {name: array for name, array in filled.items() if _is_table(array)}
    if spec.ids:
        file.require("ids", spec.ids, lists)
        lists = {spec.ids: lists[spec.ids]}
    if len(spec.values) > 1:
        raise UserError(f"{file.path} holds arrays, so `values` must name only one.")
    lengths = {len(array) for array in lists.values()}
    fitting = [name for name, array in tables.items() if len(array) in lengths]
    if spec.values:
        file.require("values", spec.values[0], tables)
        fitting = [name for name in spec.values if name in fitting]
    if not fitting:
        return _one_array_each(file, filled)
    name = fitting[0] if spec.values else file.choose_values(fitting)
    file.refuse_labels([name])
    values = tables[name]
    ids = {
        column: list(map(as_id, array.tolist()))
        for column, array in lists.items()
        if len(array) == len(values) and column != name
    }
    return Rows(ids, _in_layer(file, values)) if ids else _one_array_each(file, filled)


def _in_layer(file: FeatureFile, values: Any) -> Any:
    if file.spec.layer is None:
        return values
    return [file.layers_of(np.atleast_2d(row)).copy() for row in values]


def _one_array_each(file: FeatureFile, arrays: Mapping[str, NDArray[Any]]) -> Rows:
    """Read a file whose keys are the IDs, as in `{slide: vector}`."""
    values = [np.array(a.tolist()) if _has_rows(a) else a for a in arrays.values()]
    is_numbers = all(array.dtype.kind in "fiub" for array in values)
    is_alike = len({array.shape[-1] for array in values}) == 1
    if len(values) > 1 and is_numbers and is_alike and not (file.spec.ids or file.spec.values):
        return Rows({_KEYS: list(arrays)}, _in_layer(file, values))
    found = abbreviate(f"`{name}` {list(array.shape)}" for name, array in arrays.items())
    raise UserError(
        f"{file.path} holds {found or 'no array'}. It needs IDs [n] beside features [n, width] or "
        "[n, tiles, width], or an array of one width under each ID. If each slide has a file of "
        "its own, name their folder."
    )


def _has_rows(array: NDArray[Any]) -> bool:
    return array.dtype.hasobject and all(isinstance(row, np.ndarray) for row in array)


def _is_list(array: NDArray[Any]) -> bool:
    if array.dtype.kind in "SUO":
        return array.size == len(array) and not isinstance(array.flat[0], np.ndarray)
    is_whole = array.dtype.kind in "iu" or (array.dtype.kind == "f" and array.ndim == 1)
    return array.ndim == 1 and is_whole and bool((array == array.round()).all())


def _is_table(array: NDArray[Any]) -> bool:
    if array.dtype.hasobject:
        return array.ndim == 1 and _has_rows(array)
    return array.dtype.kind in "fiub" and array.ndim in (2, 3)
