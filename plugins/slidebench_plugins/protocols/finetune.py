"""Training the encoder and a linear head together."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench import Predictor, TrainingData
from slidebench.training.cases import Cases
from slidebench.training.loop import Trainer
from slidebench.training.schedule import Schedule
from slidebench_plugins.protocols.heads import Classifier, HazardModel, Regressor
from slidebench_plugins.protocols.penalised import fitted_rows

Indices = NDArray[np.intp]

_MODELS: dict[str, type[Classifier | Regressor | HazardModel]] = {
    "classes": Classifier,
    "biomarkers": Classifier,
    "regression": Regressor,
    "survival": HazardModel,
}


def finetune_encoder(data: TrainingData, **options: Any) -> Predictor:
    """Stops early on one tuning pair's validation units, which are never fitted on."""
    assert data.finetuning is not None
    cases, setting = data.finetuning.cases, data.finetuning.setting
    schedule, _ = Schedule.take_from(options)
    rows, held_out = _first_usable_pair(data)
    encoder = data.finetuning.new_encoder().to(setting.device).eval()
    smallest = cases.take(cases.tiles.argsort()[:1])
    width = setting.apply(lambda batch: cases.encode(encoder, batch), smallest).shape[1]
    with setting.seeded():
        model = _MODELS[data.kind](encoder, width, cases, data, rows)

    def validate() -> float:
        assert held_out is not None
        logits = setting.apply(model.logits, cases.take(held_out))
        return model.quality(logits, data.labels[held_out])

    def predict(test: Cases) -> NDArray[np.float64]:
        return model.predictions(setting.apply(model.logits, test).double()).numpy()

    trainer = Trainer(model, cases, rows, schedule, setting, is_additive=True)
    trainer.train("Fine-tuning", None if held_out is None else validate)
    return predict


def _first_usable_pair(data: TrainingData) -> tuple[Indices, Indices | None]:
    """Survival needs an event on each side. Without such a pair, nothing stops the training."""
    for pair in data.tuning:
        if data.kind != "survival" or all(data.labels[rows, 1].any() for rows in pair):
            return pair
    return fitted_rows(data), None
