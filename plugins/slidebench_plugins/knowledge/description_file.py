"""The table of descriptions that users edit and share. A checksum tells which rows they edited."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from slidebench.cache.keys import digest_of
from slidebench.cohort.table import plain, read_table
from slidebench.errors import UserError
from slidebench.files import write_bytes
from slidebench.progress import log
from slidebench_plugins.knowledge.wording import Subject

TEMPLATE = "template"
_NEEDED = ("gene", "alteration", "cancer_type", "description")
_COLUMNS = (*_NEEDED, "source", "checksum")
_WORKBOOKS = (".xlsx", ".xlsm")
# A checksum's first letter is its row's version, and keeps a spreadsheet from reading a number.
_UNCHECKED, _FINISHED = "x", "y"


@dataclass(frozen=True)
class Description:
    subject: Subject
    text: str
    source: str
    """`TEMPLATE`, or an LLM's name."""
    checksum: str
    other_cells: dict[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def generated(cls, subject: Subject, text: str, source: str) -> "Description":
        # A spreadsheet would run a leading sign as a formula, and may rewrite quotes.
        safe = text.replace('"', "'").lstrip("=+-@' ")
        return cls(subject, safe, source, _FINISHED + _digest(safe))

    @property
    def is_edited(self) -> bool:
        return bool(self.text) and self.checksum[1:] != _digest(self.text)

    @property
    def is_unchecked(self) -> bool:
        """An LLM's reply that was stored as it came: it may hold reasoning, or be cut off."""
        is_reply = self.source != TEMPLATE and not self.is_edited
        return is_reply and self.checksum.startswith(_UNCHECKED)


def key_of_subject(subject: Subject) -> tuple[str, ...]:
    return tuple(map(plain, subject))


def read_descriptions(path: Path) -> list[Description]:
    try:
        if not path.exists() or not path.stat().st_size:
            return []
        others = _other_columns(path)
        rows = read_table(path, _NEEDED, [*_COLUMNS[len(_NEEDED) :], *others])
    except OSError as error:
        raise UserError(f"Cannot read the descriptions file {path}: {error.strerror}.") from error
    return [
        Description(
            Subject(*(row.cells[column] for column in Subject._fields)),
            row.cells["description"],
            row.cells.get("source", ""),
            row.cells.get("checksum", ""),
            {column: row.cells[column] for column in others if column in row.cells},
        )
        for row in rows
    ]


def add_descriptions(path: Path, new: Iterable[Description]) -> None:
    """Each replaces the unedited row of its subject and source, if there is one."""
    if path.suffix.lower() in _WORKBOOKS:
        log.warning("New descriptions are not added to the workbook %s. Save it as .tsv.", path)
        return
    adding = {(key_of_subject(row.subject), row.source): row for row in new}
    lines = []
    # Read again, because the file may have been edited while the LLM worked.
    for row in read_descriptions(path):
        key = (key_of_subject(row.subject), row.source)
        lines.append(_cells(row if row.is_edited else adding.pop(key, row)) | row.other_cells)
    lines += map(_cells, adding.values())
    text = io.StringIO()
    separator = "," if path.suffix.lower() == ".csv" else "\t"
    writer = csv.DictWriter(text, list(lines[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(sorted(lines, key=lambda line: [line[name] for name in Subject._fields]))
    try:
        # The byte order mark makes Excel read Greek letters as such.
        write_bytes(path.resolve(), text.getvalue().encode("utf-8-sig"))
    except OSError as error:
        log.warning("New descriptions could not be added to %s: %s.", path, error.strerror)


def _cells(row: Description) -> dict[str, str]:
    return dict(zip(_COLUMNS, (*row.subject, row.text, row.source, row.checksum), strict=True))


def _other_columns(path: Path) -> list[str]:
    """Columns that a user added, such as comments, which a rewrite must keep."""
    if path.suffix.lower() in _WORKBOOKS:
        return []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = next((line for line in file if "cancer_type" in line.casefold()), "")
    separator = max("\t,;|", key=header.count)
    names = [name.strip() for name in next(csv.reader([header], delimiter=separator))]
    return [name for name in names if name and plain(name) not in _COLUMNS]


def _digest(text: str) -> str:
    return digest_of(" ".join(text.split()).encode())[:8]
