"""Writing a result folder."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from slidebench.cohort.folds import shuffled
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.fit import Evaluation
from slidebench.evaluation.record import describe
from slidebench.features.extracted import Extracted
from slidebench.features.mode import Mode
from slidebench.files import new_hdf5, write_bytes, write_csv, write_json
from slidebench.grouping import grouped
from slidebench.plugin.interface import ModelMembers
from slidebench.results.folders import folder_for, replacing_result
from slidebench.results.predictions import write_predictions
from slidebench.results.record import (
    EMBEDDINGS_FILE,
    EXCLUDED_FILE,
    REQUEST_FILE,
    RESULT_FILE,
    ResultRecord,
    SiteEffect,
)
from slidebench.results.request import Request
from slidebench.results.resamples import design_digest

_SAMPLED_EMBEDDINGS = 2000


def write_result(
    done: Evaluation, site_effects: list[SiteEffect], out: Path
) -> tuple[ResultRecord, Path]:
    # A baseline comes with every run, so any encoder's command gives it.
    request = _request(done, done.encoder or done.plan.encoders[0])
    record = describe(done, site_effects, request.command())
    folder = folder_for(record, done.plan.task, out)
    excluded = ([each.slide, each.reason, each.detail] for each in done.plan.cohort.excluded)
    with replacing_result(folder, done.plan.task, out) as draft:
        write_predictions(draft, done.plan.task.spec, done.design, done.answers)
        _write_embeddings(draft / EMBEDDINGS_FILE, done)
        if done.encoder:
            write_json(draft / REQUEST_FILE, request.model_dump(mode="json"), indent=1)
        write_csv(draft / EXCLUDED_FILE, ["slide", "reason", "detail"], excluded)
        write_bytes(draft / RESULT_FILE, (_json(record.model_dump(mode="json")) + "\n").encode())
    return record, folder


def _json(content: Any, indent: str = "") -> str:
    """Indented, but with each list of numbers or names on one line."""
    inner = indent + " "
    if isinstance(content, dict) and content:
        items = (f"{inner}{json.dumps(k)}: {_json(v, inner)}" for k, v in content.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(content, list) and content and isinstance(content[0], dict | list):
        return "[\n" + ",\n".join(inner + _json(item, inner) for item in content) + f"\n{indent}]"
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def _request(done: Evaluation, encoder: Encoder) -> Request:
    sources = [s for s in done.plan.sources_of(encoder) if isinstance(s, Extracted)]
    by_arithmetic = {s.name: grouped(done.plan.slide_ids, s.arithmetic) for s in sources}
    return Request(
        folder=str(Path.cwd()),
        task=done.plan.task.reference,
        data=done.plan.task.data,
        protocol=encoder.protocol.name,
        seed=done.seed,
        exact=done.plan.exact,
        fast=done.plan.mode == Mode.FAST,
        arithmetic={
            name: {how: slides for how, slides in groups.items() if how}
            for name, groups in by_arithmetic.items()
        },
        designs=_scored_designs(done),
        **encoder.asked,
    )


def _scored_designs(done: Evaluation) -> list[str]:
    return [design_digest(a.target, done.design, a.external) for a in done.answers]


def _write_embeddings(path: Path, done: Evaluation) -> None:
    """A sample, for figures. `embed` gives them all."""
    if done.embeddings is None or done.encoder is None:
        return
    units = done.design.units
    rows = np.sort(shuffled([unit.id for unit in units], "sample")[:_SAMPLED_EMBEDDINGS])
    widths = done.plan.inputs(done.encoder, units).widths
    if len(widths) > 1 and sum(widths) != done.embeddings.shape[1]:
        module = done.encoder.model.start(widths, seed=0)
        widths = list(ModelMembers(module).member_widths or widths)
    with new_hdf5(path) as file:
        file["ids"], file["embeddings"] = [units[row].id for row in rows], done.embeddings[rows]
        file["sites"] = [units[row].records[0].site or "" for row in rows]
        file.attrs["synthetic"] = done.plan.task.spec.synthetic
        file.attrs["inputs"] = [each.name for each in done.encoder.inputs]
        file.attrs["input_widths"] = widths
