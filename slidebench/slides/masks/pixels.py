"""A mask image's pixels, picked on a grid, so that a full-size TIFF is never held whole."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from slidebench.filenames import TIFF_SUFFIXES
from slidebench.parallel import stop_if_unwanted
from slidebench.slides.limits import MAX_SIDE, check_page

_KEPT_BLOCKS = 8


@dataclass(frozen=True)
class Sample:
    pixels: NDArray[Any]
    """[height, width, channels]."""
    full_size: tuple[int, int]
    is_lossy: bool


def sample_image(path: Path, most: tuple[int, int]) -> Sample:
    """`most` is a width and a height. Values are picked, since a mean of labels is no label."""
    if path.name.lower().endswith(TIFF_SUFFIXES):
        return _sample_tiff(path, most)
    with Image.open(path) as image:
        size = min(image.width, most[0]), min(image.height, most[1])
        small = image.resize(size, Image.Resampling.NEAREST)
        is_paletted = small.mode == "P" and not _has_label_indices(small)
        if is_paletted or small.has_transparency_data or small.mode == "CMYK":
            small = small.convert("RGBA")
        return Sample(np.atleast_3d(np.asarray(small)), image.size, image.format == "JPEG")


def _has_label_indices(image: Image.Image) -> bool:
    """QuPath and others store labels as indices, with colours for display. A program that only
    makes a file smaller numbers its colours in any order."""
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    used = [index for index in np.flatnonzero(image.histogram()[: len(palette)]) if index]
    return bool(np.ptp(palette, axis=1).any() and palette[used].any(axis=1).all())


def _sample_tiff(path: Path, most: tuple[int, int]) -> Sample:
    """From level 0 even of a pyramid, whose other levels may hold means."""
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        page: Any = series.keyframe
        if series.size != page.size or page.samplesperpixel > 4:
            raise ValueError("it has several planes. Save one image, with a value for each class")
        if max(size := (page.imagewidth, page.imagelength)) > MAX_SIDE:
            raise Image.DecompressionBombError
        check_page(page)
        is_lossy = "JPEG" in page.compression.name
        return Sample(_sample_page(page, most), size, is_lossy and page.bitspersample == 8)


def _sample_page(page: Any, most: tuple[int, int]) -> NDArray[Any]:
    @lru_cache(_KEPT_BLOCKS if page.is_tiled else 1)
    def decode(data: bytes, index: int) -> NDArray[Any]:
        """Most of a mask's blocks are the same few bytes, all outside or all inside."""
        block: NDArray[Any] = page.decode(data, index, jpegtables=page.jpegtables)[0][0]
        return block

    block_width = page.tilewidth or page.imagewidth
    block_height = page.tilelength or min(page.rowsperstrip, page.imagelength)
    columns = _picks(page.imagewidth, most[0], block_width)
    rows = _picks(page.imagelength, most[1], block_height)
    across, down = -(-page.imagewidth // block_width), -(-page.imagelength // block_height)
    planes, *_, samples = page.shaped
    shape = min(page.imagelength, most[1]), min(page.imagewidth, most[0]), planes, samples
    pixels, file = np.zeros(shape, page.dtype), page.parent.filehandle
    for plane in range(planes):
        for row, to_rows, from_rows in rows:
            stop_if_unwanted()
            for column, to_columns, from_columns in columns:
                index = (plane * down + row) * across + column
                if length := page.databytecounts[index]:
                    file.seek(page.dataoffsets[index])
                    if len(data := file.read(min(length, file.size))) < length:
                        raise ValueError("the file is cut short")
                    # A block's place only matters at the edges, where it may be smaller.
                    is_inner = row < down - 1 and (column < across - 1 or across == 1)
                    block = decode(data, 0 if is_inner else index)
                    pixels[to_rows, to_columns, plane] = block[from_rows][:, from_columns]
    return pixels.reshape(*shape[:2], -1)


def _picks(side: int, most: int, block_side: int) -> list[tuple[int, slice, NDArray[np.intp]]]:
    """Along one axis: each block that is needed, where its pixels go, and which they are."""
    count = min(side, most)
    blocks, places = np.divmod(((np.arange(count) + 0.5) * side / count).astype(int), block_side)
    needed, starts = np.unique(blocks, return_index=True)
    spans = map(slice, starts, [*starts[1:], count])
    return [(int(block), span, places[span]) for block, span in zip(needed, spans, strict=True)]
