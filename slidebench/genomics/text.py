"""This module reads cBioPortal's text files: tab-separated tables, and `key: value` lines."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from slidebench.errors import UserError, abbreviate

# Spreadsheets quote some cells when they save, and pad short lines with tabs.
_PADDING = ' \t\n"'
_MISSING = frozenset({"NA", "N/A", "#N/A", "NAN", "NULL", "[NOT AVAILABLE]", "[NOT APPLICABLE]"})
_LFS_POINTER = "version https://git-lfs"


def clean(cell: str) -> str:
    """Strips a cell, and returns an empty one for every spelling of a missing value."""
    cell = cell.strip(_PADDING)
    return "" if cell.upper() in _MISSING else cell


def read_settings(path: Path) -> dict[str, str]:
    pairs = (line.partition(":") for _, line in _lines(path))
    return {clean(key).lower(): value.strip(_PADDING) for key, _, value in pairs}


class Table:
    """A table is read once, a line at a time, so that a file's size does not matter."""

    def __init__(self, path: Path) -> None:
        self.path, self.lines = path, _lines(path)
        # Only leading lines are comments: further down, '#' is data.
        header = next((line for _, line in self.lines if not clean(line).startswith("#")), None)
        if header is None:
            raise UserError(f"{path} is empty: it needs at least a line of column names.")
        self.header = [cell.strip(_PADDING) for cell in header.rstrip().split("\t")]
        self._folded = [name.casefold() for name in self.header]

    def position(self, column: str) -> int | None:
        name = column.casefold()
        return self._folded.index(name) if name in self._folded else None

    def require(self, *alternatives: str) -> None:
        if all(self.position(column) is None for column in alternatives):
            found = (
                f"Its columns are {abbreviate(self.header, 8)}."
                if len(self.header) > 1 and "\0" not in self.header[1]
                else "Save it as tab-separated UTF-8 text."
            )
            raise UserError(f"{self.path} has no column {' or '.join(alternatives)}. {found}")

    def rows(
        self, required: Sequence[str], optional: Sequence[str] = ()
    ) -> Iterator[tuple[int, list[str]]]:
        """Yields each line's number and its cells in those columns. No required cell is empty."""
        for column in required:
            self.require(column)
        positions = [self.position(column) for column in (*required, *optional)]
        width = 1 + max(position or 0 for position in positions)
        for number, line in self.lines:
            cells = line.split("\t", width)
            cells += [""] * (width - len(cells))
            picked = ["" if at is None else clean(cells[at]) for at in positions]
            if "" in picked[: len(required)]:
                raise self.error(number, f"{required[picked.index('')]} is empty")
            yield number, picked

    def error(self, line: int, cause: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {cause}.")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        # Free-text columns hold stray bytes, and none of those columns is used.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                if number == 1 and line.startswith(_LFS_POINTER):
                    raise UserError(f"{path} is a Git LFS pointer. Fetch it with `git lfs pull`.")
                if not line.isspace():
                    yield number, line
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
