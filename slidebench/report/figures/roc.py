"""ROC curves. Folds' scores come from different models, so their curves are averaged."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.metrics import roc_curve

from slidebench.report.figures.lots import Lot
from slidebench.report.figures.palette import COLOURS, Look
from slidebench.report.figures.sheet import FAINT, MUTED, Sheet, legend_beside
from slidebench.stats.metrics import Floats
from slidebench.targets.metrics import AUROC

Curve = tuple[Floats, Floats]


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """The vertical mean. Each step keeps its foot and its top, so the area is the mean area."""
    grid = np.unique(np.concatenate([false for false, _ in curves]))
    heights = np.zeros((len(grid), 2))
    for false, true in curves:
        heights[:, 0] += np.interp(-grid, -false[::-1], true[::-1])
        heights[:, 1] += np.interp(grid, false, true)
    return grid.repeat(2), heights.ravel() / len(curves)


def curve_of(frame: pd.DataFrame, classes: Sequence[str]) -> Curve | None:
    """Where no class is the positive one, the mean of each against the rest."""
    has_score = len(classes) == 2 and frame["score"].notna().all()
    columns = {1: "score"} if has_score else {i: f"p_{c}" for i, c in enumerate(classes)}
    by_fold = []
    for _, fold in frame.groupby("fold"):
        sides = ((fold["label"] == number, fold[column]) for number, column in columns.items())
        if curves := [roc_curve(own, scores)[:2] for own, scores in sides if own.nunique() == 2]:
            by_fold.append(mean_curve(curves))
    return mean_curve(by_fold) if by_fold else None


def draw_roc(lot: Lot, looks: Mapping[str, Look]) -> Sheet:
    is_binary = lot.kind.has_positive
    note = f"Positive: {lot.classes[1]}." if is_binary else "Mean of each class against the rest."
    note += f" Curves are the mean over {lot.fits}." * bool(lot.fits)
    sheet = lot.sheet(note + " In brackets, the 95% interval." * (not lot.kind.is_panel))
    curves = {row: c for row, frame in lot.frames.items() if (c := curve_of(frame, lot.classes))}
    areas = {row: np.trapezoid(true, false) for row, (false, true) in curves.items()}
    rows = sorted(curves, key=lambda row: -areas[row])
    labels = [
        f"{row}\n{lot.caption(row, AUROC.name, AUROC.label) or f'AUROC {areas[row]:.3f}'}"
        for row in rows
    ]
    if len(rows) <= len(COLOURS):
        axes = _framed(sheet.axes(2.8, 2.8))
        lines = [axes.plot(*curves[row], **looks[row], markersize=0)[0] for row in rows]
        legend_beside(axes, list(zip(lines, labels, strict=True)), labelspacing=0.8)
        return sheet
    for row, axes in zip(rows, sheet.panels(labels), strict=True):
        _framed(axes).plot(*curves[rows[0]], color=FAINT)
        axes.plot(*curves[row], color=looks[row]["color"])
    sheet.note += f" In grey, {rows[0]}."
    return sheet


def _framed(axes: Axes) -> Axes:
    axes.plot([0, 1], [0, 1], color=MUTED, linewidth=0.5, linestyle=(0, (4, 4)))
    axes.set(xlabel="1 - specificity", ylabel="Sensitivity", xlim=(-0.01, 1), ylim=(0, 1.01))
    return axes
