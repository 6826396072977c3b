"""The last stage writes a result's folder. It computes nothing that the record holds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slidebench.cohort.folds import shuffled
from slidebench.evaluation.fitter import Fitted
from slidebench.evaluation.keeping import gather
from slidebench.evaluation.prepare import CohortData
from slidebench.evaluation.record import Described
from slidebench.files import new_hdf5, write_bytes, write_csv, write_json
from slidebench.plugin.interface import ModelMembers
from slidebench.results.folders import folder_for, replacing_result
from slidebench.results.predictions import write_predictions
from slidebench.results.record import EMBEDDINGS_FILE, EXCLUDED_FILE, REQUEST_FILE, RESULT_FILE

_SAMPLED_EMBEDDINGS = 2000


def write_result(out: Path, data: CohortData, fitted: Fitted, described: Described) -> Path:
    """Writes a result's folder below `out`, and returns it."""
    task, record = data.plan.task, described.record
    folder = folder_for(record, task, out)
    excluded = ([e.slide, e.reason, e.detail] for e in data.cohort.excluded)
    kept = fitted.encoder and gather(
        data, fitted.encoder, fitted.design, fitted.models, fitted.predictions
    )
    with replacing_result(folder, task, out) as draft:
        if kept:
            kept.models.write(draft, kept.files)
        write_predictions(draft, task.spec, fitted.design, fitted.predictions)
        _write_embeddings(draft / EMBEDDINGS_FILE, data, fitted)
        if fitted.encoder:
            write_json(draft / REQUEST_FILE, described.request.model_dump(mode="json"), indent=1)
        write_csv(draft / EXCLUDED_FILE, ["slide", "reason", "detail"], excluded)
        write_bytes(draft / RESULT_FILE, (_json(record.model_dump(mode="json")) + "\n").encode())
    if kept:
        kept.models.remove_others(folder)
    return folder


def _json(content: Any, indent: str = "") -> str:
    """Returns indented JSON, but with each list of numbers or names on one line."""
    inner = indent + " "
    if isinstance(content, dict) and content:
        items = (f"{inner}{json.dumps(k)}: {_json(v, inner)}" for k, v in content.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(content, list) and content and isinstance(content[0], dict | list):
        return "[\n" + ",\n".join(inner + _json(item, inner) for item in content) + f"\n{indent}]"
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def _write_embeddings(path: Path, data: CohortData, fitted: Fitted) -> None:
    """Writes a sample, for figures. `embed` gives them all."""
    if fitted.embeddings is None or fitted.encoder is None:
        return
    units = fitted.design.units
    rows = np.sort(shuffled([unit.id for unit in units], "sample")[:_SAMPLED_EMBEDDINGS])
    widths: Sequence[int] = data.inputs(fitted.encoder, units).widths
    if len(widths) > 1 and sum(widths) != fitted.embeddings.shape[1]:
        widths = ModelMembers(fitted.encoder.model.start(widths, seed=0)).member_widths or widths
    with new_hdf5(path) as file:
        file["ids"], file["embeddings"] = [units[row].id for row in rows], fitted.embeddings[rows]
        file["sites"] = [units[row].records[0].site or "" for row in rows]
        file.attrs["synthetic"] = data.plan.task.spec.synthetic
        file.attrs["inputs"] = [tile.name for tile in fitted.encoder.inputs]
        file.attrs["input_widths"] = widths
