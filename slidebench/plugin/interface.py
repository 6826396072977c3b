"""What the core hands to a plugin's code, and what it expects back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from numpy import float32, float64, intp
    from numpy.typing import NDArray
    from torch import Tensor

    from slidebench.training.context import Finetuning

UNKNOWN = -1
"""In an array of labels: not measured, which is not the same as negative."""

AlterationKind = Literal["mutation", "amplification", "deletion", "fusion"]
LabelKind = Literal["classes", "biomarkers", "regression", "survival"]


@dataclass(frozen=True)
class Bag:
    """One tile encoder's features for a case. A slide encoder gets a list, one for each input."""

    features: Tensor
    """[tiles, width]. float32, except in training under autocast, where it may be half."""
    coords: Tensor | None = None
    """[tiles, 2], int64: each tile's top-left (x, y) in level-0 pixels."""
    tile_size: int | None = None
    """A tile's side in level-0 pixels."""


@dataclass(frozen=True)
class TrainingData:
    """All that a protocol may learn from. No test patient is in it."""

    embeddings: NDArray[float32]
    """[units, width]. For a protocol that trains the encoder the width is 0: see `finetuning`."""
    labels: NDArray[Any]
    """By `kind`: [units] class indices; [units, biomarkers] of 0, 1 and `UNKNOWN`; [units] of
    floats; or [units, 2] of floats, the time and then 1 for an event or 0 for censoring."""
    classes: int
    """0 for regression and survival."""
    tuning: Sequence[tuple[NDArray[intp], NDArray[intp]]]
    """(fit, validate) rows for choosing settings. Each pair keeps patients whole."""
    seed: int
    refit: bool = True
    """If false there is one tuning pair, and its validation rows must never be fitted on."""
    finetuning: Finetuning | None = None
    kind: LabelKind = field(kw_only=True)


class Predictor(Protocol):
    def __call__(self, inputs: Any, /) -> NDArray[float64]:
        """From embeddings (or `Cases`, if the protocol trains the encoder) to probabilities:
        [units, classes] or, for biomarkers, [units, biomarkers] of being positive. For
        regression [units, 1] values, and for survival [units, 1] log hazards."""


@dataclass(frozen=True, order=True)
class Biomarker:
    gene: str
    kind: AlterationKind

    def __str__(self) -> str:
        return f"{self.gene} {self.kind}"


@dataclass(frozen=True)
class Profile:
    """What was found in one patient's tumour, less any gene that is hidden from pretraining."""

    biomarkers: tuple[Biomarker, ...]
    changes: tuple[tuple[str, str], ...] = ()
    """(gene, HGVS protein change as the study wrote it, perhaps empty), one a mutation."""
    cancer_type: str | None = None
    panel: str | None = None
    sample_type: str | None = None


@dataclass(frozen=True)
class PretrainingData:
    """The units that a split offers for pretraining. Every sequence has one item a unit."""

    widths: Sequence[int]
    tiles: Sequence[int]
    """How many tiles each unit has."""
    columns: Mapping[str, Sequence[str | None]] = field(default_factory=dict)
    """`cancer`, `organ` and `stratum`, where the table has them."""
    profiles: Sequence[Profile] | None = None
    study: Path | None = None
    """The study's folder, in which a plugin may look for annotation files of its own."""
    device: str = "auto"
    """The run's device, for any model that an objective runs while it is built."""
