"""This module reads the headers of DICOM slides. A slide is a series, with a file for each level.

OpenSlide reports only the first level's header, and to tell a file's series it reads every header
in the folder each time.
"""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

Tag = tuple[int, int]
Element = tuple[Tag, bytes, bool]
"""An element is a tag, the start of its value, and whether it is inside a sequence."""

_PREAMBLE = 128
_SOP_CLASS, _IMAGE_TYPE, _SERIES = (0x02, 0x02), (0x08, 0x08), (0x20, 0x0E)
_COLOURS, _SPACING, _COLUMNS, _ROWS = (0x28, 0x04), (0x28, 0x30), (0x48, 0x06), (0x48, 0x07)
_PER_FRAME_GROUPS, _PIXEL_DATA = (0x5200, 0x9230), (0x7FE0, 0x10)
_WHOLE_SLIDE_CLASS = b"1.2.840.10008.5.1.4.1.1.77.1.6"
_JFIF = re.compile(rb"\xff\xd8\xff\xe0..JFIF", re.DOTALL)
_DELIMITERS, _END_OF_SEQUENCE, _UNDEFINED_LENGTH = 0xFFFE, 0xE0DD, 0xFFFFFFFF
_HAS_LONG_LENGTH = re.compile(rb"O[BDFLVW]|S[QV]|U[CNRTV]")
_LONGEST_VALUE = 256
_NO_SUFFIX = re.compile(r"[^.]*|.*\.(\d+|dicom)", re.IGNORECASE)
_FILES_TRIED = 16


@dataclass(frozen=True)
class DicomFolder:
    series: list[tuple[Path, ...]]
    """A series is one slide's files, the largest first."""
    strays: list[Path]
    """Strays are the .dcm files of no slide: reports, lone labels and damaged files."""


@dataclass(frozen=True)
class DicomLevel:
    spacing: tuple[float, float] | None
    """The spacing is in millimetres a pixel, across and down."""
    is_ycbcr_called_rgb: bool
    """Its header says RGB, and its frames are JFIF, which is always YCbCr."""


def dicom_in(folder: Path, names: list[str]) -> DicomFolder:
    files = [folder / name for name in names if has_dicom_suffix(name)]
    bare = [name for name in names if _NO_SUFFIX.fullmatch(name)]
    # A few files tell a folder of slides from one of, say, a Zarr array's many chunks.
    if any(_header_of(folder / name) for name in bare[:: 1 + len(bare) // _FILES_TRIED]):
        files += [folder / name for name in bare]
    members, scans = defaultdict(list), set()
    for file in files:
        if (header := _header_of(file)) and _SERIES in header:
            members[header[_SERIES]].append(file)
            if b"VOLUME" in header.get(_IMAGE_TYPE, b""):
                scans.add(header[_SERIES])
    series = [_in_order(found) for uid, found in members.items() if uid in scans]
    used = {file for found in series for file in found}
    strays = [file for file in files if has_dicom_suffix(file.name) and file not in used]
    return DicomFolder(series, strays)


def levels_in(folder: Path, series: str) -> dict[tuple[int, int], DicomLevel]:
    """Return the levels of a series, by their width and height."""
    levels = {}
    for path in sorted(folder.iterdir()):
        header = _header_of(path)
        if header.get(_SERIES) == series.encode() and b"VOLUME" in header.get(_IMAGE_TYPE, b""):
            with suppress(KeyError, struct.error):
                values = {tag: value for tag, value, _ in _elements_of(path)}
                width, height = struct.unpack("<2I", values[_COLUMNS] + values[_ROWS])
                is_jfif = bool(_JFIF.match(values.get(_PIXEL_DATA, b"")))
                levels[width, height] = DicomLevel(
                    _spacing(values.get(_SPACING, b"")),
                    is_jfif and values[_COLOURS].startswith(b"RGB"),
                )
    return levels


def has_dicom_suffix(name: str) -> bool:
    return name.lower().endswith(".dcm")


def _in_order(files: list[Path]) -> tuple[Path, ...]:
    """Choose and order a slide's files. Its fingerprint depends on both, so neither may change."""
    named = [file for file in files if has_dicom_suffix(file.name)]
    return tuple(sorted(named or files, key=os.path.getsize, reverse=True))


def _spacing(value: bytes) -> tuple[float, float] | None:
    try:
        down, across = map(float, value.rstrip(b"\0").split(b"\\"))
    except ValueError:
        return None
    return (across, down) if min(across, down) > 0 else None


def _header_of(path: Path) -> dict[Tag, bytes]:
    """Return a slide file's elements up to its series, or none for any other or damaged file."""
    found: dict[Tag, bytes] = {}
    with suppress(OSError, struct.error):
        for tag, value, is_nested in _elements_of(path):
            if not is_nested:
                found[tag] = value.rstrip(b"\0 ")
                if tag >= _SOP_CLASS and found.get(_SOP_CLASS) != _WHOLE_SLIDE_CLASS:
                    break
                if tag >= _SERIES:
                    return found if tag == _SERIES else {}
    return {}


def _elements_of(path: Path) -> Iterator[Element]:
    if path.is_file():  # Opening a pipe would never return.
        with path.open("rb") as file:
            if file.read(_PREAMBLE + 4)[_PREAMBLE:] == b"DICM":
                yield from _elements(file)


def _elements(file: BinaryIO) -> Iterator[Element]:
    """Yield elements up to the first frame, or up to the list of frames, which may be very long."""
    depth = nested_until = 0
    while True:
        tag, kind, length = _next_element(file)
        start = file.tell()
        is_nested = depth > 0 or start <= nested_until
        # A broken download may leave gigabytes of zeros.
        if tag in ((0, 0), _PER_FRAME_GROUPS):
            return
        if tag == _PIXEL_DATA:
            if length == _UNDEFINED_LENGTH and not is_nested:
                file.seek(_next_element(file)[2], os.SEEK_CUR)  # The table of frames.
                _next_element(file)
                yield tag, file.read(_LONGEST_VALUE), False
            return
        if tag[0] == _DELIMITERS:
            if tag[1] == _END_OF_SEQUENCE:
                depth -= 1
        elif length == _UNDEFINED_LENGTH:
            depth += 1
        elif kind == b"SQ":
            nested_until = max(nested_until, start + length)
        else:
            yield tag, file.read(min(length, _LONGEST_VALUE)), is_nested
            file.seek(start + length)


def _next_element(file: BinaryIO) -> tuple[Tag, bytes, int]:
    """Read an element's tag, its type, and the length of the value that follows."""
    group, element, rest = struct.unpack("<HH4s", file.read(8))
    kind = rest[:2]
    if group == _DELIMITERS or not (kind.isalpha() and kind.isupper()):
        kind, length = b"", rest  # Its type is implicit.
    else:
        length = file.read(4) if _HAS_LONG_LENGTH.fullmatch(kind) else rest[2:]
    return (group, element), kind, int.from_bytes(length, "little")
