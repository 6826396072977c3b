"""Resizing batches of tiles as Pillow would. All are uint8 tensors of [tiles, height, width, 3]."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from slidebench.slides.tiles import resize_with_pillow
from slidebench.specs.plugins import TileEncoderSpec


def resize(tiles: Tensor, side: int | None, mode: str, exact: bool) -> Tensor:
    """Pillow is the reference. Torch has the same antialiased filters, several times faster."""
    if side is None or tiles.shape[1:3] == (side, side):
        return tiles
    if not tiles.is_cpu:
        return resize_by_matrices(tiles, side, mode, torch.float32 if exact else torch.float16)
    if exact:
        resized = [resize_with_pillow(tile, side, mode) for tile in tiles.numpy()]
        return torch.from_numpy(np.stack(resized))
    planes = tiles.permute(0, 3, 1, 2)
    return interpolate(planes, (side, side), mode=mode, antialias=True).permute(0, 2, 3, 1)


def to_model_size(batches: Sequence[Tensor], spec: TileEncoderSpec, exact: bool) -> Tensor:
    """Joins batches, which may differ in size, into one that is resized and cropped for a model."""
    side = spec.resize_px or spec.input_px
    start = round((side - spec.input_px) / 2)
    centre = slice(start, start + spec.input_px)
    resized = [
        resize(torch.cat(list(alike)), side, spec.interpolation, exact)[:, centre, centre]
        for _, alike in groupby(batches, lambda tiles: tiles.shape[1:])
    ]
    return torch.cat(resized)


def resize_by_matrices(tiles: Tensor, side: int, mode: str, dtype: torch.dtype) -> Tensor:
    """Like Pillow, this goes across and then down, and rounds to whole numbers after each."""
    down, across = (_weights(n, side, mode, dtype, tiles.device) for n in tiles.shape[1:3])
    planes = tiles.permute(0, 3, 1, 2).to(dtype, memory_format=torch.contiguous_format)
    planes = (planes @ across.T).round_().clamp_(0, 255)
    planes = (down @ planes).round_().clamp_(0, 255)
    return planes.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


@lru_cache(64)
def _weights(length: int, side: int, mode: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Pillow's own filter as a [side, length] matrix, which is what it makes of the identity."""
    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    resized = identity.resize((length, side), Image.Resampling[mode.upper()])
    return torch.tensor(np.asarray(resized), dtype=dtype, device=device)
