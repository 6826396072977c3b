"""The protocol `mlp` fits a network with one hidden layer on frozen embeddings.

Its heads, losses and validation scores are those of `finetune`. It trains on the CPU, where so
small a network is quick and gives the same result in every run.
"""

from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from slidebench import FitReport, Predictor, SavedPredictor, TrainingData
from slidebench.plugin.interface import Cases, Diverged
from slidebench_plugins.protocols.finetune import (
    OBJECTIVES,
    Indices,
    apply_head,
    first_usable_pair,
    head_state,
)
from slidebench_plugins.protocols.options import Mlp
from slidebench_plugins.protocols.penalised import Floats, Scaling, fitted_rows

_UNITS_AT_ONCE = 4096


def fit_mlp(data: TrainingData, **options: Any) -> Predictor:
    """One tuning pair chooses the number of epochs. A new network is then trained for that long on
    all the rows that may be fitted on."""
    settings, (rows, held_out) = Mlp(**options), first_usable_pair(data)
    report = FitReport(best_epoch=settings.epochs, validation_units=0)
    with torch.random.fork_rng(devices=[]):
        if held_out is not None:
            report = _stop_early(Network(data, rows, settings), held_out, data, settings)
        network = Network(data, rows := fitted_rows(data), settings)
        losses = [network.train_epoch() for _ in range(report.best_epoch or settings.epochs)]
    parameters = sum(parameter.numel() for parameter in network.objective.parameters())
    trained = {"parameters": parameters, "train_units": len(rows), "train_losses": tuple(losses)}
    network.report = report.model_copy(update=trained)
    return network


def restore_mlp(saved: SavedPredictor, **_: object) -> Predictor:
    scaling, weight, bias = Scaling.restore(saved), saved.state["0.weight"], saved.state["0.bias"]

    def predict(inputs: Floats) -> NDArray[np.float64]:
        return apply_head(saved, torch.from_numpy(scaling(inputs) @ weight.T + bias).relu())

    return predict


class Network:
    """This is the predictor. Everything that it scales or weighs by comes from `rows`."""

    report: FitReport | None = None

    def __init__(self, data: TrainingData, rows: Indices, settings: Mlp) -> None:
        self._embeddings, self._rows, self._batch_size = data.embeddings, rows, settings.batch_size
        self._scaling = Scaling.of(data.embeddings[rows], np.float32)
        torch.default_generator.manual_seed(data.seed)
        hidden = nn.Linear(data.embeddings.shape[1], settings.hidden)
        encoder = nn.Sequential(hidden, nn.ReLU(), nn.Dropout(settings.dropout))
        # The objective is given logits, so it never reads a bag.
        self.objective = OBJECTIVES[data.kind](
            encoder, settings.hidden, cast(Cases, None), data, rows
        )
        assert self.objective.head is not None
        # A random head would drown the few steps of a small cohort.
        nn.init.zeros_(self.objective.head.weight)
        if data.kind == "classes":
            nn.init.zeros_(self.objective.head.bias)
        self._layers = nn.Sequential(*encoder, self.objective.head)
        self._optimiser = torch.optim.AdamW(
            self._layers.parameters(),
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def __call__(self, inputs: Floats) -> NDArray[np.float64]:
        return self.objective.predictions(self.logits(inputs).double()).numpy()

    def state(self) -> dict[str, NDArray[Any]]:
        hidden = {name: tensor.numpy() for name, tensor in self._layers[:1].state_dict().items()}
        return self._scaling.state() | hidden | head_state(self.objective)

    def train_epoch(self) -> float:
        """Returns the mean loss of its steps."""
        self._layers.train()
        order, losses = self._rows[torch.randperm(len(self._rows)).numpy()], []
        for batch in np.array_split(order, -(-len(order) // self._batch_size)):
            logits = self._layers(torch.from_numpy(self._scaling(self._embeddings[batch])))
            loss = self.objective.standard_loss(logits, torch.from_numpy(batch))
            self._optimiser.zero_grad()
            loss.backward()
            self._optimiser.step()
            losses.append(loss.item())
        if not np.isfinite(losses).all():
            raise Diverged("The loss of mlp is not finite. Lower `learning_rate` with --set.")
        return float(np.mean(losses))

    @torch.no_grad()
    def logits(self, embeddings: Floats) -> Tensor:
        self._layers.eval()
        parts = np.array_split(embeddings, 1 + len(embeddings) // _UNITS_AT_ONCE)
        return torch.cat([self._layers(torch.from_numpy(self._scaling(part))) for part in parts])


def _stop_early(
    network: Network, held_out: Indices, data: TrainingData, settings: Mlp
) -> FitReport:
    """The report has no best epoch if the validation rows give no score."""
    inputs, labels = data.embeddings[held_out], data.labels[held_out]
    scores, best, highest = [], None, -np.inf
    for epoch in range(1, settings.epochs + 1):
        network.train_epoch()
        scores.append(network.objective.quality(network.logits(inputs), labels))
        if scores[-1] > highest:
            best, highest = epoch, scores[-1]
        elif epoch - (best or 0) >= settings.patience:
            break
    return FitReport(
        validation_score=highest,
        validation_metric=network.objective.validation_metric,
        best_epoch=best,
        validation_scores=tuple(scores),
        validation_units=len(held_out),
    )
