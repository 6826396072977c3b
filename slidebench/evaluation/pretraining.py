"""An encoder that is trained here: what a split offers it, and its pretrained states."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slidebench.cache.keys import key_of, spec_key
from slidebench.cohort.design import Design
from slidebench.cohort.folds import Indices
from slidebench.cohort.rows import TRAITS
from slidebench.errors import UserError
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.plan import Plan
from slidebench.models.model import Model
from slidebench.parallel import sharers
from slidebench.plugin.interface import PretrainingData
from slidebench.plugin.specs import SlideEncoderSpec
from slidebench.plugin.tracking import refuse_untracked
from slidebench.terminal import log

if TYPE_CHECKING:
    from torch import nn

    from slidebench.training.cases import StoredCases
    from slidebench.training.context import TrainContext

_MEMORY_SHARE = 0.3


def offer(plan: Plan, encoder: Encoder, design: Design, rows: Indices) -> PretrainingData:
    """All that pretraining learns of these units. Genes from later panels are hidden."""
    spec, split = encoder.model.spec, plan.task.spec.split
    assert spec.pretrain is not None
    units = [design.units[row] for row in rows]
    traits = {trait: [unit.trait(trait) for unit in units] for trait in TRAITS}
    data = PretrainingData((), (), {trait: cells for trait, cells in traits.items() if any(cells)})
    if not spec.pretrain.needs_genomics:
        return data
    if plan.genomics is None:
        raise UserError(
            f"{spec.name} pretrains on genomics, and the task '{plan.task.spec.name}' has none. "
            f"Add `genomics:` to it, or pass --weights {spec.name}=FILE."
        )
    visible = plan.genomics.genes_of(*split.pretrain) if split.pretrain else None
    profiles = [plan.genomics.profile(unit.records[0], visible) for unit in units]
    return replace(data, profiles=profiles, study=plan.genomics.folder)


def check_offer(plan: Plan, encoder: Encoder, design: Design, rows: Indices) -> None:
    data = offer(plan, encoder, design, rows)
    from slidebench.training.pretraining import check_pretraining

    check_pretraining(encoder.model.spec, data)


@dataclass(frozen=True, kw_only=True)
class Pretrained(Model[SlideEncoderSpec]):
    state_key: str
    state: dict[str, Any]
    epochs: int
    notes: list[str]

    def key(self, *arguments: Any) -> str:
        return self.state_key

    def build(self, *arguments: Any) -> "nn.Module":
        return self.start(*arguments, seed=0).eval()

    def start(self, *arguments: Any, seed: int) -> "nn.Module":
        import torch

        from slidebench.models.build import construct

        module = construct(self.spec, arguments, seed)
        module.load_state_dict({name: torch.as_tensor(v) for name, v in self.state.items()})
        return module


class Trainable:
    def __init__(
        self, plan: Plan, encoder: Encoder, design: Design, seed: int, device: str
    ) -> None:
        self.plan, self.encoder, self.design, self.seed = plan, encoder, design, seed
        self.inputs, self.device = plan.inputs(encoder, design.units), device

    @cached_property
    def setting(self) -> "TrainContext":
        import torch

        from slidebench.models.device import half_types, pick_device
        from slidebench.training.context import TrainContext

        device = pick_device(self.device)
        # Unlike float16 it has float32's range, so gradients need no scaling.
        is_mixed = not self.plan.exact and torch.bfloat16 in half_types(device, "bfloat16")
        return TrainContext(device, torch.bfloat16 if is_mixed else torch.float32, self.seed)

    @cached_property
    def cases(self) -> "StoredCases":
        import torch

        from slidebench.models.device import free_bytes
        from slidebench.training import ranks
        from slidebench.training.cases import BagStore, StoredCases

        budget = int(_MEMORY_SHARE * free_bytes(torch.device("cpu")) / (ranks.count() * sharers()))
        by_slide = self.encoder.model.spec.needs_coords
        store = BagStore(self.inputs.sources, by_slide, self.setting.dtype, budget)
        slides = [unit.slides for unit in self.design.units]
        return StoredCases(store, slides, np.array(self.inputs.tiles))

    def snapshot(self, key: str) -> Path:
        return self.plan.cache.folder / "training" / f"{key}.pt"

    def pretrained(self, rows: Indices) -> Pretrained:
        from slidebench.training import ranks
        from slidebench.training.pretraining import Pretrainer

        spec, inputs = self.encoder.model.spec, self.inputs
        assert spec.pretrain is not None
        data = offer(self.plan, self.encoder, self.design, rows)
        data = replace(data, widths=inputs.widths, tiles=[inputs.tiles[row] for row in rows])
        patients = [self.design.units[row].patient for row in rows]
        with ranks.first_goes_first():
            trainer = Pretrainer(spec, data, self.setting)
        recipe = key_of(spec_key(spec), spec_key(spec.pretrain), self.plan.exact)
        namespace = self.plan.cache.namespace("pretrained", recipe, spec.name)
        seen = [[inputs.keys[row] for row in rows], patients, data.columns, repr(data.profiles)]
        key = key_of(recipe, self.seed, ranks.count(), trainer.fingerprint, seen)
        state, metadata = namespace.arrays(key), namespace.metadata(key)
        ranks.wait_for_all()  # All must have looked before any writes.
        if state is None or metadata is None:
            log.info("Pretraining %s on %d units.", self.encoder.name, len(rows))
            module, epochs = trainer.run(self.cases.take(rows), patients, self.snapshot(key))
            state = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
            metadata = {"epochs": epochs}
            refuse_untracked(spec, spec.pretrain)
            if ranks.rank() == 0:
                namespace.put(key, state, metadata)
                self.snapshot(key).unlink(missing_ok=True)
        notes = [
            *trainer.notes,
            f"Pretrained on {len(rows)} units for {metadata['epochs']} epochs.",
        ]
        return Pretrained(spec, state_key=key, state=state, epochs=metadata["epochs"], notes=notes)
