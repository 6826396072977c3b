"""Which DICOM files of a folder make up each slide. A slide is a series, with a file a level.

OpenSlide could tell too, but it reads every header in the folder each time that it opens a file.
"""

import os
import re
import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_PREAMBLE = 128
_SOP_CLASS, _IMAGE_TYPE, _SERIES = (0x02, 0x02), (0x08, 0x08), (0x20, 0x0E)
_WHOLE_SLIDE_CLASS = b"1.2.840.10008.5.1.4.1.1.77.1.6"
_DELIMITERS, _END_OF_SEQUENCE, _UNDEFINED_LENGTH = 0xFFFE, 0xE0DD, 0xFFFFFFFF
_HAS_LONG_LENGTH = re.compile(rb"O[BDFLVW]|S[QV]|U[CNRTV]")
_LONGEST_VALUE = 256
_NO_SUFFIX = re.compile(r"[^.]*|.*\.(\d+|dicom)", re.IGNORECASE)
_FILES_TRIED = 16


@dataclass(frozen=True)
class DicomFolder:
    series: list[tuple[Path, ...]]
    """Each slide's files, the largest first."""
    strays: list[Path]
    """The .dcm files that are part of no slide: reports, lone labels and damaged files."""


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


def has_dicom_suffix(name: str) -> bool:
    return name.lower().endswith(".dcm")


def _in_order(files: list[Path]) -> tuple[Path, ...]:
    """The choice and the order are part of the slide's fingerprint, and so must not change."""
    named = [file for file in files if has_dicom_suffix(file.name)]
    return tuple(sorted(named or files, key=os.path.getsize, reverse=True))


def _header_of(path: Path) -> dict[tuple[int, int], bytes]:
    """The first elements of a slide's file, as far as they can be read. Other files give none."""
    found: dict[tuple[int, int], bytes] = {}
    try:
        if path.is_file():  # Opening a pipe would never return.
            with path.open("rb") as file:
                if file.read(_PREAMBLE + 4)[_PREAMBLE:] == b"DICM":
                    found = _elements(file)
    except (OSError, struct.error):
        return {}
    return found


def _elements(file: BinaryIO) -> dict[tuple[int, int], bytes]:
    found: dict[tuple[int, int], bytes] = {}
    depth = 0
    while _SERIES not in found:
        tag, length = _next_element(file)
        if tag == (_DELIMITERS, _END_OF_SEQUENCE):
            depth -= 1
        elif length == _UNDEFINED_LENGTH:
            depth += tag[0] != _DELIMITERS
        elif depth == 0 and tag in (_SOP_CLASS, _IMAGE_TYPE, _SERIES):
            found[tag] = file.read(min(length, _LONGEST_VALUE)).rstrip(b"\0 ")
            if found.get(_SOP_CLASS) != _WHOLE_SLIDE_CLASS:
                return {}
        elif tag == (0, 0) or (depth == 0 and tag > _SERIES):
            return {}  # It is damaged. A broken download may leave gigabytes of zeros.
        else:
            file.seek(length, os.SEEK_CUR)
    return found


def _next_element(file: BinaryIO) -> tuple[tuple[int, int], int]:
    """Its tag, and the length of the value that follows."""
    group, element, rest = struct.unpack("<HH4s", file.read(8))
    kind = rest[:2]
    if group == _DELIMITERS or not (kind.isalpha() and kind.isupper()):
        length = rest  # Its type is implicit.
    else:
        length = file.read(4) if _HAS_LONG_LENGTH.fullmatch(kind) else rest[2:]
    return (group, element), int.from_bytes(length, "little")
