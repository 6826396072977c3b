"""Running an encoder's pretraining objective."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from slidebench.errors import UserError
from slidebench.models.build import construct
from slidebench.plugin.code import load_code
from slidebench.plugin.interface import PretrainingData
from slidebench.plugin.specs import SlideEncoderSpec
from slidebench.training import distributed
from slidebench.training.cases import Cases
from slidebench.training.context import TrainContext
from slidebench.training.loop import Trainer
from slidebench.training.schedule import Schedule

_HELD_OUT_SHARE = 0.1
_MIN_UNITS = 4
_MAX_BATCH_VALUES = 4e9
"""A process holds a whole batch's features: 8 GB in half precision."""


def check_pretraining(spec: SlideEncoderSpec, data: PretrainingData) -> None:
    assert spec.pretrain is not None
    _, options = Schedule.take_from(spec.pretrain.options)
    if check := getattr(load_code(spec.pretrain.build), "check", None):
        check(data, **options)


class Pretrainer:
    def __init__(
        self, spec: SlideEncoderSpec, data: PretrainingData, setting: TrainContext
    ) -> None:
        assert spec.pretrain is not None
        self.spec, self.setting = spec, setting
        self.schedule, options = Schedule.take_from(spec.pretrain.options)
        data = replace(data, device=str(setting.device))
        self.encoder = construct(spec, (data.widths,), setting.seed)
        with setting.seeded():
            self.objective = load_code(spec.pretrain.build)(self.encoder, data, **options)
        self.fingerprint: str | None = getattr(self.objective, "fingerprint", None)
        self.notes: list[str] = list(getattr(self.objective, "notes", ()))
        tiles = np.minimum(data.tiles, self.schedule.max_tiles or np.inf).mean()
        most = distributed.count() * max(2, int(_MAX_BATCH_VALUES / (tiles * sum(data.widths))))
        if most < min(self.schedule.batch_size, len(data.tiles) / self.schedule.min_batches):
            self.schedule = self.schedule.model_copy(update={"batch_size": most})
            self.notes.append(f"Pretraining batches were cut to {most} units to fit memory.")

    def run(self, cases: Cases, patients: Sequence[str], snapshot: Path) -> tuple[nn.Module, int]:
        """The trained encoder and its epochs. Early stopping holds out a tenth of the patients."""
        least = _MIN_UNITS * distributed.count()
        if len(cases) < least:
            raise UserError(
                f"{self.spec.name} needs {least} units to pretrain on, not {len(cases)}."
            )
        schedule, names = self.schedule, sorted(set(patients))
        if adapt := getattr(self.objective, "adapt_schedule", None):
            schedule = adapt(schedule, len(cases))
        held = round(_HELD_OUT_SHARE * len(names)) if schedule.patience else 0
        order = np.random.default_rng(self.setting.seed).permutation(len(names))
        chosen = {names[i] for i in order[: held if held >= least else 0]}
        is_held = np.array([patient in chosen for patient in patients])
        setting = replace(self.setting, snapshot=snapshot)
        trainer = Trainer(self.objective, cases, np.flatnonzero(~is_held), schedule, setting)
        validate = (lambda: -trainer.loss_on(np.flatnonzero(is_held))) if chosen else None
        epochs = trainer.train(f"Pretraining {self.spec.name}", validate)
        trained = getattr(self.objective, "trained_encoder", lambda: self.encoder)()
        return trained.cpu(), epochs
