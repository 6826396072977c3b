"""ELF's pretraining is momentum contrast across tile encoders and views, with weak labels.

A case is augmented into two overlapping sets of tiles, seen through two tile encoders. The base and
momentum encoders pool those views in bounded memory.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from slidebench import Bag, PretrainingData
from slidebench.plugin import interface
from slidebench.plugin.interface import UNKNOWN, Schedule
from slidebench_plugins.slide_encoders.elf import WIDTH, Elf
from slidebench_plugins.slide_encoders.layers import info_nce, join, softmax_by_bag, sum_by_bag

OVERLAP = (0.4, 0.9)

CPU_CHUNK_TILES = 4096
GPU_CHUNK_TILES = 65536
KEPT_CHUNKS = 8
"""A batch of more tiles than fill these recomputes its activations in the backward pass."""

PAPER_SLIDES = 53_699
PAPER_EPOCHS = 300
PAPER_MOMENTUM_UPDATES = 4 * PAPER_EPOCHS * PAPER_SLIDES / 768
"""The published code makes four a step."""
LABEL_COLUMNS = ("cancer", "organ")
CROSS_VIEW_SHARE = 0.75
"""Of the contrastive loss: two pairs of weight 1.5, beside two cross-model pairs of 0.5."""


class Views(NamedTuple):
    """Two views of a bag. A tile that they share is listed, and later scored, once."""

    features: Tensor
    tiles: Tensor
    """The first view's own tiles, then the shared ones, then the second view's own."""
    own: int
    """How many tiles each view has to itself."""


def draw_views(bags: Sequence[Bag], view_tiles: int) -> list[Views]:
    """Draws views of two distinct inputs, or of the only one."""
    overlap = float(torch.empty(()).uniform_(*OVERLAP))
    first, *second = (bags[index].features for index in torch.randperm(len(bags))[:2].tolist())
    views = _draw(first, view_tiles, overlap)
    return [views] + [
        # Inputs cut to different grids have no tiles in common to keep.
        views._replace(features=other)
        if other.shape[0] == first.shape[0]
        else _draw(other, view_tiles, overlap)
        for other in second
    ]


def _draw(features: Tensor, view_tiles: int, overlap: float) -> Views:
    available = features.shape[0]
    shared = int(view_tiles * overlap)
    if available < shared:
        shared = available // 3
    own = min(view_tiles - shared, (available - shared) // 2)
    if own == 0:
        shared = max(shared, 1)
    return Views(features, torch.randperm(available)[: shared + 2 * own], own)


def membership(views: Sequence[Views]) -> Tensor:
    """[all their tiles, 2]: whether each is in the first view, and in the second."""
    runs = [(view.own, view.tiles.shape[0] - 2 * view.own, view.own) for view in views]
    pattern = torch.tensor([[True, False], [True, True], [False, True]]).repeat(len(views), 1)
    return pattern.repeat_interleave(torch.tensor(runs).flatten(), 0)


def pool_views(base: Elf, momentum: Elf, views: Sequence[Views]) -> tuple[Tensor, Tensor]:
    """Returns each encoder's [bags, 2 views, 768]. Only the base encoder's has gradients."""
    limit = CPU_CHUNK_TILES if views[0].features.is_cpu else GPU_CHUNK_TILES
    recompute = sum(view.tiles.shape[0] for view in views) > KEPT_CHUNKS * limit
    order, queries, keys = [], [], []
    for indices in _chunks(views, limit):
        arguments = base, momentum, [views[index] for index in indices]
        query, key = (
            checkpoint(_pool_chunk, *arguments, use_reentrant=False, preserve_rng_state=False)
            if recompute
            else _pool_chunk(*arguments)
        )
        order += indices
        queries.append(query)
        keys.append(key)
    restore = torch.tensor(order).argsort().to(queries[0].device)
    return torch.cat(queries)[restore], torch.cat(keys)[restore]


def _chunks(views: Sequence[Views], limit: int) -> Iterator[list[int]]:
    """Yields indices of bags of one width, with at most `limit` tiles unless one bag has more."""
    for width in sorted({view.features.shape[1] for view in views}):
        chunk: list[int] = []
        tiles = 0
        for index, view in enumerate(views):
            if view.features.shape[1] != width:
                continue
            if chunk and tiles + view.tiles.shape[0] > limit:
                yield chunk
                chunk, tiles = [], 0
            chunk.append(index)
            tiles += view.tiles.shape[0]
        yield chunk


def _pool_chunk(base: Elf, momentum: Elf, views: Sequence[Views]) -> tuple[Tensor, Tensor]:
    device = views[0].features.device
    lengths = [view.tiles.shape[0] for view in views]
    chosen = torch.cat([view.tiles for view in views]).to(device).split(lengths)
    features = [
        view.features.index_select(0, tiles) for view, tiles in zip(views, chosen, strict=True)
    ]
    # Standardising has no parameters, so both encoders share it.
    tiles = base.standardise(join(features).float())
    outside = ~membership(views).to(device)

    def pool(encoder: Elf) -> Tensor:
        logits = encoder.score(tiles)[:, None].masked_fill(outside, -torch.inf)
        pooled = sum_by_bag(softmax_by_bag(logits, lengths), tiles, lengths)
        return pooled * encoder.norm.weight + encoder.norm.bias

    # The momentum encoder goes last, so that a recomputation stops before it.
    query = pool(base)
    with torch.no_grad():
        return query, pool(momentum)


class ElfPretraining(nn.Module):
    class Options(interface.Options):
        view_tiles: PositiveInt
        temperature: PositiveFloat
        momentum: interface.Fraction
        scale_epochs: bool

    labels: Tensor
    progress: Tensor

    def __init__(
        self,
        encoder: Elf,
        data: PretrainingData,
        view_tiles: int,
        temperature: float,
        momentum: float,
        scale_epochs: bool,
    ) -> None:
        super().__init__()
        self.view_tiles, self.temperature, self.momentum = view_tiles, temperature, momentum
        self.scale_epochs = scale_epochs
        self.encoder = encoder
        self.momentum_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.predictor = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 2 * WIDTH),
            nn.SiLU(),
            nn.Dropout(0.1),
            nn.Linear(2 * WIDTH, WIDTH),
        )
        self.predictor_norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("progress", torch.zeros(()))

        labels = _weak_labels(data)
        self.heads = nn.ModuleDict(
            {name: nn.Linear(WIDTH, max(codes) + 1) for name, codes in labels.items()}
        )
        self.register_buffer("labels", torch.tensor(list(labels.values())), persistent=False)
        groups = list(zip(*labels.values(), strict=True))
        sizes = Counter(groups)
        self.sampling_weights = [1 / sizes[group] for group in groups] or None

        self.notes = [
            f"ELF's pretraining had no {name} head: the table has no {name} column with two values."
            for name in LABEL_COLUMNS
            if name not in labels
        ]
        if len(data.widths) == 1:
            self.notes.append("With one tile encoder, ELF's pretraining contrasted only views.")

    def adapt_schedule(self, schedule: Schedule, units: int) -> Schedule:
        """A smaller cohort gets fewer epochs, unless the user chose the length."""
        if not self.scale_epochs or schedule.epochs != PAPER_EPOCHS or schedule.max_steps:
            return schedule
        share = min(1, math.cbrt(units / PAPER_SLIDES))
        return schedule.model_copy(update={"epochs": max(1, round(PAPER_EPOCHS * share))})

    def forward(self, rows: Tensor, cases: Sequence[Sequence[Bag]]) -> Tensor:
        views = [view for bags in cases for view in draw_views(bags, self.view_tiles)]
        embeddings, keys = (
            pooled.view(len(cases), -1, 2, WIDTH)
            for pooled in pool_views(self.encoder, self.momentum_encoder, views)
        )
        contrast = self._contrast(embeddings, keys)
        return (contrast + self._classify(rows, embeddings)) / 2 if self.heads else contrast

    def _contrast(self, embeddings: Tensor, keys: Tensor) -> Tensor:
        """Both [case, tile encoder, view, 768]."""
        predicted = self.predictor(embeddings).flatten(1, 2).float()
        queries = torch.stack([self.predictor_norm(view) for view in predicted.unbind(1)], 1)
        queries = queries.view_as(keys)
        loss = info_nce(queries, keys.flip(2), self.temperature).mean()
        if keys.shape[1] > 1:
            cross_model = info_nce(queries, keys.flip(1), self.temperature).mean()
            loss = CROSS_VIEW_SHARE * loss + (1 - CROSS_VIEW_SHARE) * cross_model
        # A pair sums its two directions, each of which MoCo v3 scales by twice the temperature.
        return loss * 4 * self.temperature

    def _classify(self, rows: Tensor, embeddings: Tensor) -> Tensor:
        views = embeddings.flatten(1, 2)
        losses = []
        for head, labels in zip(self.heads.values(), self.labels[:, rows], strict=True):
            targets = labels.repeat_interleave(views.shape[1])
            logits = head(views).flatten(0, 1).float()
            total = functional.cross_entropy(logits, targets, ignore_index=UNKNOWN, reduction="sum")
            losses.append(total / targets.ne(UNKNOWN).sum().clamp(min=1))
        return torch.stack(losses).mean()

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        """Moves the momentum encoder as far as the paper's did over this share of its run."""
        before = float(self.progress)
        self.progress.fill_(progress)
        cooled = (1 + math.cos(math.pi * (before + progress) / 2)) / 2
        updates = PAPER_MOMENTUM_UPDATES * max(0, progress - before)
        kept = (1 - (1 - self.momentum) * cooled) ** updates
        pairs = zip(self.momentum_encoder.parameters(), self.encoder.parameters(), strict=True)
        for slow, fast in pairs:
            slow.lerp_(fast, 1 - kept)

    def trained_encoder(self) -> nn.Module:
        return self.momentum_encoder


def _weak_labels(data: PretrainingData) -> dict[str, list[int]]:
    labels = {}
    for name in LABEL_COLUMNS:
        column = data.columns.get(name, ())
        values = sorted({value for value in column if value is not None})
        if len(values) > 1:
            labels[name] = [UNKNOWN if value is None else values.index(value) for value in column]
    return labels
