"""Figures for a paper. Those drawn here come from the board alone, so they may be published."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from slidebench.cohort.design import title_of
from slidebench.grouping import grouped
from slidebench.report.board.model import Board, Suite, Task
from slidebench.report.figures.page import Drawing, Look, check_formats, looks_of
from slidebench.report.figures.rank_plot import draw_ranks, mean_ranks
from slidebench.report.figures.scores import (
    column_points,
    draw_biomarkers,
    draw_column_scores,
    draw_curves,
    draw_heat_map,
    draw_suite_scores,
    suite_points,
)
from slidebench.terminal import log

# @@ Which figures a board gives. None of them shows a patient.


KINDS = ("scores", "ranks", "heat-map", "curves", "biomarkers")


def of_suites(suites: list[Suite], looks: dict[str, Look]) -> Iterator[Drawing]:
    """Where there are several k, the curve shows them all and the other figures the largest."""
    for title, own in grouped(suites, lambda s: s.title.removesuffix(f", k={s.k}")).items():
        by_k = {suite.k: points for suite in own if suite.k and (points := suite_points(suite))}
        largest = max(suite.k or 0 for suite in own)
        for suite in (each for each in own if each.k in (None, largest)):
            named = partial(Drawing, folders=(), subject=(suite.title,))
            if suite_points(suite):
                yield named("scores", draw=partial(draw_suite_scores, suite, looks))
            if len(suite.columns) > 1:
                yield named("heat-map", draw=partial(draw_heat_map, suite))
            if len(suite.columns) > 1 and len(mean_ranks(suite)) > 1:
                yield named("ranks", draw=partial(draw_ranks, suite, looks))
            if suite.k and len(by_k) > 1:
                draw = partial(
                    draw_curves, title, suite.synthetic, suite.definition.label, by_k, looks
                )
                yield Drawing("curves", (), (title,), draw)


def of_targets(
    task: Task, targets: Collection[str], looks: Mapping[str, Look]
) -> Iterator[Drawing]:
    columns = [column for column in task.columns if column.ranked and column.target in targets]
    for own in grouped(
        columns, lambda column: (column.target, column.group, column.cohort)
    ).values():
        last = max(own, key=lambda column: column.k or 0)
        subject = tuple(filter(None, (last.target, last.group, last.cohort)))
        draw = partial(draw_column_scores, task, last, looks)
        yield Drawing("scores", (task.title,), subject + (f"k{last.k}",) * bool(last.k), draw)
        if len(by_k := {column.k: column_points(column) for column in own if column.k}) > 1:
            title = ", ".join(filter(None, [title_of(last.target, last.group), last.cohort]))
            draw = partial(
                draw_curves,
                f"{task.title}: {title}",
                task.synthetic,
                last.definition.label,
                by_k,
                looks,
            )
            yield Drawing("curves", (task.title,), subject, draw)


def of_biomarkers(task: Task, rivals: int | None = None) -> Iterator[Drawing]:
    """In each group, the best encoder at the largest k against the next `rivals`."""
    columns = [column for column in task.columns if column.ranked]
    for own in grouped(task.biomarkers, lambda pair: (pair.metric, pair.group)).values():
        same = [c for c in columns if (c.metric, c.group) == (own[0].metric, own[0].group)]
        if not same:
            continue
        best, *others = (entry.row for entry in max(same, key=lambda c: c.k or 0).entries)
        for other in others[:rivals]:
            pairs = [pair for pair in own if {pair.a, pair.b} == {best, other}]
            if pairs := sorted(pairs, key=lambda pair: pair.k or 0):
                draw = partial(draw_biomarkers, task, best, pairs)
                yield Drawing("biomarkers", (task.title,), (own[0].group, best, "vs", other), draw)


MOST_WITH_A_BOARD = 12


def write_figures(board: Board, folder: Path, formats: Sequence[str] = ("pdf",)) -> list[Path]:
    """The suites' figures, as many as keep a leaderboard quick. Larger suites come first."""
    check_formats(formats)
    suites = sorted(board.suites, key=lambda suite: (suite.synthetic, -len(suite.tasks)))
    drawings = [*of_suites(suites, looks_of(board.rows))]
    drawings += [each for task in board.tasks.values() for each in of_biomarkers(task, rivals=1)]
    if len(drawings) > MOST_WITH_A_BOARD:
        message = "Drew %d of %d figures. `slidebench figures` draws them all."
        log.info(message, MOST_WITH_A_BOARD, len(drawings))
    return [path for each in drawings[:MOST_WITH_A_BOARD] for path in each.write(folder, formats)]
