"""Scores with their intervals: one row an encoder, or one curve an encoder over k."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slidebench.report.board.model import LEGEND, MARKS, Column, Exposure, Suite, Task, marked
from slidebench.report.figures.palette import COLOURS, Look
from slidebench.report.figures.sheet import (
    LINE_HEIGHT,
    Sheet,
    legend_beside,
    lines_in,
    wrapped,
)

_LETTERS = "Encoders that share a letter cannot be told apart"


class Point(NamedTuple):
    row: str
    value: float
    low: float
    high: float
    letters: str
    exposure: Exposure

    @property
    def label(self) -> str:
        return marked(self.row, self.exposure)


def suite_points(suite: Suite) -> list[Point]:
    return [
        Point(s.row, s.mean, s.ci_low, s.ci_high, s.letters, s.exposure)
        for s in suite.standings
        if s.mean is not None and s.ci_low is not None and s.ci_high is not None
    ]


def column_points(column: Column) -> list[Point]:
    return [
        Point(e.row, e.value, e.ci_low, e.ci_high, e.letters, e.contamination.state)
        for e in column.entries
    ]


def marks_note(states: Iterable[Exposure]) -> str:
    shown = set(states)
    return "".join(f" {mark}: {LEGEND[s]}." for s, mark in MARKS.items() if mark and s in shown)


def draw_suite_scores(suite: Suite, looks: Mapping[str, Look]) -> Sheet:
    points = suite_points(suite)
    note = f"Mean over {len(suite.tasks)} tasks. " * (len(suite.tasks) > 1)
    note += f"Bars are 95% intervals. {_LETTERS} ({suite.test})."
    if left_out := len(suite.standings) - len(points):
        note += f" Left out for lack of a task: {left_out} of {len(suite.standings)}."
    return _rows(Sheet(suite.title, note, suite.synthetic), points, suite.definition.label, looks)


def draw_column_scores(task: Task, column: Column, looks: Mapping[str, Look]) -> Sheet:
    note = f"n = {column.n}. 95% intervals: {column.interval}. {_LETTERS}. {task.caveat}".strip()
    sheet = Sheet(f"{task.title}: {column.title}", note, task.synthetic)
    return _rows(sheet, column_points(column), column.definition.label, looks)


def _rows(sheet: Sheet, points: Sequence[Point], label: str, looks: Mapping[str, Look]) -> Sheet:
    names = [wrapped(point.label) for point in points]
    heights = np.array([0.08 + LINE_HEIGHT * lines_in([name]) for name in names])
    ys = heights.cumsum() - heights / 2
    axes = sheet.axes(3, heights.sum() + 0.1)
    for y, point in zip(ys, points, strict=True):
        look = looks[point.row]
        axes.plot([point.low, point.high], [y, y], color=look["color"], solid_capstyle="butt")
        axes.plot(point.value, y, **look, markersize=4.5)
        text = f"{point.value:#.4g}" if abs(point.value) > 1 else f"{point.value:.3f}"
        axes.text(
            1.03, y, f"{text}  {point.letters}", va="center", transform=axes.get_yaxis_transform()
        )
    axes.set_yticks(ys, names)
    axes.set(xlabel=label, ylim=(heights.sum() + 0.05, -0.05))
    axes.locator_params(axis="x", nbins=5)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    sheet.note += marks_note(point.exposure for point in points)
    return sheet


def draw_curves(
    title: str,
    synthetic: bool,
    label: str,
    by_k: Mapping[int, Sequence[Point]],
    looks: Mapping[str, Look],
) -> Sheet:
    """The legend is in the order of the largest k."""
    curves: dict[str, dict[int, Point]] = {}
    for k in sorted(by_k, reverse=True):
        for point in by_k[k]:
            curves.setdefault(point.row, {})[k] = point
    is_few = len(curves) <= len(COLOURS)
    note = "Bars are 95% intervals, moved a little apart." if is_few else "Intervals are left out."
    sheet = Sheet(title, note, synthetic)
    axes, entries = sheet.axes(3.4, max(2.6, 0.15 * len(curves))), []
    span = np.log(max(by_k) / min(by_k))
    for number, (row, points) in enumerate(curves.items()):
        shift = 0.011 * span * (number - (len(curves) - 1) / 2) * is_few
        xs = np.array(list(points)) * np.exp(shift)
        _, values, lows, highs, *_ = zip(*points.values(), strict=True)
        entries.append((axes.plot(xs, values, **looks[row])[0], points[max(points)].label))
        if is_few:
            axes.vlines(xs, lows, highs, color=looks[row]["color"], linewidth=0.7)
    axes.set(xscale="log", xlabel="k (size of the training draw)", ylabel=label)
    axes.set_xticks(list(by_k), [f"{k:,}" for k in by_k])
    axes.minorticks_off()
    axes.grid(axis="y")
    legend_beside(axes, entries, handlelength=3, labelspacing=0.35)
    sheet.note += marks_note(points[max(points)].exposure for points in curves.values())
    return sheet
