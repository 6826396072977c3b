"""This module holds `Results`, which is how the Python API returns a run's result folders."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slidebench.errors import UserError
from slidebench.files import as_path, as_written
from slidebench.grouping import as_items, grouped
from slidebench.report.board.build import build_board
from slidebench.report.board.texts import as_html
from slidebench.report.score_tables import score_tables
from slidebench.report.summary import summary
from slidebench.results.predictions import read_arrays
from slidebench.results.reading import read_record, read_records
from slidebench.results.record import (
    EXCLUDED_FILE,
    PREDICTION_ARRAYS_FILE,
    PREDICTIONS_FILE,
    RESULT_FILE,
    ResultRecord,
    caveat_of,
)
from slidebench.targets.kinds import KINDS
from slidebench.terminal import printable

if TYPE_CHECKING:
    from pandas import DataFrame

_TEXT_COLUMNS = ("unit", "patient", "slide", "target", "group", "cohort", "reason", "detail")
_CURVE_COLUMNS = (
    *("task", "encoder", "protocol", "synthetic"),
    *("target", "group", "k", "fold"),
    *("epoch", "train_loss", "validation_score", "is_best"),
)


@dataclass(frozen=True, repr=False)
class Results:
    records: list[ResultRecord]
    folders: list[Path]

    @property
    def scores(self) -> "DataFrame":
        from pandas import DataFrame

        return DataFrame([score.plain() for record in self.records for score in record.scores])

    @property
    def predictions(self) -> "DataFrame":
        return self._joined(PREDICTIONS_FILE)

    @property
    def excluded(self) -> "DataFrame":
        return self._joined(EXCLUDED_FILE)

    @property
    def curves(self) -> "DataFrame":
        """It has a row for each epoch of each fold's training. `is_best` marks the one kept."""
        from pandas import DataFrame

        rows = (
            (
                *(record.task, record.encoder, record.protocol, record.synthetic),
                *(fit.target, fit.group, fit.k, fit.fold),
                *(epoch, loss, score, epoch == fit.best_epoch),
            )
            for record in self.records
            for fit in record.fits
            for epoch, (loss, score) in enumerate(
                zip_longest(fit.train_losses, fit.validation_scores), 1
            )
        )
        types = {"train_loss": float, "validation_score": float}
        return DataFrame(rows, columns=_CURVE_COLUMNS).astype(types)

    def _joined(self, name: str) -> "DataFrame":
        import pandas as pd

        def read(record: ResultRecord, folder: Path) -> Iterator["DataFrame"]:
            _refuse_replaced(record, folder)
            kinds = [KINDS[target.kind] for target in record.targets]
            has_classes = any(kind.has_classes or kind.is_panel for kind in kinds)
            texts = (*_TEXT_COLUMNS, "label", "predicted") if has_classes else _TEXT_COLUMNS
            if (folder / name).exists():
                yield pd.read_csv(folder / name, converters=dict.fromkeys(texts, as_written))
            if name == PREDICTIONS_FILE and (folder / PREDICTION_ARRAYS_FILE).exists():
                yield pd.DataFrame(read_arrays(folder / PREDICTION_ARRAYS_FILE))

        frames = [
            frame.assign(task=record.task, encoder=record.encoder, protocol=record.protocol)
            for record, folder in zip(self.records, self.folders, strict=True)
            for frame in read(record, folder)
        ]
        if not frames:
            raise UserError(f"These results have no {name}, as a published copy has none.")
        return pd.concat(frames, ignore_index=True)

    def plain(self) -> dict[str, Any]:
        """Returns what --json prints."""
        scores = [score.plain() for record in self.records for score in record.scores]
        by_task = grouped(self.records, lambda record: record.task)
        caveats = {task: caveat_of(own) for task, own in by_task.items() if caveat_of(own)}
        return {"scores": scores} | ({"caveats": caveats} if caveats else {})

    def table(self, paper_statistics: bool = False, *, full: bool = False) -> str:
        """Returns what `slidebench run` prints."""
        if full or paper_statistics:
            return score_tables(self.records, paper_statistics)
        rest = "--full prints every score and analysis, and `leaderboard --full` every test."
        try:
            return summary(build_board(self.records, rank_tests=False), rest)
        except UserError as error:  # Results that cannot be compared can still be shown.
            return f"{score_tables(self.records)}\n\nNot ranked: {printable(str(error))}"

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        try:
            return as_html(build_board(self.records))
        except UserError:  # Results that cannot be compared can still be shown.
            return f"<pre>{escape(self.table())}</pre>"


Places = Results | Path | str | Sequence[Results | Path | str]


def load_results(folders: Places) -> Results:
    """Opens the results below these folders, as `run` and `score` returned them."""
    records = read_records(folders_of(folders))
    return Results(list(records.values()), [file.parent for file in records])


def folders_of(results: Places) -> list[Path]:
    folders = []
    for item in as_items(results):
        if isinstance(item, Results):
            for record, folder in zip(item.records, item.folders, strict=True):
                _refuse_replaced(record, folder)
            folders += item.folders
        else:
            folders.append(as_path(item, "A result", "a folder, or what `run` returned"))
    return folders


def _refuse_replaced(record: ResultRecord, folder: Path) -> None:
    """Another model of the same name has the same folder, and must not pass for this one."""
    file = folder / RESULT_FILE
    if file.is_file() and read_record(file).digests != record.digests:
        raise UserError(
            f"A later run has replaced the result of '{record.encoder}' in {folder}. To compare "
            "the two, run them under different names."
        )
