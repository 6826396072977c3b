"""`run` takes tasks from slides to scores, through the stages in `evaluation/`."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from slidebench.cache.store import Cache
from slidebench.cluster.executor import open_executor
from slidebench.cohort.seeds import as_seeds
from slidebench.evaluation.checks import plan_scoring, refuse_seen_slides
from slidebench.evaluation.design import make_designs
from slidebench.evaluation.encoders import EncoderLike, Resolver
from slidebench.evaluation.fit import fit
from slidebench.evaluation.keeping import checked_keep
from slidebench.evaluation.output import write_result
from slidebench.evaluation.prepare import prepare
from slidebench.evaluation.record import make_record
from slidebench.evaluation.score import score
from slidebench.extraction.readers import reader_pool
from slidebench.features.mode import Mode
from slidebench.files import as_path
from slidebench.plugin.registry import Plugin
from slidebench.plugin.specs import ProtocolSpec
from slidebench.report.results import Results
from slidebench.tasks.in_python import TaskLike


def run(
    encoders: "Sequence[EncoderLike] | EncoderLike",
    tasks: Sequence[TaskLike] | TaskLike,
    *,
    data: Path | str | None = None,
    out: Path | str = "results",
    protocol: str | ProtocolSpec | None = None,
    seed: int | Sequence[int] = 0,
    weights: Mapping[str, Path | str] | None = None,
    options: Mapping[str, Any] | None = None,
    tune: Mapping[str, Sequence[Any]] | None = None,
    plugins: Sequence[Plugin] = (),
    exact: bool = False,
    fast: bool = False,
    keep_models: str = "auto",
    device: str = "auto",
    cluster: str | None = None,
) -> Results:
    """Score each encoder on each task, and write a result folder for each pair below `out`.

    The arguments are those of `slidebench run`, with `options` for --set. Several seeds, as in
    `seed=[0, 1, 2]`, give one result that pools them. `tune={"dropout": [0, 0.25]}` is --tune.
    """
    mode, seeds, out = Mode.of(exact, fast), as_seeds(seed), as_path(out, "`out`")
    keep, records, folders = checked_keep(keep_models), [], []
    with Cache() as cache, reader_pool(), open_executor(cluster, device, cache) as executor:
        resolver = Resolver(cache, plugins, weights, options, tune)
        plans = plan_scoring(resolver, encoders, tasks, data, protocol, mode, seeds)
        for prepared in prepare(plans, executor, out, partial(refuse_seen_slides, seeds=seeds)):
            designs = make_designs(prepared, seeds, keep)
            for fitted in fit(prepared, designs, executor):
                scores = score(prepared.plan.task, fitted)
                described = make_record(prepared, fitted, scores)
                folders.append(write_result(out, prepared, fitted, described))
                records.append(described.record)
    return Results(records, folders)
