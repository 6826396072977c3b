"""`pretrain` pretrains an encoder on its own, and writes a file that --weights takes."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from slidebench.cache.store import Cache
from slidebench.cluster.dispatch import check_device
from slidebench.cluster.executor import Executor
from slidebench.cohort.design import Design, units_of
from slidebench.cohort.folds import Indices
from slidebench.cohort.panel_shift import on_panels
from slidebench.cohort.records import Partition
from slidebench.errors import UserError
from slidebench.evaluation.checks import content_marks
from slidebench.evaluation.encoders import EncoderLike, Resolver
from slidebench.evaluation.plan import Plan, make_plans, only_scorable
from slidebench.evaluation.prepare import CohortData, fingerprint_rest, prepare
from slidebench.evaluation.pretraining import Trainable, check_offer
from slidebench.evaluation.tile_features import extract_missing
from slidebench.extraction.readers import reader_pool
from slidebench.features.bags import OUTLINE
from slidebench.features.mode import Mode
from slidebench.files import as_path, ensure_folder, write_bytes
from slidebench.models import provenance
from slidebench.plugin.registry import Plugin
from slidebench.tasks.in_python import TaskLike
from slidebench.terminal import log
from slidebench.training import ranks


def pretrain(
    encoder: EncoderLike,
    task: TaskLike,
    out: Path | str,
    *,
    data: Path | str | None = None,
    seed: int = 0,
    weights: Mapping[str, Path | str] | None = None,
    options: Mapping[str, Any] | None = None,
    plugins: Sequence[Plugin] = (),
    exact: bool = False,
    device: str = "auto",
    rewrite: bool = False,
) -> dict[str, Any] | None:
    """Returns what the file says of itself. Under torchrun only the first process does.

    With `rewrite` nothing is trained: `out` keeps its weights, and gets the present format.
    """
    file = as_path(out, "`out`")
    if file.suffix.lower() != ".safetensors" or file.is_dir():
        raise UserError(f"--out must name a .safetensors file, not {file}.")
    earlier = _first_format(file) if rewrite else None
    check_device(device)
    mode = Mode.of(exact, fast=False)
    with Cache() as cache, reader_pool(), ranks.joined(device) as own_device:
        resolver = Resolver(cache, plugins, weights, options)
        (plan,) = make_plans(resolver, [encoder], [task], data, mode, _only_offered)
        # Files of the first format were trained on copies too.
        plan = replace(plan, keeps_copies=rewrite)
        ensure_folder(file.parent)
        executor = Executor(own_device)
        (prepared,) = prepare([plan], executor, None, partial(_extract_own_share, executor))
        design = Design(units_of(prepared.cohort))
        if earlier:
            _refuse_other_slides(file, earlier, design)
            state, about = load_file(file), provenance.history_of(file)
            del about["format"]
        else:
            state, about = _trained(prepared, design, seed, own_device)
        if ranks.rank() > 0:
            return None
        _write(file, state, about, prepared, design)
    return about


def _extract_own_share(executor: Executor, data: CohortData) -> CohortData:
    """Under torchrun each process extracts some of the slides, and then finds all in the cache."""
    if ranks.count() > 1 and data.plan.extracted:
        data = fingerprint_rest(data)
        sources, slides = data.plan.extracted, data.cohort.slide_ids
        for source in sources:
            source.settle_precision(slides)
        extract_missing(sources, slides[ranks.rank() :: ranks.count()], executor)
        ranks.wait_for_all()
    return data


def _trained(
    data: CohortData, design: Design, seed: int, device: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the weights, and what the file is to say of them."""
    plan = data.plan
    trainable = Trainable(data, plan.encoders[0], design, device)
    trained = trainable.pretrained(np.arange(len(design.units)), seed)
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
    file: Path, state: dict[str, Any], about: dict[str, Any], data: CohortData, design: Design
) -> None:
    cache = data.plan.cache
    by_slide, people = content_marks(data, data.cohort.slide_ids), design.slides_of()
    patients = Counter(
        mark for slides in people.values() for mark in {m for s in slides for m in by_slide[s]}
    )
    # An outline that two patients share is that of a template, and not of tissue.
    marks = [mark for mark in patients if patients[mark] == 1 or not mark.startswith(OUTLINE)]
    salt = hashlib.sha256(save(state)).hexdigest()[:32]
    provenance.remember_ids(people, salt, cache)
    write_bytes(file, save(state, provenance.metadata(about, marks, salt)))
    log.info(
        "The file names no patient. Their IDs are checked wherever the cache has %s, which is "
        "private.",
        provenance.ids_file(salt, cache),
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


def _only_offered(plan: Plan) -> Plan:
    (encoder,) = plan.encoders
    if encoder.model.spec.pretrain and not encoder.pretrains:
        raise UserError(f"{encoder.name}: pretraining cannot continue from --weights.")
    if not encoder.pretrains:
        raise UserError(f"{encoder.name} has no pretraining to run. See `slidebench list`.")
    plan = only_scorable(plan, needs_labels=False)
    design = Design(units_of(plan.cohort))
    rows = _offered(plan, design)
    if not len(rows):
        raise UserError(f"The split of '{plan.task.spec.name}' offers no patient for pretraining.")
    check_offer(plan, encoder, design, rows)
    offered = {slide for row in rows for slide in design.units[row].slides}
    return replace(plan, unneeded=frozenset(plan.cohort.slide_ids) - offered)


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
