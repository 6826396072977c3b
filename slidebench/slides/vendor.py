"""Scanners' own formats, through OpenSlide."""

from typing import Any

import openslide
import tifffile

from slidebench.slides.blocks import Pixels, UnreadableRegion
from slidebench.slides.jpeg2000 import check_region, is_plain_jpeg2000
from slidebench.slides.limits import check_page
from slidebench.slides.resolution import from_tiff, resolution_of
from slidebench.slides.slide import Level, Slide, as_slide_error, on_white

_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")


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
