"""One embedding a unit, for use elsewhere."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.store import Cache
from slidebench.cluster.dispatch import open_cluster
from slidebench.cohort.design import Design, units_of
from slidebench.errors import UserError
from slidebench.evaluation.encoders import Resolver
from slidebench.evaluation.extraction_jobs import extract_plan_on, fingerprint_on
from slidebench.evaluation.fit_jobs import evaluate_on
from slidebench.evaluation.plan import Plan
from slidebench.evaluation.planning import make_plans
from slidebench.evaluation.readiness import fetch_all, report_arithmetic, unseen_checkpoints
from slidebench.extraction.readers import reader_pool
from slidebench.features.embeddings import embed_units
from slidebench.features.mode import Mode
from slidebench.files import ensure_folder, new_hdf5


@dataclass(frozen=True)
class Embeddings:
    ids: list[str]
    embeddings: NDArray[np.float32]
    synthetic: bool


def embed(
    encoder: str,
    task: Path | str,
    out: Path | str | None = None,
    *,
    data: Path | str | None = None,
    weights: Mapping[str, Path | str] | None = None,
    options: Mapping[str, Any] | None = None,
    plugins: Sequence[Path | str] = (),
    exact: bool = False,
    fast: bool = False,
    device: str = "auto",
    cluster: str | None = None,
) -> Embeddings:
    """Embed each of a task's units, labelled or not. With `out`, also write them to HDF5."""
    file = Path(out).expanduser() if out else None
    if file and (file.is_dir() or file.suffix.lower() not in (".h5", ".hdf5")):
        raise UserError(f"--out must name an .h5 file, not {file}.")
    mode = Mode.of(exact, fast)
    with Cache() as cache, reader_pool(), open_cluster(cluster, device, cache) as workers:
        resolver = Resolver(cache, plugins, weights, options)
        (plan,) = make_plans(resolver, [encoder], [task], data, mode, _check_embeddable)
        fetch_all(unseen_checkpoints(plan.models))
        if file:
            ensure_folder(file.parent)
        if workers:
            fingerprint_on(workers, plan.slides)
        plan.fingerprint(all_slides=bool(workers))
        plan.extract(device, partial(extract_plan_on, workers, plan) if workers else None)
        plan.report_exclusions()
        made, _ = report_arithmetic(plan.extracted, plan.slide_ids)
        units = units_of(plan.cohort)
        if workers:
            evaluate_on(workers, plan, [(plan.encoders[0], Design(units))], seed=0)
        inputs = plan.inputs(plan.encoders[0], units)
        embedded = embed_units(plan.encoders[0].model, inputs, cache, device, exact)
    found = Embeddings([unit.id for unit in units], embedded.vectors, plan.task.spec.synthetic)
    if file:
        with new_hdf5(file) as written:
            written["ids"], written["embeddings"] = found.ids, found.embeddings
            written.attrs.update(
                encoder=plan.encoders[0].name, task=plan.task.spec.name, synthetic=found.synthetic
            )
            written.attrs["precision"] = embedded.precision
            written.attrs["features"] = json.dumps([row.model_dump() for row in made])
    return found


def _check_embeddable(plan: Plan) -> None:
    (encoder,) = plan.encoders
    if encoder.is_untrained:
        name = encoder.model.spec.name
        first = "Train it with `slidebench pretrain`, then pass" if encoder.pretrains else "Pass"
        raise UserError(f"{name} starts from random weights. {first} --weights {name}=FILE.")
