"""`embed` gives one embedding for each unit of a task, for use elsewhere."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.store import Cache
from slidebench.cluster.executor import open_executor
from slidebench.cohort.design import Design, units_of
from slidebench.errors import UserError
from slidebench.evaluation.encoders import EncoderLike, Resolver
from slidebench.evaluation.fit import embed_cohort
from slidebench.evaluation.plan import Plan, make_plans
from slidebench.evaluation.prepare import prepare
from slidebench.evaluation.tile_features import report_arithmetic
from slidebench.extraction.readers import reader_pool
from slidebench.features.mode import Mode
from slidebench.files import as_path, ensure_folder, new_hdf5
from slidebench.plugin.registry import Plugin
from slidebench.tasks.in_python import TaskLike


@dataclass(frozen=True)
class Embeddings:
    ids: list[str]
    embeddings: NDArray[np.float32]
    synthetic: bool


def embed(
    encoder: EncoderLike,
    task: TaskLike,
    out: Path | str | None = None,
    *,
    data: Path | str | None = None,
    weights: Mapping[str, Path | str] | None = None,
    options: Mapping[str, Any] | None = None,
    plugins: Sequence[Plugin] = (),
    exact: bool = False,
    fast: bool = False,
    device: str = "auto",
    cluster: str | None = None,
) -> Embeddings:
    """Embed each of a task's units, labelled or not. With `out`, also write them to HDF5."""
    file = as_path(out, "`out`") if out else None
    if file and (file.is_dir() or file.suffix.lower() not in (".h5", ".hdf5")):
        raise UserError(f"--out must name an .h5 file, not {file}.")
    mode = Mode.of(exact, fast)
    with Cache() as cache, reader_pool(), open_executor(cluster, device, cache) as executor:
        resolver = Resolver(cache, plugins, weights, options)
        (plan,) = make_plans(resolver, [encoder], [task], data, mode, _check_embeddable)
        if file:
            ensure_folder(file.parent)
        (prepared,) = prepare([plan], executor)
        made, _ = report_arithmetic(plan.extracted, prepared.cohort.slide_ids)
        units = units_of(prepared.cohort)
        embedded = embed_cohort(prepared, plan.encoders[0], Design(units), executor)
    found = Embeddings([unit.id for unit in units], embedded.vectors, plan.task.spec.synthetic)
    if file:
        with new_hdf5(file) as written:
            written["ids"], written["embeddings"] = found.ids, found.embeddings
            written.attrs.update(
                encoder=plan.encoders[0].name, task=plan.task.spec.name, synthetic=found.synthetic
            )
            is_by_slide = all(list(unit.slides) == [unit.id] for unit in units)
            written.attrs["unit"] = "slide" if is_by_slide else "patient"
            written.attrs["precision"] = embedded.precision
            written.attrs["features"] = json.dumps([row.model_dump() for row in made])
    return found


def _check_embeddable(plan: Plan) -> Plan:
    (encoder,) = plan.encoders
    name = encoder.model.spec.name
    if encoder.model.spec.has_head:
        raise UserError(
            f"{name} has its own head, so it gives predictions and no embedding. "
            "Use `slidebench run` to train and score it."
        )
    if encoder.is_untrained:
        first = "Train it with `slidebench pretrain`, then pass" if encoder.pretrains else "Pass"
        raise UserError(f"{name} starts from random weights. {first} --weights {name}=FILE.")
    return plan
