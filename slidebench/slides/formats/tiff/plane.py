"""A plane is one focal plane of one level of a TIFF. It turns the stored samples into RGB."""

from contextlib import suppress
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF

from slidebench.errors import SlideError
from slidebench.slides.blocks import (
    WHITE,
    BlockGrid,
    OpenFile,
    Pixels,
    UnreadableRegion,
    block_size,
    busiest_block,
    check_jpeg,
)
from slidebench.slides.formats.depth import Samples, sample_of, significant_bits, to_eight_bits
from slidebench.slides.jpeg2000 import JPEG_2000, Codestream
from slidebench.slides.resolution import tag_spacing
from slidebench.slides.slide import StoredLevel, check_page, on_white

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_COLOUR_SAMPLES = {
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
    PHOTOMETRIC.PALETTE: 1,
}
_PILLOW_MODES = {PHOTOMETRIC.CIELAB: "LAB", PHOTOMETRIC.SEPARATED: "CMYK"}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_SAMPLED_BLOCKS, _SAMPLED_PIXELS = 48, 250_000
_BEYOND_WHITE, _MAX_SHARE_BEYOND_WHITE = 1.2, 0.01
_GOLDEN_RATIO = 0.6180339887


class Plane:
    def __init__(self, file: OpenFile, pages: list[Any]) -> None:
        """`pages` holds one page, or a page for each channel."""
        self.file, self.pages, self.page = file, pages, pages[0]
        page = self.page
        self.count = page.samplesperpixel * len(pages)
        self.is_channels = page.photometric in _GREY or len(pages) > 1
        self._colours = 3 if self.is_channels else _COLOUR_SAMPLES.get(page.photometric, 0)
        # A fourth sample that the file does not describe is alpha by custom.
        extras = page.extrasamples or (EXTRASAMPLE.UNASSALPHA,)
        has_alpha = len(pages) == 1 and self.count == self._colours + 1 and extras[-1] in _ALPHAS
        self._alpha = extras[-1] if has_alpha else None
        self._is_separate = page.planarconfig == PLANARCONFIG.SEPARATE

    @property
    def stored(self) -> StoredLevel:
        page = self.page
        tile = page.tilewidth, page.tilelength
        return StoredLevel(page.imagewidth, page.imagelength, tile, tag_spacing(page))

    @cached_property
    def problem(self) -> str:
        """Say why the plane cannot be read as RGB, or return an empty string if it can."""
        page = self.page
        is_palette = page.photometric == PHOTOMETRIC.PALETTE and not self.is_channels
        is_rgb = self.is_channels or page.photometric == PHOTOMETRIC.RGB
        is_deep = page.dtype == np.uint16 and (is_rgb or is_palette)
        if not (is_deep or (page.dtype == np.uint8 and (page.bitspersample == 8 or is_palette))):
            return f"its samples are {page.bitspersample} bits of type {page.dtype}"
        if self.is_channels and self.count != (3 if self._alpha is None else 4):
            return "it is greyscale" if self.count == 1 else f"it has {self.count} channels"
        has_other_inks = self._colours == 4 and page.tags.valueof("InkSet", 1) != 1
        if has_other_inks or not 0 < self._colours <= self.count:
            return f"its colour space is {getattr(page.photometric, 'name', page.photometric)}"
        if page.imagedepth > 1:
            return "it is stored as a volume. Save it as an OME-TIFF"
        if self._is_ycbcr and page.dtype != np.uint8:
            return "its YCbCr has 16 bits. Save it with 8, or with another compression"
        if self._subsampling != (1, 1) and (self._is_separate or page.predictor != 1):
            return "its YCbCr is subsampled, and in separate planes or with a predictor"
        return ""

    def check(self) -> None:
        if self.problem:
            raise SlideError("not RGB", self.problem)
        check_page(self.page)

    @property
    def is_plain(self) -> bool:
        """Tell whether the codec gives RGB already, perhaps with straight alpha."""
        is_rgb = self.page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        return bool(
            (is_rgb or (self.is_channels and self.page.photometric != PHOTOMETRIC.MINISWHITE))
            and not self._is_ycbcr
            and (self.count == 3 or self._alpha == EXTRASAMPLE.UNASSALPHA)
        )

    @property
    def is_deep(self) -> bool:
        return self.page.dtype == np.uint16 and self._colours == 3

    @property
    def is_subsampled(self) -> bool:
        return self._subsampling != (1, 1)

    @cached_property
    def own_bits(self) -> int:
        return significant_bits(self.sample()) if self.is_deep else 8

    def grid(self, bits: int | None = None) -> BlockGrid:
        """A deep plane that is not given the slide's `bits` uses its own."""
        depth = bits or self.own_bits
        return BlockGrid(self.page, lambda index, _shrink: self._rgb(index, depth))

    def sample(self) -> Samples:
        """Return colours from all over the plane, at their stored depth."""
        grid = BlockGrid(self.page, self._rgb)
        spread = {int(i * _GOLDEN_RATIO % 1 * grid.count) for i in range(_SAMPLED_BLOCKS)}
        places = sorted(spread | {busiest_block(self.page) % grid.count})
        parts = [np.empty((0, 3), np.uint16 if self.is_deep else np.uint8)]
        for index in places:
            with suppress(UnreadableRegion):
                if (samples := self._samples(index)) is not None:
                    row, column = divmod(index, grid.columns)
                    top, left = row * grid.block_height, column * grid.block_width
                    colours = self._colours_of(samples[: grid.height - top, : grid.width - left])
                    parts.append(sample_of(colours, _SAMPLED_PIXELS // len(places)))
        return np.concatenate(parts)

    def _rgb(self, index: int, bits: int) -> Pixels:
        if (samples := self._samples(index)) is None:
            width, height = block_size(self.page)
            return np.full((height, width, 3), WHITE, np.uint8)
        colours = self._colours_of(samples)
        if self._alpha is None:
            return to_eight_bits(colours, bits)
        pixels = to_eight_bits(np.dstack([colours, samples[..., -1]]), bits)
        mode = "RGBa" if self._alpha == EXTRASAMPLE.ASSOCALPHA else "RGBA"
        return on_white(_image(mode, pixels).convert("RGBA"))

    def _colours_of(self, samples: Samples) -> Samples:
        page, colours = self.page, samples[..., : self._colours]
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            return np.asarray((1 << page.bitspersample) - 1 - colours)
        if self.is_channels:
            return colours
        if page.photometric == PHOTOMETRIC.PALETTE:
            return np.asarray(self._palette[colours[..., 0]])
        if mode := _PILLOW_MODES.get(page.photometric):
            return np.asarray(_image(mode, colours).convert("RGB"))
        return _from_ycbcr(page, colours) if self._is_ycbcr else colours

    @cached_property
    def _palette(self) -> Pixels:
        colours = self.page.colormap.T
        # The standard asks for 16 bits, and some writers store 8.
        return np.asarray(colours >> 8 if colours.max() > WHITE else colours, np.uint8)

    @cached_property
    def _is_ycbcr(self) -> bool:
        """Tell whether the codec leaves the samples as YCbCr."""
        page = self.page
        is_stated = bool(page.photometric == PHOTOMETRIC.YCBCR)
        if page.compression not in JPEG_2000 or self._is_separate or self.is_channels:
            is_converted = page.compression in TIFF.IMAGE_COMPRESSIONS and not self._is_separate
            return is_stated and not is_converted
        # Bio-Formats gives Aperio's code for YCbCr to streams of RGB.
        is_aperio = page.compression == COMPRESSION.APERIO_JP2000_YCBC and not page.parent.is_ome
        if is_stated or is_aperio:
            with suppress(UnreadableRegion):
                stream = Codestream(page, self.file.block(page, busiest_block(page)))
                return stream.is_bare and not (stream.is_subsampled or stream.has_colour_transform)
        return self.is_vips_ycbcr

    @cached_property
    def is_vips_ycbcr(self) -> bool:
        """In JPEG 2000, libvips stores YCbCr and calls it RGB. It leaves the writer unnamed."""
        page = self.page
        is_lossy = page.compression == COMPRESSION.JPEG_2000_LOSSY
        if is_lossy and page.axes == "YXS" and not page.parent.pages.first.software:
            check_page(page)
            with suppress(UnreadableRegion):
                stream = Codestream(page, self.file.block(page, busiest_block(page)))
                return page.samplesperpixel == 3 and _can_be_ycbcr(stream.decode(1))
        return False

    @cached_property
    def _subsampling(self) -> tuple[int, int]:
        """Return the chroma's subsampling across and down, where no codec undoes it."""
        if not self._is_ycbcr or self.page.compression in JPEG_2000:
            return 1, 1
        across, down = self.page.subsampling or (2, 2)
        return across, down

    def _samples(self, index: int) -> Samples | None:
        """Return a block's samples, or None if the scanner left it out."""
        runs = self.page.samplesperpixel if self._is_separate else 1
        step = len(self.page.dataoffsets) // runs
        try:
            parts = [
                self._decode(page, run * step + index) for page in self.pages for run in range(runs)
            ]
        except (ValueError, RuntimeError, IndexError) as error:
            raise UnreadableRegion(str(error)) from error
        if not (present := [part for part in parts if part is not None]):
            return None
        white = np.iinfo(self.page.dtype).max
        filled = [np.full_like(present[0], white) if part is None else part for part in parts]
        return np.concatenate(filled, axis=2)

    def _decode(self, page: Any, place: int) -> Samples | None:
        if not (data := self.file.block(page, place)):
            return None
        if self.is_subsampled:
            return _upsampled(page, data, *self._subsampling)
        if page.compression == COMPRESSION.JPEG:
            check_jpeg(page, data)
        elif page.compression in JPEG_2000:
            Codestream(page, data)  # This checks its size and its end.
        return np.asarray(page.decode(data, place, jpegtables=page.jpegtables)[0][0])


def _image(mode: str, samples: Samples) -> Image.Image:
    return Image.frombytes(mode, (samples.shape[1], samples.shape[0]), samples.tobytes())


def _upsampled(page: Any, data: bytes, across: int, down: int) -> Samples:
    """TIFF 6.0, section 21: each unit holds its luma samples row by row, then one Cb and one Cr."""
    width, height = block_size(page)
    columns, unit = ceil(width / across), across * down + 2
    size = ceil(height / down) * columns * unit
    if page.compression != COMPRESSION.NONE:
        data = TIFF.DECOMPRESSORS[page.compression](data, out=size)
    units = np.frombuffer(data, np.uint8)[:size].reshape(-1, columns, unit)
    luma = units[..., :-2].reshape(-1, columns, down, across).swapaxes(1, 2)
    chroma = units[..., -2:].repeat(down, axis=0).repeat(across, axis=1)
    return np.dstack([luma.reshape(chroma.shape[:2]), chroma])


def _can_be_ycbcr(samples: Samples) -> bool:
    """With `rgbjpeg`, libvips stores RGB under the very same header. Taken for YCbCr, its paler
    pixels would have more red or blue than there is."""
    luma, cb, cr = np.moveaxis(samples / np.iinfo(samples.dtype).max, 2, 0)
    strongest = luma + np.maximum(1.772 * (cb - 0.5), 1.402 * (cr - 0.5))
    return bool((strongest > _BEYOND_WHITE).mean() < _MAX_SHARE_BEYOND_WHITE)


def _from_ycbcr(page: Any, samples: Samples) -> Pixels:
    red, green, blue = _rationals(page, "YCbCrCoefficients", [0.299, 0.587, 0.114])
    limits = _rationals(page, "ReferenceBlackWhite", [0, 255, 128, 255, 128, 255])
    zero, top = limits[::2], limits[1::2]
    scaled = (samples - zero) * (np.array([255, 127, 127], np.float32) / (top - zero))
    luma, cb, cr = np.moveaxis(scaled, 2, 0)
    r, b = luma + cr * (2 - 2 * red), luma + cb * (2 - 2 * blue)
    rgb = np.dstack([r, (luma - red * r - blue * b) / green, b])
    return np.asarray(rgb.round().clip(0, WHITE), np.uint8)


def _rationals(page: Any, tag: str, default: list[float]) -> Samples:
    stated = np.array(page.tags.valueof(tag, ()), np.float32)
    if len(stated) != 2 * len(default) or not stated[1::2].all():
        return np.array(default, np.float32)
    return np.asarray(stated[::2] / stated[1::2])
