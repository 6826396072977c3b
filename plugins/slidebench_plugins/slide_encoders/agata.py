"""MARBLE's image side: the Agata aggregator and its projection head."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from slidebench import Bag
from slidebench.plugin import interface
from slidebench_plugins.slide_encoders.layers import pack, runs, softmax_by_bag, sum_by_bag

CLASS_TOKEN_WIDTH = {2560: 1280}
"""Virchow's class token comes first, beside its mean token. The paper uses the former."""


class ProjectionHead(nn.Module):
    def __init__(self, input_width: int, width: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Linear(input_width, width)
        self.refine = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.Dropout(dropout))
        self.norm = nn.LayerNorm(width)

    def forward(self, vectors: Tensor) -> Tensor:
        projected = self.project(vectors)
        embeddings: Tensor = self.norm(projected.float() + self.refine(projected))
        return embeddings


class Agata(nn.Module):
    class Options(interface.Options):
        key_width: PositiveInt
        value_width: PositiveInt
        queries: PositiveInt
        width: PositiveInt
        dropout: interface.Fraction

    def __init__(
        self,
        widths: Sequence[int],
        key_width: int,
        value_width: int,
        queries: int,
        width: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.widths = [CLASS_TOKEN_WIDTH.get(given, given) for given in widths]
        self.width, self.dropout = width, dropout
        self.to_keys = nn.Linear(sum(self.widths), key_width)
        self.to_values = nn.Linear(key_width, value_width)
        self.queries = nn.Parameter(torch.randn(queries, key_width))
        self.head = ProjectionHead(value_width, width, dropout)

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        return self.forward_batch([bags])[0]

    def forward_batch(self, cases: Sequence[Sequence[Bag]]) -> Tensor:
        pooled = torch.cat([self._pool(*pack(run, self.widths)) for run in runs(cases)])
        embeddings: Tensor = self.head(pooled)
        return embeddings

    def attention(self, bags: Sequence[Bag]) -> list[Tensor]:
        """For each input, one weight a tile: the mean over the queries. They sum to 1."""
        weights, _ = self._weigh(*pack([bags], self.widths))
        return [weights[:, 0]] * len(bags)

    def _pool(self, tiles: Tensor, lengths: Sequence[int]) -> Tensor:
        weights, keys = self._weigh(tiles, lengths)
        return sum_by_bag(weights, functional.gelu(self.to_values(keys)), lengths)[:, 0]

    def _weigh(self, tiles: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        keys = functional.gelu(self.to_keys(tiles))
        logits = functional.linear(keys, self.queries * keys.shape[1] ** -0.5)
        # The mean of the queries' outputs is the output of their mean weights.
        return softmax_by_bag(logits, lengths).mean(1, keepdim=True), keys
