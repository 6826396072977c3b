"""This module puts a region of a TIFF level together from its stored blocks (tiles or strips)."""

import os
from collections.abc import Callable
from functools import lru_cache
from math import ceil, prod
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC

from slidebench.errors import SlideError
from slidebench.parallel import stop_if_unwanted

Pixels = NDArray[np.uint8]
"""Pixels are RGB, as [height, width, 3]."""

WHITE = 255
_KEPT_BYTES = 48 << 20
_CHECK_BYTES = 4 << 20
_START_OF_IMAGE = b"\xff\xd8"
# Aperio stores RGB with nothing in the stream to say so, and a decoder would assume YCbCr.
_ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


class UnreadableRegion(Exception):
    """The file's data for a region is damaged."""


class OpenFile:
    """A fault of the storage may pass, so this file fails its slide for the one run, and never
    reports such a fault as a damaged tile."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        self._size = os.fstat(self._file.fileno()).st_size
        self._was_read_through = False

    def block(self, page: Any, index: int) -> bytes:
        """Return a block's bytes, which are empty if the scanner left the block out."""
        start, length = page.dataoffsets[index], page.databytecounts[index]
        if length and start >= self._size:
            raise UnreadableRegion("the file is cut short")
        return self._read(start, length) if length else b""

    def check_readable(self) -> None:
        """Read the file through, for a reader whose errors do not tell storage from data."""
        self._read(max(0, self._size - 1), 1)
        if not self._was_read_through:
            for start in range(0, self._size, _CHECK_BYTES):
                stop_if_unwanted()
                self._read(start, _CHECK_BYTES)
        self._was_read_through = True

    def _read(self, start: int, length: int) -> bytes:
        length = min(length, self._size - start)
        try:
            self._file.seek(start)
            content = self._file.read(length)
        except OSError as error:
            raise SlideError("unreadable file", str(error)) from error
        if len(content) < length:
            raise SlideError("unreadable file", "it shrank while it was being read")
        return content

    def close(self) -> None:
        self._file.close()


class BlockGrid:
    """A grid keeps its recent blocks decoded, so that neighbouring tiles share the work."""

    max_shrink = 8

    def __init__(self, page: Any, decode: Callable[[int, int], Pixels]) -> None:
        """`decode(index, shrink)` gives a block's pixels at 1 / `shrink` of its size."""
        self.width, self.height = page.imagewidth, page.imagelength
        self.block_width, self.block_height = block_size(page)
        self.columns = ceil(self.width / self.block_width)
        self.count = self.columns * ceil(self.height / self.block_height)
        kept = max(4, _KEPT_BYTES // (self.block_width * self.block_height * 3))
        self._decode = lru_cache(kept)(decode)

    def region(self, left: int, top: int, width: int, height: int, shrink: int = 1) -> Pixels:
        """Read a region given in pixels of the shrunken level. Beyond the level it is white."""
        across, down = self.block_width // shrink, self.block_height // shrink
        right = min(left + width, ceil(self.width / shrink))
        bottom = min(top + height, ceil(self.height / shrink))
        pixels = np.empty((height, width, 3), np.uint8)
        if (right, bottom) != (left + width, top + height):
            pixels.fill(WHITE)
        for y in range(top - top % down, bottom, down):
            y0, y1 = max(y, top), min(y + down, bottom)
            for x in range(left - left % across, right, across):
                x0, x1 = max(x, left), min(x + across, right)
                block = self._decode(y // down * self.columns + x // across, shrink)
                part = block[y0 - y : y1 - y, x0 - x : x1 - x]
                pixels[y0 - top : y1 - top, x0 - left : x1 - left] = part
        return pixels

    def shrunken(
        self, left: float, top: float, width: int, height: int, shrink: int, px: int | None
    ) -> Pixels:
        """Read a region whose corner is in pixels of the shrunken level, and whose size is in those
        of the level. A grid that has to resample it anyway makes it `px` a side."""
        size = max(1, round(width / shrink)), max(1, round(height / shrink))
        return self.region(round(left), round(top), *size, shrink)


def block_size(page: Any) -> tuple[int, int]:
    """Return the width and height of a TIFF page's tiles or strips."""
    height = page.tilelength or min(page.rowsperstrip, page.imagelength)
    return page.tilewidth or page.imagewidth, height


def busiest_block(page: Any) -> int:
    return int(np.argmax(page.databytecounts))


def is_plain_jpeg(page: Any) -> bool:
    return page.compression == COMPRESSION.JPEG and is_tiled_colour(page)


def is_tiled_colour(page: Any) -> bool:
    return bool(
        page.is_tiled
        and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        and (page.axes, page.samplesperpixel, page.bitspersample) == ("YXS", 3, 8)
    )


def check_jpeg(page: Any, data: bytes) -> None:
    """Refuse a corrupt or oversized JPEG, which tifffile's decoder would fill in with grey or make
    room for. A stream that libjpeg-turbo merely does not support is left to tifffile."""
    stream = _whole_jpeg(page, data)
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(stream)
        if height * width > 2 * prod(page.chunks):
            raise UnreadableRegion("a JPEG tile is larger than the file states")
        simplejpeg.decode_jpeg(stream, min_height=1, min_width=1)
    except ValueError as error:
        if "premature" in str(error).lower() or "corrupt" in str(error).lower():
            raise UnreadableRegion(str(error)) from error


def jpeg_grid(file: OpenFile, page: Any) -> BlockGrid:
    """Decode the file's own JPEG tiles with libjpeg-turbo, which can also decode them smaller."""

    def decode(index: int, shrink: int) -> Pixels:
        height, width = page.tilelength // shrink, page.tilewidth // shrink
        try:
            data = _whole_jpeg(page, file.block(page, index))
            room = np.empty(height * width * 3, np.uint8)
            block: Pixels = simplejpeg.decode_jpeg(
                data, min_height=height, min_width=width, buffer=room
            )
        except (ValueError, IndexError) as error:
            raise UnreadableRegion(str(error)) from error
        if block.shape != (height, width, 3):
            raise UnreadableRegion("a JPEG tile is not the size that the file states")
        return block

    return BlockGrid(page, decode)


def _whole_jpeg(page: Any, data: bytes) -> bytes:
    marker = _ADOBE_RGB_MARKER if page.photometric == PHOTOMETRIC.RGB else b""
    return b"".join([_START_OF_IMAGE, marker, (page.jpegtables or b"")[2:-2], data[2:]])
