"""The clinical analyses as plain tables."""

from collections import defaultdict
from collections.abc import Iterator

from slidebench.cohort.questions import title_of
from slidebench.report.analyses import Analysis, Finding
from slidebench.report.tables import printable, table

_SPLIT = (
    "Survival, split at the median score",
    *("events", "median, low", "median, high", "hazard ratio, high to low (95% CI)", "log-rank p"),
)
_MARKERS = (
    "With a marker, as the mean of percentile ranks (95% CI)",
    *("marker", "direction", "metric", "score alone", "marker alone", "combined"),
)
_ADJUSTED = ("Adjusted for covariates", "term", "ratio of", "ratio (95% CI)", "p")


def analysis_tables(by_encoder: dict[str, list[Analysis]]) -> list[str]:
    rows: dict[tuple[str, ...], list[list[object]]] = defaultdict(list)
    reasons = defaultdict(list)
    for encoder, analyses in by_encoder.items():
        for analysis in analyses:
            title = title_of(analysis.target, analysis.group)
            title += f", {analysis.cohort}" if analysis.cohort else ""
            for layout, finding, lines in _findings(analysis):
                n = f"{finding.n} of {analysis.n}" if finding.n < analysis.n else finding.n
                rows[layout] += [[title, encoder, n, *line] for line in lines]
                if finding.reason:
                    reasons[layout].append(printable(f"{title}, {encoder}: {finding.reason}."))
    blocks = []
    for layout, own in rows.items():
        body = [table(["target", "encoder", "patients", *layout[1:]], own)] if own else []
        blocks.append("\n".join([layout[0], *body, *reasons[layout]]))
    return blocks


def _findings(
    analysis: Analysis,
) -> Iterator[tuple[tuple[str, ...], Finding, list[list[object]]]]:
    if split := analysis.median_split:
        lines: list[list[object]] = []
        if split.low and split.high:
            medians = (_median(group.median_survival) for group in (split.low, split.high))
            events = split.low.events + split.high.events
            lines = [[events, *medians, split.hazard_ratio, _p(split.log_rank_p)]]
        yield _SPLIT, split, lines
    for m in analysis.markers:
        figures = [m.score_alone, m.marker_alone, m.combined]
        yield _MARKERS, m, [] if m.reason else [[m.marker, m.direction, m.metric, *figures]]
    if adjusted := analysis.adjustment:
        lines = [
            [f"{term.column or 'score'}, {term.contrast}", adjusted.ratio, term.ratio, _p(term.p)]
            for term in adjusted.terms
        ]
        yield _ADJUSTED, adjusted, lines


def _median(time: float | None) -> str:
    return "not reached" if time is None else f"{time:.4g}"


def _p(p: float | None) -> str:
    return "" if p is None else "<0.0001" if p < 1e-4 else f"{p:.2g}"
