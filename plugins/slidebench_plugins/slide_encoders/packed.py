"""Unequal bags laid end to end, so that a layer runs once a batch and never on padding."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from slidebench import Bag, UserError

DENSE_WEIGHTS = 2**18
"""Up to this many bags x tiles, one product with a mostly zero matrix beats one for each bag."""
CPU_RUN_TILES = 2048
"""A CPU loses more to large allocations than it gains from fewer calls. A GPU takes all at once."""


def runs(cases: Sequence[Sequence[Bag]]) -> Iterator[Sequence[Sequence[Bag]]]:
    """Consecutive cases that are worth packing together."""
    start = tiles = 0
    if cases[0][0].features.is_cpu:
        for index, bags in enumerate(cases):
            length = bags[0].features.shape[0]
            if index > start and tiles + length > CPU_RUN_TILES:
                yield cases[start:index]
                start, tiles = index, 0
            tiles += length
    yield cases[start:]


def pack(cases: Sequence[Sequence[Bag]], widths: Sequence[int]) -> tuple[Tensor, list[int]]:
    """All tiles, with the first `widths` features of each input side by side, and bag lengths."""
    lengths = [bags[0].features.shape[0] for bags in cases]
    inputs = [[bags[index].features for bags in cases] for index in range(len(widths))]
    for features in inputs[1:]:
        for length, other in zip(lengths, features, strict=True):
            if other.shape[0] != length:
                raise UserError(
                    f"This slide encoder joins its inputs tile by tile, but a case has {length} "
                    f"tiles from one and {other.shape[0]} from another. Give them the same "
                    "tiling, such as uni@20x+virchow2@20x, or use one tile encoder."
                )
    columns = [join(features)[:, :width] for features, width in zip(inputs, widths, strict=True)]
    tiles = join(columns, 1)
    device = tiles.device.type
    if torch.is_autocast_enabled(device):
        return tiles.to(torch.get_autocast_dtype(device)), lengths
    return tiles.float(), lengths


def join(features: list[Tensor], dim: int = 0) -> Tensor:
    if len(features) == 1:
        return features[0]
    # A CPU's bfloat16 autocast refuses to concatenate float16.
    with torch.autocast("cpu", enabled=False):
        return torch.cat(features, dim)


def softmax_by_bag(logits: Tensor, lengths: Sequence[int]) -> Tensor:
    """[tiles, columns], each column normalised within each bag, in float32."""
    logits = logits.float()
    if min(lengths) == max(lengths):
        return logits.reshape(len(lengths), lengths[0], -1).softmax(1).flatten(0, 1)
    # Only the narrow logits are padded.
    is_tile = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    places = is_tile.flatten().nonzero()[:, 0].to(logits.device)
    padded = logits.new_full((is_tile.numel(), logits.shape[1]), -torch.inf)
    padded[places] = logits  # Not `index_copy`, which MPS lacks in PyTorch 2.6.
    return padded.view(*is_tile.shape, -1).softmax(1).flatten(0, 1).index_select(0, places)


def sum_by_bag(weights: Tensor, values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Weights [tiles, columns] and values [tiles, width] to sums [bags, columns, width]."""
    bags = len(lengths)
    if min(lengths) == max(lengths):
        return weights.reshape(bags, lengths[0], -1).mT @ values.reshape(bags, lengths[0], -1)
    if bags * len(values) <= DENSE_WEIGHTS:
        owns = torch.eye(bags).repeat_interleave(torch.tensor(lengths), 1).to(weights.device)
        return (owns[:, None] * weights.T) @ values
    pairs = zip(weights.split(list(lengths)), values.split(list(lengths)), strict=True)
    return torch.stack([bag_weights.T @ bag_values for bag_weights, bag_values in pairs])
