"""Which figures a task's private files give. They show single patients."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

from slidebench.report.board.model import Task
from slidebench.report.figures.accuracy import draw_confusion, draw_roc, draw_scatter
from slidebench.report.figures.embeddings import FEWEST_UNITS, Embeddings, draw_members, draw_tsne
from slidebench.report.figures.page import Drawing, Look
from slidebench.report.figures.predictions import (
    TargetPredictions,
    has_predictions,
    kinds_of,
    lots_of,
)
from slidebench.report.figures.survival import draw_survival, splits_of
from slidebench.results.record import EMBEDDINGS_FILE
from slidebench.terminal import log

PRIVATE_FOLDER = "private"
PRIVATE_KINDS = ("roc", "confusion", "scatter", "survival", "tsne", "members")


def of_patients(
    task: Task, folders: Mapping[str, Path], targets: Collection[str], looks: dict[str, Look]
) -> Iterator[Drawing]:
    """`folders` has each row's result folder."""
    place = (PRIVATE_FOLDER, task.title)
    predicted = {row: folder for row, folder in folders.items() if has_predictions(folder)}
    if lacking := len(folders) - len(predicted):
        log.info("%s: %d result(s) have no predictions to draw.", task.title, lacking)
    # A whole panel has no rows of its own, and its millions are not worth reading to learn that.
    named = kinds_of(task).keys() & targets
    lots = [*lots_of(task, predicted, named)] if named else []
    for lot in lots:
        if lot.kind.is_continuous:
            yield Drawing("scatter", place, lot.subject, partial(draw_scatter, lot, looks))
        elif not lot.kind.has_times:
            yield Drawing("roc", place, lot.subject, partial(draw_roc, lot, looks))
            yield Drawing("confusion", place, lot.subject, partial(draw_confusion, lot))
        if splits_of(lot):
            yield Drawing("survival", place, lot.subject, partial(draw_survival, lot))
    for row, folder in folders.items():
        if (folder / EMBEDDINGS_FILE).exists():
            yield from _of_embeddings(task, row, Embeddings.read(folder / EMBEDDINGS_FILE), lots)


def _of_embeddings(
    task: Task, row: str, found: Embeddings, lots: list[TargetPredictions]
) -> Iterator[Drawing]:
    if len(found.ids) < FEWEST_UNITS:
        return
    place = (PRIVATE_FOLDER, task.title)
    if any(found.sites) or any(row in lot.frames and not lot.kind.has_times for lot in lots):
        yield Drawing("tsne", place, (row,), partial(draw_tsne, task, row, found, lots))
    if len(found.inputs) > 1 and found.has_parts:
        yield Drawing("members", place, (row,), partial(draw_members, task, row, found))
    elif len(found.inputs) > 1:
        log.info("%s: the embedding of %s cannot be split into its members'.", task.title, row)
