"""`splits` says who is in train, val and test, for a model that is trained elsewhere."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from slidebench.cache.store import Cache
from slidebench.cohort.design import Design, TargetData
from slidebench.errors import abbreviate
from slidebench.evaluation.submitted import split_task
from slidebench.extraction.readers import reader_pool
from slidebench.files import as_path, check_csv_out, write_csv
from slidebench.plugin.registry import Plugin, Registry
from slidebench.tasks.in_python import TaskLike
from slidebench.terminal import SIMULATED, log

if TYPE_CHECKING:
    from pandas import DataFrame

_HEADER = (
    "unit",
    "patient",
    "slides",
    "target",
    "group",
    "k",
    "fold",
    "split",
    "cohort",
    "seed",
    "synthetic",
)


def splits(
    task: TaskLike,
    out: Path | str | None = None,
    *,
    data: Path | str | None = None,
    seed: int | Sequence[int] | None = None,
    like: Path | str | None = None,
    plugins: Sequence[Plugin] = (),
) -> "DataFrame":
    """Returns a row for each unit in each fold or draw of each target, and writes them to `out`.

    The rows hold no label, since one fold trains on those whom another tests. `like` names a result
    of `run`, whose slides and seed are then taken.
    """
    from pandas import DataFrame

    file = None if out is None else as_path(out, "`out`")
    if file:
        check_csv_out(file, "splits", _HEADER, _HEADER[-1])
    with Cache() as cache, reader_pool():
        split = split_task(task, data, seed, like, Registry.installed(plugins), cache)
    design, synthetic = split.design, split.data.plan.task.spec.synthetic
    rows = [[*row, synthetic] for target in design.targets for row in _rows(design, target)]
    if file:
        write_csv(file, _HEADER, rows)
    if synthetic:
        log.info("%s", SIMULATED)
    for request in dict.fromkeys(map(_request, design.targets)):
        log.info("%s", request)
    return DataFrame(rows, columns=list(_HEADER))


def _rows(design: Design, target: TargetData) -> Iterator[list[object]]:
    for number, fold in target.numbered_folds():
        val = fold.validation if fold.inner_folds else fold.train_val[:0]
        parts = [("train", None, np.setdiff1d(fold.train_val, val)), ("val", None, val)]
        parts += [("test", None, fold.test)]
        external = [("test", cohort, units) for cohort, units in target.cohorts.items()]
        for partition, cohort, units in [*parts, *external]:
            # In the order of their IDs, which tells nothing of their labels.
            for unit in (design.units[row] for row in np.sort(units).tolist()):
                who = [unit.id, unit.patient, "|".join(unit.slides)]
                yield [
                    *who,
                    target.name,
                    target.group,
                    fold.k,
                    number,
                    partition,
                    cohort,
                    fold.seed,
                ]


def _request(target: TargetData) -> str:
    """Says which columns `score` needs for this target."""
    kind, columns = target.kind, abbreviate((f"'p_{name}'" for name in target.outputs), 3)
    if kind.is_panel:
        return f"Give the val and test rows each biomarker's probability: {columns}."
    if kind.has_positive:
        wanted = f"a 'score', the probability of '{target.outputs[1]}'"
    elif kind.has_classes:
        wanted = f"each class's probability: {columns}"
    elif kind.has_times:
        wanted = "a 'risk', which is higher for an earlier event"
    else:
        wanted = "a 'score', the predicted value"
    return f"For '{target.name}', give each test row {wanted}."
