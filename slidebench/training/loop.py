"""The training loop: AdamW on a cosine schedule, stopped early, seeded and resumable."""

import io
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import AdamW

from slidebench.errors import Diverged, UserError
from slidebench.files import write_bytes
from slidebench.models.checkpoint import read_tensors
from slidebench.plugin.interface import Case, Cases, FitReport, ObjectiveMembers, Schedule
from slidebench.terminal import log, progress
from slidebench.training import ranks
from slidebench.training.context import TrainContext

Rows = NDArray[np.intp]

SNAPSHOT_EVERY_S = 60
_CURVES = ("losses", "scores")


@dataclass
class Trainer:
    """`objective(rows, cases)` gives a batch's mean loss."""

    objective: nn.Module
    cases: Cases
    rows: Rows
    schedule: Schedule
    context: TrainContext
    is_additive: bool = False
    """Whether the loss is a mean over cases, so that a batch can go through in pieces."""

    def train(self, label: str, validate: Callable[[], float] | None = None) -> FitReport:
        """Leaves the objective at its best validation score (the higher the better). Without
        `validate` or patience, it is left at its last epoch."""
        self.objective.to(self.context.device)
        optimiser = self._optimiser()
        steps = self._batch_count(len(self.rows))
        epochs = min(self.schedule.epochs, math.ceil((self.schedule.max_steps or 1e18) / steps))
        patience = self.schedule.patience if validate else None
        state = self._resume(optimiser) or {"done": 0, "kept": 0, "score": -math.inf, "best": None}
        # A snapshot may lack the curves, and its epochs are then unknown.
        losses, scores = (state.setdefault(name, [None] * state["done"]) for name in _CURVES)
        saved_at = monotonic()
        with progress(label, epochs, partial(_status, losses, scores)) as advance:
            advance(state["done"])
            while state["done"] < epochs and state["done"] - state["kept"] < (patience or 1):
                with self.context.seeded(state["done"], ranks.rank()):
                    losses.append(self._epoch(optimiser, state["done"], epochs))
                state["done"] += 1
                scores.append(self._validated(validate) if validate else None)
                self._keep_if_best(state, scores[-1] if patience else None)
                if monotonic() - saved_at > SNAPSHOT_EVERY_S:
                    self._save(optimiser, state)
                    saved_at = monotonic()
                advance(1)
        if state["best"]:
            self.objective.load_state_dict(state["best"])
        self.objective.eval()
        return FitReport(
            validation_score=state["score"] if patience else scores[-1],
            best_epoch=state["kept"],
            train_losses=losses,
            validation_scores=scores if validate else (),
            parameters=sum(p.numel() for p in self.objective.parameters() if p.requires_grad),
            train_units=len(self.rows),
        )

    def loss_on(self, rows: Rows) -> float:
        batches = [self._share(b) for b in np.array_split(rows, self._batch_count(len(rows), 1))]
        stream = self.context.stream(self.cases, batches, self.schedule.max_tiles)
        with torch.no_grad(), self.context.autocast():
            loss = torch.stack([self.objective(*batch).float() for batch in stream]).mean()
        ranks.average([loss])
        return float(loss)

    def _optimiser(self) -> AdamW:
        """Biases, norms and temperatures are not decayed. Snapshots rely on this order."""
        trained = [p for p in self.objective.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p.ndim > 1]},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return AdamW(groups, weight_decay=self.schedule.weight_decay, fused=True)

    def _epoch(self, optimiser: AdamW, epoch: int, epochs: int) -> float:
        """Returns the mean loss of the epoch's steps."""
        self.objective.train()
        batches = [self._share(batch) for batch in self._batches(epoch)]
        size = self.context.chunk_tiles
        pieces = [list(self.cases.chunks(b, size)) if self.is_additive else [b] for b in batches]
        every_piece = (piece for group in pieces for piece in group)
        stream = self.context.stream(self.cases, every_piece, self.schedule.max_tiles, epoch)
        total = torch.zeros((), device=self.context.device)
        for step, (batch, group) in enumerate(zip(batches, pieces, strict=True)):
            for _ in group:
                rows, cases = next(stream)
                with self.context.autocast():
                    loss = self.objective(rows, cases) * (len(rows) / len(batch))
                loss.backward()
                total += loss.detach()
                del cases  # Or two batches would be in memory while the next is read.
            self._step(optimiser, epoch * len(batches) + step, epochs * len(batches))
        ranks.average([total])
        if not total.isfinite():
            raise Diverged("The training loss is not finite. Lower `learning_rate` with --set.")
        return float(total) / len(batches)

    def _step(self, optimiser: AdamW, step: int, steps: int) -> None:
        for group in optimiser.param_groups:
            group["lr"] = self.schedule.rate((step + 0.5) / steps)
            if ranks.count() > 1:
                for parameter in group["params"]:
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)
                    ranks.average([parameter.grad])
        optimiser.step()
        optimiser.zero_grad()
        if callable(after_step := ObjectiveMembers(self.objective).after_step):
            after_step((step + 1) / steps)

    def _batches(self, epoch: int) -> list[Rows]:
        random = np.random.default_rng([self.context.seed, epoch])
        order = random.permutation(self.rows)
        if (weights := ObjectiveMembers(self.objective).sampling_weights) is not None:
            probabilities = np.array(torch.as_tensor(weights).tolist())[self.rows]
            order = random.choice(self.rows, len(self.rows), p=probabilities / probabilities.sum())
        return np.array_split(order, self._batch_count(len(order)))

    def _batch_count(self, units: int, at_least: int | None = None) -> int:
        """Batches are of near-equal size. One that contrasts cases has two for each process."""
        wanted = max(
            math.ceil(units / self.schedule.batch_size), at_least or self.schedule.min_batches
        )
        return max(1, min(wanted, units // (ranks.count() * (1 if self.is_additive else 2))))

    @staticmethod
    def _share(batch: Rows) -> Rows:
        """Returns this process's part of a batch. All parts have the same size."""
        return batch[ranks.rank() : len(batch) - len(batch) % ranks.count() : ranks.count()]

    def _validated(self, validate: Callable[[], float]) -> float:
        self.objective.eval()
        with self.context.seeded():
            return float(validate())

    def _keep_if_best(self, state: dict[str, Any], score: float | None) -> None:
        if score is None:
            state["kept"] = state["done"]
        elif score > state["score"] or not state["best"]:
            best = {name: tensor.clone() for name, tensor in self.objective.state_dict().items()}
            state.update(kept=state["done"], score=score, best=best)

    def _save(self, optimiser: AdamW, state: dict[str, Any]) -> None:
        if self.context.snapshot and ranks.rank() == 0:
            content = io.BytesIO()
            moments = {"state": optimiser.state_dict()["state"]}
            torch.save([self.objective.state_dict(), moments, state], content)
            write_bytes(self.context.snapshot, content.getbuffer())

    def _resume(self, optimiser: AdamW) -> dict[str, Any] | None:
        if not (self.context.snapshot and self.context.snapshot.exists()):
            return None
        try:
            weights, moments, state = read_tensors(self.context.snapshot)
        except UserError:
            return None
        self.objective.load_state_dict(weights)
        optimiser.load_state_dict(optimiser.state_dict() | {"state": moments["state"]})
        log.info("Resuming after epoch %d.", state["done"])
        return dict(state)


def _status(losses: Sequence[float | None], scores: Sequence[float | None]) -> str:
    curves = {"loss": losses, "validation": scores}
    last = {name: curve[-1] for name, curve in curves.items() if curve}
    return ", ".join(f"{name} {value:#.3g}" for name, value in last.items() if value is not None)


@dataclass(frozen=True)
class Finetuner:
    """This is the core's `Finetuning`. The interface describes its methods."""

    cases: Cases
    start: Callable[[], nn.Module]
    context: TrainContext
    has_head: bool = False

    def new_encoder(self) -> nn.Module:
        return self.start().to(self.context.device).eval()

    def seeded(self) -> AbstractContextManager[None]:
        return self.context.seeded()

    def apply(self, model: Callable[[Sequence[Case]], Tensor], cases: Cases) -> Tensor:
        return self.context.apply(model, cases)

    def train(
        self,
        objective: nn.Module,
        rows: Rows,
        schedule: Schedule,
        validate: Callable[[], float] | None = None,
        *,
        is_additive: bool = False,
    ) -> FitReport:
        trainer = Trainer(objective, self.cases, rows, schedule, self.context, is_additive)
        return trainer.train("Fine-tuning", validate)
