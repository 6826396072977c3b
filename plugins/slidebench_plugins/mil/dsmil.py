"""DSMIL (Li et al., 2021) weighs the tiles by their likeness to each output's top tile."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from slidebench import Bag, Label, UserError
from slidebench.plugin import interface
from slidebench_plugins.mil.layers import (
    Head,
    one_hot,
    pool,
    take_rows,
    tiles_of,
    without_autocast,
)

MAX_HEAD_WEIGHTS = 2**26
"""The authors' head grows with the square of the outputs. Training this many takes 1 GB."""


class Dsmil(nn.Module):
    class Options(interface.Options):
        query_width: PositiveInt
        mix_outputs: bool

    learned_classes: Tensor
    """This says whether `loss` was given classes, which nothing else tells from biomarkers."""

    def __init__(
        self, widths: Sequence[int], outputs: int, query_width: int, mix_outputs: bool
    ) -> None:
        super().__init__()
        width = sum(widths)
        if mix_outputs and outputs**2 * width > MAX_HEAD_WEIGHTS:
            raise UserError(
                f"DSMIL's last layer would have {outputs**2 * width:,} weights, since each of "
                f"{outputs} outputs reads the pooled features of all. Give each only its own "
                "with --set dsmil.mix_outputs=false."
            )
        self.widths, self.mix_outputs = list(widths), mix_outputs
        self.tile_head = Head(width, outputs)
        self.query = nn.Sequential(
            nn.Linear(width, query_width), nn.ReLU(), nn.Linear(query_width, query_width), nn.Tanh()
        )
        self.head = Head(outputs * width if mix_outputs else width, outputs)
        self.register_buffer("learned_classes", torch.tensor(False))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        logits, _, _ = self._streams(bags)
        # Each class was trained through a sigmoid of its own. A softmax of the raw logits would
        # be too sure, whereas one of their log-sigmoids only scales the sigmoids to sum to 1.
        return torch.where(self.learned_classes, functional.logsigmoid(logits), logits)

    def attention(self, bags: Sequence[Bag]) -> list[Tensor]:
        """Return one weight a tile for each input, as the highest output weighs them."""
        logits, _, weights = self._streams(bags)
        return [take_rows(weights, logits.argmax())] * len(bags)

    def loss(self, bags: Sequence[Bag], label: Label) -> Tensor:
        logits, top_logits, _ = self._streams(bags)
        self.learned_classes.fill_(label.kind == "classes")
        if label.kind != "classes":
            return (label.loss(logits) + label.loss(top_logits)) / 2
        both = torch.stack([logits, top_logits])
        wanted = one_hot(label, len(logits)).expand_as(both)
        loss = functional.binary_cross_entropy_with_logits(both, wanted)
        return label.weight * loss

    def _streams(self, bags: Sequence[Bag]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the bag's logits, each output's top tile logit, and [outputs, tiles] weights."""
        tiles = tiles_of(bags, self.widths)
        queries = self.query(tiles).float()
        tiles = tiles.float()
        top_logits, top_tiles = self.tile_head(tiles).max(0)
        with without_autocast(tiles):
            likeness = take_rows(queries, top_tiles) @ queries.T / queries.shape[1] ** 0.5
        weights = likeness.softmax(1)
        pooled = pool(weights, tiles)
        if self.mix_outputs:
            return self.head(pooled.flatten()), top_logits, weights
        return (pooled * self.head.weight).sum(1) + self.head.bias, top_logits, weights
