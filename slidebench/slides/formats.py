"""The three ways to open a slide: OpenSlide, tifffile, and Pillow for plain images."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import tifffile
from PIL import Image, UnidentifiedImageError

from slidebench.errors import SlideError
from slidebench.slides.blocks import WHITE, BlockGrid, Pixels, UnreadableRegion, check_jpeg
from slidebench.slides.codestream import Codestream
from slidebench.slides.jpeg2000 import JPEG_2000, check_region, is_plain_jpeg2000
from slidebench.slides.limits import MAX_SIDE, check_levels, check_page
from slidebench.slides.resolution import from_tiff, resolution_of
from slidebench.slides.slide import Level, Slide, on_white

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff")
_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")

# It reports each oddity of a vendor's tags; a slide that cannot be read gets a reason instead.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def open_slide(path: Path) -> Slide:
    vendor = openslide.OpenSlide.detect_format(path)
    kind: type[Slide] = VendorSlide if vendor else ImageSlide
    if vendor in (None, "generic-tiff") and path.suffix.lower() in TIFF_SUFFIXES:
        kind = TiffSlide
    slide = kind(path)
    try:
        slide.load()
        check_levels(slide.levels)
    except Exception as error:
        slide.close()
        raise as_slide_error(error) from error
    return slide


def as_slide_error(error: Exception) -> SlideError:
    if isinstance(error, SlideError):
        return error
    if isinstance(error, Image.DecompressionBombError):
        return SlideError("image too large", "save it as a tiled TIFF")
    if isinstance(error, UnidentifiedImageError):
        return SlideError("unreadable file", "it is damaged, or in a format that OpenSlide lacks")
    return SlideError("unreadable file", str(error))


class VendorSlide(Slide):
    def load(self) -> None:
        self._handle = openslide.OpenSlide(self.path)
        sizes = zip(self._handle.level_dimensions, self._handle.level_downsamples, strict=True)
        self.levels = [Level(*size, downsample) for size, downsample in sizes]
        properties = self._handle.properties
        vendor = properties[openslide.PROPERTY_NAME_VENDOR]
        self.mpp = resolution_of(*(properties.get(f"openslide.mpp-{axis}") for axis in "xy"))
        self._pages: list[Any] = []
        if vendor in _PLAIN_TIFF_VENDORS:
            tiff: Any = self.resources.enter_context(tifffile.TiffFile(self.path))
            if vendor == "generic-tiff":
                self.mpp = from_tiff(tiff)
            self._pages = [page for page in tiff.pages if page.is_tiled]
        for page in self._pages:
            check_page(page)

    def page_of(self, level: int) -> Any:
        shape = (self.levels[level].height, self.levels[level].width, 3)
        return next((page for page in self._pages if page.shape == shape), None)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        if (page := self.page_of(level)) is not None and is_plain_jpeg2000(page):
            scale = self.levels[level].downsample
            check_region(self.file, page, x / scale, y / scale, width, height)
        try:
            return on_white(self._handle.read_region((x, y), level, (width, height)))
        except openslide.OpenSlideError:
            self.file.check_readable()
            # One bad tile, perhaps an earlier one, leaves a handle in error for good.
            try:
                fresh = openslide.OpenSlide(self.path)
            except openslide.OpenSlideError as error:
                raise as_slide_error(error) from error
            try:
                pixels = on_white(fresh.read_region((x, y), level, (width, height)))
            except openslide.OpenSlideError as error:
                raise UnreadableRegion(str(error)) from error
            self._handle = fresh
            return pixels

    def close(self) -> None:
        self.__dict__.pop("_handle", None)
        super().close()


class TiffSlide(Slide):
    """TIFFs from no scanner that OpenSlide knows. It would miss OME's pyramids and resolution."""

    def load(self) -> None:
        tiff = self.resources.enter_context(tifffile.TiffFile(self.path))
        self.mpp = from_tiff(tiff)
        series = max(tiff.series, key=lambda each: each.keyframe.imagewidth)
        self._planes = [self._rgb_planes(level) for level in series.levels]
        self._grids = [
            BlockGrid(planes[0].keyframe, partial(self._decode, planes)) for planes in self._planes
        ]
        full = self._grids[0]
        self.levels = [
            Level(g.width, g.height, (full.width / g.width + full.height / g.height) / 2)
            for g in self._grids
        ]

    @staticmethod
    def _rgb_planes(level: Any) -> list[Any]:
        page, pages = level.keyframe, list(level.pages)
        channels = page.samplesperpixel * len(pages)
        is_rgb = page.samplesperpixel in (3, 4) and len(pages) == 1
        if page.dtype != np.uint8 or not (is_rgb or (channels == 3 and "C" in level.axes)):
            raise SlideError("not 8-bit RGB", f"it has {channels} planes of {page.dtype}")
        check_page(page)
        return pages

    def _decode(self, planes: list[Any], index: int, _shrink: int) -> Pixels:
        page = planes[0].keyframe
        runs = page.samplesperpixel if page.planarconfig == tifffile.PLANARCONFIG.SEPARATE else 1
        step = len(page.dataoffsets) // runs
        parts = []
        for plane in planes:
            for place in range(index, runs * step, step):
                try:
                    data = self.file.block(plane, place) or None
                    if data and page.compression == tifffile.COMPRESSION.JPEG:
                        check_jpeg(page, data)
                    elif data and page.compression in JPEG_2000:
                        Codestream(page, data)  # Checks its size and its end.
                    part, _, shape = page.decode(data, place, jpegtables=plane.jpegtables)
                except (ValueError, RuntimeError, IndexError) as error:
                    raise UnreadableRegion(str(error)) from error
                parts.append(np.full(shape[1:], WHITE, np.uint8) if part is None else part[0])
        block: Pixels = np.concatenate(parts, axis=2)
        return block if block.shape[2] == 3 else on_white(Image.fromarray(block))

    def page_of(self, level: int) -> Any:
        return self._planes[level][0].keyframe

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self.read_grid(self._grids[level], level, x, y, width, height, 1)

    def close(self) -> None:
        self._grids = []
        super().close()


class ImageSlide(Slide):
    """A plain image. Its dpi is a print setting, so it never has a resolution of its own."""

    _pixels: Pixels | None = None

    def load(self) -> None:
        with Image.open(self.path) as image:
            self.levels = [Level(*image.size, 1.0)]

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        if self._pixels is None:
            try:
                self._pixels = read_image(self.path)
            except UnreadableRegion as error:
                raise as_slide_error(error) from error
        return self._pixels[y : y + height, x : x + width]


def read_image(path: Path, max_side: int = MAX_SIDE) -> Pixels:
    try:
        with Image.open(path) as image:
            if max(image.size) > max_side:
                raise Image.DecompressionBombError
            if image.mode.startswith(("I", "F")):
                raise SlideError("not 8-bit RGB", f"its pixels are of type {image.mode}")
            return on_white(image)
    except (OSError, SyntaxError, ValueError) as error:
        # The system's errors have a number and may pass. Pillow's have none.
        if isinstance(error, OSError) and error.errno:
            raise as_slide_error(error) from error
        raise UnreadableRegion(str(error)) from error
