"""The protocol `finetune` trains the encoder and a linear head together.

Each kind of target has its own head and loss. Every loss is a mean over cases.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from slidebench import Predictor, TrainingData
from slidebench.plugin.interface import UNKNOWN, Case, Cases, Schedule
from slidebench.toolkit import PartialLikelihood, RiskSets, row_aurocs
from slidebench_plugins.protocols.penalised import fitted_rows

Indices = NDArray[np.intp]


class Headed(nn.Module):
    def __init__(self, encoder: nn.Module, width: int, cases: Cases, outputs: int) -> None:
        super().__init__()
        self.encoder, self.cases = encoder, cases
        self.head = nn.Linear(width, outputs)

    def logits(self, batch: Sequence[Case]) -> Tensor:
        vectors = self.cases.encode(self.encoder, batch).float()
        # In half precision a rare biomarker's logits would fall on a handful of values.
        with torch.autocast(vectors.device.type, enabled=False):
            logits: Tensor = self.head(vectors)
        return logits

    def predictions(self, logits: Tensor) -> Tensor:
        return logits

    def quality(self, logits: Tensor, labels: NDArray[Any]) -> float:
        """Scores the validation units. Higher is better."""
        raise NotImplementedError


class Classifier(Headed):
    """Classes weigh alike. Biomarkers get plain cross-entropy, on the calls that are known."""

    labels: Tensor
    class_weights: Tensor

    def __init__(
        self, encoder: nn.Module, width: int, cases: Cases, data: TrainingData, rows: Indices
    ) -> None:
        is_panel = data.kind == "biomarkers"
        super().__init__(encoder, width, cases, data.labels.shape[1] if is_panel else data.classes)
        self.is_panel = is_panel
        self.register_buffer("labels", torch.tensor(data.labels), persistent=False)
        fitted = self.labels[rows]
        if is_panel:
            # Starting at each prevalence spares the first epochs from learning that it is rare.
            positives, negatives = ((fitted == call).sum(0) + 0.5 for call in (1, 0))
            self.head.bias.data = (positives / negatives).log()
        else:
            weights = len(fitted) / (data.classes * fitted.bincount(minlength=data.classes))
            self.register_buffer("class_weights", weights, persistent=False)

    def forward(self, rows: Tensor, batch: Sequence[Case]) -> Tensor:
        logits, labels = self.logits(batch), self.labels[rows]
        if self.is_panel:
            known = (labels != UNKNOWN).float()
            return functional.binary_cross_entropy_with_logits(logits, labels.float(), known)
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return (losses * self.class_weights[labels]).mean()

    def predictions(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.is_panel else logits.softmax(1)

    def quality(self, logits: Tensor, labels: NDArray[Any]) -> float:
        """Biomarkers get their mean AUROC. That of classes soon saturates, so they get log loss."""
        if self.is_panel:
            return float(np.nanmean(row_aurocs(labels.T, logits.numpy().T)))
        logs = logits.log_softmax(1).numpy()[np.arange(len(labels)), labels]
        return float(np.mean([logs[labels == label].mean() for label in np.unique(labels)]))


class _OneOutput(Headed):
    """Starts at the average, so that a short training is not drowned by a random head."""

    targets: Tensor

    def __init__(self, encoder: nn.Module, width: int, cases: Cases, targets: NDArray[Any]) -> None:
        super().__init__(encoder, width, cases, 1)
        self.register_buffer("targets", torch.tensor(targets).float(), persistent=False)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)


class Regressor(_OneOutput):
    """The loss is the squared error, on the target as the training units standardise it."""

    def __init__(
        self, encoder: nn.Module, width: int, cases: Cases, data: TrainingData, rows: Indices
    ) -> None:
        centre, spread = float(data.labels[rows].mean()), float(data.labels[rows].std()) or 1.0
        super().__init__(encoder, width, cases, (data.labels - centre) / spread)
        self.centre, self.spread = centre, spread

    def forward(self, rows: Tensor, batch: Sequence[Case]) -> Tensor:
        return functional.mse_loss(self.logits(batch)[:, 0], self.targets[rows])

    def predictions(self, logits: Tensor) -> Tensor:
        return logits * self.spread + self.centre

    def quality(self, logits: Tensor, labels: NDArray[Any]) -> float:
        return -float(np.square(self.predictions(logits.double()).numpy()[:, 0] - labels).mean())


class HazardModel(_OneOutput):
    """Proportional hazards, with the baseline held at the fitted units' Nelson-Aalen estimate.
    Unlike Cox's partial likelihood, this one needs no other case of the batch."""

    def __init__(
        self, encoder: nn.Module, width: int, cases: Cases, data: TrainingData, rows: Indices
    ) -> None:
        baseline = np.zeros(len(data.labels))
        at_average = PartialLikelihood(RiskSets(data.labels[rows]), np.zeros(len(rows)))
        baseline[rows] = at_average.expected
        super().__init__(encoder, width, cases, np.column_stack([baseline, data.labels[:, 1]]))

    def forward(self, rows: Tensor, batch: Sequence[Case]) -> Tensor:
        risks, (baseline, events) = self.logits(batch)[:, 0], self.targets[rows].T
        return torch.mean(baseline * risks.exp() - events * risks)

    def quality(self, logits: Tensor, labels: NDArray[Any]) -> float:
        return PartialLikelihood(RiskSets(labels), logits.double().numpy()[:, 0]).value


_MODELS: dict[str, type[Classifier | Regressor | HazardModel]] = {
    "classes": Classifier,
    "biomarkers": Classifier,
    "regression": Regressor,
    "survival": HazardModel,
}


def finetune_encoder(data: TrainingData, **options: Any) -> Predictor:
    """Stops early on one tuning pair's validation units, which are never fitted on."""
    finetuning = data.finetuning
    assert finetuning is not None
    cases = finetuning.cases
    schedule, _ = Schedule.take_from(options)
    rows, held_out = _first_usable_pair(data)
    encoder = finetuning.new_encoder()
    smallest = cases.take(cases.tiles.argsort()[:1])
    width = finetuning.apply(lambda batch: cases.encode(encoder, batch), smallest).shape[1]
    with finetuning.seeded():
        model = _MODELS[data.kind](encoder, width, cases, data, rows)

    def validate() -> float:
        assert held_out is not None
        logits = finetuning.apply(model.logits, cases.take(held_out))
        return model.quality(logits, data.labels[held_out])

    def predict(test: Cases) -> NDArray[np.float64]:
        return model.predictions(finetuning.apply(model.logits, test).double()).numpy()

    finetuning.train(
        model, rows, schedule, None if held_out is None else validate, is_additive=True
    )
    return predict


def _first_usable_pair(data: TrainingData) -> tuple[Indices, Indices | None]:
    """Survival needs an event on each side. Without such a pair, nothing stops the training."""
    for pair in data.tuning:
        if data.kind != "survival" or all(data.labels[rows, 1].any() for rows in pair):
            return pair
    return fitted_rows(data), None
