"""This module decides which fitted models are kept, and gathers them for a result.

A model's arrays go into the cache entry that holds its predictions, so the two cannot disagree.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np

from slidebench.cache.keys import key_of, spec_key
from slidebench.cohort.design import Design, Keep, TargetData
from slidebench.cohort.folds import Fold
from slidebench.errors import UserError, abbreviate
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.prepare import CohortData
from slidebench.evaluation.pretraining import Pretrained
from slidebench.features.bags import BagSource
from slidebench.features.extracted import Extracted
from slidebench.features.imported import Imported
from slidebench.features.mode import Mode
from slidebench.models.model import Model
from slidebench.plugin.interface import PredictorMembers
from slidebench.plugin.specs import SlideEncoderSpec
from slidebench.results.models import (
    ENCODER,
    PREDICTOR,
    Arrays,
    KeptInput,
    KeptModel,
    KeptModels,
    KeptTarget,
    TrainedOn,
)
from slidebench.results.predictions import Predictions
from slidebench.terminal import log

if TYPE_CHECKING:
    from torch import nn

MAX_BYTES = 2 * 10**9
"""By default, a result's models take no more than this, with those of tuning's other candidates."""
_NOTABLE_BYTES = 10**8


def checked_keep(keep: str) -> Keep:
    for choice in get_args(Keep):
        if keep == choice:
            return choice  # type: ignore[no-any-return]
    raise UserError(f"--keep-models takes auto, all or none, not '{keep}'.")


@dataclass(frozen=True)
class CachedModel:
    """This says where the cache has one fold's model, and what the model was built from."""

    file: Path
    pretrained: Path | None
    seed: int
    encoder: Encoder


class Gathered(NamedTuple):
    models: KeptModels
    files: dict[str, Path]
    """The cache has each file that they name."""


@dataclass
class Watched:
    """This makes encoders for a protocol, and remembers them so that their weights can be kept."""

    start: Callable[[], "nn.Module"]
    made: list["nn.Module"] = field(default_factory=list)
    """Only the first two are held, since more than one cannot be kept."""

    def __call__(self) -> "nn.Module":
        module = self.start()
        self.made = [*self.made, module][:2]
        return module

    def weights(self) -> Arrays | None:
        """Returns None unless there was one module, whose state is all plain tensors."""
        if len(self.made) != 1:
            return None
        import torch

        try:
            return {
                name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(
                    force=True
                )
                for name, tensor in self.made[0].state_dict().items()
            }
        except (AttributeError, TypeError):
            return None


class Keeper:
    """A keeper holds the rule for one encoder on one design."""

    def __init__(self, encoder: Encoder, design: Design, candidates: int = 1) -> None:
        self._encoder, self._keep = encoder, design.keep_models
        self._count = candidates * sum(len(kept_folds(t)) for t in encoder.fitted_targets(design))
        is_useful = bool(encoder.protocol.restore) or not encoder.is_frozen
        self.keeps_any = is_useful and self._keep != "none"
        self._mark = "has_model" if encoder.protocol.restore else "has_encoder"
        """An entry's metadata has this key unless fitting again could give it a model."""

    def wants(self, target: TargetData, fold: Fold) -> bool:
        """Half-samples, and the inner folds that tuning fits, are not among the target's folds."""
        kept = (target.folds[number].train_val for number in kept_folds(target))
        if not self.keeps_any or fold.half_sample:
            return False
        return any(np.array_equal(fold.train_val, rows) for rows in kept)

    def must_refit(self, target: TargetData, fold: Fold, metadata: Mapping[str, Any]) -> bool:
        """Cached predictions are given up for the sake of their model only on request."""
        return self._keep == "all" and self.wants(target, fold) and self._mark not in metadata

    def entry(
        self, target: TargetData, fold: Fold, predictor: Any, encoders: Watched
    ) -> tuple[Arrays, dict[str, Any]]:
        """Returns the arrays and the metadata to cache with the predictor's outputs."""
        if not self.wants(target, fold):
            return {}, {}
        protocol, arrays = self._encoder.protocol, Arrays()
        if protocol.trains_encoder:
            weights = encoders.weights()
            if weights is None or any("/" in name for name in weights):
                return {}, {self._mark: False}
            arrays |= {ENCODER + name: values for name, values in weights.items()}
        if protocol.restore:
            arrays |= {PREDICTOR + n: a for n, a in _state_of(predictor, protocol.name).items()}
        size = sum(values.nbytes for values in arrays.values())
        if self._keep == "auto" and size * self._count > MAX_BYTES:
            return {}, {}
        return arrays, {self._mark: True}

    def model(
        self, file: Path, metadata: Mapping[str, Any], start: Model[SlideEncoderSpec], seed: int
    ) -> CachedModel | None:
        """Returns the model in a cache entry, whose fit started from the encoder `start`."""
        if not metadata.get(self._mark):
            return None
        is_finetuned = self._encoder.protocol.trains_encoder
        pretrained = start.file if isinstance(start, Pretrained) and not is_finetuned else None
        return CachedModel(file, pretrained, seed, self._encoder)


def kept_folds(target: TargetData) -> list[int]:
    """Of several training sizes, only the largest is kept."""
    largest = _largest_k(target)
    return [number for number, fold in enumerate(target.folds) if fold.k == largest]


def gather(
    data: CohortData,
    encoder: Encoder,
    design: Design,
    models: Mapping[str, Sequence[CachedModel | None]],
    predictions: Sequence[Predictions],
) -> Gathered | None:
    """Returns the index and the files of the targets whose models the cache has in full."""
    if not Keeper(encoder, design).keeps_any:
        return None
    wanted, files = encoder.fitted_targets(design), dict[str, Path]()
    whole: list[tuple[TargetData, dict[int, CachedModel]]] = []
    for target in wanted:
        numbers = kept_folds(target)
        found = {number: model for number in numbers if (model := models[target.title][number])}
        if len(found) == len(numbers):
            whole.append((target, found))
            files |= {f.name: f for m in found.values() for f in (m.file, m.pretrained) if f}
    try:
        size = sum(file.stat().st_size for file in files.values())
    except FileNotFoundError:  # The cache was pruned during the run.
        whole, size = [], 0
    if design.keep_models == "auto" and size > MAX_BYTES:
        whole = []
    _report(encoder, wanted, [target for target, _ in whole], size)
    if not whole:
        return None
    task, inputs = data.plan.task, data.inputs(encoder, design.units)
    index = KeptModels(
        unit=task.spec.unit,
        slide_column=task.spec.columns.slide,
        patient_column=task.spec.columns.patient,
        masks=task.spec.masks,
        task_options=dict(task.options),
        is_stand_in=task.is_stand_in,
        has_slides=bool(task.spec.slides),
        encoder_key=encoder.model.key(inputs.widths),
        protocol_key=spec_key(encoder.protocol),
        inputs=[_input(data, *pair) for pair in zip(inputs.sources, inputs.widths, strict=True)],
        targets=[_target(target, found, predictions) for target, found in whole],
        trained_on=_trained_on(data, encoder, design, [target for target, _ in whole]),
    )
    return Gathered(index, files)


def key_of_tiles(source: Extracted) -> str:
    """The key covers all that makes a tile encoder's features, except the slide."""
    tiling, columns = source.tiling, source.model.spec.columns
    return key_of(source.namespace.folder.name, tiling.px, tiling.mpp, columns)


def contents_of(data: CohortData, sources: Sequence[BagSource], slide: str) -> set[str]:
    """Returns the digests by which a slide is recognised under another name."""
    known = data.plan.slides.get(slide)
    digests = {data.metadata[source][slide].key for source in sources}
    return digests | ({known.digest} if known and known.digest else set())


def _largest_k(target: TargetData) -> int | None:
    return max((fold.k for fold in target.folds if fold.k), default=None)


def _state_of(predictor: Any, protocol: str) -> Arrays:
    state = PredictorMembers(predictor).state
    found = state() if callable(state) else None
    if isinstance(found, Mapping):
        arrays = {name: np.asarray(values) for name, values in found.items()}
        are_named = all(isinstance(name, str) and "/" not in name for name in arrays)
        if are_named and all(values.dtype.kind in "biuf" for values in arrays.values()):
            return arrays
    raise UserError(
        f"The protocol {protocol} has `restore`, so its predictor needs `state()`, which gives "
        "arrays of numbers, by names without a slash."
    )


def _report(
    encoder: Encoder, wanted: Sequence[TargetData], kept: Sequence[TargetData], size: int
) -> None:
    titles = {target.title for target in kept}
    if lacking := [f"'{target.title}'" for target in wanted if target.title not in titles]:
        log.info(
            "%s: no models are kept for %s. They would take over %g GB, or the cache had only "
            "their predictions. `predict` needs a run with --keep-models all.",
            *(encoder.name, abbreviate(lacking, 3), MAX_BYTES / 1e9),
        )
    if kept and size > _NOTABLE_BYTES:
        advice = "--keep-models none saves the room"
        log.info("%s: the kept models take %s MB. %s.", encoder.name, f"{size // 10**6:,}", advice)


def _input(data: CohortData, source: BagSource, width: int) -> KeptInput:
    if isinstance(source, Extracted):
        origin: dict[str, Any] = {"encoder": source.name.partition("@")[0]}
        origin |= {"patch_size": source.tiling.px, "fast": source.mode == Mode.FAST}
        origin |= {"target_magnification": source.tiling.magnification}
        return KeptInput(name=source.name, width=width, key=key_of_tiles(source), origin=origin)
    assert isinstance(source, Imported)
    features, slide = data.plan.task.spec.features[source.name], data.cohort.slide_ids[0]
    return KeptInput(name=source.name, width=width, features=features, origin=source.origin(slide))


def _target(
    target: TargetData, models: Mapping[int, CachedModel], predictions: Sequence[Predictions]
) -> KeptTarget:
    thresholds = [
        fit.thresholds
        for own in predictions
        if own.target.title == target.title and own.k == _largest_k(target)
        for fit in own.fits
        if fit.thresholds is not None
    ]
    return KeptTarget(
        name=target.name,
        group=target.group,
        kind=target.kind.name,
        outputs=list(target.outputs),
        counted=target.counted.tolist(),
        # A threshold that calls everyone positive is minus infinity.
        thresholds=np.clip(thresholds, 0, 1).mean(axis=0).tolist() if thresholds else None,
        models=[
            KeptModel(
                fold=number,
                seed=model.seed,
                file=model.file.name,
                pretrained=model.pretrained.name if model.pretrained else None,
                encoder_options=model.encoder.model.spec.options,
                protocol_options=model.encoder.protocol.options,
            )
            for number, model in models.items()
        ],
    )


def _trained_on(
    data: CohortData, encoder: Encoder, design: Design, targets: Sequence[TargetData]
) -> TrainedOn:
    folds = [target.folds[number] for target in targets for number in kept_folds(target)]
    rows = [fold.train_val for fold in folds]
    rows += [fold.pretrain for fold in folds if encoder.pretrains]
    units = [design.units[row] for row in np.unique(np.concatenate(rows))]
    slides, sources = [slide for u in units for slide in u.slides], data.plan.sources_of(encoder)
    return TrainedOn(
        contents=sorted({mark for slide in slides for mark in contents_of(data, sources, slide)}),
        slides=slides,
        patients=sorted({unit.patient for unit in units}),
    )
