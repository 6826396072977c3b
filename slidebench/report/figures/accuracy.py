"""Predictions against the truth: ROC curves, confusion matrices and scatter plots."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.metrics import roc_curve

from slidebench.report.figures.page import (
    COLOURS,
    FAINT,
    MUTED,
    FigurePage,
    Look,
    draw_grid,
    legend_beside,
    wrapped,
)
from slidebench.report.figures.predictions import TargetPredictions
from slidebench.stats.metrics import Floats
from slidebench.targets.metrics import AUROC, BALANCED_ACCURACY, PEARSON

# @@ ROC curves. Folds' scores come from different models, so their curves are averaged.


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


def draw_roc(lot: TargetPredictions, looks: Mapping[str, Look]) -> FigurePage:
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


# @@ Predictions against the truth: confusion matrices, and scatter plots for regression.


_MOST_CLASSES_WITH_NUMBERS = 12


def confusion_of(frame: pd.DataFrame, classes: int) -> Floats:
    """[true, predicted]. A unit that several fits predict counts once, shared among their calls."""
    counts = np.zeros((classes, classes))
    shares = 1 / frame.groupby("unit")["unit"].transform("size")
    np.add.at(counts, (frame["label"].to_numpy(), frame["predicted"].to_numpy()), shares.to_numpy())
    return counts


def draw_confusion(lot: TargetPredictions) -> FigurePage:
    names, count = [wrapped(name, 30) for name in lot.classes], len(lot.classes)
    has_numbers = count <= _MOST_CLASSES_WITH_NUMBERS
    note = f"Shares of each true class{', with counts in brackets' * has_numbers}."
    sheet = lot.sheet(note + f" Pooled over {lot.fits}, each case counted once." * bool(lot.fits))
    size = max(1.7, count * (0.42 if has_numbers else 0.14))
    room = 0.07 * max(len(line) for name in names for line in name.split("\n"))
    turn = 90 if room > size / count else 0
    titles = [
        f"{row}\n{lot.caption(row, BALANCED_ACCURACY.name, 'Bal. acc.')}".strip()
        for row in lot.frames
    ]
    panels = sheet.panels(titles, size, (0.65 + room, 0.6 + room * bool(turn)))
    for axes, frame in zip(panels, lot.frames.values(), strict=True):
        counts = confusion_of(frame, count)
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-9)
        texts = [
            [f"{share:.0%}\n({round(cases, 1):g})" for share, cases in zip(*row, strict=True)]
            for row in zip(shares, counts, strict=True)
        ]
        mesh = draw_grid(axes, shares, names, names, texts if has_numbers else [], turn)
        axes.set(xlabel="Predicted", ylabel="True")
        if not has_numbers:
            sheet.figure.colorbar(mesh, cax=axes.inset_axes((1.015, 0.6, 0.02, 0.4)))
    return sheet


def draw_scatter(lot: TargetPredictions, looks: dict[str, Look]) -> FigurePage:
    note = "The line is where a prediction equals the truth. In brackets, the 95% interval."
    sheet = lot.sheet(
        note + f" Held-out predictions; r is the mean over {lot.fits}." * bool(lot.fits)
    )
    points = {
        row: f.groupby("unit")[["label", "predicted"]].mean() for row, f in lot.frames.items()
    }
    everything = pd.concat(points.values()).to_numpy()
    margin = 0.04 * np.ptp(everything) or 1
    limits = (everything.min() - margin, everything.max() + margin)
    titles = [f"{row}\n{lot.caption(row, PEARSON.name, 'r =')}".strip() for row in points]
    for axes, (row, own) in zip(sheet.panels(titles), points.items(), strict=True):
        axes.plot(limits, limits, color=MUTED, linewidth=0.5)
        axes.scatter(own["label"], own["predicted"], 7, looks[row]["color"], alpha=0.55, lw=0)
        axes.set(xlabel="True", ylabel="Predicted", xlim=limits, ylim=limits)
    return sheet
