"""This module scores a slide's tiles by attention, and turns the scores into a map and a
ranking."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from slidebench.errors import UserError
from slidebench.features.bags import StoredBag
from slidebench.features.slide_model import as_bag
from slidebench.plugin.interface import ModelMembers
from slidebench.plugin.specs import SlideEncoderSpec

if TYPE_CHECKING:
    from slidebench.slides.overview import Box


Floats = NDArray[np.float64]

_SMALLEST_WEIGHT = float(np.finfo(np.float32).smallest_subnormal)
_ALIGNING_PX = 2000


@dataclass(frozen=True)
class TileScores:
    scores: Floats
    coords: NDArray[np.int64] | None = None
    """These are the tiles' top left corners (x, y). Pre-tiled images have none."""
    tile_size: int | None = None


def shifts_for(steps: int) -> list[tuple[float, float]]:
    """Return the shifts of the ordinary grids that together overlap by 1 - 1 / `steps`."""
    return [(x / steps, y / steps) for y, x in product(range(steps), repeat=2)]


def refuse_without_attention(module: Any, spec: SlideEncoderSpec) -> None:
    if not callable(ModelMembers(module).attention):
        raise UserError(
            f"{spec.name} gives its tiles no attention weights, so there is nothing to draw. Use "
            "a result of an encoder that does, such as abmil, or give its module `attention(bags)`."
        )


def score_grids(
    module: Any, spec: SlideEncoderSpec, grids: Iterator[list[StoredBag]], device: torch.device
) -> list[TileScores]:
    """Return the log attention weights for each input. A softmax forgets its logits' level, so all
    grids are put on the first one's. No more than two grids' features are held at once."""
    module = module.to(device).eval()

    def weigh(bags: Sequence[StoredBag]) -> list[Floats]:
        return _weights(module, spec, bags, device)

    first = next(grids)
    sizes = [len(bag.features) for bag in first]
    scores, coords = [weigh(first)], [[bag.coords for bag in first]]
    for grid in grids:
        if spec.needs_coords:
            # It expects one tile a cell, so each grid is a slide of its own.
            scores.append([w * len(w) / n for w, n in zip(weigh(grid), sizes, strict=True)])
        else:
            pairs = zip(first, grid, strict=True)
            both = weigh([StoredBag(np.concatenate([a.features, b.features])) for a, b in pairs])
            scores.append([w[n:] / w[:n].sum() for w, n in zip(both, sizes, strict=True)])
        coords.append([bag.coords for bag in grid])
    return [
        TileScores(
            np.log(np.concatenate([by_input[number] for by_input in scores])),
            np.concatenate([np.asarray(c[number]) for c in coords]) if bag.tile_size else None,
            bag.tile_size,
        )
        for number, bag in enumerate(first)
    ]


def scaled(scores: Floats) -> Floats:
    """Scale the scores to [0, 1] by their minimum and maximum. Equal scores become 0.5."""
    low, high = scores.min(), scores.max()
    return np.asarray((scores - low) / (high - low)) if high > low else np.full_like(scores, 0.5)


def box_around(members: Sequence[TileScores]) -> Box:
    corners = np.concatenate([edge for tiles in members for edge in _edges(tiles)])
    (left, top), (right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
    return left, top, right - left, bottom - top


def paint(tiles: TileScores, box: Box, longest_side: int) -> Floats:
    """Return each pixel's mean score over the tiles that cover it, and NaN where none does."""
    scale = max(box[2:]) / longest_side
    size = np.maximum(1, np.rint(np.array(box[2:]) / scale)).astype(int)
    start, end = (np.rint((edge - box[:2]) * size / box[2:]).astype(int) for edge in _edges(tiles))
    start = start.clip(0, size - 1)
    (x0, y0), (x1, y1) = start.T, end.clip(start + 1, size).T

    def covering(values: Floats) -> Floats:
        # Marks at the corners, summed along both axes, fill every square in one pass.
        marks = np.zeros(size[::-1] + 1)
        for y, x, sign in ((y0, x0, 1), (y0, x1, -1), (y1, x0, -1), (y1, x1, 1)):
            np.add.at(marks, (y, x), sign * values)
        return marks.cumsum(0).cumsum(1)[:-1, :-1]

    counts = covering(np.ones_like(tiles.scores))
    return covering(tiles.scores) / np.where(counts > 0, counts, np.nan)


def combine(members: Sequence[TileScores]) -> tuple[TileScores, Floats]:
    """Return the rescaled mean of the members' scaled scores, and their Pearson correlations."""
    table = np.stack([_on_tiles_of(members[0], member) for member in members])
    shared = table[:, np.isfinite(table).all(0)]
    correlation = np.full((len(members),) * 2, np.nan)
    if shared.shape[1] > 1:
        with np.errstate(invalid="ignore", divide="ignore"):
            correlation[:] = np.corrcoef(shared)
    return replace(members[0], scores=scaled(np.nanmean(table, axis=0))), correlation


def top_tiles(tiles: TileScores, count: int) -> list[int]:
    """Return the rows of the highest-scoring tiles, none of which overlaps a higher one."""
    left = np.argsort(-tiles.scores, kind="stable")
    chosen: list[int] = []
    while len(left) and len(chosen) < count:
        chosen.append(int(left[0]))
        left = left[1:]
        if tiles.coords is not None and tiles.tile_size:
            apart = np.abs(tiles.coords[left] - tiles.coords[chosen[-1]]).max(1)
            left = left[apart >= tiles.tile_size - 1]  # Imported positions are rounded.
    return chosen


def _weights(
    module: Any, spec: SlideEncoderSpec, bags: Sequence[StoredBag], device: torch.device
) -> list[Floats]:
    try:
        with torch.inference_mode():
            given = module.attention([as_bag(bag, torch.float32, device) for bag in bags])
            weights = [tensor.cpu().double().numpy() for tensor in given]
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{spec.name}: `attention` failed with {error!r}") from error
    is_one_a_tile = [w.shape for w in weights] == [bag.features.shape[:1] for bag in bags]
    if not is_one_a_tile or not all(np.isfinite(w).all() and w.min() >= 0 for w in weights):
        raise UserError(
            f"{spec.name}: `attention` must give, for each input, one weight a tile. "
            "They must be finite and not negative."
        )
    return [np.maximum(w, _SMALLEST_WEIGHT) for w in weights]


def _on_tiles_of(first: TileScores, member: TileScores) -> Floats:
    """Return a member's scores at the centres of the first member's tiles."""
    if first.coords is None or (
        first.tile_size == member.tile_size and np.array_equal(first.coords, _edges(member)[0])
    ):
        return member.scores
    box = box_around([first, member])
    painted = paint(member, box, _ALIGNING_PX)
    centres = (np.mean(_edges(first), axis=0) - box[:2]) / box[2:] * painted.shape[::-1]
    x, y = centres.astype(int).T
    return np.asarray(painted[y, x])


def _edges(tiles: TileScores) -> list[NDArray[np.int64]]:
    assert tiles.coords is not None and tiles.tile_size is not None
    return [tiles.coords, tiles.coords + tiles.tile_size]
