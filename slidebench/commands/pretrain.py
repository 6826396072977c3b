"""Pretraining on its own, to weights that --weights takes."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from slidebench.cache.store import Cache
from slidebench.cohort.design import Design, units_of
from slidebench.cohort.folds import Indices
from slidebench.cohort.panel_shift import on_panels
from slidebench.cohort.records import Partition
from slidebench.errors import UserError
from slidebench.evaluation.encoders import Resolver
from slidebench.evaluation.leakage import content_marks
from slidebench.evaluation.plan import Plan
from slidebench.evaluation.planning import make_plans
from slidebench.evaluation.pretraining import Trainable, check_offer
from slidebench.evaluation.readiness import check_device, extract_for, fetch_all, unseen_checkpoints
from slidebench.extraction.readers import reader_pool
from slidebench.features.bags import OUTLINE
from slidebench.features.mode import Mode
from slidebench.files import ensure_folder, write_bytes
from slidebench.models import provenance
from slidebench.terminal import log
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
    rewrite: bool = False,
) -> dict[str, Any] | None:
    """Returns what the file says of itself. Under torchrun only the first process does.

    With `rewrite` nothing is trained: `out` keeps its weights, and gets the present format.
    """
    file = Path(out).expanduser()
    if file.suffix.lower() != ".safetensors" or file.is_dir():
        raise UserError(f"--out must name a .safetensors file, not {file}.")
    earlier = _first_format(file) if rewrite else None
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
            extract_for(
                plan.extracted,
                plan.slide_ids[ranks.rank() :: ranks.count()],
                own_device,
            )
            ranks.wait_for_all()
        plan.extract(own_device)
        plan.report_exclusions()
        design = Design(units_of(plan.cohort))
        if earlier:
            _refuse_other_slides(file, earlier, design)
            state, about = load_file(file), provenance.history_of(file)
            del about["format"]
        else:
            state, about = _trained(plan, design, seed, own_device)
        if ranks.rank() > 0:
            return None
        _write(file, state, about, plan, design)
    return about


def _trained(
    plan: Plan, design: Design, seed: int, device: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights, and what the file is to say of them."""
    trainable = Trainable(plan, plan.encoders[0], design, seed, device)
    trained = trainable.pretrained(np.arange(len(design.units)))
    if ranks.rank() == 0:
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
    return {name: np.array(values, order="C") for name, values in trained.state.items()}, about


def _write(
    file: Path, state: dict[str, Any], about: dict[str, Any], plan: Plan, design: Design
) -> None:
    by_slide, people = content_marks(plan, plan.slide_ids), design.slides_of()
    patients = Counter(
        mark for slides in people.values() for mark in {m for s in slides for m in by_slide[s]}
    )
    # An outline that two patients share is that of a template, and not of tissue.
    marks = [mark for mark in patients if patients[mark] == 1 or not mark.startswith(OUTLINE)]
    salt = hashlib.sha256(save(state)).hexdigest()[:32]
    provenance.remember_ids(people, salt, plan.cache)
    write_bytes(file, save(state, provenance.metadata(about, marks, salt)))
    log.info(
        "The file names no patient. Their IDs are checked wherever the cache has %s, which is "
        "private.",
        provenance.ids_file(salt, plan.cache),
    )


def _first_format(file: Path) -> dict[str, Any]:
    if not file.is_file() or (found := provenance.provenance_of(file)) is None:
        raise UserError(f"--rewrite needs a file from `pretrain` as --out, and {file} is none.")
    if found["format"] == provenance.FORMAT:
        raise UserError(f"{file} has the present format, and needs no --rewrite.")
    return found


def _refuse_other_slides(file: Path, earlier: Mapping[str, Any], design: Design) -> None:
    """The rewritten file would not know the slides that this task lacks."""
    people, salt, seen = design.slides_of(), earlier["salt"], set(earlier["seen"])
    is_known = provenance.slide_hashes(people, salt) <= seen
    if not is_known or len(provenance.id_hashes(people, salt)) < len(seen):
        raise UserError(
            f"{file} was trained on other slides than this task offers. Name the task that it was "
            f"made with ('{earlier['task']}'), as it was then, or pretrain anew without --rewrite."
        )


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
    plan.cohort = replace(
        plan.cohort, records=[record for row in rows for record in design.units[row].records]
    )


def _offered(plan: Plan, design: Design) -> Indices:
    split = plan.task.spec.split
    if split.pretrain and plan.genomics:
        return on_panels(design, plan.genomics, *split.pretrain)
    if split.kind != "kfold" and plan.task.spec.has_partitions:
        return np.flatnonzero(
            [unit.records[0].partition == Partition.TRAIN for unit in design.units]
        )
    log.warning("This split tests those it trains on, so these weights will be refused on it.")
    return np.flatnonzero([unit.records[0].partition != Partition.TEST for unit in design.units])
