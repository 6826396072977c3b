"""A JPEG 2000 block's header (ISO 15444-1, annex A), and decoding the block at a smaller size.

Pillow can discard wavelet levels but holds the interpreter lock, and imagecodecs releases the lock
but cannot discard them. So it is given a header that describes the coarser levels alone.
"""

import struct
from math import prod
from typing import Any

import imagecodecs

from slidebench.slides.blocks import Pixels, UnreadableRegion

_START, _END = b"\xff\x4f\xff\x51", b"\xff\xd9"
_SIZ, _COD, _SOT, _SOD = 0x51, 0x52, 0x90, 0x93
# Lengths, quantisation and comments. The entries for levels that are discarded go unread.
_SAME_WHEN_SHRUNKEN = {0x55, 0x57, 0x58, 0x5C, 0x5D, 0x64}
_LRCP, _RLCP, _RPCL = range(3)
_SIZES = struct.Struct(">8IH")
_SIZES_AT = 8
_TRANSFORM_AT, _LEVELS_AT, _WAVELET_AT, _PRECINCTS_AT = 8, 9, 13, 14
_UNSIGNED_8_BIT = b"\x07"


class Codestream:
    def __init__(self, page: Any, data: bytes) -> None:
        """Refuses a block that claims more than the page gives it, before room is made for it."""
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
        """Whether the stream itself turns its components into RGB."""
        return self._data[self._coding][_TRANSFORM_AT:].startswith(b"\x01")

    @property
    def is_reversible(self) -> bool:
        return self._data[self._coding][_WAVELET_AT:].startswith(b"\x01")

    @property
    def max_shrink(self) -> int:
        """1 unless the stream is a single tile that stores its coarser levels first."""
        width, height, left, top, tile_width, tile_height = self._sizes[:6]
        coding = self._data[self._coding]
        if len(coding) < _PRECINCTS_AT or left or top or tile_width < width or tile_height < height:
            return 1
        order, layers, _, levels = struct.unpack_from(">BHBB", coding, 5)
        return 1 << levels if order in (_RLCP, _RPCL) or (order, layers) == (_LRCP, 1) else 1

    def decode(self, shrink: int) -> Pixels:
        """As stored, except that subsampled YCbCr comes as RGB."""
        try:
            return imagecodecs.jpeg2k_decode(self._shrunken(shrink) if shrink > 1 else self._data)
        except (ValueError, RuntimeError) as error:
            raise UnreadableRegion(str(error)) from error

    def _shrunken(self, shrink: int) -> bytearray:
        if shrink > self.max_shrink:
            raise UnreadableRegion("a JPEG 2000 tile cannot be decoded this small")
        stream, dropped = bytearray(self._data), shrink.bit_length() - 1
        struct.pack_into(">8I", stream, _SIZES_AT, *(-(-side // shrink) for side in self._sizes))
        coding = stream[self._coding]
        coding[_LEVELS_AT] -= dropped
        if len(coding) > _PRECINCTS_AT:
            del coding[-dropped:]
            coding[2:4] = (len(coding) - 2).to_bytes(2)
        stream[self._coding] = coding
        return stream

    def _find_coding(self) -> slice:
        """Where the coding style is. Empty if a marker that is not understood may override it."""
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


def _unboxed(data: bytes) -> bytes:
    """Aperio stores bare codestreams, and other writers a whole JP2 file for each block."""
    start = 0
    while not data.startswith(_START, start) and start < len(data):
        length, kind = int.from_bytes(data[start : start + 4]), data[start + 4 : start + 8]
        if kind == b"jp2c":
            return data[start + (16 if length == 1 else 8) :]
        start += length if length >= 8 else len(data)
    return data[start:]
