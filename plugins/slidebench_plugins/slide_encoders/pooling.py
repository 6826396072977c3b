"""Pooling without parameters."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from slidebench import Bag
from slidebench.plugin import interface


class Pooling(nn.Module):
    class Options(interface.Options):
        reduction: Literal["mean", "max"]

    def __init__(self, widths: Sequence[int], reduction: str) -> None:
        super().__init__()
        self.reduction = reduction

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        if self.reduction == "max":
            return torch.cat([bag.features.amax(0) for bag in bags])
        return torch.cat([bag.features.mean(0) for bag in bags])
