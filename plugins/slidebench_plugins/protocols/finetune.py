"""The protocol `finetune` trains the encoder together with a linear head, or with its own.

Each kind of target has a standard loss, which the encoder may add to or replace. Every loss is a
mean over cases.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from slidebench import FitReport, Label, Predictor, SavedPredictor, TrainingData
from slidebench.plugin.interface import (
    UNKNOWN,
    Case,
    Cases,
    ContractError,
    Finetuning,
    ModelMembers,
    Schedule,
)
from slidebench.toolkit import PartialLikelihood, RiskSets, row_aurocs
from slidebench_plugins.protocols.penalised import fitted_rows

Indices = NDArray[np.intp]


class Headed(nn.Module):
    """This is the objective. `width` is that of the encoder's vector, or None if it has a head."""

    validation_metric: str
    labels: Tensor
    used_standard_loss: Tensor
    """It is false until an encoder's own loss calls `label.loss`. Snapshots keep it."""

    def __init__(
        self, encoder: nn.Module, width: int | None, cases: Cases, data: TrainingData, outputs: int
    ) -> None:
        super().__init__()
        self.encoder, self.cases, self.kind, self.outputs = encoder, cases, data.kind, outputs
        self.head = None if width is None else nn.Linear(width, outputs)
        self.has_own_loss = ModelMembers(encoder).has_loss
        labels = torch.tensor(data.labels)
        labels = labels.float() if labels.is_floating_point() else labels
        self.register_buffer("labels", labels, persistent=False)
        is_used = torch.tensor(not self.has_own_loss)
        self.register_buffer("used_standard_loss", is_used, persistent=self.has_own_loss)

    def forward(self, rows: Tensor, batch: Sequence[Case]) -> Tensor:
        if not self.has_own_loss:
            return self.standard_loss(self.logits(batch), rows)
        pairs = zip(rows.split(1), batch, strict=True)
        return torch.stack([self._own_loss(row, case) for row, case in pairs]).mean()

    def logits(self, batch: Sequence[Case]) -> Tensor:
        return self._as_logits(self.cases.encode(self.encoder, batch), "`forward` gives")

    def standard_loss(self, logits: Tensor, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def weight(self, row: Tensor) -> Tensor | float:
        return 1.0

    def predictions(self, logits: Tensor) -> Tensor:
        return logits

    def quality(self, logits: Tensor, labels: NDArray[Any]) -> float:
        """Scores the validation units. Higher is better."""
        raise NotImplementedError

    def _own_loss(self, row: Tensor, case: Case) -> Tensor:
        is_used = False

        def standard(output: Tensor) -> Tensor:
            nonlocal is_used
            is_used = True
            if not isinstance(output, Tensor):
                raise ContractError(f"`label.loss` takes a tensor, not a {type(output).__name__}.")
            return self.standard_loss(self._as_logits(output[None], "`label.loss` is given"), row)

        label = Label(self.kind, self.labels[row][0], standard, self.weight(row))
        loss = self.cases.loss(self.encoder, case, label)
        if is_used:
            self.used_standard_loss.fill_(True)
        elif self.head is not None:
            raise ContractError(
                "`loss` never calls `label.loss(vector)`, so the linear head that makes the "
                "predictions would stay untrained. Add that term, or declare has_head=True."
            )
        return loss

    def _as_logits(self, vectors: Tensor, source: str) -> Tensor:
        width = self.outputs if self.head is None else self.head.in_features
        if vectors.shape[1:] != (width,):
            wanted = "one logit for each of `outputs`" if self.head is None else "the case's vector"
            raise ContractError(
                f"{source} {list(vectors.shape[1:])}, where [{width}] is needed: {wanted}."
            )
        if self.head is None:
            return vectors.float()
        # In half precision a rare biomarker's logits would fall on a handful of values.
        with torch.autocast(vectors.device.type, enabled=False):
            logits: Tensor = self.head(vectors.float())
        return logits


class Classifier(Headed):
    """The loss is cross-entropy, in which all classes weigh alike."""

    # The AUROC of classes soon saturates.
    validation_metric = "balanced log-likelihood"
    class_weights: Tensor

    def __init__(
        self, encoder: nn.Module, width: int | None, cases: Cases, data: TrainingData, rows: Indices
    ) -> None:
        super().__init__(encoder, width, cases, data, data.classes)
        weights = len(rows) / (data.classes * self.labels[rows].bincount(minlength=data.classes))
        self.register_buffer("class_weights", weights, persistent=False)

    def standard_loss(self, logits: Tensor, rows: Tensor) -> Tensor:
        labels = self.labels[rows]
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return (losses * self.class_weights[labels]).mean()

    def weight(self, row: Tensor) -> Tensor:
        return self.class_weights[self.labels[row]][0]

    def predictions(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def quality(self, logits: Tensor, labels: NDArray[Any]) -> float:
        logs = logits.log_softmax(1).numpy()[np.arange(len(labels)), labels]
        return float(np.mean([logs[labels == label].mean() for label in np.unique(labels)]))


class PanelClassifier(Headed):
    """Biomarkers get plain cross-entropy, on the calls that are known."""

    validation_metric = "mean AUROC"

    def __init__(
        self, encoder: nn.Module, width: int | None, cases: Cases, data: TrainingData, rows: Indices
    ) -> None:
        super().__init__(encoder, width, cases, data, data.labels.shape[1])
        if self.head is not None:
            # Starting at each prevalence spares the first epochs from learning that it is rare.
            positives, negatives = ((self.labels[rows] == call).sum(0) + 0.5 for call in (1, 0))
            self.head.bias.data = (positives / negatives).log()

    def standard_loss(self, logits: Tensor, rows: Tensor) -> Tensor:
        labels = self.labels[rows]
        known = (labels != UNKNOWN).float()
        return functional.binary_cross_entropy_with_logits(logits, labels.float(), known)

    def predictions(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def quality(self, logits: Tensor, labels: NDArray[Any]) -> float:
        return float(np.nanmean(row_aurocs(labels.T, logits.numpy().T)))


class _OneOutput(Headed):
    """Starts at the average, so that a short training is not drowned by a random head."""

    targets: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        width: int | None,
        cases: Cases,
        data: TrainingData,
        targets: NDArray[Any],
    ) -> None:
        super().__init__(encoder, width, cases, data, 1)
        self.register_buffer("targets", torch.tensor(targets).float(), persistent=False)
        if self.head is not None:
            for parameter in self.head.parameters():
                nn.init.zeros_(parameter)


class Regressor(_OneOutput):
    """The loss is the squared error, on the target as the training units standardise it."""

    validation_metric = "negative mean squared error"

    def __init__(
        self, encoder: nn.Module, width: int | None, cases: Cases, data: TrainingData, rows: Indices
    ) -> None:
        centre, spread = float(data.labels[rows].mean()), float(data.labels[rows].std()) or 1.0
        super().__init__(encoder, width, cases, data, (data.labels - centre) / spread)
        self.centre, self.spread = centre, spread

    def standard_loss(self, logits: Tensor, rows: Tensor) -> Tensor:
        return functional.mse_loss(logits[:, 0], self.targets[rows])

    def predictions(self, logits: Tensor) -> Tensor:
        # A head that learned from `label.value` alone is in the target's own units already.
        return logits * self.spread + self.centre if self.used_standard_loss else logits

    def quality(self, logits: Tensor, labels: NDArray[Any]) -> float:
        return -float(np.square(self.predictions(logits.double()).numpy()[:, 0] - labels).mean())


class HazardModel(_OneOutput):
    """Proportional hazards, with the baseline held at the fitted units' Nelson-Aalen estimate.
    Unlike Cox's partial likelihood, this one needs no other case of the batch."""

    validation_metric = "partial log-likelihood"

    def __init__(
        self, encoder: nn.Module, width: int | None, cases: Cases, data: TrainingData, rows: Indices
    ) -> None:
        baseline = np.zeros(len(data.labels))
        at_average = PartialLikelihood(RiskSets(data.labels[rows]), np.zeros(len(rows)))
        baseline[rows] = at_average.expected
        targets = np.column_stack([baseline, data.labels[:, 1]])
        super().__init__(encoder, width, cases, data, targets)

    def standard_loss(self, logits: Tensor, rows: Tensor) -> Tensor:
        risks, (baseline, events) = logits[:, 0], self.targets[rows].T
        return torch.mean(baseline * risks.exp() - events * risks)

    def quality(self, logits: Tensor, labels: NDArray[Any]) -> float:
        return PartialLikelihood(RiskSets(labels), logits.double().numpy()[:, 0]).value


OBJECTIVES: dict[str, type[Classifier | PanelClassifier | Regressor | HazardModel]] = {
    "classes": Classifier,
    "biomarkers": PanelClassifier,
    "regression": Regressor,
    "survival": HazardModel,
}


@dataclass(frozen=True)
class Finetuned:
    """This is the predictor."""

    model: Headed
    finetuning: Finetuning
    report: FitReport

    def __call__(self, cases: Cases) -> NDArray[np.float64]:
        logits = self.finetuning.apply(self.model.logits, cases)
        return self.model.predictions(logits.double()).numpy()

    def state(self) -> dict[str, NDArray[Any]]:
        """The core keeps the encoder, so this is only what follows it."""
        return head_state(self.model)


def restore_finetuned(saved: SavedPredictor, **_: object) -> Predictor:
    finetuning = saved.finetuning
    assert finetuning is not None
    encoder = finetuning.new_encoder()

    def predict(cases: Cases) -> NDArray[np.float64]:
        vectors = finetuning.apply(lambda batch: cases.encode(encoder, batch), cases)
        return apply_head(saved, vectors)

    return predict


def head_state(model: Headed) -> dict[str, NDArray[Any]]:
    head = {} if model.head is None else model.head.state_dict()
    state = {name: tensor.numpy(force=True) for name, tensor in head.items()}
    if isinstance(model, Regressor) and model.used_standard_loss:
        state["scale"] = np.array([model.centre, model.spread])
    return state


def apply_head(saved: SavedPredictor, vectors: Tensor) -> NDArray[np.float64]:
    """Turns an encoder's outputs into predictions, by the arrays of `head_state`."""
    state = saved.state
    if "weight" in state:
        weight, bias = torch.tensor(state["weight"]), torch.tensor(state["bias"])
        vectors = functional.linear(vectors, weight, bias)
    if saved.kind == "classes":
        return vectors.double().softmax(1).numpy()
    if saved.kind == "biomarkers":
        return vectors.double().sigmoid().numpy()
    centre, spread = state.get("scale", (0, 1))
    return np.asarray(vectors.double().numpy() * spread + centre)


def finetune_encoder(data: TrainingData, **options: Any) -> Predictor:
    """Stops early on one tuning pair's validation units, which are never fitted on."""
    finetuning = data.finetuning
    assert finetuning is not None
    cases = finetuning.cases
    schedule, _ = Schedule.take_from(options)
    rows, held_out = first_usable_pair(data)
    encoder = finetuning.new_encoder()
    smallest, width = cases.take(cases.tiles.argsort()[:1]), None
    if not finetuning.has_head:
        width = finetuning.apply(lambda batch: cases.encode(encoder, batch), smallest).shape[1]
    with finetuning.seeded():
        model = OBJECTIVES[data.kind](encoder, width, cases, data, rows)
    if finetuning.has_head:
        finetuning.apply(model.logits, smallest)  # A wrong shape is refused before training.

    def validate() -> float:
        assert held_out is not None
        logits = finetuning.apply(model.logits, cases.take(held_out))
        return model.quality(logits, data.labels[held_out])

    report = finetuning.train(
        model, rows, schedule, None if held_out is None else validate, is_additive=True
    )
    validation: dict[str, Any] = {"validation_units": 0}
    if held_out is not None:
        validation.update(validation_units=len(held_out), validation_metric=model.validation_metric)
    return Finetuned(model, finetuning, report.model_copy(update=validation))


def first_usable_pair(data: TrainingData) -> tuple[Indices, Indices | None]:
    """Survival needs an event on each side. Without such a pair, nothing stops the training."""
    for pair in data.tuning:
        if data.kind != "survival" or all(data.labels[rows, 1].any() for rows in pair):
            return pair
    return fitted_rows(data), None
