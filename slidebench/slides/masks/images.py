"""This module reads a mask image as label values, however it was saved."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from slidebench.errors import SlideError
from slidebench.filenames import TIFF_SUFFIXES
from slidebench.parallel import stop_if_unwanted
from slidebench.slides.blocks import WHITE, block_size
from slidebench.slides.masks import BACKGROUND, TOO_LARGE, UNREADABLE, Names
from slidebench.slides.slide import MAX_SIDE, check_page

_KEPT_BLOCKS = 8

MAX_VALUES = 32
_NOISE = 32
"""JPEG strays this far from black or white."""
_COLOUR = 1 << 24
"""This is added to a packed colour, to tell it from a grey value."""
Sample = tuple[NDArray[Any], tuple[int, int], bool]
"""A sample is pixels [height, width, channels], the image's full size, and whether it is lossy."""


@dataclass(frozen=True)
class LabelImage:
    values: NDArray[Any]
    names: dict[int, Names]
    """Each value that occurs has the names by which `classes` chooses it."""
    full_size: tuple[int, int]


def read_labels(path: Path, most: tuple[int, int]) -> LabelImage:
    try:
        pixels, full_size, is_lossy = _sample_image(path, most)
        values, is_colour = _one_channel(pixels, is_lossy)
        found = _distinct(values)
        if is_lossy or len(found) > MAX_VALUES or _has_soft_edges(values, found):
            values = _black_and_white(values)
            found = _distinct(values)
    except (Image.DecompressionBombError, SlideError) as error:
        if isinstance(error, SlideError) and error.reason != "image too large":
            raise SlideError(UNREADABLE, f"{path}: {error.detail}") from error
        raise SlideError(TOO_LARGE, f"save {path} smaller, or as a tiled TIFF") from error
    except (OSError, SyntaxError, ValueError, RuntimeError, LookupError, TypeError) as error:
        raise SlideError(UNREADABLE, f"{path}: {error}") from error
    names = {value: _names(value, is_colour) for value in found}
    return LabelImage(values, names, full_size)


def _sample_image(path: Path, most: tuple[int, int]) -> Sample:
    """Pick pixels on a grid of at most this width and height, so that a full-size TIFF is never
    held whole. They are picked and not averaged, since a mean of labels is no label."""
    if path.name.lower().endswith(TIFF_SUFFIXES):
        return _sample_tiff(path, most)
    with Image.open(path) as image:
        size = min(image.width, most[0]), min(image.height, most[1])
        small = image.resize(size, Image.Resampling.NEAREST)
        is_paletted = small.mode == "P" and not _has_label_indices(small)
        if is_paletted or small.has_transparency_data or small.mode == "CMYK":
            small = small.convert("RGBA")
        return np.atleast_3d(np.asarray(small)), image.size, image.format == "JPEG"


def _has_label_indices(image: Image.Image) -> bool:
    """QuPath and others store labels as indices, with colours for display. A program that only
    makes a file smaller numbers its colours in any order."""
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    used = [index for index in np.flatnonzero(image.histogram()[: len(palette)]) if index]
    return bool(np.ptp(palette, axis=1).any() and palette[used].any(axis=1).all())


def _sample_tiff(path: Path, most: tuple[int, int]) -> Sample:
    """Sample level 0 even of a pyramid, whose other levels may hold means."""
    with tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        page: Any = series.keyframe
        if series.size != page.size or page.samplesperpixel > 4:
            raise ValueError("it has several planes. Save one image, with a value for each class")
        if max(size := (page.imagewidth, page.imagelength)) > MAX_SIDE:
            raise Image.DecompressionBombError
        check_page(page)
        is_lossy = "JPEG" in page.compression.name
        return _sample_page(page, most), size, is_lossy and page.bitspersample == 8


def _sample_page(page: Any, most: tuple[int, int]) -> NDArray[Any]:
    @lru_cache(_KEPT_BLOCKS if page.is_tiled else 1)
    def decode(data: bytes, index: int) -> NDArray[Any]:
        """Most of a mask's blocks are the same few bytes, all outside or all inside."""
        block: NDArray[Any] = page.decode(data, index, jpegtables=page.jpegtables)[0][0]
        return block

    block_width, block_height = block_size(page)
    columns = _picks(page.imagewidth, most[0], block_width)
    rows = _picks(page.imagelength, most[1], block_height)
    across, down = ceil(page.imagewidth / block_width), ceil(page.imagelength / block_height)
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
    """List each block needed along one axis, where its pixels go, and which they are."""
    count = min(side, most)
    blocks, places = np.divmod(((np.arange(count) + 0.5) * side / count).astype(int), block_side)
    needed, starts = np.unique(blocks, return_index=True)
    spans = map(slice, starts, [*starts[1:], count])
    return [(int(block), span, places[span]) for block, span in zip(needed, spans, strict=True)]


def _names(value: int, is_colour: bool) -> Names:
    if value == 0:
        return [BACKGROUND, "0"]
    return [f"#{value - _COLOUR:06x}" if is_colour and value >= _COLOUR else str(value)]


def _one_channel(pixels: NDArray[Any], is_lossy: bool) -> tuple[NDArray[Any], bool]:
    """Return one value a pixel, and whether any of the values is a packed colour."""
    if pixels.dtype == bool:
        pixels = np.where(pixels, np.uint8(WHITE), np.uint8(0))
    elif pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels)
        is_share = pixels.max() <= 1 and (pixels % 1).any()
        pixels = np.rint(pixels * WHITE if is_share else pixels).astype(np.int32)
    if pixels.shape[2] in (2, 4):
        pixels = _on_black(pixels[..., :-1], pixels[..., -1])
    if pixels.shape[2] == 1:
        return pixels[..., 0], False
    red, green, blue = np.moveaxis(pixels, 2, 0)
    spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    # PANDA keeps its labels in the red channel.
    is_grey = spread <= (_NOISE if is_lossy else 0)
    is_value = is_grey | ((red < MAX_VALUES) & (green == 0) & (blue == 0))
    if is_value.all():
        return red, False
    if pixels.dtype != np.uint8:
        raise ValueError("its colours have more than 8 bits. Save it as a PNG")
    packed = np.ones(red.shape, np.int32)
    for channel in (red, green, blue):
        packed <<= 8
        packed |= channel
    np.copyto(packed, red, where=is_value)
    return packed, True


def _on_black(colours: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    is_drawn = alpha > alpha.max() / 2
    if is_drawn.all():
        return colours
    colours = colours * is_drawn[..., None]
    # Black paint on a transparent layer is a mask too.
    return colours if colours.any() else np.atleast_3d(is_drawn * np.uint8(WHITE))


def _distinct(values: NDArray[Any]) -> list[int]:
    """Only the ends of runs are sorted, and a mask has few."""
    flat = values.ravel()
    ends = np.append(flat[:-1][flat[:-1] != flat[1:]], flat[-1])
    return [int(value) for value in np.unique(ends)]


def _has_soft_edges(values: NDArray[Any], found: list[int]) -> bool:
    """Resizing leaves greys along the edges of a black and white mask, and nowhere else."""
    if len(found) < 3 or (found[0], found[-1]) != (0, WHITE):
        return False
    is_grey = ((values > 0) & (values < WHITE)).view(np.uint8)
    return not cv2.erode(is_grey, np.ones((3, 3), np.uint8)).any()


def _black_and_white(values: NDArray[Any]) -> NDArray[np.uint8]:
    black = np.count_nonzero(values < _NOISE)
    white = np.count_nonzero((values > WHITE - _NOISE) & (values <= WHITE))
    if values.size - black - white > min(black, white) or (values.any() and not white):
        raise ValueError(
            "it is a picture or a map of probabilities rather than a mask. "
            f"Save it in black and white, or as a PNG of up to {MAX_VALUES} values"
        )
    return (values > WHITE // 2) * np.uint8(WHITE)
