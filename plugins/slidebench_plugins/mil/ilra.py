"""ILRA (Xiang and Zhang, 2023) lets tiles attend to each other through a few learned latents."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from slidebench import Bag
from slidebench.plugin import interface
from slidebench_plugins.mil.layers import HEADS, Head, WidthOfHeads, tiles_of


class Block(nn.Module):
    """Each of the queries reads from the sources, and passes through one more layer."""

    def __init__(self, query_width: int, source_width: int, width: int, layer_norm: bool) -> None:
        super().__init__()
        self.to_queries = nn.Linear(query_width, width)
        self.to_keys = nn.Linear(source_width, width)
        self.to_values = nn.Linear(source_width, width)
        self.attend = nn.MultiheadAttention(width, HEADS)
        self.refine = nn.Linear(width, width)
        self.first_norm = nn.LayerNorm(width) if layer_norm else nn.Identity()
        self.second_norm = nn.LayerNorm(width) if layer_norm else nn.Identity()

    def forward(self, queries: Tensor, sources: Tensor) -> Tensor:
        queries, keys, values = self._project(queries, sources)
        attended, _ = self.attend(queries, keys, values, need_weights=False)
        tokens = self.first_norm(queries.float() + attended)
        refined: Tensor = self.second_norm(tokens + self.refine(tokens).relu())
        return refined

    def weights(self, queries: Tensor, sources: Tensor) -> Tensor:
        """Return the attention as a mean over heads, [queries, sources]."""
        weights: Tensor = self.attend(*self._project(queries, sources))[1]
        return weights.float()

    def _project(self, queries: Tensor, sources: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.to_queries(queries), self.to_keys(sources), self.to_values(sources)


class GatedBlock(Block):
    def __init__(self, query_width: int, source_width: int, width: int, layer_norm: bool) -> None:
        super().__init__(query_width, source_width, width, layer_norm)
        self.gate = nn.Sequential(nn.Linear(query_width, width), nn.SiLU())

    def forward(self, queries: Tensor, sources: Tensor) -> Tensor:
        gated: Tensor = super().forward(queries, sources) * self.gate(queries)
        return gated


class LowRankLayer(nn.Module):
    def __init__(self, input_width: int, width: int, latents: int, layer_norm: bool) -> None:
        super().__init__()
        self.latents = nn.Parameter(nn.init.xavier_normal_(torch.empty(latents, width)))
        self.gather = GatedBlock(width, input_width, width, layer_norm)
        self.spread = GatedBlock(input_width, width, width, layer_norm)

    def forward(self, tiles: Tensor) -> Tensor:
        updated: Tensor = self.spread(tiles, self.gather(self.latents, tiles))
        return updated


class Ilra(nn.Module):
    class Options(interface.Options):
        width: WidthOfHeads
        latents: PositiveInt
        layer_norm: bool

    def __init__(
        self, widths: Sequence[int], outputs: int, width: int, latents: int, layer_norm: bool
    ) -> None:
        super().__init__()
        self.widths = list(widths)
        self.layers = nn.Sequential(
            LowRankLayer(sum(widths), width, latents, layer_norm),
            LowRankLayer(width, width, latents, layer_norm),
        )
        self.query = nn.Parameter(nn.init.xavier_normal_(torch.empty(1, width)))
        self.pool = Block(width, width, width, layer_norm)
        self.head = Head(width, outputs)

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        tiles = self.layers(tiles_of(bags, self.widths))
        logits: Tensor = self.head(self.pool(self.query, tiles)[0])
        return logits

    def attention(self, bags: Sequence[Bag]) -> list[Tensor]:
        """Return one weight a tile for each input: the pooling query's, as a mean over heads."""
        tiles = self.layers(tiles_of(bags, self.widths))
        return [self.pool.weights(self.query, tiles)[0]] * len(bags)
