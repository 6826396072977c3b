"""An .xlsx workbook's cells, as the text that Excel shows."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from datetime import datetime, time
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from slidebench.errors import UserError, suggest

Line = tuple[int, list[str]]

_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, ParseError, ValueError)
_LITERAL = re.compile(r'"[^"]*"|\\.')
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")


def visible(text: str) -> str:
    """Without the marks of no width that come with text pasted from a web page or a record."""
    return _INVISIBLE.sub("", text)


def sheets(path: Path, only: str | None, max_bytes: int) -> dict[str, Iterator[Line]]:
    import openpyxl

    damaged = UserError(f"{path} is damaged, has a password, or is not an .xlsx workbook.")

    def lines(sheet: Any) -> Iterator[Line]:
        sheet.reset_dimensions()  # Some programs state a smaller range than they fill.
        try:
            yield from enumerate(([_shown(cell) for cell in row] for row in sheet.rows), 1)
        except _DAMAGE as error:
            raise damaged from error

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise UserError(f"{path} unpacks to over {max_bytes // 10**6} MB, the limit.")
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except _DAMAGE as error:
        raise damaged from error
    chosen = [s for s in book.worksheets if not only or s.title.strip().lower() == only.lower()]
    if only and not chosen:
        raise UserError(f"{path} has no sheet '{only}'. {suggest(only, book.sheetnames)}")
    return {sheet.title: lines(sheet) for sheet in chosen}


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) not in (int, float):
        return "" if value is None else visible(str(value)).strip()
    style = _LITERAL.sub("", cell.number_format)
    if "%" in style:
        return f"{value * 100:.15g}%"
    if value % 1 == 0:  # An ID such as 007 may be the number 7 in the format 000.
        return str(int(value)).zfill(len(style) if set(style) == {"0"} else 0)
    return str(value)
