"""MARBLE's pretraining aligns slides with what is known about a patient's biomarkers.

A genomic side maps a batch's row numbers to [batch, `width`].
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

import slidebench_plugins.knowledge.embed as embed
from slidebench import Bag, PretrainingData, Profile
from slidebench.plugin import interface
from slidebench.toolkit import digest_of
from slidebench_plugins.knowledge.settings import Settings
from slidebench_plugins.slide_encoders.agata import Agata, ProjectionHead
from slidebench_plugins.slide_encoders.layers import info_nce

MIN_TEMPERATURE = 0.01


class SingleQueryAttention(nn.Module):
    """Heads as wide as the tokens, without biases (the paper's equation 7)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        bound = width**-0.5
        self.query = nn.Parameter(torch.randn(width))
        self.to_queries, self.to_keys, self.to_values = (
            nn.Parameter(torch.empty(heads, width, width).uniform_(-bound, bound)) for _ in range(3)
        )
        self.to_output = nn.Linear(heads * width, width, bias=False)

    def forward(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """`counts` [sets, tokens] says how often each of `tokens` [tokens, width] is in a set."""
        # With one query, the key map can act on it and the value map on the pooled token, so no
        # token is ever projected.
        probes = (self.query[None, None] @ self.to_queries) @ self.to_keys.mT
        logits = (probes[:, 0] @ tokens.T).float() * tokens.shape[1] ** -0.5
        pooled = (logits[:, None] + counts.log()).softmax(2) @ tokens
        attended: Tensor = self.to_output((pooled @ self.to_values).transpose(0, 1).flatten(1))
        return attended


class BiomarkerSets(nn.Module):
    """Attention over a patient's biomarker vectors, a null token and a metadata token."""

    vectors: Tensor
    metadata: Tensor

    def __init__(
        self,
        vectors: Tensor,
        members: Sequence[Sequence[int]],
        profiles: Sequence[Profile],
        heads: int,
    ) -> None:
        super().__init__()
        self.members = members
        self.width = width = vectors.shape[1]
        panels = _one_hot([profile.panel for profile in profiles])
        sample_types = _one_hot([profile.sample_type for profile in profiles])
        self.register_buffer("vectors", vectors, persistent=False)
        self.register_buffer("metadata", torch.cat([panels, sample_types], 1), persistent=False)
        self.mlp = _mlp(width, width)
        self.null_token = nn.Parameter(0.02 * torch.randn(1, width))
        self.embed_metadata = nn.Linear(self.metadata.shape[1], width)
        self.attention = SingleQueryAttention(width, heads)

    def forward(self, rows: Tensor) -> Tensor:
        sets, items = _pairs(self.members, rows)
        distinct, columns = items.unique(return_inverse=True)
        counts = torch.zeros(len(rows), len(distinct))
        counts.index_put_((sets, columns), torch.ones(()), accumulate=True)
        counts = torch.cat([counts, torch.ones(len(rows), 1), torch.eye(len(rows))], 1)
        tokens = [
            self.mlp(self.vectors[distinct.to(rows.device)]),
            self.null_token,
            self.embed_metadata(self.metadata[rows]),
        ]
        pooled: Tensor = self.attention(torch.cat(tokens), counts.to(rows.device))
        return pooled


class MultiHot(nn.Module):
    """Which biomarkers a patient has, and nothing about what they are."""

    def __init__(self, profiles: Sequence[Profile], width: int) -> None:
        super().__init__()
        seen = sorted({biomarker for profile in profiles for biomarker in profile.biomarkers})
        column = {biomarker: index for index, biomarker in enumerate(seen)}
        self.members = [[column[found] for found in profile.biomarkers] for profile in profiles]
        self.width, self.biomarkers = width, len(seen)
        self.mlp = _mlp(len(seen), width)

    def forward(self, rows: Tensor) -> Tensor:
        present = torch.zeros(len(rows), self.biomarkers)
        present[_pairs(self.members, rows)] = 1
        embedded: Tensor = self.mlp(present.to(rows.device))
        return embedded


class Summaries(nn.Module):
    """One fixed vector a patient, which leaves nothing to aggregate. Zeros where there is none."""

    vectors: Tensor

    def __init__(self, vectors: Tensor, members: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.width = vectors.shape[1]
        by_patient = [vectors[list(items)].sum(0) / max(1, len(items)) for items in members]
        self.register_buffer("vectors", torch.stack(by_patient), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        return self.vectors[rows]


def _mlp(input_width: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))


def _pairs(members: Sequence[Sequence[int]], rows: Tensor) -> tuple[Tensor, Tensor]:
    """For every item of every row: the row's place in the batch, and the item. On the CPU."""
    chosen = [members[row] for row in rows.tolist()]
    places = torch.repeat_interleave(torch.tensor([len(items) for items in chosen]))
    return places, torch.tensor([item for items in chosen for item in items], dtype=torch.int64)


def _one_hot(values: Sequence[str | None]) -> Tensor:
    """A missing value is a category of its own."""
    names = [value or "" for value in values]
    categories = sorted(set(names))
    return torch.eye(len(categories))[[categories.index(name) for name in names]]


GenomicSide = BiomarkerSets | MultiHot | Summaries


class Alignment(nn.Module):
    """A weighted sum of symmetric contrastive losses, one for each genomic side."""

    def __init__(
        self,
        encoder: Agata,
        sides: Sequence[tuple[GenomicSide, float]],
        temperature: float,
        knowledge: Sequence[embed.Knowledge] = (),
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.sides = nn.ModuleList(
            nn.Sequential(side, ProjectionHead(side.width, encoder.width, encoder.dropout))
            for side, _ in sides
        )
        self.shares = [share for _, share in sides]
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        self.notes = list(dict.fromkeys(note for source in knowledge for note in source.notes))
        self.fingerprint = digest_of(
            b"".join(s.vectors.tobytes() + json.dumps(s.members).encode() for s in knowledge)
        )

    def forward(self, rows: Tensor, cases: Sequence[Sequence[Bag]]) -> Tensor:
        images = self.encoder.forward_batch(cases)
        temperature = self.log_temperature.exp().clamp(min=MIN_TEMPERATURE)
        losses = []
        for side, share in zip(self.sides, self.shares, strict=True):
            pairs = torch.stack([images, side(rows)], 1)
            losses.append(share * info_nce(pairs, pairs.flip(1), temperature).sum())
        return torch.stack(losses).sum()


class Marble(Alignment):
    """`text_weight` is the paper's lambda. A side whose weight is 0 is never built."""

    class Options(Settings):
        text_weight: interface.Fraction = Field(strict=True)
        heads: PositiveInt = Field(strict=True)
        temperature: PositiveFloat = Field(strict=True)

    def __init__(
        self,
        encoder: Agata,
        data: PretrainingData,
        text_weight: float,
        heads: int,
        temperature: float,
        **settings: Any,
    ) -> None:
        self.check(data, text_weight, heads, temperature, **settings)
        sources = (embed.biomarker_texts, text_weight), (embed.mutant_proteins, 1 - text_weight)
        profiles, sides, knowledge = embed.profiles_of(data), [], []
        for source, share in sources:
            if share == 0:
                continue
            # Loading a language model draws random numbers, and finding it cached draws none.
            with torch.random.fork_rng(devices=[]):
                known = source(data, Settings(**settings))
            vectors = torch.tensor(known.vectors)
            sides.append((BiomarkerSets(vectors, known.members, profiles, heads), share))
            knowledge.append(known)
        super().__init__(encoder, sides, temperature, knowledge)

    @staticmethod
    def check(
        data: PretrainingData, text_weight: float, heads: int, temperature: float, **settings: Any
    ) -> None:
        embed.check(data, Settings(**settings), text=text_weight > 0, proteins=text_weight < 1)


class MarbleSummary(Alignment):
    class Options(Settings):
        temperature: PositiveFloat = Field(strict=True)

    def __init__(
        self, encoder: Agata, data: PretrainingData, temperature: float, **settings: Any
    ) -> None:
        self.check(data, temperature, **settings)
        with torch.random.fork_rng(devices=[]):
            known = embed.patient_summaries(data, Settings(**settings))
        side = Summaries(torch.tensor(known.vectors), known.members)
        super().__init__(encoder, [(side, 1)], temperature, [known])

    @staticmethod
    def check(data: PretrainingData, temperature: float, **settings: Any) -> None:
        embed.check(data, Settings(**settings), text=True, proteins=False, summaries=True)


class MarbleMultiHot(Alignment):
    class Options(interface.Options):
        biomarker_width: PositiveInt
        temperature: PositiveFloat

    def __init__(
        self, encoder: Agata, data: PretrainingData, biomarker_width: int, temperature: float
    ) -> None:
        side = MultiHot(embed.profiles_of(data), biomarker_width)
        super().__init__(encoder, [(side, 1)], temperature)

    @staticmethod
    def check(data: PretrainingData, biomarker_width: int, temperature: float) -> None:
        embed.profiles_of(data)
