"""DTFD-MIL (Zhang et al., 2022) pools a few pseudo-bags, then pools what it distils from them."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from slidebench import Bag, Label, UserError
from slidebench.plugin import interface
from slidebench_plugins.mil.layers import Head, pool, take_rows, tiles_of
from slidebench_plugins.slide_encoders.layers import GatedAttention


class Tier(nn.Module):
    def __init__(self, width: int, gate_width: int, outputs: int) -> None:
        super().__init__()
        self.gate = GatedAttention(width, gate_width)
        self.head = Head(width, outputs)


class Dtfd(nn.Module):
    class Options(interface.Options):
        width: PositiveInt
        gate_width: PositiveInt
        pseudo_bags: PositiveInt
        distil: Literal["afs", "maxs", "maxmins"]

    def __init__(
        self,
        widths: Sequence[int],
        outputs: int,
        width: int,
        gate_width: int,
        pseudo_bags: int,
        distil: str,
    ) -> None:
        super().__init__()
        if distil != "afs" and outputs > 2:
            raise UserError(
                f"With distil={distil}, DTFD ranks tiles by the last output, which cannot stand "
                f"for {outputs} classes or biomarkers. Use --set dtfd.distil=afs."
            )
        self.widths, self.pseudo_bags, self.distil = list(widths), pseudo_bags, distil
        self.embed = nn.Sequential(nn.Linear(sum(widths), width, bias=False), nn.ReLU(inplace=True))
        self.first = Tier(width, gate_width, outputs)
        self.second = Tier(width, gate_width, outputs)

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        return self._tiers(bags)[1]

    def attention(self, bags: Sequence[Bag]) -> list[Tensor]:
        """Return one weight a tile for each input: the first tier's, over the whole bag."""
        scores = self.first.gate(self.embed(tiles_of(bags, self.widths)))
        return [scores.float().softmax(0)] * len(bags)

    def loss(self, bags: Sequence[Bag], label: Label) -> Tensor:
        first_logits, logits = self._tiers(bags)
        return torch.stack([label.loss(row) for row in first_logits]).mean() + label.loss(logits)

    def _tiers(self, bags: Sequence[Bag]) -> tuple[Tensor, Tensor]:
        """Return the first tier's logits for each pseudo-bag, and the second's for the case."""
        tiles = self.embed(tiles_of(bags, self.widths))
        scores = self.first.gate(tiles).float()
        pooled, distilled = [], []
        for rows in self._deal(tiles):
            members, weights = take_rows(tiles, rows), scores.index_select(0, rows).softmax(0)
            pooled.append(pool(weights, members))
            distilled.append(self._distil(members, weights, pooled[-1]))
        # The second tier's loss must not train the first.
        vectors = torch.cat(distilled).detach()
        case = pool(self.second.gate(vectors).float().softmax(0), vectors)
        return self.first.head(torch.stack(pooled)), self.second.head(case)

    def _deal(self, tiles: Tensor) -> list[Tensor]:
        """Deal the rows out like cards. Only training shuffles, so a prediction never varies."""
        arrange = torch.randperm if self.training else torch.arange
        order = arrange(len(tiles), device=tiles.device)
        count = min(self.pseudo_bags, len(tiles))
        return [order[start::count] for start in range(count)]

    @torch.no_grad()
    def _distil(self, tiles: Tensor, weights: Tensor, pooled: Tensor) -> Tensor:
        """Return the one or two vectors that stand for a pseudo-bag in the second tier."""
        if self.distil == "afs":
            return pooled[None]
        logits = self.first.head(weights[:, None] * tiles)
        # The difference ranks as the second class's softmax does, and never saturates.
        evidence = logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits[:, 0]
        rows = [evidence.argmax(), evidence.argmin()]
        return take_rows(tiles, torch.stack(rows if self.distil == "maxmins" else rows[:1]))
