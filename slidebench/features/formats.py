"""This module reads one slide's features from a file of CLAM, TRIDENT, STAMP or bare arrays."""

import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError, UserError, abbreviate
from slidebench.features.bags import StoredBag
from slidebench.features.pickles import read_npy
from slidebench.filenames import HDF5_SUFFIXES, NUMPY_SUFFIXES, TORCH_SUFFIXES
from slidebench.files import check_archive, check_unpacked, open_hdf5

KEY_ATTRIBUTE = "slidebench_key"
TISSUE_RULE_ATTRIBUTE = "slidebench_tissue_rule"
"""The files that `extract` wrote under the first tissue rule have only the key."""
# In ELF's own files `features` is a pretraining output, and `features_dim` the one evaluated.
FEATURE_NAMES = ("features_dim", "features", "feats", "embeddings", "embedding")
READ_ERRORS = (OSError, EOFError, TypeError, ValueError, KeyError, zipfile.BadZipFile, zlib.error)
_ARRAY_NAMES = (*FEATURE_NAMES, "coords", "augmented")
_UNNAMED_ARRAY = "arr_0"
_STAMP_TILE_PX = 224
_MAX_STEPS_A_TILE = 20


def read_bag(path: Path) -> StoredBag:
    try:
        if path.suffix.lower() in TORCH_SUFFIXES:
            return _bag_from(_torch_arrays(path), dict)
        if path.suffix.lower() in NUMPY_SUFFIXES:
            return _bag_from(_numpy_arrays(path), dict)
        with open_hdf5(path) as file:
            # Each name is looked up once, since for a small bag that takes longer than reading it.
            arrays = {name: file[name] if name in _ARRAY_NAMES else None for name in file}
            size = sum(array.nbytes for array in arrays.values() if array is not None)
            check_unpacked(path, size)
            return _bag_from(arrays, lambda: _attributes(file))
    except SlideError:
        raise
    except (*READ_ERRORS, UserError, AttributeError, MemoryError) as error:
        raise SlideError("unreadable feature file", str(error)) from error


def tile_microns(path: Path) -> float | None:
    """Return a tile's side if the file's positions are in microns and not in level-0 pixels."""
    if path.suffix.lower() not in HDF5_SUFFIXES:
        return None
    with open_hdf5(path) as file:
        return _stated_microns(_attributes(file))


def is_from_extract(path: Path) -> bool:
    if path.suffix.lower() not in HDF5_SUFFIXES:
        return False
    with open_hdf5(path) as file:
        return KEY_ATTRIBUTE in file.attrs


def stated_origin(path: Path) -> dict[str, Any]:
    """Return what a file of `extract` or TRIDENT says of its tile encoder and its tiling."""
    if path.suffix.lower() not in HDF5_SUFFIXES:
        return {}
    with open_hdf5(path) as file:
        stated = _attributes(file) | (dict(file["features"].attrs) if "features" in file else {})
    sizes = {name: stated.get(name) for name in ("patch_size", "target_magnification")}
    origin: dict[str, Any] = {
        name: float(size)
        for name, size in sizes.items()
        if isinstance(size, Real) and float(size) > 0
    }
    if isinstance(encoder := stated.get("encoder"), str):
        origin["encoder"] = encoder.partition("@")[0]
    if KEY_ATTRIBUTE in stated and "precision" in stated:
        origin["fast"] = stated["precision"] == "int8" or stated.get("decoding") == "scaled"
    return origin


def as_feature_matrix(features: NDArray[Any]) -> NDArray[np.floating]:
    """Check the features and return them as [tiles, width]. A single vector is a bag of one."""
    if features.ndim == 3 and len(features) == 1:
        features = features[0]
    if features.ndim not in (1, 2) or features.dtype.kind not in "fiub":
        raise SlideError("not a feature matrix", f"{features.dtype} {list(features.shape)}")
    if not features.size:
        raise SlideError("no tiles")
    if not _is_finite(features):
        raise SlideError("features are not finite")
    return np.atleast_2d(features)


def npz_arrays(
    path: Path, choose: Callable[[Collection[str]], Iterable[str]]
) -> dict[str, NDArray[Any]]:
    """Read those arrays of an .npz file that `choose` picks from their names."""
    check_archive(path)
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        for name in choose(names):
            with archive.open(f"{name}.npy") as member:
                arrays[name] = read_npy(member, path)
    return arrays


def _numpy_arrays(path: Path) -> dict[str, NDArray[Any]]:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return {"features": read_npy(file, path)}
    arrays = npz_arrays(path, lambda names: set(names) & set(_ARRAY_NAMES) or names)
    return {"features": arrays[_UNNAMED_ARRAY]} if set(arrays) == {_UNNAMED_ARRAY} else arrays


def _attributes(file: Any) -> dict[str, Any]:
    return dict(file.attrs) | (dict(file["coords"].attrs) if "coords" in file else {})


def _stated_microns(attributes: Mapping[str, Any]) -> float | None:
    return float(attributes.get("tile_size_um", attributes.get("tile_size", 0))) or None


def _is_finite(features: NDArray[Any]) -> bool:
    if features.dtype == np.float16:  # NumPy takes ten times as long as this look at the exponents.
        return bool((features.view(np.uint16) & 0x7FFF).max() < 0x7C00)
    return bool(np.isfinite(features).all())


def _torch_arrays(path: Path) -> dict[str, Any]:
    import torch

    from slidebench.models.checkpoint import read_tensors

    content = read_tensors(path)
    if isinstance(content, list) and all(isinstance(tile, torch.Tensor) for tile in content):
        # eva saves a tensor for each tile, or one for all.
        check_unpacked(path, sum(tile.nbytes for tile in content))
        if len({tile.shape for tile in content}) > 1:
            raise SlideError("not a feature matrix", "its tensors differ in shape")
        content = torch.stack(content) if content else torch.empty(0)
        content = content.squeeze(1) if content.ndim == 3 else content
    named = content if isinstance(content, Mapping) else {"features": content}
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    # A view can repeat one stored number any number of times.
    check_unpacked(path, sum(tensor.nbytes for tensor in tensors.values()))
    return {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        for name, tensor in tensors.items()
    }


def _bag_from(arrays: Mapping[str, Any], attributes: Callable[[], Mapping[str, Any]]) -> StoredBag:
    name = next((name for name in FEATURE_NAMES if name in arrays), None)
    if name is None:
        found = abbreviate(arrays) or "no array"
        raise SlideError("no features in the file", f"it holds {found}, not `features` or `feats`")
    features = as_feature_matrix(arrays[name][()])
    coords = arrays["coords"][()] if "coords" in arrays else None
    if coords is not None and coords.shape == (1, len(features), 2):
        coords = coords[0]
    if coords is not None and coords.shape != (len(features), 2):
        coords = None  # A slide-level vector, saved beside its tiles' positions.
    if "augmented" in arrays:
        original = ~arrays["augmented"][()].astype(bool)
        features = as_feature_matrix(features[original])
        coords = None if coords is None else coords[original]
    if coords is None:
        return StoredBag(features)
    stated = attributes()
    rule = int(stated[TISSUE_RULE_ATTRIBUTE]) if TISSUE_RULE_ATTRIBUTE in stated else None
    return StoredBag(features, *_in_pixels(coords, stated), rule)


def _in_pixels(
    coords: NDArray[Any], attributes: Mapping[str, Any]
) -> tuple[NDArray[np.int64], int | None]:
    """Return the positions and a tile's side in the same unit."""
    size = attributes.get("patch_size_level0")
    if microns := _stated_microns(attributes):
        size = attributes.get("tile_size_px", _STAMP_TILE_PX)
        coords = coords.astype(float) * (size / microns)
    elif size is None and {"patch_size", "downsample"} <= set(attributes):
        size = attributes["patch_size"] * np.max(attributes["downsample"])
    whole = np.rint(coords).astype(np.int64)
    if size is None:
        return whole, _grid_step(whole)
    side = round(float(size))
    return whole, side if _side_fits_coords(whole[:256], side) else None


def _side_fits_coords(coords: NDArray[np.int64], side: int) -> bool:
    """Tell whether both are in one unit. Row and column numbers would heap all tiles on a spot."""
    if side < 1:
        return False
    if (_grid_step(coords) or side) * _MAX_STEPS_A_TILE >= side:
        return True
    return len(coords) <= 2 * len(np.unique(coords // side, axis=0))


def _grid_step(coords: NDArray[np.int64]) -> int | None:
    """Return the usual gap between neighbours, since CLAM and early STAMP state no tile size."""
    gaps = []
    for along, across in ((0, 1), (1, 0)):
        steps = np.diff(coords[np.lexsort((coords[:, along], coords[:, across]))], axis=0)
        gaps.append(steps[(steps[:, across] == 0) & (steps[:, along] > 0), along])
    values, counts = np.unique(np.concatenate(gaps), return_counts=True)
    return int(values[counts.argmax()]) if len(values) else None
