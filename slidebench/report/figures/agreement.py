"""Predictions against the truth: confusion matrices, and scatter plots for regression."""

import numpy as np
import pandas as pd

from slidebench.report.figures.grid import draw_grid
from slidebench.report.figures.lots import Lot
from slidebench.report.figures.palette import Look
from slidebench.report.figures.sheet import MUTED, Sheet, wrapped
from slidebench.stats.metrics import Floats
from slidebench.targets.metrics import BALANCED_ACCURACY, PEARSON

_MOST_CLASSES_WITH_NUMBERS = 12


def confusion_of(frame: pd.DataFrame, classes: int) -> Floats:
    """[true, predicted]. A unit that several fits predict counts once, shared among their calls."""
    counts = np.zeros((classes, classes))
    shares = 1 / frame.groupby("unit")["unit"].transform("size")
    np.add.at(counts, (frame["label"].to_numpy(), frame["predicted"].to_numpy()), shares.to_numpy())
    return counts


def draw_confusion(lot: Lot) -> Sheet:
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


def draw_scatter(lot: Lot, looks: dict[str, Look]) -> Sheet:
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
