"""This module writes a board for the terminal, as Markdown and as LaTeX. It escapes every name."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from textwrap import indent

from slidebench.report.board.layout import Table, ranking_table, suite_tables, task_tables
from slidebench.report.board.model import Board
from slidebench.terminal import printable, table

_MOST_TASKS_ON_SCREEN = 12
_MOST_ROWS_ON_SCREEN = 100
_ROWS_A_PAGE = 35
_FLOATS_AT_ONCE = 12
_MARKDOWN_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "{": "&#123;"})
_MARKDOWN_ACTIVE = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/|(?<=www)\.", re.I)
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # They would be options of the line break before.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "†": r"\dag{}",
    }
)


def for_terminal(board: Board) -> str:
    is_large = len(board.tasks) > _MOST_TASKS_ON_SCREEN
    tables = (ranking_table(board, s) for s in board.suites) if is_large else _every_table(board)
    rest = ["Each task's scores and the comparisons are in --json and --out."] if is_large else []
    return "\n\n".join([*map(_on_screen, tables), *map(_one_line, board.notes), *rest])


def as_markdown(board: Board) -> str:
    blocks = ["# Leaderboard", *map(_markdown, board.notes)]
    for suite in board.suites:
        blocks += _markdown_section(suite_tables(board, suite))
    for task in board.tasks.values():
        blocks += _markdown_section(task_tables(task))
        commands = dict.fromkeys(printable(result.command) for result in task.results)
        blocks += ["To reproduce:", indent("\n".join(commands), "    ")]
    return "\n\n".join(blocks) + "\n"


def as_latex(board: Board) -> str:
    blocks = [r"% Needs \usepackage{booktabs}."]
    parts = (part for whole in _every_table(board) for part in _page_by_page(whole))
    for count, page in enumerate(parts):
        if count and not count % _FLOATS_AT_ONCE:
            blocks.append(r"\clearpage")  # LaTeX can keep only so many tables waiting.
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (page.header, *page.rows))
        caption = " ".join(map(_latex, [f"{page.title}.", *page.notes]))
        lines = [r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}"]
        lines += [rf"\begin{{tabular}}{{{'l' * len(page.header)}}}", r"\toprule", header]
        lines += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}"]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def _one_line(text: str) -> str:
    return text if text.isprintable() else printable(" ".join(text.split()))


def _markdown(text: str) -> str:
    return _MARKDOWN_ACTIVE.sub(r"\\\g<0>", _one_line(text)).translate(_MARKDOWN_ENTITIES)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _one_line(text).translate(_LATEX))


def _every_table(board: Board) -> Iterator[Table]:
    for suite in board.suites:
        yield from suite_tables(board, suite)
    for task in board.tasks.values():
        yield from task_tables(task)


def _on_screen(shown: Table) -> str:
    if len(shown.rows) > _MOST_ROWS_ON_SCREEN and "Rank" not in shown.header:
        return f"{_one_line(shown.title)}\nIts {len(shown.rows)} rows are in --json and --out."
    cells = table([*map(_one_line, shown.header)], ([*map(_one_line, row)] for row in shown.rows))
    return "\n".join([_one_line(shown.title), cells, *map(_one_line, shown.notes)])


def _markdown_section(tables: Iterable[Table]) -> Iterator[str]:
    for index, shown in enumerate(tables):
        yield f"{'###' if index else '##'} {_markdown(shown.title)}"
        lines = [f"| {' | '.join(map(_markdown, row))} |" for row in (shown.header, *shown.rows)]
        yield "\n".join([lines[0], "|---" * len(shown.header) + "|", *lines[1:]])
        yield from map(_markdown, shown.notes)


def _page_by_page(whole: Table) -> Iterator[Table]:
    """LaTeX drops the rows that run off a page."""
    starts = range(0, len(whole.rows), _ROWS_A_PAGE)
    for number, start in enumerate(starts, 1):
        title = f"{whole.title} ({number} of {len(starts)})" if len(starts) > 1 else whole.title
        yield replace(whole, title=title, rows=whole.rows[start : start + _ROWS_A_PAGE])
