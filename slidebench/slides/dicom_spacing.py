"""The pixel spacing of each level of a DICOM slide. OpenSlide reports only the first level's."""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from slidebench.slides.resolution import Resolution, resolution_of

_SERIES, _SPACING = (0x0020, 0x000E), (0x0028, 0x0030)
_COLUMNS, _ROWS = (0x0048, 0x0006), (0x0048, 0x0007)
_PER_FRAME_GROUPS, _PIXEL_DATA = (0x5200, 0x9230), (0x7FE0, 0x0010)
_ITEM_GROUP = 0xFFFE
_LONG_TYPES = b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split()
_UNDEFINED_LENGTH = 0xFFFFFFFF
_MAX_VALUE_BYTES = 64


def level_spacings(folder: Path, series: str) -> dict[tuple[int, int], Resolution | None]:
    """By the width and height of the level. Files that are not of the series are passed over."""
    spacings = {}
    for path in sorted(filter(Path.is_file, folder.iterdir())):
        with suppress(PermissionError, KeyError, ValueError, struct.error), path.open("rb") as file:
            elements = list(_elements(file))
            if (_SERIES, series.encode()) in [(tag, text.rstrip(b"\0 ")) for tag, text in elements]:
                values = dict(elements)
                width, height = struct.unpack("<2I", values[_COLUMNS] + values[_ROWS])
                down, across = map(float, values[_SPACING].rstrip(b"\0").split(b"\\"))
                spacings[width, height] = resolution_of(across, down)
    return spacings


def _elements(file: BinaryIO) -> Iterator[tuple[tuple[int, int], bytes]]:
    """The header's short values, also those inside sequences. Every transfer syntax that
    OpenSlide reads is little-endian with explicit types."""
    if file.read(132)[128:] != b"DICM":
        return
    while len(head := file.read(8)) == 8:
        group, element, kind, length = struct.unpack("<2H2sH", head)
        if group == _ITEM_GROUP:
            continue
        if kind in _LONG_TYPES:
            (length,) = struct.unpack("<I", file.read(4))
        if (group, element) in (_PER_FRAME_GROUPS, _PIXEL_DATA):
            return
        if kind == b"SQ":
            continue
        if length == _UNDEFINED_LENGTH or not kind.isalpha():
            return
        if length <= _MAX_VALUE_BYTES:
            yield (group, element), file.read(length)
        else:
            file.seek(length, os.SEEK_CUR)
