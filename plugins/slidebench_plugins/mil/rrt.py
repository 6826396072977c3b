"""RRT-MIL (Tang et al., 2024) attends within regions and then across them, before it pools."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import AfterValidator, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from slidebench import Bag
from slidebench.plugin import interface
from slidebench_plugins.mil.layers import (
    Head,
    TokenFilter,
    WidthOfHeads,
    merge_heads,
    pool,
    split_qkv,
    square_side,
    tiles_of,
    without_autocast,
)

REGIONS_A_SIDE = 8
ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


def to_regions(tiles: Tensor) -> Tensor:
    """Lay tiles on a square in stored order, pad it, and cut it into [regions, tiles, width]."""
    side = math.ceil(square_side(len(tiles)) / REGIONS_A_SIDE)
    padded = functional.pad(tiles, (0, 0, 0, (REGIONS_A_SIDE * side) ** 2 - len(tiles)))
    grid = padded.view(REGIONS_A_SIDE, side, REGIONS_A_SIDE, side, -1)
    return grid.transpose(1, 2).reshape(REGIONS_A_SIDE**2, side**2, -1)


def from_regions(regions: Tensor, tiles: int) -> Tensor:
    """Undo `to_regions`."""
    side = math.isqrt(regions.shape[1])
    grid = regions.reshape(REGIONS_A_SIDE, REGIONS_A_SIDE, side, side, -1)
    return grid.transpose(1, 2).flatten(0, 3)[:tiles]


class SelfAttention(nn.Module):
    """Tokens of [groups, tokens, width] attend within their group."""

    def __init__(self, width: int, taps: int | None = None) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.query_filter = TokenFilter(taps) if taps else None
        self.out = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = split_qkv(self.qkv(tokens))
        if self.query_filter is not None:
            # The authors convolve the logits along the query axis. Convolving the queries is the
            # same, and stores no logits. Their bias is left out, since a softmax ignores it.
            queries = (queries + self.query_filter(queries)).contiguous()
        attended = functional.scaled_dot_product_attention(queries, keys, values)
        update: Tensor = self.out(merge_heads(attended))
        return update


class RegionLayer(nn.Module):
    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attend = SelfAttention(width, taps)

    def forward(self, tiles: Tensor) -> Tensor:
        return tiles + from_regions(self.attend(to_regions(self.norm(tiles))), len(tiles))


class CrossRegionLayer(nn.Module):
    """A few summaries of each region attend across regions, and go back to the region's tiles."""

    def __init__(self, width: int, summaries: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.directions = nn.Parameter(torch.empty(width, summaries))
        self.attend = SelfAttention(width)
        nn.init.xavier_normal_(self.directions)

    def forward(self, tiles: Tensor) -> Tensor:
        regions = to_regions(self.norm(tiles))
        with without_autocast(tiles):
            scores = regions @ self.directions
        summaries = pool(scores.softmax(1).mT, regions)
        summaries = self.attend(summaries.transpose(0, 1)).transpose(0, 1)
        low, high = scores.amin(1, keepdim=True), scores.amax(1, keepdim=True)
        # Equal scores scale to 0 either way, but would pass on gradients of 1e8.
        scaled = torch.where(high > low, (scores - low) / (high - low + 1e-8), 0)
        return tiles + from_regions((scaled * scores.softmax(2)) @ summaries, len(tiles))


def _odd(taps: int) -> int:
    if taps % 2 == 0:
        raise ValueError(f"it must be odd, not {taps}")
    return taps


class Rrt(nn.Module):
    class Options(interface.Options):
        width: WidthOfHeads
        dropout: interface.Fraction
        taps: Annotated[PositiveInt, AfterValidator(_odd)]
        summaries: PositiveInt
        shortcut: bool
        pool_activation: Literal["relu", "tanh"]

    def __init__(
        self,
        widths: Sequence[int],
        outputs: int,
        width: int,
        dropout: float,
        taps: int,
        summaries: int,
        shortcut: bool,
        pool_activation: str,
    ) -> None:
        super().__init__()
        self.widths, self.shortcut = list(widths), shortcut
        self.embed = nn.Sequential(
            nn.Linear(sum(widths), width), nn.ReLU(inplace=True), nn.Dropout(dropout)
        )
        self.within = RegionLayer(width, taps)
        self.across = CrossRegionLayer(width, summaries)
        self.norm = nn.LayerNorm(width)
        self.score = nn.Sequential(
            nn.Linear(width, 128, bias=False),
            ACTIVATIONS[pool_activation](),
            nn.Linear(128, 1, bias=False),
        )
        self.head = Head(width, outputs)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.xavier_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        logits: Tensor = self.head(pool(*self._weigh(bags)))
        return logits

    def attention(self, bags: Sequence[Bag]) -> list[Tensor]:
        """Return one weight a tile for each input: those of the final pooling."""
        return [self._weigh(bags)[0]] * len(bags)

    def _weigh(self, bags: Sequence[Bag]) -> tuple[Tensor, Tensor]:
        embedded = self.embed(tiles_of(bags, self.widths)).float()
        tiles = self.across(self.within(embedded))
        tiles = self.norm(tiles + embedded if self.shortcut else tiles)
        return self.score(tiles)[:, 0].float().softmax(0), tiles
