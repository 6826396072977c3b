"""TransMIL (Shao et al., 2021) is two layers of Nyström attention with convolutions between."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from slidebench import Bag
from slidebench.plugin import interface
from slidebench_plugins.mil.layers import (
    Head,
    TokenFilter,
    WidthOfHeads,
    merge_heads,
    split_qkv,
    square_side,
    tiles_of,
    without_autocast,
)


def pseudo_inverse(matrices: Tensor) -> Tensor:
    """Approximate it in six steps, from one scale for all heads, as the original does."""
    inverse = matrices.mT / (matrices.sum(-1).max() * matrices.sum(-2).max())
    eye = torch.eye(matrices.shape[-1], device=matrices.device)
    for _ in range(6):
        product = matrices @ inverse
        inverse = inverse @ (13 * eye - product @ (15 * eye - product @ (7 * eye - product))) / 4
    return inverse


class NystromLayer(nn.Module):
    """Tokens attend to each other through landmarks (Xiong et al., 2021), in linear memory."""

    def __init__(self, width: int, landmarks: int, dropout: float) -> None:
        super().__init__()
        self.landmarks = landmarks
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.value_filter = TokenFilter(33)
        self.out = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))

    def forward(self, tokens: Tensor, wanted: int) -> Tensor:
        """Return the first `wanted` of [tokens, width], after they have attended to all."""
        # The padding goes in front and is not masked, as in the original.
        padding = -len(tokens) % self.landmarks
        rows = slice(padding, padding + wanted)
        padded = functional.pad(self.norm(tokens), (0, 0, padding, 0))
        queries, keys, values = split_qkv(self.qkv(padded)[None])
        query_marks, key_marks = self._landmarks(queries), self._landmarks(keys)
        summaries = functional.scaled_dot_product_attention(query_marks, keys, values)
        # An inverse magnifies rounding errors, so it is taken in float32.
        with without_autocast(tokens):
            scores = query_marks.float() @ key_marks.float().mT / keys.shape[-1] ** 0.5
            summaries = pseudo_inverse(scores.softmax(-1)) @ summaries.float()
        attended = functional.scaled_dot_product_attention(
            queries[:, :, rows], key_marks, summaries.to(values.dtype)
        )
        update: Tensor = self.out(merge_heads(attended + self.value_filter(values)[:, :, rows]))
        return tokens[:wanted] + update[0]

    def first_token_scores(self, tokens: Tensor) -> Tensor:
        """Return the first token's exact attention logits, [heads, tokens]."""
        queries, keys, _ = split_qkv(self.qkv(self.norm(tokens))[None])
        return (queries[0, :, :1] @ keys[0].mT)[:, 0].div(keys.shape[-1] ** 0.5).float()

    def _landmarks(self, tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens, 2, (self.landmarks, -1)).mean(3)


class TransMil(nn.Module):
    class Options(interface.Options):
        width: WidthOfHeads
        landmarks: PositiveInt
        dropout: interface.Fraction

    def __init__(
        self, widths: Sequence[int], outputs: int, width: int, landmarks: int, dropout: float
    ) -> None:
        super().__init__()
        self.widths = list(widths)
        self.embed = nn.Sequential(nn.Linear(sum(widths), width), nn.ReLU(inplace=True))
        self.class_token = nn.Parameter(torch.randn(1, width))
        self.first = NystromLayer(width, landmarks, dropout)
        self.position = nn.ModuleList(
            nn.Conv2d(width, width, size, padding=size // 2, groups=width) for size in (7, 5, 3)
        )
        self.second = NystromLayer(width, landmarks, dropout)
        self.norm = nn.LayerNorm(width)
        self.head = Head(width, outputs)

    def forward(self, bags: Sequence[Bag]) -> Tensor:
        class_token = self.second(self._placed_tokens(bags), wanted=1)[0]
        logits: Tensor = self.head(self.norm(class_token))
        return logits

    def attention(self, bags: Sequence[Bag]) -> list[Tensor]:
        """Return one weight a tile for each input: the class token's in the second layer, as a
        mean over heads. These are the exact weights, since Nyström's can be negative."""
        scores = self.second.first_token_scores(self._placed_tokens(bags))
        return [scores[:, 1 : 1 + len(bags[0].features)].softmax(1).mean(0)] * len(bags)

    def _placed_tokens(self, bags: Sequence[Bag]) -> Tensor:
        """Return the second layer's input: the class token, then a square of tiles."""
        tiles = self.embed(tiles_of(bags, self.widths)).float()
        side = square_side(len(tiles))
        # The first tiles repeat to fill the square.
        tokens = torch.cat([self.class_token, tiles, tiles[: side**2 - len(tiles)]])
        tokens = self.first(tokens, wanted=len(tokens))
        grid = tokens[1:].view(1, side, side, -1).permute(0, 3, 1, 2)
        placed = grid
        for convolution in self.position:
            placed = placed + convolution(grid)
        return torch.cat([tokens[:1], placed[0].flatten(1).T])
