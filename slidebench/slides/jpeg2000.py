"""This module decodes a TIFF level's JPEG 2000 tiles, at full size or without their finer levels.

Pillow can discard wavelet levels but holds the interpreter lock, and imagecodecs releases the lock
but cannot discard them. So imagecodecs is given a header (ISO 15444-1, annex A) that describes the
coarser levels alone.
"""

import struct
from functools import lru_cache, partial
from itertools import product
from math import ceil, prod
from typing import Any

import cv2
import imagecodecs
import numpy as np
from tifffile import COMPRESSION

from slidebench.slides.blocks import (
    BlockGrid,
    OpenFile,
    Pixels,
    UnreadableRegion,
    busiest_block,
    is_tiled_colour,
)

_START, _END = b"\xff\x4f\xff\x51", b"\xff\xd9"
_SIZ, _COD, _SOT, _SOD = 0x51, 0x52, 0x90, 0x93
# These mark lengths, quantisation and comments, whose entries for discarded levels go unread.
_SAME_WHEN_SHRUNKEN = {0x55, 0x57, 0x58, 0x5C, 0x5D, 0x64}
_LRCP, _RLCP, _RPCL = range(3)
_SIZES = struct.Struct(">8IH")
_SIZES_AT = 8
_TRANSFORM_AT, _LEVELS_AT, _WAVELET_AT, _PRECINCTS_AT = 8, 9, 13, 14
_UNSIGNED_8_BIT = b"\x07"

# These are the standard's low-pass filters, from the centre outwards.
_IRREVERSIBLE = (0.602949, 0.266864, -0.078223, -0.016864, 0.026749)
_REVERSIBLE = (0.75, 0.25, -0.125)

JPEG_2000 = (
    COMPRESSION.APERIO_JP2000_YCBC,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.JPEG2000,
)


class Codestream:
    def __init__(self, page: Any, data: bytes) -> None:
        """Refuse a block that claims more than the page gives it, before room is made for it."""
        self.is_bare = data.startswith(_START)
        """A JP2 file around the stream would name its colour space."""
        self._data = data = _unboxed(data)
        if not data.startswith(_START) or len(data) < _SIZES_AT + _SIZES.size:
            raise UnreadableRegion("a JPEG 2000 tile has no header")
        *self._sizes, components = _SIZES.unpack_from(data, _SIZES_AT)
        width, height, left, top = self._sizes[:4]
        if (width - left) * (height - top) * components > 2 * prod(page.chunks):
            raise UnreadableRegion("a JPEG 2000 tile is larger than the file states")
        # The decoder would take the zeros for a picture with less detail.
        if data.endswith(b"\0\0") and not data.rstrip(b"\0").endswith(_END):
            raise UnreadableRegion("a JPEG 2000 tile is cut short")
        self._components = data[_SIZES_AT + _SIZES.size :][: 3 * components]
        self._coding = self._find_coding()

    @property
    def is_three_bytes_a_pixel(self) -> bool:
        return self._components[::3] == _UNSIGNED_8_BIT * 3

    @property
    def is_subsampled(self) -> bool:
        return any(step > 1 for step in self._components[1::3] + self._components[2::3])

    @property
    def has_colour_transform(self) -> bool:
        """Tell whether the stream itself turns its components into RGB."""
        return self._data[self._coding][_TRANSFORM_AT:].startswith(b"\x01")

    @property
    def is_reversible(self) -> bool:
        return self._data[self._coding][_WAVELET_AT:].startswith(b"\x01")

    @property
    def max_shrink(self) -> int:
        """The stream can be shrunk only if it is one tile that stores its coarser levels first."""
        width, height, left, top, tile_width, tile_height = self._sizes[:6]
        coding = self._data[self._coding]
        if len(coding) < _PRECINCTS_AT or left or top or tile_width < width or tile_height < height:
            return 1
        order, layers, _, levels = struct.unpack_from(">BHBB", coding, 5)
        return 1 << levels if order in (_RLCP, _RPCL) or (order, layers) == (_LRCP, 1) else 1

    def decode(self, shrink: int) -> Pixels:
        """Return the samples as stored, except that subsampled YCbCr comes as RGB."""
        try:
            return imagecodecs.jpeg2k_decode(self._shrunken(shrink) if shrink > 1 else self._data)
        except (ValueError, RuntimeError) as error:
            raise UnreadableRegion(str(error)) from error

    def _shrunken(self, shrink: int) -> bytearray:
        if shrink > self.max_shrink:
            raise UnreadableRegion("a JPEG 2000 tile cannot be decoded this small")
        stream, dropped = bytearray(self._data), shrink.bit_length() - 1
        struct.pack_into(">8I", stream, _SIZES_AT, *(ceil(side / shrink) for side in self._sizes))
        coding = stream[self._coding]
        coding[_LEVELS_AT] -= dropped
        if len(coding) > _PRECINCTS_AT:
            del coding[-dropped:]
            coding[2:4] = (len(coding) - 2).to_bytes(2)
        stream[self._coding] = coding
        return stream

    def _find_coding(self) -> slice:
        """Locate the coding style. The slice is empty if an unknown marker may override it."""
        data, start = self._data, 2
        found: dict[int, slice] = {}
        while len(head := data[start : start + 4]) == 4 and head[0] == 0xFF:
            marker, end = head[1], start + 2 + int.from_bytes(head[2:])
            if marker == _SOD:
                return found.get(_COD, slice(0))
            if marker in (_SIZ, _COD, _SOT) and marker not in found:
                found[marker] = slice(start, end)
            elif marker not in _SAME_WHEN_SHRUNKEN:
                break
            start = end
        return slice(0)


def is_plain_jpeg2000(page: Any) -> bool:
    return page.compression in JPEG_2000 and is_tiled_colour(page)


def check_region(
    file: OpenFile, page: Any, left: float, top: float, width: int, height: int
) -> None:
    """Refuse a region with a block whose end is lost, which OpenSlide would fill in."""
    rows, columns, _ = page.chunked
    tall, wide = page.tilelength, page.tilewidth
    down = range(max(0, int(top // tall)), min(rows, ceil((top + height) / tall)))
    across = range(max(0, int(left // wide)), min(columns, ceil((left + width) / wide)))
    for row, column in product(down, across):
        index = row * columns + column
        if index < len(page.dataoffsets) and (data := file.block(page, index)):
            Codestream(page, data)


class WaveletGrid(BlockGrid):
    def __init__(self, file: OpenFile, page: Any) -> None:
        super().__init__(page, partial(_decode, file, page))
        typical = Codestream(page, file.block(page, busiest_block(page)))
        self.max_shrink, self._is_reversible = typical.max_shrink, typical.is_reversible

    def shrunken(
        self, left: float, top: float, width: int, height: int, shrink: int, px: int | None
    ) -> Pixels:
        def weights(start: float, side: int) -> Any:
            # The start is rounded to a sixteenth of a pixel, so that tiles share their weights.
            offset = round(start % 1 * shrink * 16) / 16
            size = px or ceil(side / shrink)
            return _resampling_weights(self._is_reversible, shrink, offset, side, size)

        across, down = weights(left, width), weights(top, height)
        low_band = self.region(int(left), int(top), across.shape[1], down.shape[1], shrink)
        return _resample(low_band, across, down)


def _unboxed(data: bytes) -> bytes:
    """Return the bare codestream. Aperio stores just that, and other writers a whole JP2 file."""
    start = 0
    while not data.startswith(_START, start) and start < len(data):
        length, kind = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        if kind == b"jp2c":
            return data[start + (16 if length == 1 else 8) :]
        start += length if length >= 8 else len(data)
    return data[start:]


def _resample(low_band: Pixels, across: Any, down: Any) -> Pixels:
    """Turn a wavelet's low band into what bicubic resizing of the whole picture would give. A low
    band's pixel is centred on the first of those that it stands for, and a resized one on their
    middle. Left alone, that shift moves features far more than the discarded detail does."""
    pixels: Any = cv2.transpose(low_band).astype(np.float32)
    pixels = (across @ pixels.reshape(len(pixels), -1)).reshape(across.shape[0], -1, 3)
    pixels = down @ cv2.transpose(pixels).reshape(down.shape[1], -1)
    return np.asarray(cv2.convertScaleAbs(pixels.clip(0)), np.uint8).reshape(down.shape[0], -1, 3)


@lru_cache(256)
def _resampling_weights(
    is_reversible: bool, shrink: int, start: float, length: int, px: int
) -> Any:
    """Return a sparse matrix from a line of the low band to `px` pixels. They span `length` pixels
    of the whole picture, from `start` pixels after the one that the line starts on."""
    from scipy.sparse import csr_array  # It is slow to import, and few slides need it.

    stretch = max(1, length / px)
    reach = ceil(2 * stretch / shrink) + 1
    taps = np.arange(-reach, reach + 1)
    places = np.arange(-(reach + 4) * shrink, (reach + 4) * shrink + 1)
    half = _REVERSIBLE if is_reversible else _IRREVERSIBLE
    low: Any = places == 0
    for level in range(shrink.bit_length() - 1):
        low = sum(half[abs(i)] * np.roll(low, i << level) for i in range(1 - len(half), len(half)))

    centres = start + (np.arange(px) + 0.5) * length / px - 0.5
    nearest = np.round(centres / shrink).astype(int)
    far = np.abs((places[:, None] + nearest * shrink - centres) / stretch).clip(max=2)
    bicubic = np.where(far < 1, (1.5 * far - 2.5) * far**2 + 1, -0.5 * (far - 1) * (far - 2) ** 2)
    # Running sums are the responses to an edge, which is what pictures are made of.
    edges = np.transpose([np.roll(low, tap * shrink).cumsum() for tap in taps])
    fitted = np.linalg.lstsq(edges, bicubic.cumsum(axis=0))[0]

    count = ceil((start + length) / shrink)
    rows, columns = np.tile(np.arange(px), len(taps)), (taps[:, None] + nearest).clip(0, count - 1)
    values = (fitted / fitted.sum(axis=0)).astype(np.float32)
    return csr_array((values.ravel(), (rows, columns.ravel())), (px, count))


def _decode(file: OpenFile, page: Any, index: int, shrink: int) -> Pixels:
    try:
        stream = Codestream(page, file.block(page, index))
    except IndexError as error:
        raise UnreadableRegion(str(error)) from error
    is_ycbcr = page.compression == COMPRESSION.APERIO_JP2000_YCBC
    if not stream.is_three_bytes_a_pixel or (stream.is_subsampled and not is_ycbcr):
        raise UnreadableRegion("a JPEG 2000 tile has not the colours that the file states")
    block = stream.decode(shrink)
    if block.shape != (page.tilelength // shrink, page.tilewidth // shrink, 3):
        raise UnreadableRegion("a JPEG 2000 tile is not the size that the file states")
    if is_ycbcr and not stream.is_subsampled:
        return np.asarray(cv2.cvtColor(block[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB), np.uint8)
    return block
