"""A TIFF level of JPEG 2000 tiles, decoded directly, and smaller by discarding wavelet levels."""

from functools import partial
from math import ceil
from typing import Any

import cv2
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
from slidebench.slides.jpeg2000.codestream import Codestream
from slidebench.slides.jpeg2000.low_band import resample, weights

JPEG_2000 = (
    COMPRESSION.APERIO_JP2000_YCBC,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.JPEG2000,
)


def is_plain_jpeg2000(page: Any) -> bool:
    return page.compression in JPEG_2000 and is_tiled_colour(page)


def check_region(
    file: OpenFile, page: Any, left: float, top: float, width: int, height: int
) -> None:
    """For OpenSlide, which fills in a block whose end is lost."""
    rows, columns, _ = page.chunked
    down = range(
        max(0, int(top // page.tilelength)), min(rows, ceil((top + height) / page.tilelength))
    )
    across = range(
        max(0, int(left // page.tilewidth)), min(columns, ceil((left + width) / page.tilewidth))
    )
    for index in (row * columns + column for row in down for column in across):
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
        across, down = (
            weights(
                self._is_reversible,
                shrink,
                _rounded(start % 1 * shrink),
                side,
                px or ceil(side / shrink),
            )
            for start, side in ((left, width), (top, height))
        )
        low_band = self.region(int(left), int(top), across.shape[1], down.shape[1], shrink)
        return resample(low_band, across, down)


def _rounded(start: float) -> float:
    """To a sixteenth of a pixel, so that tiles share their weights."""
    return round(start * 16) / 16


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
