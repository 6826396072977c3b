"""The difference between two encoders on each biomarker, as in the MARBLE paper's Figure S3."""

from collections.abc import Sequence

import numpy as np

from slidebench.report.board.model import BiomarkerComparison, Task
from slidebench.report.figures.palette import COLOURS
from slidebench.report.figures.sheet import MUTED, Sheet, wrapped
from slidebench.targets.metrics import BUILT_IN

_MOST_NAMED = 150
_VERDICTS = {0: ("#9aa3af", "o"), 1: (COLOURS[0], ">"), -1: (COLOURS[1], "<")}


def draw_biomarkers(task: Task, a: str, pairs: Sequence[BiomarkerComparison]) -> Sheet:
    """`pairs` are one pair of encoders at each k, in either order. It shows `a` less the other."""
    first = pairs[0]
    b = first.b if first.a == a else first.a
    signs = [1 if pair.a == a else -1 for pair in pairs]
    totals: dict[str, float] = {}
    for pair, sign in zip(pairs, signs, strict=True):
        for name, difference in zip(pair.biomarkers, sign * pair.differences, strict=True):
            totals[name] = totals.get(name, 0) + difference
    names = sorted(totals, key=totals.__getitem__)
    places, is_named = {name: place for place, name in enumerate(names)}, len(names) <= _MOST_NAMED
    note = (
        f"Mean difference, with {first.margin_name}. Blue is better and orange worse at 0.05 "
        f"({first.test}), not adjusted. "
    )
    sheet = Sheet(f"{task.title}, {first.group}: {a} minus {b}", note + task.caveat, task.synthetic)
    height, panels = max(0.6, 0.11 * len(names)) if is_named else 3.2, []
    for number, (pair, sign) in enumerate(zip(pairs, signs, strict=True)):
        panels.append(axes := sheet.axes(1.75, height, 2.0 * number))
        xs, spreads, verdicts = sign * pair.differences, pair.margins, sign * pair.verdicts
        ys = np.array([places[n] for n in pair.biomarkers]) if is_named else xs.argsort().argsort()
        axes.axvline(0, color=MUTED, linewidth=0.6)
        axes.hlines(ys, xs - spreads, xs + spreads, "#c9ced6", linewidth=0.7 if is_named else 0.3)
        for verdict, (colour, marker) in _VERDICTS.items():
            own = verdicts == verdict
            axes.plot(xs[own], ys[own], marker, color=colour, ms=3.8 if is_named else 2, mew=0)
        shares = f"{np.mean(verdicts > 0):.0%} better, {np.mean(verdicts < 0):.0%} worse"
        axes.set(title=f"k = {pair.k:,}\n{shares}" if pair.k else shares, yticks=[])
        axes.set(xlabel=f"Δ {BUILT_IN[pair.metric].label}", ylim=(-1, len(names)))
        axes.spines["left"].set_visible(False)
        axes.locator_params(axis="x", nbins=4)
    limits = [axes.get_xlim() for axes in panels]
    for axes in panels:
        axes.set_xlim(np.min(limits), np.max(limits))
    if is_named:
        panels[0].set_yticks(range(len(names)), [wrapped(name, 80) for name in names], size=6.5)
        panels[0].tick_params(axis="y", length=0)
    else:
        panels[0].set_ylabel(f"{len(names)} biomarkers, sorted in each panel")
    return sheet
