"""`score` gives a result to predictions that were made elsewhere."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from slidebench.cache.store import Cache
from slidebench.errors import UserError
from slidebench.evaluation.output import write_result
from slidebench.evaluation.submitted import describe, split_task
from slidebench.extraction.readers import reader_pool
from slidebench.files import as_path, ensure_folder
from slidebench.plugin.registry import Plugin, Registry
from slidebench.report.results import Results
from slidebench.results.reading import read_records
from slidebench.results.record import ResultRecord
from slidebench.results.submitted import read_submission
from slidebench.tasks.in_python import TaskLike, frame_as_csv, is_frame
from slidebench.terminal import log

if TYPE_CHECKING:
    from pandas import DataFrame

_LONGEST_NAME = 80


def score(
    task: TaskLike,
    predictions: "Path | str | DataFrame",
    name: str,
    *,
    data: Path | str | None = None,
    out: Path | str = "results",
    seed: int | Sequence[int] | None = None,
    like: Path | str | None = None,
    plugins: Sequence[Plugin] = (),
) -> Results:
    """Scores predictions for a task's test sets, and writes a result folder below `out`.

    The arguments are those of `slidebench score`. `seed` and `like` must be as they were for
    `splits`.
    """
    if not isinstance(name, str) or not 0 < len(name.strip()) <= _LONGEST_NAME:
        raise UserError(f"--name must be the model's name, in at most {_LONGEST_NAME} characters.")
    if not name.isprintable():
        raise UserError("--name must be one line of text.")
    folder = as_path(out, "`out`")
    with Cache() as cache, reader_pool(), _as_file(predictions) as (file, title):
        split = split_task(task, data, seed, like, Registry.installed(plugins), cache)
        spec, excluded = split.data.plan.task.spec, split.data.cohort.excluded
        submitted = read_submission(file, title, spec, split.design, excluded)
        ensure_folder(folder)
        fitted, described = describe(split, name.strip(), submitted, file.name)
        written = write_result(folder, split.data, fitted, described)
    _warn_if_unpaired(described.record, written.parents[1])
    return Results([described.record], [written])


@contextmanager
def _as_file(predictions: object) -> Iterator[tuple[Path, str]]:
    """Yields the file, and what messages call it. A DataFrame is read as any table is."""
    if is_frame(predictions):
        with TemporaryDirectory() as scratch:
            file = Path(scratch, "predictions.csv")
            file.write_bytes(frame_as_csv(predictions))
            yield file, "The DataFrame"
        return
    file = as_path(predictions, "`predictions`", "a file or a DataFrame")
    if not file.is_file():
        raise UserError(f"There is no file {file}. --predictions takes a table, such as a .csv.")
    yield file, str(file)


def _warn_if_unpaired(record: ResultRecord, task_folder: Path) -> None:
    with suppress(UserError):  # A damaged neighbour is for `leaderboard` to report.
        runs = {
            file.parent: other.digests["design"]
            for file, other in read_records(task_folder).items()
            if other.cost and other.all_seeds == record.all_seeds
        }
        if runs and record.digests["design"] not in runs.values():
            log.warning(
                "The other results of '%s' have other slides or labels, so this one is not ranked "
                "with them. To pair it, give `splits` and `score` --like %s.",
                record.task,
                next(iter(runs)),
            )
