"""This module reads a Patho-Bench folder (`DATASET/TASK/k=all.tsv` and `config.yaml`) as a task."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from slidebench.cohort.labels import is_missing, meaning, number
from slidebench.cohort.table import read_table
from slidebench.errors import UserError, abbreviate
from slidebench.specs.base import AnyCase, Spec, Text, Texts
from slidebench.specs.task import Features, TaskSpec
from slidebench.specs.yaml_file import read_yaml
from slidebench.terminal import log

TABLE, CONFIG = "k=all.tsv", "config.yaml"
_IDS = {"slide": "slide_id", "patient": "case_id"}
_FOLD = re.compile(r"fold_\d+")
_METRICS = {
    "macro-ovr-auc": "auroc",
    "bacc": "balanced_accuracy",
    "weighted_kappa": "weighted_kappa",
    "cindex": "c_index",
}


class _Config(Spec):
    model_config = ConfigDict(extra="ignore")

    task_col: Text | None = None
    task_type: str = ""
    sample_col: Annotated[Literal["case_id", "slide_id"], AnyCase] = "case_id"
    label_dict: dict[str, str] = Field(default_factory=dict)
    metrics: Texts = ()


def is_patho_bench(path: Path) -> bool:
    folder = path.parent if path.name in (TABLE, CONFIG) else path
    return (folder / TABLE).is_file()


def read_patho_bench(path: Path, data: Path | str | None) -> tuple[TaskSpec, Path]:
    """Returns the task, and the folder that its paths start from."""
    given = (path if path.is_dir() else path.parent).absolute()
    folder = given.resolve() if ".." in given.parts else given
    table, dataset = folder / TABLE, folder.parent.name
    has_config = (folder / CONFIG).is_file()
    config = read_yaml(folder / CONFIG).parse(_Config) if has_config else _Config()
    rows = read_table(table, list(_IDS.values()), optional=None)
    header = list(rows[0].cells)
    if not (folds := sorted(filter(_FOLD.fullmatch, header), key=lambda name: int(name[5:]))):
        raise UserError(f"{table} has no column fold_0, which says who is trained on and tested.")
    column = config.task_col or _label_column(folder, [n for n in header if n not in folds])
    if "survival" in config.task_type or {f"{column}_event", f"{column}_days"} <= set(header):
        target = {"kind": "survival", "time": f"{column}_days", "event": f"{column}_event"}
    else:
        values = {row.cells[column] for row in read_table(table, [column])}
        target = _classes(column, values, config.label_dict)
    places = [folder, folder.parent, *([Path(data).expanduser() / dataset] if data else [])]
    slides = [place.absolute() / "slides" for place in places]
    features: dict[str, Features] = {}
    for place in reversed(places):
        features |= Features.found_in(place)
    spec = TaskSpec.model_validate(
        {
            "name": f"{dataset}_{folder.name}",
            "source": [word.upper() for word in dataset.split("_")[:1] if word],
            "get": f"Put slides/ or features/NAME/ in {folder.parent}, or in DIR/{dataset} "
            "with --data DIR.",
            "table": TABLE,
            "columns": _IDS,
            "slides": str(next(filter(Path.is_dir, slides), slides[1])),
            "features": features,
            "unit": "slide" if config.sample_col == "slide_id" else "patient",
            "targets": [{"name": column, **target}],
            "metric": _metric(config),
            "split": {"kind": "given", "columns": folds},
        }
    )
    return spec, folder


def _label_column(folder: Path, header: list[str]) -> str:
    others = [name for name in header if name not in _IDS.values()]
    if folder.name in others or f"{folder.name}_event" in others:
        return folder.name
    if len(others) != 1:
        raise UserError(
            f"Say which column holds the label ({abbreviate(others)}) by writing "
            f"`task_col: COLUMN` in {folder / CONFIG}."
        )
    return others[0]


def _classes(column: str, values: set[str], label_dict: dict[str, str]) -> dict[str, Any]:
    """Names the classes by `label_dict`, in the order of their codes, which kappa depends on."""
    present = {meaning(value) for value in values if not is_missing(value)}
    codes = sorted(present, key=lambda code: (number(code) or 0, code))
    named = {meaning(code): name for code, name in label_dict.items()}
    names = [named.get(code, code) for code in codes]
    if any(map(is_missing, names)) or len(set(map(meaning, names))) < len(names):
        names = [f"{code}: {name}" for code, name in zip(codes, names, strict=True)]
    is_binary = codes == ["0", "1"]
    kind = {"kind": "binary", "positive": names[1]} if is_binary else {"kind": "multiclass"}
    return {"column": column, "map": dict(zip(codes, names, strict=True)) if named else {}, **kind}


def _metric(config: _Config) -> str | None:
    known = [_METRICS[name] for name in config.metrics if name in _METRICS]
    if config.metrics and not known:
        log.warning("%s is not scored here, so the usual metric ranks.", abbreviate(config.metrics))
    return next(iter(known), None)
