"""This package draws figures for a paper. This module lists those that come from the board alone,
and so may be published. `private` lists those that show single patients."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from slidebench.cohort.design import title_of
from slidebench.grouping import grouped
from slidebench.report.board.model import Board, Suite, Task
from slidebench.report.figures.page import Drawing, Look, check_formats, looks_of
from slidebench.report.figures.rank_plot import draw_ranks, mean_ranks
from slidebench.report.figures.robustness import robustness_drawings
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

KINDS = ("scores", "ranks", "heat-map", "curves", "biomarkers", "training", "robustness")
MOST_WITH_A_BOARD = 12


def write_figures(board: Board, folder: Path, formats: Sequence[str] = ("pdf",)) -> list[Path]:
    """Writes as many figures as keep a leaderboard quick, starting with the larger suites."""
    check_formats(formats)
    suites = sorted(board.suites, key=lambda suite: (suite.synthetic, -len(suite.tasks)))
    looks = looks_of(board.rows)
    drawings = [*suite_drawings(suites, looks)]
    for task in board.tasks.values():
        drawings += biomarker_drawings(task, rivals=1)
    for task in board.tasks.values():
        drawings += robustness_drawings(task, {column.target for column in task.columns}, looks)
    if len(drawings) > MOST_WITH_A_BOARD:
        message = "Drew %d of %d figures. `slidebench figures` draws them all."
        log.info(message, MOST_WITH_A_BOARD, len(drawings))
    return [path for d in drawings[:MOST_WITH_A_BOARD] for path in d.write(folder, formats)]


def suite_drawings(suites: list[Suite], looks: dict[str, Look]) -> Iterator[Drawing]:
    """Where a suite has several k, the curve shows them all and the other figures the largest."""
    for title, own in grouped(suites, lambda s: s.title.removesuffix(f", k={s.k}")).items():
        by_k = {suite.k: points for suite in own if suite.k and (points := suite_points(suite))}
        largest = max(suite.k or 0 for suite in own)
        for suite in own:
            if suite.k not in (None, largest):
                continue
            named = partial(Drawing, folders=(), subject=(suite.title,))
            if suite_points(suite):
                yield named("scores", draw=partial(draw_suite_scores, suite, looks))
            if len(suite.columns) > 1:
                yield named("heat-map", draw=partial(draw_heat_map, suite))
            if len(suite.columns) > 1 and len(mean_ranks(suite)) > 1:
                yield named("ranks", draw=partial(draw_ranks, suite, looks))
            if suite.k and len(by_k) > 1:
                draw = partial(draw_curves, title, suite.synthetic, suite.columns[0], by_k, looks)
                yield Drawing("curves", (), (title,), draw)


def target_drawings(
    task: Task, targets: Collection[str], looks: Mapping[str, Look]
) -> Iterator[Drawing]:
    yield from robustness_drawings(task, targets, looks)
    columns = [column for column in task.columns if column.ranked and column.target in targets]
    for own in grouped(columns, lambda c: (c.target, c.group, c.cohort)).values():
        last = max(own, key=lambda column: column.k or 0)
        subject = tuple(filter(None, (last.target, last.group, last.cohort)))
        draw = partial(draw_column_scores, task, last, looks)
        yield Drawing(
            "scores", (task.title,), (*subject, f"k{last.k}") if last.k else subject, draw
        )
        if len(by_k := {column.k: column_points(column) for column in own if column.k}) > 1:
            title = ", ".join(filter(None, [title_of(last.target, last.group), last.cohort]))
            title = f"{task.title}: {title}"
            draw = partial(draw_curves, title, task.synthetic, last, by_k, looks)
            yield Drawing("curves", (task.title,), subject, draw)


def biomarker_drawings(task: Task, rivals: int | None = None) -> Iterator[Drawing]:
    """Sets each group's best encoder at the largest k against the next `rivals`."""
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
