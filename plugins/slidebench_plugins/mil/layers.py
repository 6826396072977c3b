"""The pieces that several MIL baselines share."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from slidebench import Bag, Label
from slidebench_plugins.slide_encoders.layers import pack

HEADS = 8
WidthOfHeads = Annotated[int, Field(gt=0, multiple_of=HEADS)]


class Head(nn.Linear):
    """This last layer works in float32, since half precision would give many cases one logit."""

    def forward(self, vectors: Tensor) -> Tensor:
        with without_autocast(vectors):
            return super().forward(vectors.float())


class TokenFilter(nn.Conv2d):
    """This convolves [batch, heads, tokens, width] along the tokens, with one filter a head."""

    def __init__(self, taps: int) -> None:
        super().__init__(HEADS, HEADS, (taps, 1), padding=(taps // 2, 0), groups=HEADS, bias=False)


def tiles_of(bags: Sequence[Bag], widths: Sequence[int]) -> Tensor:
    """Return a case's tiles, with the features of all inputs side by side."""
    return pack([bags], widths)[0]


def without_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(tensor.device.type, enabled=False)


def pool(weights: Tensor, tiles: Tensor) -> Tensor:
    """Return `weights @ tiles` in float32. Among 100,000 tiles, a weight is below half's range."""
    with without_autocast(tiles):
        return weights @ tiles.float()


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]`, but never wait for a GPU, and sum a CPU's gradients in one order."""
    return functional.embedding(rows, table)


def split_qkv(projected: Tensor) -> tuple[Tensor, ...]:
    """Split [batch, tokens, 3 x width] into three of [batch, heads, tokens, width / heads]."""
    return projected.view(*projected.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind()


def merge_heads(tokens: Tensor) -> Tensor:
    """Turn [batch, heads, tokens, width / heads] into [batch, tokens, width]."""
    return tokens.transpose(1, 2).flatten(2)


def square_side(tiles: int) -> int:
    """Return the side of the smallest square that holds so many tiles."""
    return math.isqrt(tiles - 1) + 1


def one_hot(label: Label, classes: int) -> Tensor:
    """Return 1 for the case's class and 0 for the others. Torch's own reads the label back."""
    return (torch.arange(classes, device=label.value.device) == label.value).float()
