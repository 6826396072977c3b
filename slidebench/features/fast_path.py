"""Making a model fast, and judging whether a shortcut keeps its features."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

# The promise is a cosine of 0.999 in the median and 0.99 at worst. Half precision and scaled
# decoding each get under half of that room, since their errors add and a check is a sample.
MEDIAN_COSINE = 0.9996
WORST_COSINE = 0.998
_MIN_HALVED_WIDTH = 768


def cosines(ours: NDArray[np.floating], theirs: NDArray[np.floating]) -> NDArray[np.float64]:
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        found = (a * b).sum(axis=1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return np.where((a == b).all(axis=1), 1.0, found)


def agrees(
    ours: NDArray[np.floating],
    reference: NDArray[np.floating],
    columns: tuple[int, int] | None = None,
) -> bool:
    """Also in the `columns` that are kept, and in each half of a wide output: that is often two
    vectors side by side, and another encoder may take just one of them from the cache."""
    width = reference.shape[1]
    halves = [(0, width // 2), (width // 2, width)] if width >= _MIN_HALVED_WIDTH else []
    parts = (slice(*part) for part in {(0, width), columns or (0, width), *halves})
    found = (cosines(ours[:, part], reference[:, part]) for part in parts)
    return all(np.median(each) >= MEDIAN_COSINE and each.min() >= WORST_COSINE for each in found)


def cast_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Only what autocast would cast at every call. Norms and residual sums stay in float32."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        elif isinstance(layer, nn.Linear):
            layer.to(dtype)
