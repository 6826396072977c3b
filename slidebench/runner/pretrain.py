"""Pretraining on its own, to weights that --weights takes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from slidebench.cache.store import Cache
from slidebench.cohort.biomarkers import on_panels
from slidebench.cohort.questions import Design, units_of
from slidebench.cohort.records import Side
from slidebench.cohort.splits import Indices
from slidebench.errors import UserError
from slidebench.extraction.readers import reader_pool
from slidebench.features.mode import Mode
from slidebench.files import ensure_folder, write_bytes
from slidebench.models import provenance
from slidebench.progress import log
from slidebench.runner.encoders import Resolver
from slidebench.runner.plan import Plan
from slidebench.runner.planning import make_plans
from slidebench.runner.readiness import check_device, extract_for, fetch_all, unseen_checkpoints
from slidebench.runner.trainable import Trainable, check_offer
from slidebench.training import ranks


def pretrain(
    encoder: str,
    task: Path | str,
    out: Path | str,
    *,
    data: Path | str | None = None,
    seed: int = 0,
    weights: Mapping[str, Path | str] | None = None,
    options: Mapping[str, Any] | None = None,
    plugins: Sequence[Path | str] = (),
    exact: bool = False,
    device: str = "auto",
) -> dict[str, Any] | None:
    """Returns what the file says of itself. Under torchrun only the first process does."""
    file = Path(out).expanduser()
    if file.suffix.lower() != ".safetensors" or file.is_dir():
        raise UserError(f"--out must name a .safetensors file, not {file}.")
    check_device(device)
    mode = Mode.of(exact, fast=False)
    with Cache() as cache, reader_pool(), ranks.joined(device) as own_device:
        resolver = Resolver(cache, plugins, weights, options)
        (plan,) = make_plans(resolver, [encoder], [task], data, mode, _keep_offered)
        ensure_folder(file.parent)
        fetch_all(unseen_checkpoints(plan.models))
        plan.fingerprint(all_slides=ranks.count() > 1)
        if ranks.count() > 1 and plan.extracted:
            for source in plan.extracted:
                source.precision = source.commonest_precision(plan.slide_ids)
            extract_for(plan.extracted, plan.slide_ids[ranks.rank() :: ranks.count()], own_device)
            ranks.wait_for_all()
        plan.extract(own_device)
        plan.report_exclusions()
        design = Design(units_of(plan.cohort))
        trainable = Trainable(plan, plan.encoders[0], design, seed, own_device)
        trained = trainable.pretrained(np.arange(len(design.units)))
        if ranks.rank() > 0:
            return None
    for note in trained.notes:
        log.info("%s", note)
    about = {
        "encoder": plan.encoders[0].name,
        "task": plan.task.spec.name,
        "synthetic": plan.task.spec.synthetic,
        "caveat": plan.task.spec.stated_caveat,
        "genomics": bool(trained.spec.pretrain and trained.spec.pretrain.needs_genomics),
        "seed": seed,
        "units": len(design.units),
        "epochs": trained.epochs,
        "notes": trained.notes,
    }
    state = {name: np.array(values, order="C") for name, values in trained.state.items()}
    write_bytes(
        file, save(state, provenance.metadata(about, design.slides_of(), trained.state_key))
    )
    return about


def _keep_offered(plan: Plan) -> None:
    (encoder,) = plan.encoders
    if encoder.model.spec.pretrain and not encoder.pretrains:
        raise UserError(f"{encoder.name}: pretraining cannot continue from --weights.")
    if not encoder.pretrains:
        raise UserError(f"{encoder.name} has no pretraining to run. See `slidebench list`.")
    plan.keep_scorable(needs_labels=False)
    design = Design(units_of(plan.cohort))
    rows = _offered(plan, design)
    if not len(rows):
        raise UserError(f"The split of '{plan.task.spec.name}' offers no patient for pretraining.")
    check_offer(plan, encoder, design, rows)
    plan.cohort.records = [record for row in rows for record in design.units[row].records]


def _offered(plan: Plan, design: Design) -> Indices:
    split = plan.task.spec.split
    if split.pretrain and plan.genomics:
        return on_panels(design, plan.genomics, *split.pretrain)
    if split.kind != "kfold" and plan.task.spec.has_sides:
        return np.flatnonzero([unit.records[0].side == Side.TRAIN for unit in design.units])
    log.warning("This split tests those it trains on, so these weights will be refused on it.")
    return np.flatnonzero([unit.records[0].side != Side.TEST for unit in design.units])
