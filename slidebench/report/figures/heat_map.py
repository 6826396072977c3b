"""A suite's scores, task by encoder."""

import numpy as np

from slidebench.report.board.model import Suite, marked
from slidebench.report.figures.grid import draw_grid
from slidebench.report.figures.scores import marks_note
from slidebench.report.figures.sheet import LINE_HEIGHT, Sheet, lines_in, wrapped

_MOST_NUMBERS = 400


def draw_heat_map(suite: Suite) -> Sheet:
    """Tasks differ in difficulty far more than encoders do, so the shade is the gap to the best."""
    rows = [standing.row for standing in suite.standings]
    if len(suite.tasks) > 1:
        titles = suite.tasks
        cells = [[s.by_task.get(task) for s in suite.standings] for task in titles]
    else:
        titles = [column.title for column in suite.columns]
        by_row = ({entry.row: entry.value for entry in column.entries} for column in suite.columns)
        cells = [[own.get(row) for row in rows] for own in by_row]
    values = np.array(cells, dtype=float)
    metric = suite.definition
    merits = metric.sign * values
    best = np.nanmax(merits, axis=1, keepdims=True)
    gaps = merits - best
    if metric.has_units:  # An error has its target's scale, so its gap is relative.
        gaps /= np.maximum(abs(merits), abs(best)).clip(1e-300)
    has_numbers = values.size <= _MOST_NUMBERS
    form = ".3g" if metric.has_units else ".3f"
    texts = [["" if np.isnan(v) else f"{v:{form}}" for v in row] for row in values if has_numbers]
    names = [wrapped(marked(s.row, s.exposure), 28) for s in suite.standings]
    titles = [wrapped(title, 60) for title in titles]
    note = f"{metric.label}. Darker is nearer to the best in that row."
    note += " A blank is a missing result." * bool(np.isnan(values).any())
    note += marks_note(standing.exposure for standing in suite.standings)
    sheet = Sheet(suite.title, note, suite.synthetic)
    across = max(0.4 * has_numbers, 0.03 + LINE_HEIGHT * lines_in(names))
    down = 0.07 * has_numbers + LINE_HEIGHT * lines_in(titles)
    axes = sheet.axes(across * len(rows), down * len(titles))
    mesh = draw_grid(axes, gaps, titles, names, texts, 90, (np.nanmin(gaps) or -1, 0))
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    scale = sheet.figure.colorbar(mesh, cax=sheet.axes(0.1, 1.1, across * len(rows) + 0.15))
    scale.set_label("Relative gap" if metric.has_units else "Gap to the best")
    scale.ax.set_frame_on(False)
    scale.outline.set_visible(False)
    return sheet
