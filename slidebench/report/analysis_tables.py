"""The clinical analyses as plain tables."""

from collections import defaultdict
from collections.abc import Iterator

from slidebench.cohort.questions import title_of
from slidebench.report.analyses import Analysis, Finding, ScoreGroup
from slidebench.report.p_values import p_text
from slidebench.report.tables import printable, table

_SPLIT = (
    "Survival, split at the median score",
    "events",
    "median, low",
    "median, high",
    "hazard ratio, high to low (95% CI)",
    "log-rank p",
)
_MARKERS = (
    "With a marker, as the mean of percentile ranks (95% CI)",
    *("marker", "direction", "metric", "score alone", "marker alone", "combined"),
)
_ADJUSTED = ("Adjusted for covariates", "term", "ratio of", "ratio (95% CI)", "p")
_OUTDATED = (
    "The analyses of {} are not shown: an earlier release made them, and its p-values and "
    "intervals were not calibrated. Run the task again."
)


def analysis_tables(by_encoder: dict[str, list[Analysis]]) -> list[str]:
    rows: dict[tuple[str, ...], list[list[object]]] = defaultdict(list)
    reasons, outdated = defaultdict(list), []
    for encoder, analyses in by_encoder.items():
        if not all(analysis.errors for analysis in analyses):
            outdated.append(encoder)
            continue
        for analysis in analyses:
            title = title_of(analysis.target, analysis.group)
            title += f", {analysis.cohort}" if analysis.cohort else ""
            for layout, finding, lines in _findings(analysis):
                n = f"{finding.n} of {analysis.n}" if finding.n != analysis.n else finding.n
                rows[layout] += [[title, encoder, n, *line] for line in lines]
                if finding.reason:
                    reasons[layout].append(printable(f"{title}, {encoder}: {finding.reason}."))
    blocks = []
    for layout, own in rows.items():
        body = [table(["target", "encoder", "patients", *layout[1:]], own)] if own else []
        blocks.append("\n".join([layout[0], *body, *reasons[layout]]))
    if outdated:
        blocks.append(printable(_OUTDATED.format(", ".join(outdated))))
    return blocks


def _findings(
    analysis: Analysis,
) -> Iterator[tuple[tuple[str, ...], Finding, list[list[object]]]]:
    if split := analysis.median_split:
        lines: list[list[object]] = []
        if split.low and split.high:
            medians = (_median(group) for group in (split.low, split.high))
            events = f"{split.low.events_at_least}+, {split.high.events_at_least}+"
            lines = [[events, *medians, split.hazard_ratio, p_text(split.log_rank_p)]]
        yield _SPLIT, split, lines
    for m in analysis.markers:
        figures = [m.score_alone, m.marker_alone, m.combined]
        yield _MARKERS, m, [[m.marker, m.direction, m.metric, *figures]] if m.combined else []
    if adjusted := analysis.adjustment:
        lines = [
            [
                f"{term.column or 'score'}, {term.contrast}",
                adjusted.ratio,
                term.ratio,
                p_text(term.p),
            ]
            for term in adjusted.terms
        ]
        yield _ADJUSTED, adjusted, lines


def _median(group: ScoreGroup) -> str:
    if group.smoothed_median is not None:
        return f"about {group.smoothed_median:g}"
    return "too few events" if group.median_reached else "not reached"
