"""Gated attention pooling (Ilse et al., 2018): ABMIL, and the published CHIEF and Feather."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from slidebench import Bag
from slidebench.plugin import interface
from slidebench_plugins.slide_encoders.layers import (
    GatedAttention,
    in_chunks,
    only,
    pack,
    runs,
    softmax_by_bag,
    sum_by_bag,
)


class Abmil(nn.Module):
    """ABMIL is trained from random weights."""

    class Options(interface.Options):
        width: PositiveInt
        gate_width: PositiveInt
        dropout: interface.Fraction

    def __init__(self, widths: Sequence[int], width: int, gate_width: int, dropout: float) -> None:
        super().__init__()
        self.widths = list(widths)
        self.embed = nn.Sequential(
            nn.Linear(sum(widths), width), nn.ReLU(inplace=True), nn.Dropout(dropout)
        )
        self.gate = GatedAttention(width, gate_width)

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        return self.forward_batch([bags])[0]

    def forward_batch(self, cases: Sequence[Sequence[Bag]]) -> Tensor:
        return torch.cat([self._pool(*pack(run, self.widths)) for run in runs(cases)])

    def attention(self, bags: Sequence[Bag]) -> list[Tensor]:
        weights, _ = self._weigh(*pack([bags], self.widths))
        return [weights[:, 0]] * len(bags)

    def _pool(self, tiles: Tensor, lengths: Sequence[int]) -> Tensor:
        return sum_by_bag(*self._weigh(tiles, lengths), lengths)[:, 0]

    def _weigh(self, tiles: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        embedded = self.embed(tiles)
        return softmax_by_bag(self.gate(embedded)[:, None], lengths), embedded


class Chief(nn.Module):
    """CHIEF (Wang et al., 2024) weighs the tile features as they came."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        # The identity holds the place of a dropout layer, which the checkpoint's keys count.
        self.attention_net = nn.Sequential(
            nn.Linear(widths[0], 512), nn.ReLU(), nn.Identity(), GatedAttention(512, 256)
        )

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        return self.attention(bags)[0] @ only(bags).features

    def attention(self, bags: Sequence[Bag]) -> list[Tensor]:
        return [in_chunks(self.attention_net, only(bags).features).softmax(0)]


class Feather(nn.Module):
    """Feather (Shao et al., 2025) weighs projected tile features."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.patch_embed = nn.Sequential(nn.Linear(widths[0], 512), nn.ReLU())
        self.global_attn = GatedAttention(512, 384)

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        weights, projected = self._weigh(only(bags).features)
        return weights @ projected

    def attention(self, bags: Sequence[Bag]) -> list[Tensor]:
        return [self._weigh(only(bags).features)[0]]

    def _weigh(self, features: Tensor) -> tuple[Tensor, Tensor]:
        projected = in_chunks(self.patch_embed, features)
        return in_chunks(self.global_attn, projected).softmax(0), projected
