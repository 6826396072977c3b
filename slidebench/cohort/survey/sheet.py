"""A table that no task describes yet: its header, and the column that names the slides."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from slidebench.cohort.labels import is_missing, number
from slidebench.cohort.matching import Names
from slidebench.cohort.table import (
    HEADER_WITHIN,
    Row,
    is_workbook,
    plain,
    read_table,
    readings,
    words,
)
from slidebench.errors import UserError, some, suggest

Lines = list[list[str]]

_SLIDE_WORDS = {"slide", "file", "filename", "wsi", "image"}


@dataclass(frozen=True)
class Sheet:
    path: Path
    rows: list[Row]
    name: str | None = None
    """Where the workbook has several."""

    @property
    def columns(self) -> list[str]:
        return list(self.rows[0].cells)

    def values(self, column: str) -> list[str]:
        return [row.cells[column] for row in self.rows if not is_missing(row.cells[column])]

    def column(self, name: str) -> str:
        """As the table spells it."""
        for column in (column for column in self.columns if plain(column) == plain(name)):
            return column
        advice = suggest(name, self.columns)
        raise UserError(f"{self.path} has no single column called '{name}'. {advice}")


def read_sheet(path: Path, sheet: str | None, files: Names) -> Sheet:
    tops = {
        name: [cells for _, cells in islice(lines, HEADER_WITHIN) if any(cells)]
        for name, lines in readings(path, sheet).items()
    }
    if not (filled := {name: top for name, top in tops.items() if top}):
        raise UserError(f"The table {path} is empty.")
    if is_workbook(path):
        fitting = [n for n, top in filled.items() if any(files.find(c) for r in top for c in r)]
        if len(fitting := fitting or list(filled)) > 1:
            raise UserError(f"{path} has the sheets {some(fitting)}. Choose one with --sheet.")
        name, sheet = fitting[0], sheet or (fitting[0] if len(tops) > 1 else None)
    else:
        name, sheet = max(filled, key=lambda separator: _evenness(filled[separator])), None
    header = max(filled[name], key=_likeness_to_a_header)
    counts = Counter(map(plain, header))
    columns = [column for column in header if column and counts[plain(column)] == 1]
    return Sheet(path, read_table(path, columns, (), sheet), sheet)


def _evenness(lines: Lines) -> tuple[int, int]:
    widths = Counter(len(cells) for cells in lines if len(cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _likeness_to_a_header(cells: list[str]) -> int:
    return sum(bool(cell) and number(cell) is None for cell in cells)


def slide_column(sheet: Sheet, files: Names, examples: Sequence[str]) -> str:
    """The one that names most files."""
    found = {c: [files.find(row.cells[c]) for row in sheet.rows] for c in sheet.columns}
    counts = {c: len({min(each) for each in hits if each}) for c, hits in found.items()}
    if not (most := max(counts.values(), default=0)):
        cells = some((f"'{cell}'" for cell in sheet.rows[0].cells.values()), 8)
        raise UserError(
            f"No column of {sheet.path} names the files. Its first row has {cells}, and a file is "
            f"called '{examples[0]}'. Give each slide a row with its file's name."
        )
    best = [column for column in sheet.columns if counts[column] == most]
    best = [column for column in best if words(column) & _SLIDE_WORDS] or best
    if any(found[column] != found[best[0]] for column in best):
        raise UserError(
            f"The columns {some(best)} of {sheet.path} name the files equally well, and disagree. "
            "Choose with --column slide=NAME."
        )
    return best[0]
