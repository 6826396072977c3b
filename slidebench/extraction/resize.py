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
    if exact:
        resized = [resize_with_pillow(tile, side, mode) for tile in tiles.numpy()]
        return torch.from_numpy(np.stack(resized))
    if not tiles.is_cpu:
        return resize_by_matrices(tiles, side, mode)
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


def resize_by_matrices(tiles: Tensor, side: int, mode: str) -> Tensor:
    """Like Pillow, this goes across and then down, and rounds to whole numbers after each."""
    count, height, width, _ = tiles.shape
    down, across = (_weights(length, side, mode, tiles.device) for length in (height, width))
    planes = down.new_zeros(count, 3, down.shape[1], across.shape[1])
    planes[..., :height, :width] = tiles.permute(0, 3, 1, 2)
    planes = (planes @ across.T).round_().clamp_(0, 255)
    planes = (down @ planes).round_().clamp_(0, 255)
    return planes.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


@lru_cache(64)
def _weights(length: int, side: int, mode: str, device: torch.device) -> Tensor:
    """Pillow's own filter as a matrix of `side` rows, which is what it makes of the identity.
    Zeros pad it to a multiple of eight columns, which a GPU multiplies faster."""
    identity = Image.fromarray(np.eye(length, length + -length % 8, dtype=np.float32))
    resized = identity.resize((identity.width, side), Image.Resampling[mode.upper()])
    return torch.tensor(np.asarray(resized), dtype=torch.float16, device=device)
