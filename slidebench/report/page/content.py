"""This module picks the fields that the page embeds, and rounds them to keep the page small."""

from itertools import combinations
from math import floor, isfinite, log10
from typing import Any

from slidebench.cohort.design import title_of
from slidebench.cohort.seeds import seeds_text
from slidebench.grouping import grouped
from slidebench.report.board.model import (
    LEGEND,
    Board,
    Column,
    Comparison,
    Contamination,
    Suite,
    Task,
)
from slidebench.report.p_values import LEAST_P, short_p
from slidebench.report.score_tables import analysis_tables
from slidebench.report.sites import CROMA_NOTE, croma_lines
from slidebench.stats.paired import LEVEL
from slidebench.targets.metrics import BUILT_IN

Json = dict[str, Any]


def content_of(board: Board) -> Json:
    packer, metrics = _Packer(board), {**BUILT_IN, **board.metrics}
    return {
        "rows": [
            {"name": row.name, "protocol": row.protocol}
            | (row.cost.model_dump() if row.cost else {})
            for row in board.rows.values()
        ],
        "suites": [*map(packer.suite, board.suites)],
        "tasks": [*map(packer.task, board.tasks.values())],
        "marks": [vars(mark) for mark in packer.marks],
        "legend": LEGEND,
        "cromaNote": CROMA_NOTE,
        "metrics": {name: metric.label for name, metric in sorted(metrics.items())},
        "level": LEVEL,
        "leastP": LEAST_P,
        "notes": board.notes,
    }


class _Packer:
    """The packer refers to rows, tasks and contamination marks by their numbers."""

    def __init__(self, board: Board) -> None:
        self.rows = {name: number for number, name in enumerate(board.rows)}
        self.tasks = {title: number for number, title in enumerate(board.tasks)}
        self.marks: dict[Contamination, int] = {}

    def mark(self, mark: Contamination | None) -> int | None:
        return None if mark is None else self.marks.setdefault(mark, len(self.marks))

    def suite(self, suite: Suite) -> Json:
        digits = _digits_of(suite.columns)
        by_task = [_digits_of(own) for own in grouped(suite.columns, lambda c: c.task).values()]
        families = [suite.comparisons, *grouped(suite.wilcoxon, lambda c: c.test).values()]
        if len(suite.columns) == 1:
            families.append(suite.columns[0].fold_tests)
        standings = [
            {
                "row": self.rows[s.row],
                "rank": s.rank,
                "score": _rounded([s.mean, s.ci_low, s.ci_high], digits),
                "meanRank": _rounded([s.mean_rank], 2)[0],
                "letters": s.letters,
                "exposure": s.exposure,
                "byTask": [
                    _rounded([s.by_task[task]], own)[0]
                    for task, own in zip(suite.tasks, by_task, strict=True)
                ],
                "marks": [self.mark(s.contamination.get(task)) for task in suite.tasks],
            }
            for s in suite.standings
        ]
        friedman = suite.friedman and {
            "cohorts": suite.friedman.cohorts,
            "p": short_p(suite.friedman.p),
            "difference": round(suite.friedman.critical_difference, 2),
        }
        return _picked(suite, "title name metric k group synthetic test notes lower_is_better") | {
            "digits": digits,
            "taskDigits": by_task,
            "tasks": [self.tasks[title] for title in suite.tasks],
            "targets": len(suite.columns),
            "standings": standings,
            "friedman": friedman,
            "families": [self.family(family, digits) for family in families if family],
        }

    def task(self, task: Task) -> Json:
        records = {result.row: result.record for result in task.results}
        notes = []
        for record in records.values():
            notes += record.notes
            notes += [f"{n} slide(s) left out: {why}." for why, n in record.excluded.items()]
            notes += [f"Skipped {name}: {why}." for name, why in record.skipped_targets.items()]
        return _picked(task, "title description synthetic caveat source") | {
            "seeds": seeds_text(task.seeds).capitalize(),
            "patients": task.results[0].record.counts.get("patients"),
            "notes": list(dict.fromkeys(notes)),
            "columns": [self.column(task, column) for column in task.columns],
            "commands": [[self.rows[result.row], result.command] for result in task.results],
            "sites": self.sites(task),
            "siteWarnings": task.site_warnings,
            "croma": [line | {"row": self.rows[line["Encoder"]]} for line in croma_lines(records)],
            "analyses": analysis_tables({row: record.analyses for row, record in records.items()}),
        }

    def column(self, task: Task, column: Column) -> Json:
        digits, tags = _digits_of([column]), (column.metric, column.k, column.group)
        values = [entry.value for entry in column.entries]
        entries = [
            [
                self.rows[e.row],
                _rounded([e.value, e.ci_low, e.ci_high], digits),
                e.letters,
                self.mark(e.contamination),
                1 + values.index(e.value),
            ]
            for e in column.entries
        ]
        shares = [c for c in task.biomarkers if (c.metric, c.k, c.group) == tags]
        return _picked(column, "title metric n ranked interval lower_is_better") | {
            "digits": digits,
            "entries": entries,
            "families": [
                self.family(tests, digits)
                for tests in (column.comparisons, column.fold_tests)
                if tests
            ],
            "biomarkerTest": shares[0].test if shares else None,
            "biomarkers": [
                [self.rows[s.a], self.rows[s.b], round(100 * s.better, 1), round(100 * s.worse, 1)]
                for s in shares
            ],
        }

    def sites(self, task: Task) -> list[Json]:
        return [
            {
                "row": self.rows[result.row],
                "target": title_of(str(own[0].target), own[0].group),
                "by": own[0].column,
                "metric": own[0].metric,
                **{e.question: _rounded([e.value, e.ci_low, e.ci_high], 3) for e in own},
            }
            for result in task.results
            for own in result.site_effects_by_target()
        ]

    def family(self, comparisons: list[Comparison], digits: int) -> Json:
        """Families are most of the page, so each pair of `rows` in order has just five numbers:
        the difference and its bounds in units of their last digit, p and the adjusted p."""
        by_pair = {(c.a, c.b): c for c in comparisons}
        rows = list(dict.fromkeys(row for pair in by_pair for row in pair))
        scale = 10 ** (digits + 1)
        numbers: list[float | None] = []
        for pair in combinations(rows, 2):
            c = by_pair[pair]
            numbers += [_whole(x * scale) for x in (c.difference, c.ci_low, c.ci_high)]
            numbers += [short_p(c.p), short_p(c.p_adjusted)]
        return {
            "test": comparisons[0].test,
            "rows": [self.rows[row] for row in rows],
            "digits": digits + 1,
            "numbers": numbers,
        }


def _digits_of(columns: list[Column]) -> int:
    """Returns the decimal places to show. An error keeps four significant digits on any scale."""
    best = min(abs(column.entries[0].value) for column in columns)
    if columns[0].definition.has_units and best:
        return min(max(3 - floor(log10(best)), 0), 15)
    return 3


def _rounded(values: list[float | None], digits: int) -> list[float | None]:
    return [
        None if value is None or not isfinite(value) else round(value, digits) for value in values
    ]


def _whole(value: float) -> int | None:
    return round(value) if isfinite(value) else None


def _picked(source: object, names: str) -> Json:
    return {name: getattr(source, name) for name in names.split()}
