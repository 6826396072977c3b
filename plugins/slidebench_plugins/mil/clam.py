"""CLAM (Lu et al., 2021) is gated attention with a second loss on the most and least attended."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from slidebench import Bag, Label
from slidebench.plugin import interface
from slidebench_plugins.mil.layers import (
    Head,
    one_hot,
    pool,
    take_rows,
    tiles_of,
    without_autocast,
)
from slidebench_plugins.slide_encoders.layers import GatedAttention

MARGINS = {"svm": 1.0, "ce": 0.0}
"""The smooth SVM loss is cross-entropy with 1 added to the wrong logit."""


class BranchedGate(GatedAttention):
    """This gate has dropout, and gives float32 logits of [branches, tiles]."""

    def __init__(self, width: int, hidden: int, branches: int, dropout: float) -> None:
        super().__init__(width, hidden)
        self.attention_a.append(nn.Dropout(dropout))
        self.attention_b.append(nn.Dropout(dropout))
        self.attention_c = nn.Linear(hidden, branches)

    def forward(self, tiles: Tensor) -> Tensor:
        return super().forward(tiles).reshape(len(tiles), -1).T.float()


class Clam(nn.Module):
    """CLAM-SB has a single branch of attention, which all outputs share."""

    class Options(interface.Options):
        width: PositiveInt
        gate_width: PositiveInt
        dropout: interface.Fraction
        bag_weight: interface.Fraction
        instance_tiles: PositiveInt
        instance_loss: Literal["svm", "ce"]
        subtyping: bool | None

    def __init__(
        self,
        widths: Sequence[int],
        outputs: int,
        width: int,
        gate_width: int,
        dropout: float,
        bag_weight: float,
        instance_tiles: int,
        instance_loss: str,
        subtyping: bool | None,
        branches: int = 1,
    ) -> None:
        super().__init__()
        self.subtyping = outputs > 2 if subtyping is None else subtyping
        self.widths, self.outputs = list(widths), outputs
        self.bag_weight, self.instance_tiles = bag_weight, instance_tiles
        self.margin = MARGINS[instance_loss]
        self.embed = nn.Sequential(
            nn.Linear(sum(widths), width), nn.ReLU(inplace=True), nn.Dropout(dropout)
        )
        self.gate = BranchedGate(width, gate_width, branches, dropout)
        self.head = Head(width, outputs)
        # Every class has a pair of logits, so that no layer is picked by reading the label.
        self.instance_head = Head(width, 2 * outputs)

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        return self._classify(*self._score(bags))

    def attention(self, bags: Sequence[Bag]) -> list[Tensor]:
        """Return one weight a tile for each input, from the branch of the highest output."""
        scores, tiles = self._score(bags)
        weights = scores.softmax(1).expand(self.outputs, -1)
        return [take_rows(weights, self._classify(scores, tiles).argmax())] * len(bags)

    def loss(self, bags: Sequence[Bag], label: Label) -> Tensor:
        scores, tiles = self._score(bags)
        bag_loss = label.loss(self._classify(scores, tiles))
        if label.kind != "classes":
            return bag_loss
        # The authors balance both terms, by drawing the classes equally often.
        tile_loss = label.weight * self._instance_loss(scores, tiles, label)
        return self.bag_weight * bag_loss + (1 - self.bag_weight) * tile_loss

    def _score(self, bags: Sequence[Bag]) -> tuple[Tensor, Tensor]:
        tiles = self.embed(tiles_of(bags, self.widths))
        return self.gate(tiles), tiles

    def _classify(self, scores: Tensor, tiles: Tensor) -> Tensor:
        """Give each output the pooled vector of its own branch, or of the only one."""
        pooled = pool(scores.softmax(1), tiles)
        return (pooled * self.head.weight).sum(1) + self.head.bias

    def _instance_loss(self, scores: Tensor, tiles: Tensor, label: Label) -> Tensor:
        """The true class should accept its most attended tiles and reject its least attended.
        With subtyping, every other class should reject its most attended."""
        count = self.instance_tiles if len(tiles) >= self.instance_tiles else len(tiles) // 2
        if count == 0:
            return scores.new_zeros(())
        most = self._evidence(take_rows(tiles, scores.topk(count).indices))
        least = self._evidence(take_rows(tiles, scores.topk(count, largest=False).indices))
        is_true = one_hot(label, self.outputs)
        loss = (is_true * (self._penalty(-most) + self._penalty(least))).sum() / 2
        if not self.subtyping:
            return loss
        return (loss + ((1 - is_true) * self._penalty(most)).sum()) / self.outputs

    def _evidence(self, tiles: Tensor) -> Tensor:
        """Turn [branches, tiles, width] into each class's log odds for them, [classes, tiles]."""
        weights = self.instance_head.weight.view(self.outputs, 2, -1)
        with without_autocast(tiles):
            logits = weights @ tiles.float().mT + self.instance_head.bias.view(-1, 2, 1)
        return logits[:, 1] - logits[:, 0]

    def _penalty(self, wrong_evidence: Tensor) -> Tensor:
        return functional.softplus(wrong_evidence + self.margin).mean(1)


class MultiBranchClam(Clam):
    """CLAM-MB has a branch of attention for each output."""

    Options = Clam.Options

    def __init__(self, widths: Sequence[int], outputs: int, **options: Any) -> None:
        super().__init__(widths, outputs, branches=outputs, **options)
