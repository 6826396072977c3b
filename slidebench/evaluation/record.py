"""An evaluation as its publishable record."""

import platform
from collections import Counter
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from slidebench.cache.keys import key_of
from slidebench.cohort.design import Design, TargetData
from slidebench.cohort.identity import NO_SIGN
from slidebench.errors import UserError, abbreviate
from slidebench.evaluation.clinical import analyse
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.fit import Evaluation
from slidebench.evaluation.plan import Plan
from slidebench.evaluation.readiness import report_arithmetic
from slidebench.evaluation.score import Scorer, definition_of
from slidebench.features.extracted import Extracted
from slidebench.features.mode import Mode
from slidebench.models.model import Model
from slidebench.parallel import core_count
from slidebench.results.record import (
    FEWEST_DESCRIBED,
    TISSUE,
    Cost,
    Provenance,
    ResultRecord,
    SiteEffect,
    TargetDesign,
    publishable,
)
from slidebench.slides.known import FIRST_TISSUE_RULE
from slidebench.targets.metrics import BUILT_IN
from slidebench.terminal import log
from slidebench.version import VERSION

_PACKAGES = ("torch", "timm", "transformers", "numpy", "openslide-python", "openslide-bin")
# Besides paths, these may quote a cell or an ID.
_PRIVATE_KEYS = {
    "table",
    "slides",
    "masks",
    "features",
    "genomics",
    "join",
    "where",
    "recode",
    "patterns",
    "get",
}


def describe(done: Evaluation, site_effects: list[SiteEffect], command: list[str]) -> ResultRecord:
    plan, design, task = done.plan, done.design, done.plan.task.spec
    about: dict[str, Any] = {
        "task": task.name,
        "encoder": done.name,
        "protocol": done.protocol_name,
        "synthetic": task.synthetic,
    }
    scorer = Scorer(task, design, plan.task.metric, about)
    scored = scorer.score(done.answers)
    names = [_published_outputs(target_data, design) for target_data in design.targets]
    targets = [_target_design(q, own, scorer) for q, own in zip(design.targets, names, strict=True)]
    sources = plan.sources_of(done.encoder) if done.encoder else []
    bags = [plan.metadata[source][slide] for source in sources for slide in plan.slide_ids]
    extracted = [source for source in sources if isinstance(source, Extracted)]
    features, arithmetic_notes = report_arithmetic(extracted, plan.slide_ids)
    design_notes = _without_rare_classes(design, names)
    # A caveat stands beside the scores in every table and figure, where a note would not.
    caveats = [task.stated_caveat, NO_SIGN if plan.cohort.slides_are_patients else ""]
    metric = plan.task.metric
    plugin_metrics = [definition_of(metric)] if metric and metric.name not in BUILT_IN else []
    if plugin_metrics and not any(score.ranked for score in scored.scores):
        raise UserError(
            f"The metric {task.metric} is NaN or infinite for {done.name} on '{task.name}', which "
            "leaves nothing to rank by. Its function must give a number on every fold, also for "
            "constant predictions and for probabilities of 0 and 1."
        )
    return ResultRecord(
        **about,
        # Earlier releases can read a result that needs nothing of version 4.
        schema_version=4 if plugin_metrics else 3,
        plugin_metrics=plugin_metrics,
        seed=done.seed,
        exact=plan.exact,
        fast=plan.mode == Mode.FAST and bool(extracted),
        features=features,
        embedding_precision=done.embedding_precision,
        caveat=" ".join(filter(None, caveats)),
        suites=list(task.suites),
        command=command,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        scores=scored.scores,
        biomarker_scores=scored.by_biomarker,
        analyses=analyse(task.clinical, design, done.answers) if done.encoder else [],
        site_effects=site_effects,
        cost=_cost(done, done.encoder) if done.encoder else None,
        provenance=_provenance(done),
        targets=targets,
        skipped_targets={name: why.reason for name, why in design.skipped.items()} | _unfit(done),
        counts={
            "units": len(design.units),
            "patients": len({unit.patient for unit in design.units}),
            "slides": len(plan.slide_ids),
            "slides_without_row": plan.unlisted,
            "tiles": sum(bag.tiles for bag in bags),
            "lost_tiles": sum(bag.lost_tiles for bag in bags),
        },
        excluded=Counter(each.reason for each in plan.cohort.excluded),
        notes=list(plan.cohort.notes)
        + _mask_notes(plan)
        + arithmetic_notes
        + design_notes
        + done.notes
        + scored.notes,
        specs=_specs(done),
        digests={"design": key_of([target.digest for target in targets]), **done.digests}
        | (_tissue_digest(plan) if extracted else {}),
        input_digests=_input_digests(done),
        versions={"slidebench": VERSION, "python": platform.python_version()}
        | {package: version(package) for package in _PACKAGES},
        hardware={
            "system": platform.system(),
            "machine": platform.machine(),
            "cores": core_count(),
        },
        timings={"extraction": plan.extraction.public(), **done.timings},
    )


def _unfit(done: Evaluation) -> dict[str, str]:
    answered = {answer.target.title for answer in done.answers}
    unfit = {
        target.title: f"{done.protocol_name} does not fit {target.kind.label_kind}"
        for target in done.design.targets
        if target.title not in answered
    }
    for why in dict.fromkeys(unfit.values()):
        log.warning("Skipped %s: %s.", abbreviate(f"'{t}'" for t in unfit if unfit[t] == why), why)
    return unfit


def _cost(done: Evaluation, encoder: Encoder) -> Cost:
    counts = [each.model and each.model.spec.parameters for each in encoder.inputs]
    counts.append(encoder.model.spec.parameters)
    sources = done.plan.sources_of(encoder)
    rates = [rate for s in sources if isinstance(s, Extracted) and (rate := s.rate())]
    devices = {rate["device"] for rate in rates}
    is_measured = len(rates) == len(sources) and len(devices) == 1
    return Cost(
        parameters=None if None in counts else sum(filter(None, counts)),
        width=None if done.embeddings is None else done.embeddings.shape[1],
        tiles_per_second=round(1 / sum(1 / r["rate"] for r in rates), 1) if is_measured else None,
        device=devices.pop() if is_measured else None,
    )


def _provenance(done: Evaluation) -> Provenance:
    task, seen = done.plan.task.spec, {}
    if encoder := done.encoder:
        seen[encoder.model.spec.name] = encoder.model.spec.trained_on
        for each in encoder.inputs:
            spec = each.model.spec if each.model else task.features[each.name]
            seen[f"tile:{each.name}" if each.name in seen else each.name] = spec.trained_on
    return Provenance(
        source=list(task.source),
        cohort_sources={name: list(t.source) for name, t in task.table.items() if t.source},
        trained_on={name: None if data is None else list(data) for name, data in seen.items()},
    )


def _specs(done: Evaluation) -> dict[str, Any]:
    task = done.plan.task.spec
    target_data = task.model_dump(mode="json", exclude=_PRIVATE_KEYS, exclude_defaults=True)
    for target in target_data.get("targets", []):
        for key in ("map", "positive"):  # Like `recode`, they quote cells.
            target.pop(key, None)
    if task.masks:
        target_data["masks"] = task.masks.model_dump(include={"tissue_only", "others"})
    specs: dict[str, Any] = {"task": target_data | {"split": task.split.relevant}}
    if encoder := done.encoder:
        specs["slide_encoder"] = _model_facts(encoder.model)
        specs["inputs"] = [
            _model_facts(each.model) if each.model else {"name": each.name, "imported": True}
            for each in encoder.inputs
        ]
        specs["protocol"] = _spec_facts(encoder.protocol.model_dump(mode="json"))
    return specs


def _target_design(target: TargetData, names: list[str], scorer: Scorer) -> TargetDesign:
    place = {column: i for i, column in enumerate(target.counted.tolist())}
    return TargetDesign(
        name=target.name,
        group=target.group,
        kind=target.kind.name,
        outputs=[names[column] for column in place],
        groups={name: [place[c] for c in each.tolist()] for name, each in target.groups.items()},
        train_sizes=[len(fold.train) for fold in target.folds],
        validation_sizes=[fold.given_validation for fold in target.folds],
        test_sizes=[len(fold.test) for fold in target.folds],
        cohort_sizes={name: len(units) for name, units in target.cohorts.items()},
        digest=key_of([scorer.digest(target, c) for c in (None, *target.cohorts)]),
    )


def _published_outputs(target: TargetData, design: Design) -> list[str]:
    """A rare class's name may be a diagnosis that few people have, or a stray cell's text."""
    if not target.kind.has_classes:
        return list(target.outputs)
    holders = Counter(
        label for label, _ in set(zip(target.labels.tolist(), design.patients, strict=True))
    )
    return [
        name if holders[label] >= FEWEST_DESCRIBED else f"rare class {label + 1}"
        for label, name in enumerate(target.outputs)
    ]


def _without_rare_classes(design: Design, published: list[list[str]]) -> list[str]:
    """The design's notes, with each question's classes under their `published` names."""
    notes = list(design.notes)
    for target, names in zip(design.targets, published, strict=True):
        for name, shown in zip(target.outputs, names, strict=True):
            if name != shown:
                notes = [note.replace(f"'{name}'", f"'{shown}'") for note in notes]
    return notes


def _mask_notes(plan: Plan) -> list[str]:
    if not plan.task.spec.masks:
        return []
    masked = sum(bool(plan.slides[slide].mask) for slide in plan.slide_ids)
    return [f"The task's masks chose the tiles of {masked:,} of {len(plan.slide_ids):,} slides."]


def _tissue_digest(plan: Plan) -> dict[str, str]:
    slides = (plan.slides[slide] for slide in plan.slide_ids)
    tiled = [slide for slide in slides if not slide.is_pretiled]
    if not tiled or tiled[0].tissue_rule == FIRST_TISSUE_RULE:
        return {}
    return {TISSUE: key_of(tiled[0].tissue_rule, [s.mask.key_parts for s in tiled if s.mask])}


def _input_digests(done: Evaluation) -> dict[str, str]:
    """Tiling and precision stay out: encoders and machines may differ in those by right."""
    plan, found = done.plan, {}
    for source in plan.sources_of(done.encoder) if done.encoder else []:
        if isinstance(source, Extracted):
            slides = [plan.slides[slide].digest for slide in plan.slide_ids]
            found[source.name] = key_of(source.model.weights_digest(), slides)
        else:
            found[source.name] = key_of([plan.metadata[source][s].key for s in plan.slide_ids])
    return found


def _model_facts(model: Model[Any]) -> dict[str, Any]:
    checkpoint = model.checkpoint
    is_published = bool(
        checkpoint
        and checkpoint.is_published
        and (checkpoint.weights.repo or checkpoint.weights.url)
    )
    metadata: dict[str, Any] = {
        "weights_digest": model.weights_digest(),
        "published_weights": is_published,
    }
    if checkpoint and checkpoint.history:
        metadata["weights_history"] = checkpoint.history
    return _spec_facts(model.spec.model_dump(mode="json")) | metadata


def _spec_facts(spec: dict[str, Any]) -> dict[str, Any]:
    """Options and a weights file are where a user's own places can be."""
    metadata = spec | {"options": publishable(spec["options"])}
    if weights := spec.get("weights"):
        metadata["weights"] = weights | {"file": publishable(weights["file"])}
    if pretrain := spec.get("pretrain"):
        metadata["pretrain"] = _spec_facts(pretrain)
    return metadata
