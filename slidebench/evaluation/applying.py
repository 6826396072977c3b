"""This module rebuilds a result's kept models, and applies them to a new cohort."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import files_digest, key_of, spec_key
from slidebench.cohort.design import Design
from slidebench.errors import UserError
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.prepare import CohortData
from slidebench.evaluation.pretraining import Pretrained, Trainable
from slidebench.features.embeddings import embed_units
from slidebench.models.model import Model
from slidebench.plugin.code import load_code
from slidebench.plugin.interface import SavedPredictor
from slidebench.plugin.specs import SlideEncoderSpec
from slidebench.results.models import MODELS_FOLDER, KeptModel, KeptModels, KeptTarget
from slidebench.targets.kinds import KINDS
from slidebench.terminal import progress

if TYPE_CHECKING:
    from torch import nn


def apply_models(
    result: Path, kept: KeptModels, data: CohortData, design: Design, device: str
) -> Iterator[NDArray[np.float64]]:
    """Yields each target's [units, outputs that count], as the mean of its models."""
    applier = _Applier(result, data, design, device)
    with progress("Predicting", sum(len(target.models) for target in kept.targets)) as advance:
        for target in kept.targets:
            total = np.zeros((len(design.units), len(target.outputs)))
            for model in target.models:
                total += applier.predict(target, model)
                advance(1)
            yield total[:, target.counted] / len(target.models)


def kept_encoder(
    result: Path, encoder: Encoder, model: KeptModel, widths: list[int], outputs: int
) -> "nn.Module":
    """Returns the slide encoder as the run left it in this fold, on the CPU."""
    trained = _trained(result, encoder, model)
    try:
        return trained.start(*trained.spec.arguments(widths, outputs), seed=model.seed).eval()
    except RuntimeError as error:
        raise UserError(f"The kept weights do not fit {trained.spec.name}: {error}") from error


def kept_spec(encoder: Encoder, model: KeptModel) -> SlideEncoderSpec:
    return encoder.model.spec.model_copy(update={"options": model.encoder_options})


def _trained(result: Path, encoder: Encoder, model: KeptModel) -> Pretrained:
    file = result / MODELS_FOLDER / (model.pretrained or model.file)
    spec, state = kept_spec(encoder, model), model.encoder_arrays(result)
    # Pretraining again on other hardware would give the file's name to other weights.
    key = key_of(spec_key(spec), files_digest([file]))
    return Pretrained(spec, state_key=key, file=file, state=state)


class _Applier:
    def __init__(self, result: Path, data: CohortData, design: Design, device: str) -> None:
        self._result, self._encoder = result, data.plan.encoders[0]
        self._new = Trainable(data, self._encoder, design, device)
        self._embeddings: dict[str, NDArray[np.float32]] = {}

    def predict(self, target: KeptTarget, model: KeptModel) -> NDArray[np.float64]:
        if not self._encoder.protocol.trains_encoder:
            return self._predict(target, model)
        return self._new.cases.store.yielding_memory(lambda: self._predict(target, model))

    def _predict(self, target: KeptTarget, model: KeptModel) -> NDArray[np.float64]:
        protocol, new = self._encoder.protocol, self._new
        if protocol.restore is None:
            raise UserError(f"The protocol {protocol.name} no longer has `restore`.")
        saved = SavedPredictor(model.predictor_arrays(self._result), KINDS[target.kind].label_kind)
        inputs: Any
        if protocol.trains_encoder:
            from slidebench.training.loop import Finetuner

            def start() -> "nn.Module":
                widths, outputs = new.inputs.widths, len(target.outputs)
                return kept_encoder(self._result, self._encoder, model, widths, outputs)

            inputs, context = new.cases, replace(new.context, seed=model.seed)
            has_head = self._encoder.model.spec.has_head
            saved = replace(saved, finetuning=Finetuner(inputs, start, context, has_head))
        else:
            inputs = self._embedded(model).copy()  # A predictor may work in place.
        predictor = load_code(protocol.restore)(saved, **model.protocol_options)
        found, shape = np.asarray(predictor(inputs), np.float64), (len(inputs), len(target.outputs))
        if found.shape != shape:
            raise UserError(
                f"The restored predictor of {protocol.name} must give outputs of shape "
                f"{list(shape)}; it gave {list(found.shape)}."
            )
        return found

    def _embedded(self, model: KeptModel) -> NDArray[np.float32]:
        if (key := key_of(model.pretrained, model.encoder_options)) not in self._embeddings:
            encoder, new = self._encoder, self._new
            frozen: Model[SlideEncoderSpec] = replace(encoder.model, spec=kept_spec(encoder, model))
            if model.pretrained:
                frozen = _trained(self._result, encoder, model)
            embedded = embed_units(frozen, new.inputs, new.plan.cache, new.device, new.plan.exact)
            self._embeddings[key] = embedded.vectors
        return self._embeddings[key]
