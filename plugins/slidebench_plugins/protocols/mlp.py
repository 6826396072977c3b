"""The protocol `mlp` fits a network with one hidden layer on frozen embeddings.

It trains on the CPU, where so small a network is quick and gives the same result in every run.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from slidebench import Predictor, TrainingData, UserError
from slidebench.plugin.interface import UNKNOWN
from slidebench.toolkit import PartialLikelihood, RiskSets, row_aurocs
from slidebench_plugins.protocols.options import Mlp
from slidebench_plugins.protocols.penalised import Floats, Scaling, fitted_rows

Indices = NDArray[np.intp]

_UNITS_AT_ONCE = 4096


def fit_mlp(data: TrainingData, **options: Any) -> Predictor:
    """The first tuning pair chooses the number of epochs. A new network is then trained for that
    long on all the rows that may be fitted on."""
    settings = Mlp(**options)
    with torch.random.fork_rng(devices=[]):
        epochs = _best_epochs(data, settings) if data.tuning else settings.epochs
        network = _Network(data, fitted_rows(data), settings)
        for _ in islice(network.epochs(), epochs):
            pass
    return network.predict


def _best_epochs(data: TrainingData, settings: Mlp) -> int:
    """Returns all epochs if the validation rows cannot be scored."""
    rows, held_out = data.tuning[0]
    network, best, least = _Network(data, rows, settings), settings.epochs, np.inf
    for epoch in network.epochs():
        if (cost := network.cost(held_out)) < least:
            best, least = epoch, cost
        elif epoch - best >= settings.patience:
            break
    return best


class _Network:
    """Everything that it scales or weighs by comes from `rows`."""

    def __init__(self, data: TrainingData, rows: Indices, settings: Mlp) -> None:
        self._data, self._rows, self._settings = data, rows, settings
        self._scaling = Scaling.of(data.embeddings[rows], np.float32)
        torch.default_generator.manual_seed(data.seed)
        labels = data.labels[rows]
        outputs = labels.shape[1] if data.kind == "biomarkers" else data.classes or 1
        # The head starts at the average, so that a short training is not drowned by a random one.
        head = nn.Linear(settings.hidden, outputs)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        if data.kind == "classes":
            counts = np.bincount(labels, minlength=outputs).clip(1)
            self._class_weights = torch.tensor(1 / counts, dtype=torch.float32)
        elif data.kind == "biomarkers":
            positives, negatives = ((labels == call).sum(axis=0) + 0.5 for call in (1, 0))
            head.bias.data = torch.tensor(np.log(positives / negatives), dtype=torch.float32)
        elif data.kind == "regression":
            self._centre, self._spread = float(labels.mean()), float(labels.std()) or 1.0
        hidden = nn.Linear(data.embeddings.shape[1], settings.hidden)
        self._layers = nn.Sequential(hidden, nn.ReLU(), nn.Dropout(settings.dropout), head)

    def epochs(self) -> Iterator[int]:
        """Trains, and yields the number of each epoch as it ends."""
        settings = self._settings
        optimiser = torch.optim.AdamW(
            self._layers.parameters(),
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        for epoch in range(1, settings.epochs + 1):
            self._layers.train()
            order = self._rows[torch.randperm(len(self._rows)).numpy()]
            for batch in np.array_split(order, -(-len(order) // settings.batch_size)):
                inputs = torch.from_numpy(self._scaling(self._data.embeddings[batch]))
                optimiser.zero_grad()
                loss = self._loss(self._layers(inputs), self._data.labels[batch])
                if not loss.isfinite():
                    raise UserError("The loss of mlp is not finite. Lower `learning_rate`.")
                loss.backward()
                optimiser.step()
            yield epoch

    def cost(self, rows: Indices) -> float:
        """Lower is better, and NaN means that these rows say nothing. A few missed positives would
        dominate the biomarkers' loss, so they get their mean AUROC."""
        logits, labels = self._logits(self._data.embeddings[rows]), self._data.labels[rows]
        if self._data.kind == "biomarkers":
            areas = row_aurocs(labels.T, logits.numpy().T)
            return -float(np.nanmean(areas)) if np.isfinite(areas).any() else np.nan
        if self._data.kind == "survival" and not labels[:, 1].any():
            return np.nan
        return float(self._loss(logits, labels))

    def predict(self, inputs: Floats) -> NDArray[np.float64]:
        logits = self._logits(inputs).double()
        match self._data.kind:
            case "classes":
                return logits.softmax(1).numpy()
            case "biomarkers":
                return logits.sigmoid().numpy()
            case "regression":
                return logits.numpy() * self._spread + self._centre
        return logits.numpy()

    @torch.no_grad()
    def _logits(self, embeddings: Floats) -> Tensor:
        self._layers.eval()
        parts = np.array_split(embeddings, 1 + len(embeddings) // _UNITS_AT_ONCE)
        return torch.cat([self._layers(torch.from_numpy(self._scaling(part))) for part in parts])

    def _loss(self, logits: Tensor, labels: NDArray[Any]) -> Tensor:
        match self._data.kind:
            case "classes":
                return functional.cross_entropy(
                    logits, torch.tensor(labels).long(), self._class_weights
                )
            case "biomarkers":
                calls = torch.tensor(labels).float()
                return functional.binary_cross_entropy_with_logits(logits, calls, calls != UNKNOWN)
            case "regression":
                values = torch.tensor((labels - self._centre) / self._spread).float()
                return functional.mse_loss(logits[:, 0], values)
        return _cox_loss(logits[:, 0], labels)


def _cox_loss(risks: Tensor, outcomes: Floats) -> Tensor:
    """Returns the negated partial likelihood among these units, with NumPy's gradient attached."""
    if not outcomes[:, 1].any():
        return 0 * risks.sum()
    likelihood = PartialLikelihood(RiskSets(outcomes), risks.detach().double().numpy())
    slope = (risks - risks.detach()) @ torch.tensor(likelihood.gradient).float()
    return -(likelihood.value + slope) / len(risks)
