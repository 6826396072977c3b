"""From slides to scores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from slidebench.cache.store import Cache
from slidebench.cluster.dispatch import Cluster, open_cluster
from slidebench.errors import UserError, abbreviate, attempt_all
from slidebench.evaluation.clinical import check_clinical
from slidebench.evaluation.encoders import Encoder, Resolver
from slidebench.evaluation.extraction_jobs import extract_plan_on, fingerprint_on
from slidebench.evaluation.fit import Evaluation, Fitter, stratum_baseline
from slidebench.evaluation.fit_jobs import evaluate_on
from slidebench.evaluation.leakage import has_own_weights, overlap_notes, refuse_seen_patients
from slidebench.evaluation.output import write_result
from slidebench.evaluation.plan import Plan, TooManyFailures
from slidebench.evaluation.planning import as_list, make_plans
from slidebench.evaluation.pretraining import check_offer
from slidebench.evaluation.readiness import fetch_all, unseen_checkpoints
from slidebench.evaluation.score import metrics_of
from slidebench.evaluation.site_effects import (
    fitted_designs,
    site_designs,
    site_effects,
    site_notes,
)
from slidebench.extraction.readers import reader_pool
from slidebench.features.mode import Mode
from slidebench.files import ensure_folder
from slidebench.plugin.code import load_code
from slidebench.plugin.interface import Schedule
from slidebench.plugin.registry import Registry
from slidebench.report.contact_sheet import leave_contact_sheet
from slidebench.report.results import Results
from slidebench.results.folders import task_folder
from slidebench.results.record import SiteEffect
from slidebench.targets.kinds import BIOMARKERS, KINDS
from slidebench.targets.metrics import Metric
from slidebench.tasks.loading import Task
from slidebench.terminal import log

_MOST_LINES = 6


def run(
    encoders: Sequence[str] | str,
    tasks: Sequence[Path | str] | Path | str,
    *,
    data: Path | str | None = None,
    out: Path | str = "results",
    protocol: str | None = None,
    seed: int = 0,
    weights: Mapping[str, Path | str] | None = None,
    options: Mapping[str, Any] | None = None,
    plugins: Sequence[Path | str] = (),
    exact: bool = False,
    fast: bool = False,
    device: str = "auto",
    cluster: str | None = None,
) -> Results:
    """Score each encoder on each task, and write a result folder for each pair below `out`.

    The arguments are those of `slidebench run`, with `options` for --set.
    """
    mode = Mode.of(exact, fast)
    with Cache() as cache, reader_pool(), open_cluster(cluster, device, cache) as workers:
        resolver = Resolver(cache, plugins, weights, options)
        plans = plan_scoring(resolver, encoders, tasks, data, protocol, mode, seed)
        fetch_all(unseen_checkpoints(model for plan in plans for model in plan.models))
        folder = ensure_folder(out)
        if workers:
            for plan in plans:
                fingerprint_on(workers, plan.slides)
        attempt_all(partial(_fingerprint, seed=seed, all_slides=bool(workers)), plans)
        written = []
        for plan in plans:
            _extract(plan, device, workers, folder)
            for evaluation, effects in _evaluate(plan, seed, device, workers):
                written.append(write_result(evaluation, effects, folder))
    return Results([record for record, _ in written], [folder for _, folder in written])


def plan_scoring(
    resolver: Resolver,
    encoders: Sequence[str] | str,
    tasks: Sequence[Path | str] | Path | str,
    data: Path | str | None,
    protocol: str | None,
    mode: Mode,
    seed: int,
) -> list[Plan]:
    prepare = partial(_check_scorable, seed=seed, registry=resolver.registry)
    texts, names = as_list(encoders, "encoder"), as_list(tasks, "task")
    return make_plans(resolver, texts, names, data, mode, prepare, protocol)


def _check_metric(task: Task, registry: Registry) -> None:
    spec = task.spec
    if not spec.metric:
        return
    try:
        metric = registry.get(Metric, spec.metric)
    except UserError as error:
        place = task.named_at("metric") if task.named_at else spec.name
        raise UserError(f"{place}: {error} A metric in a file needs --plugin FILE.") from error
    kinds = [KINDS[target.kind] for target in spec.targets]
    if spec.asks_all_biomarkers:
        kinds.append(BIOMARKERS)
    if not any(metric in metrics_of(spec, kind, metric) for kind in kinds):
        raise UserError(f"No target of '{spec.name}' is scored by its `metric`, {spec.metric}.")
    load_code(metric.function)  # A package that it lacks must not wait for features.


def _check_scorable(plan: Plan, seed: int, registry: Registry) -> None:
    task = plan.task.spec
    if not task.targets and not task.genomics:
        raise UserError(f"The task '{task.name}' has no `targets` and no `genomics`.")
    _check_metric(plan.task, registry)
    plan.keep_scorable()
    design = plan.design(seed)
    check_clinical(task.clinical, design)

    def check(encoder: Encoder) -> None:
        if not any(target.kind.label_kind in encoder.protocol.fits for target in design.targets):
            raise UserError(
                f"The protocol {encoder.protocol.name} fits {abbreviate(encoder.protocol.fits)}, and "
                f"'{task.name}' has no such target. Choose another --protocol."
            )
        if encoder.is_untrained and encoder.is_frozen:
            raise UserError(
                f"{encoder.name} starts from random weights, which {encoder.protocol.name} "
                f"would leave as they are. Use --protocol {encoder.model.spec.protocol}."
            )
        if encoder.protocol.check:
            load_code(encoder.protocol.check)(**encoder.protocol.options)
        if encoder.protocol.trains_encoder:
            Schedule.take_from(encoder.protocol.options)
        else:
            load_code(encoder.protocol.build)  # A package that it lacks must not wait for features.
        if encoder.pretrains:
            check_offer(plan, encoder, design, design.targets[0].folds[0].pretrain)

    attempt_all(check, plan.encoders)
    refuse_seen_patients(plan, design, by_content=False)


def _fingerprint(plan: Plan, seed: int, all_slides: bool) -> None:
    """Weights that have seen a tested slide are refused now, and not after its extraction."""
    is_guarded = has_own_weights(plan)
    plan.fingerprint(all_slides=all_slides or is_guarded)
    plan.drop_copies()
    if is_guarded:
        refuse_seen_patients(plan, plan.design(seed))


def _log_first(say: Callable[..., None], lines: Sequence[str], what: str) -> None:
    shown = lines if len(lines) <= _MOST_LINES else lines[: _MOST_LINES // 2]
    for line in shown:
        say("%s", line)
    if more := len(lines) - len(shown):
        say("%d more %s are in result.json, and --dry-run lists them.", more, what)


def _extract(plan: Plan, device: str, workers: Cluster | None, out: Path) -> None:
    try:
        plan.extract(device, partial(extract_plan_on, workers, plan) if workers else None)
    except TooManyFailures:
        _show_slides(plan, out)  # The pictures tell why, as when a whole cohort has no tissue.
        raise
    plan.report_exclusions()
    _show_slides(plan, out)


def _show_slides(plan: Plan, out: Path) -> None:
    if plan.extracted:
        task, left_out = plan.task.spec, {each.slide: each.reason for each in plan.failed}
        folder = task_folder(plan.task, out)
        leave_contact_sheet(
            folder, task.name, plan.extracted[0], plan.slide_ids, left_out, task.synthetic
        )


def _evaluate(
    plan: Plan, seed: int, device: str, workers: Cluster | None
) -> Iterator[tuple[Evaluation, list[SiteEffect]]]:
    design = plan.design(seed)
    refuse_seen_patients(plan, design)
    notes = [*design.notes, *dict.fromkeys(overlap_notes(plan))]
    by_site = list(site_designs(plan.task.spec, plan.cohort, plan.genomics, seed))
    design = replace(design, notes=notes + site_notes(by_site))
    _log_first(log.info, design.notes, "notes")
    skips = [f"Skipped '{name}': {why}." for name, why in design.skipped.items()]
    _log_first(log.warning, skips, "skipped targets")
    timings = {}
    if workers:
        pairs = [(encoder, design) for encoder in plan.encoders]
        for encoder, each in product(plan.encoders, by_site):
            pairs += [(encoder, fitted) for _, fitted in fitted_designs(encoder, each)]
        timings, device = evaluate_on(workers, plan, pairs, seed), "cpu"
    for encoder in plan.encoders:
        evaluation = Fitter(plan, encoder, design, seed, device).evaluate()
        evaluation.timings.update(timings.get(encoder.name, {}))
        yield evaluation, site_effects(plan, encoder, by_site, seed, device)
    if plan.task.spec.columns.stratum:
        yield stratum_baseline(plan, design, seed), []
