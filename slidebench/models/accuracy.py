"""Judging whether a faster arithmetic keeps a model's output."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate

_MIN_HALVED_WIDTH = 768
_STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
"""Optical densities of haematoxylin and eosin (Ruifrok and Johnston, 2001)."""


class Bounds(NamedTuple):
    median: float
    worst: float


PROMISED = Bounds(0.999, 0.99)
"""The cosines to float32 that default features keep."""
CLOSE = Bounds(0.9996, 0.998)
"""A check on a few drawn tiles leaves room for the real ones."""


def cosines(ours: NDArray[np.floating], theirs: NDArray[np.floating]) -> NDArray[np.float64]:
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        found = (a * b).sum(axis=1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1))
    return np.where((a == b).all(axis=1), 1.0, found)


def agrees(
    ours: NDArray[np.floating],
    reference: NDArray[np.floating],
    bounds: Bounds = CLOSE,
    columns: tuple[int, int] | None = None,
) -> bool:
    """Also in the `columns` that are kept, and in each half of a wide output: that is often two
    vectors side by side, and another encoder may take just one of them from the cache."""
    width = reference.shape[1]
    halves = [(0, width // 2), (width // 2, width)] if width >= _MIN_HALVED_WIDTH else []
    parts = (slice(*part) for part in {(0, width), columns or (0, width), *halves})
    by_part = (cosines(ours[:, part], reference[:, part]) for part in parts)
    return all(np.median(row) >= bounds.median and row.min() >= bounds.worst for row in by_part)


def drawn_tiles(count: int, side: int) -> Tensor:
    """Blotches of the two stains at several strengths, as [count, 3, side, side] in [0, 1]."""
    random = torch.Generator().manual_seed(0)
    blotches = torch.rand(count, 2, 28, 28, generator=random) ** 3
    amounts = interpolate(blotches, (side, side), mode="bilinear")
    amounts = amounts * torch.linspace(1, 3, count).view(-1, 1, 1, 1)
    return torch.exp(-torch.einsum("nshw,sc->nchw", amounts, _STAINS)).contiguous()
