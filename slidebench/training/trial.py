"""A slide encoder takes a few real training steps on made-up cases, to show its faults early."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from slidebench.errors import UserError, abbreviate
from slidebench.features.bags import StoredBag
from slidebench.models.contract import SMALL_BAG, Finding, explained, made_up_bags
from slidebench.plugin.code import load_code
from slidebench.plugin.interface import UNKNOWN, LabelKind, TrainingData
from slidebench.plugin.specs import ProtocolSpec, SlideEncoderSpec
from slidebench.terminal import listener
from slidebench.training.cases import BagStore, StoredCases
from slidebench.training.context import TrainContext
from slidebench.training.loop import Finetuner

CHECKED_OUTPUTS: dict[LabelKind, int] = {
    "classes": 2,
    "biomarkers": 2,
    "regression": 1,
    "survival": 1,
}
_UNITS, _TRAINED = 6, 4
# There are two steps, because a head that starts at zero passes no gradient back in the first.
_SCHEDULE = {"epochs": 1, "batch_size": 2, "min_batches": 1}


@dataclass(frozen=True)
class _MadeUpInput:
    spec: SlideEncoderSpec
    width: int

    def load(self, slide: str) -> StoredBag:
        (bag,) = made_up_bags(self.spec, [self.width], seed=int(slide))
        coords = None if bag.coords is None else bag.coords.numpy()
        return StoredBag(bag.features.numpy(), coords, bag.tile_size)


def train_briefly(
    spec: SlideEncoderSpec,
    module: nn.Module,
    widths: Sequence[int],
    protocol: ProtocolSpec,
    kind: LabelKind,
    outputs: int,
    device: str | torch.device = "cpu",
) -> NDArray[np.float64]:
    """Fits the module by the protocol itself, and returns its predictions for two other cases."""
    sources: list[Any] = [_MadeUpInput(spec, width) for width in widths]
    store = BagStore(sources, spec.needs_coords, torch.float32, 0)
    slides, rows = [(str(row),) for row in range(_UNITS)], np.arange(_UNITS)
    cases = StoredCases(store, slides, np.full(_UNITS, SMALL_BAG))
    context = TrainContext(torch.device(device), torch.float32, 0)
    labels, classes = _made_up_labels(kind, outputs)
    data = TrainingData(
        np.empty((_UNITS, 0), np.float32),
        labels,
        classes,
        [(rows[:_TRAINED], rows[_TRAINED:])],
        seed=0,
        finetuning=Finetuner(cases, lambda: module, context, spec.has_head),
        kind=kind,
    )
    options = {name: _SCHEDULE.get(name, value) for name, value in protocol.options.items()}
    silence = listener.set(lambda _: None)
    try:
        return np.asarray(load_code(protocol.build)(data, **options)(cases.take(rows[_TRAINED:])))
    finally:
        listener.reset(silence)


def check_training(
    spec: SlideEncoderSpec,
    build: Callable[[int], nn.Module],
    widths: Sequence[int],
    protocol: ProtocolSpec,
    device: torch.device,
) -> Iterator[Finding]:
    """Trains `build(outputs)` for each kind of target, and then says what no gradient reached."""
    names: dict[str, None] = {}
    reached: set[str] = set()
    has_failed = False
    for kind in (kind for kind in spec.fits if kind in protocol.fits):
        outputs, gradients = CHECKED_OUTPUTS[kind], dict[str, Tensor]()
        try:
            module = build(outputs).to(device)
            for name, parameter in module.named_parameters():
                if parameter.requires_grad:
                    names[name] = None
                    parameter.register_hook(partial(gradients.__setitem__, name))
            predictions = train_briefly(spec, module, widths, protocol, kind, outputs, device)
            _refuse_faults(gradients, predictions, outputs)
        except Exception as error:
            has_failed = True
            yield Finding(f"trains on {kind}", False, explained(error))
        else:
            reached.update(gradients)
            yield Finding(f"trains on {kind}", True, "finite loss, and predicts without a label")
    if has_failed:
        return
    # A layer may serve one kind of target alone.
    if missed := [name for name in names if name not in reached]:
        advice = "Use them in the loss, or freeze them with requires_grad_(False)"
        yield Finding("gradients", False, f"none reaches {abbreviate(missed)}. {advice}.")
    else:
        yield Finding("gradients", True, f"they reach all {len(names)} trained tensors")


def _refuse_faults(gradients: dict[str, Tensor], predictions: NDArray[Any], outputs: int) -> None:
    if broken := [name for name, gradient in gradients.items() if not gradient.isfinite().all()]:
        raise UserError(f"The gradient of {abbreviate(broken)} is not finite.")
    if gradients and not any(gradient.any() for gradient in gradients.values()):
        raise UserError("Every gradient is zero, so nothing would be learned.")
    if predictions.shape[1:] != (outputs,) or not np.isfinite(predictions).all():
        raise UserError(f"Once trained, it does not predict {outputs} finite values for a case.")


def _made_up_labels(kind: LabelKind, outputs: int) -> tuple[NDArray[Any], int]:
    """Returns labels as `TrainingData` has them, and the number of classes."""
    rows = np.arange(_UNITS)
    if kind == "classes":
        return rows % outputs, outputs
    if kind == "biomarkers":
        calls = ((rows[:, None] + np.arange(outputs)) % 2).astype(np.int8)
        calls[0, 0] = UNKNOWN
        return calls, 2
    if kind == "regression":
        return rows + 0.5, 0
    return np.column_stack([rows + 1.0, rows % 2 == 0]), 0
