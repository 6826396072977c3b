"""WiKG (Li et al., 2024) links each tile to a few others, and averages what the links carry."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from slidebench import Bag
from slidebench.plugin import interface
from slidebench_plugins.mil.layers import Head, take_rows, tiles_of, without_autocast

SCORES_AT_ONCE = 2**25
"""Of the tiles x tiles scores, 128 MB exist at a time."""
TILES_AT_ONCE = 16_384
"""A larger bag's messages are made in pieces, and made again for the backward pass."""


@torch.no_grad()
def nearest(heads: Tensor, tails: Tensor, count: int) -> Tensor:
    """Return the rows of the `count` tails that score highest with each head."""
    rows = torch.empty(len(heads), count, dtype=torch.long, device=heads.device)
    step = max(1, SCORES_AT_ONCE // len(tails))
    for start in range(0, len(heads), step):
        rows[start : start + step] = (heads[start : start + step] @ tails.T).topk(count).indices
    return rows


def messages(heads: Tensor, tails: Tensor, rows: Tensor) -> Tensor:
    """Return for each head a weighted mean of its neighbours, which are `tails[rows]`."""
    heads, neighbours = heads[:, None], take_rows(tails, rows)
    shares = (neighbours @ heads.mT / heads.shape[-1] ** 0.5).softmax(1)
    relations = torch.lerp(heads, neighbours, shares)
    # The authors' code multiplies these two sums, and takes no dot product.
    scores = neighbours.sum(-1) * (heads + relations).tanh().sum(-1)
    return (scores.softmax(1)[:, None] @ neighbours)[:, 0]


def gather_messages(heads: Tensor, tails: Tensor, neighbours: int) -> Tensor:
    rows = nearest(heads, tails, min(neighbours, len(tails)))
    if len(heads) <= TILES_AT_ONCE:
        return messages(heads, tails, rows)
    pieces = zip(heads.split(TILES_AT_ONCE), rows.split(TILES_AT_ONCE), strict=True)
    return torch.cat(
        [checkpoint(messages, some, tails, links, use_reentrant=False) for some, links in pieces]
    )


class Wikg(nn.Module):
    class Options(interface.Options):
        width: PositiveInt
        neighbours: PositiveInt
        dropout: interface.Fraction

    def __init__(
        self, widths: Sequence[int], outputs: int, width: int, neighbours: int, dropout: float
    ) -> None:
        super().__init__()
        self.widths, self.neighbours = list(widths), neighbours
        self.embed = nn.Sequential(nn.Linear(sum(widths), width), nn.LeakyReLU(inplace=True))
        self.to_heads = nn.Linear(width, width)
        self.to_tails = nn.Linear(width, width)
        self.from_sums = nn.Linear(width, width)
        self.from_products = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width)
        self.head = Head(width, outputs)

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        tiles = self.embed(tiles_of(bags, self.widths))
        tiles = (tiles + tiles.mean(0)) / 2
        heads, tails = self.to_heads(tiles).float(), self.to_tails(tiles).float()
        # In half precision, many tails would tie for a place among the neighbours.
        with without_autocast(tiles):
            received = gather_messages(heads, tails, self.neighbours)
        sums = functional.leaky_relu(self.from_sums(heads + received))
        products = functional.leaky_relu(self.from_products(heads * received))
        pooled = self.dropout(sums + products).mean(0, dtype=torch.float32)
        logits: Tensor = self.head(self.norm(pooled))
        return logits
