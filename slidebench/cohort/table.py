"""This module reads a table as people save it (text, .xlsx or an archive). Every cell is text."""

import csv
import gzip
import io
import re
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from slidebench.errors import UserError, abbreviate, raise_all, suggest
from slidebench.files import read_text

Line = tuple[int, list[str]]

_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, ParseError, ValueError)
_LITERAL = re.compile(r'"[^"]*"|\\.')
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
MAX_BYTES = 500_000_000
MAX_ROWS = 2_000_000
_SEPARATORS = ",\t;|"
HEADER_WITHIN = 30
ARCHIVES = (".zip", ".gz")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_STREAMED_FROM_BYTES = 20_000_000


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


def normalise_name(text: str) -> str:
    """Returns the form in which two spellings of a name compare equal."""
    return " ".join(unicodedata.normalize("NFC", text).split()).casefold()


def words(column: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).casefold()))


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def read_table(
    path: Path,
    columns: Sequence[str],
    optional: Sequence[str] | None = (),
    sheet: str | None = None,
    named_at: Callable[[str], str] | None = None,
    also: Callable[[str, Row], bool] | None = None,
) -> list[Row]:
    """Returns the rows below the first that names `columns`, which also settles the separator.
    With None for `optional`, every other column with a name of its own is read too.
    `also` picks further columns, by their name and the first row."""
    wanted = {normalise_name(column) for column in columns}
    candidates = []
    for name, lines in readings(path, sheet).items():
        top = list(islice(lines, HEADER_WITHIN))
        fits = [(len(wanted & set(map(normalise_name, cells))), len(cells)) for _, cells in top]
        if fits:
            at = max(range(len(top)), key=lambda i: (fits[i][0], 0 if fits[i][0] else fits[i][1]))
            candidates.append((fits[at], name, top[at][1], top[at + 1 :], lines))
    if not candidates:
        raise UserError(f"The table {path} is empty.")
    complete = [name for fit, name, *_ in candidates if fit[0] == len(wanted)]
    if is_workbook(path) and len(complete) > 1:
        raise UserError(
            f"{path}: the sheets {abbreviate(complete)} all fit. Name one with `sheet:`."
        )
    _, _, header, first, rest = max(candidates, key=lambda candidate: candidate[0])
    present = Counter(map(normalise_name, header))
    if optional is None:
        unique = [name for name in header if name and present[normalise_name(name)] == 1]
        optional = [name for name in unique if normalise_name(name) not in wanted]
    found = [*columns, *(column for column in optional if normalise_name(column) in present)]
    positions = _positions(path, header, found, named_at)
    if also:
        # A repeated name is numbered as pandas does it.
        others = {
            f"{name}.{n}" if (n := header[:i].count(name)) else name: i
            for i, name in enumerate(header)
            if name and i not in positions.values()
        }
        for row in islice(_rows(path, header, others | positions, first), 1):
            positions |= {name: i for name, i in others.items() if also(name, row)}
    rows = [*_rows(path, header, positions, first), *_rows(path, header, positions, rest)]
    if not rows:
        raise UserError(f"The table {path} has a header and no rows.")
    return rows


def readings(path: Path, sheet: str | None = None) -> dict[str, Iterator[Line]]:
    """Returns the lines of each sheet, or under each separator that the file may have."""
    if not path.is_file():
        raise UserError(f"The table {path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB for a table.")
    if path.suffix.lower() in (".xls", ".xlsb", ".ods", ".numbers"):
        raise UserError(f"{path}: save it as .xlsx or .csv.")
    if path.suffix.lower() in (".7z", ".rar", ".bz2", ".xz", ".zst", ".tar", ".tgz"):
        raise UserError(f"{path} is an archive. Unpack it, and name the table in it.")
    return _sheets(path, sheet) if is_workbook(path) else _by_separator(path)


def long_readings(path: Path) -> dict[str, Iterator[Line]]:
    """Works like `readings`, but streams a large text file, which may then have any size. Only
    programs write those, so it must be UTF-8."""
    is_text = path.suffix.lower() in _TEXT_SUFFIXES
    if not is_text or not path.is_file() or path.stat().st_size < _STREAMED_FROM_BYTES:
        return readings(path)

    def text_lines() -> Iterator[str]:
        try:
            with path.open(encoding="utf-8") as file:
                yield from (line if line.isascii() else _visible(line) for line in file)
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8, as a table of this size must be.") from error

    return _split_lines(path, list(islice(text_lines(), HEADER_WITHIN)), text_lines)


def filled_lines(path: Path, header: list[str], lines: Iterable[Line]) -> Iterator[Line]:
    """Yields the lines that are rows, and neither empty nor the header again."""
    for number, cells in lines:
        if number > MAX_ROWS:
            raise UserError(f"{path} is over the limit of {MAX_ROWS:,} rows.")
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {number}: {len(cells)} cells under {len(header)} columns. "
                "Put quotes around a value that holds the separator."
            )
        if any(cells) and cells != header:
            yield number, cells


def _positions(
    path: Path, header: list[str], columns: Sequence[str], named_at: Callable[[str], str] | None
) -> dict[str, int]:
    positions, problems = {}, []
    for column in columns:
        found = [i for i, name in enumerate(header) if name == column] or [
            i for i, name in enumerate(header) if normalise_name(name) == normalise_name(column)
        ]
        if not found:
            where = f"{named_at(column)}: " if named_at else ""
            problems.append(f"{where}{path} has no column '{column}'. {suggest(column, header)}")
        elif len(found) > 1:
            problems.append(f"{path} has {len(found)} columns called '{column}'. Rename one.")
        else:
            positions[column] = found[0]
    raise_all(problems)
    return positions


def _rows(
    path: Path, header: list[str], positions: dict[str, int], lines: Iterable[Line]
) -> Iterator[Row]:
    for number, cells in filled_lines(path, header, lines):
        yield Row(number, {c: cells[i] if i < len(cells) else "" for c, i in positions.items()})


def _by_separator(path: Path) -> dict[str, Iterator[Line]]:
    text = _visible(read_text(path, _unpacked(path) if path.suffix.lower() in ARCHIVES else None))
    top = text[:100_000].splitlines()[:HEADER_WITHIN]
    return _split_lines(path, top, lambda: io.StringIO(text, None))


def _split_lines(
    path: Path, top: Sequence[str], text_lines: Callable[[], Iterable[str]]
) -> dict[str, Iterator[Line]]:
    def lines(separator: str) -> Iterator[Line]:
        reader = csv.reader(text_lines(), delimiter=separator, skipinitialspace=True)
        try:
            for cells in reader:
                # An unclosed quote would swallow the rows after it without a word.
                if any(cell.count(separator) >= common for cell in cells if "\n" in cell):
                    raise csv.Error("a quote opens and takes in the rows below it")
                yield reader.line_num, list(map(str.strip, cells))
        except csv.Error as error:
            raise UserError(f"{path}, up to line {reader.line_num}: {error}.") from error

    used = [separator for separator in _SEPARATORS if any(separator in line for line in top)]
    counts = Counter(max(line.count(s) for s in _SEPARATORS) for line in top if line.strip())
    common = max(1, counts.most_common(1)[0][0]) if counts else 1
    return {separator: lines(separator) for separator in used or ","}


def _unpacked(path: Path) -> bytes:
    try:
        if path.suffix.lower() == ".gz":
            with gzip.open(path) as packed:
                content = packed.read(MAX_BYTES + 1)
        else:
            with zipfile.ZipFile(path) as archive:
                # macOS adds hidden files of its own.
                names = [n for n in archive.namelist() if n.rpartition("/")[2][:1] not in ("", ".")]
                if len(names) != 1 or is_workbook(Path(names[0])):
                    raise UserError(
                        f"{path} holds {abbreviate(names) or 'nothing'}, not one table of text. "
                        "Unpack it, and name the table in it."
                    )
                with archive.open(names[0]) as member:
                    content = member.read(MAX_BYTES + 1)
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, has a password, or is not an archive.") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} unpacks to over {MAX_BYTES // 10**6} MB, the limit.")
    return content


def _sheets(path: Path, only: str | None) -> dict[str, Iterator[Line]]:
    import openpyxl

    damaged = UserError(f"{path} is damaged, has a password, or is not an .xlsx workbook.")

    def lines(sheet: Any) -> Iterator[Line]:
        sheet.reset_dimensions()  # Some programs state a smaller range than they fill.
        try:
            yield from enumerate(([_as_excel_shows(cell) for cell in row] for row in sheet.rows), 1)
        except _DAMAGE as error:
            raise damaged from error

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path} unpacks to over {MAX_BYTES // 10**6} MB, the limit.")
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except _DAMAGE as error:
        raise damaged from error
    chosen = [s for s in book.worksheets if not only or s.title.strip().lower() == only.lower()]
    if only and not chosen:
        raise UserError(f"{path} has no sheet '{only}'. {suggest(only, book.sheetnames)}")
    return {sheet.title: lines(sheet) for sheet in chosen}


def _visible(text: str) -> str:
    """Removes the marks of no width that come with text pasted from a web page or a record."""
    return _INVISIBLE.sub("", text)


def _as_excel_shows(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) not in (int, float):
        return "" if value is None else _visible(str(value)).strip()
    style = _LITERAL.sub("", cell.number_format)
    if "%" in style:
        return f"{value * 100:.15g}%"
    if value % 1 == 0:  # An ID such as 007 may be the number 7 in the format 000.
        return str(int(value)).zfill(len(style) if set(style) == {"0"} else 0)
    return str(value)
