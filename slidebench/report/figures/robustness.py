"""This module draws each encoder's CRoMa beside its scores with sites mixed and held out."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from matplotlib.axes import Axes

from slidebench.cohort.design import title_of
from slidebench.grouping import grouped
from slidebench.report.board.model import Result, Task
from slidebench.report.figures.page import (
    LINE_HEIGHT,
    MUTED,
    Drawing,
    FigurePage,
    Look,
    lines_in,
    wrapped,
)
from slidebench.report.sites import CROMA_NOTE, site_limits
from slidebench.results.record import Robustness, SiteEffect

_WIDTH, _GAP = 2.2, 0.35


def robustness_drawings(
    task: Task, targets: Collection[str], looks: Mapping[str, Look]
) -> Iterator[Drawing]:
    measured = [
        (result, found)
        for result in task.results
        for found in result.record.robustness
        if found.target in targets and found.median is not None
    ]
    for key, own in grouped(measured, lambda p: (p[1].target, p[1].group, p[1].column)).items():
        draw = partial(draw_robustness, task, own, looks)
        yield Drawing("robustness", (task.title,), tuple(filter(None, key)), draw)


def draw_robustness(
    task: Task, measured: Sequence[tuple[Result, Robustness]], looks: Mapping[str, Look]
) -> FigurePage:
    measured = sorted(measured, key=lambda pair: -(pair[1].median or 0))
    first = measured[0][1]
    column, title = first.column, title_of(first.target, first.group)
    cromas = {result.row: found for result, found in measured}
    effects = {result.row: _effects(result, first) for result in task.results}
    without = [r for r in task.results if r.row not in cromas and "sites mixed" in effects[r.row]]
    results = [*(result for result, _ in measured), *without]
    notes = [CROMA_NOTE, f"Here those are about {first.share:.0%}."]
    notes += ["An encoder that the run trains has no CRoMa."] if without else []
    notes += [*site_limits(result.record for result in results), task.caveat]
    page = FigurePage(
        f"{task.title}: {title}, by {column}", " ".join(notes).strip(), task.synthetic
    )
    names = [wrapped(result.row) for result in results]
    height = len(names) * (0.12 + LINE_HEIGHT * lines_in(names)) + 0.1
    margins, scores = page.axes(_WIDTH, height), page.axes(_WIDTH, height, _WIDTH + _GAP)
    for y, result in enumerate(results):
        if found := cromas.get(result.row):
            _pair(margins, y, found.median or 0, found.worst_tenth, looks[result.row])
        own = effects[result.row]
        mixed, held_out = own.get("sites mixed"), own.get("sites held out")
        if mixed:
            _pair(scores, y, mixed.value, held_out.value if held_out else None, looks[result.row])
            scores.set_xlabel(result.record.metrics[mixed.metric].label)
    # It uses no image, so any encoder's is that of all.
    if mixed and (alone := own.get("label from site")) and alone.metric == mixed.metric:
        scores.axvline(alone.value, color=MUTED, linewidth=0.8, linestyle=(0, (4, 2)))
        page.note += f" The dashed line is the score of the {column} alone, with no image."
    margins.axvline(0, color=MUTED, linewidth=0.6)
    margins.set(title="Median (filled) and\nworst tenth (open)", xlabel="CRoMa")
    scores.set_title(f"{column.capitalize()}s mixed (filled) and\nheld out (open)")
    for axes in (margins, scores):
        axes.set_yticks(range(len(names)), names if axes is margins else [""] * len(names))
        axes.set_ylim(len(names) - 0.4, -0.6)
        axes.margins(x=0.1)
        axes.locator_params(axis="x", nbins=5)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.grid(axis="x")
    return page


def _effects(result: Result, of: Robustness) -> dict[str, SiteEffect]:
    return {
        effect.question: effect
        for effect in result.site_effects
        if (effect.column, effect.target, effect.group) == (of.column, of.target, of.group)
    }


def _pair(axes: Axes, y: int, filled: float, hollow: float | None, look: Look) -> None:
    if hollow is not None:
        axes.plot([hollow, filled], [y, y], color=look["color"])
        axes.plot([hollow], [y], **look, markersize=4.5, markerfacecolor="white")
    axes.plot([filled], [y], **look, markersize=4.5)
