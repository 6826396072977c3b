"""This module reads scanners' own formats through OpenSlide."""

from dataclasses import replace
from typing import Any

import openslide
import tifffile
from PIL import Image

from slidebench.slides.blocks import Pixels, UnreadableRegion
from slidebench.slides.dicom import DicomLevel, levels_in
from slidebench.slides.jpeg2000 import check_region, is_plain_jpeg2000
from slidebench.slides.resolution import from_tags, resolution_of, tag_spacing
from slidebench.slides.slide import (
    Level,
    Slide,
    StoredLevel,
    as_slide_error,
    check_page,
    on_white,
    without_padding,
)

_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")
_MAX_LEAD_PIXELS = 24


class VendorSlide(Slide):
    def load(self) -> None:
        self._handle = openslide.OpenSlide(self.path)
        self._sizes = self._handle.level_dimensions
        self._assumed = self._handle.level_downsamples
        """OpenSlide divides a position by these factors."""
        sizes = zip(self._sizes, self._assumed, strict=True)
        self.levels = [Level(*size, downsample) for size, downsample in sizes]
        properties = self._handle.properties
        vendor = properties[openslide.PROPERTY_NAME_VENDOR]
        self.mpp = resolution_of(*(properties.get(f"openslide.mpp-{axis}") for axis in "xy"))
        left, top = (int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        self.origin = left, top
        self._pages: list[Any] = []
        if vendor in _PLAIN_TIFF_VENDORS:
            tiff: Any = self.resources.enter_context(tifffile.TiffFile(self.path))
            if vendor == "generic-tiff":
                self.mpp = from_tags(tiff.pages[0])
            self._pages = [page for page in tiff.pages if page.is_tiled]
        for page in self._pages:
            check_page(page)
        self._dicom: dict[tuple[int, int], DicomLevel] = {}
        if vendor == "dicom":
            self._dicom = levels_in(self.path.parent, properties["dicom.SeriesInstanceUID"])
        # For the other formats, Philips TIFF among them, OpenSlide knows the true factors.
        if vendor in (*_PLAIN_TIFF_VENDORS, "dicom"):
            self._remove_padding()
        if any(level.is_ycbcr_called_rgb for level in self._dicom.values()):
            self.reading = "colours"

    def _remove_padding(self) -> None:
        properties, stored = self._handle.properties, []
        for index, size in enumerate(self._sizes):
            tile = f"openslide.level[{index}].tile"
            across, down = (int(properties.get(f"{tile}-{s}", 0)) for s in ("width", "height"))
            stored.append(StoredLevel(*size, (across, down)))
        if not any(level.is_whole_tiles for level in stored[1:]):
            return
        spacings = {(page.imagewidth, page.imagelength): tag_spacing(page) for page in self._pages}
        spacings |= {size: level.spacing for size, level in self._dicom.items()}
        stored = [replace(lv, spacing=spacings.get((lv.width, lv.height))) for lv in stored]
        for index, level in enumerate(without_padding(stored)):
            if (level.width, level.height) != self._sizes[index]:
                self.levels[index], self.reading = level, "spacing"

    def page_of(self, level: int) -> Any:
        width, height = self._sizes[level]
        return next((page for page in self._pages if page.shape == (height, width, 3)), None)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        scale = self.levels[level].downsample
        if (page := self.page_of(level)) is not None and is_plain_jpeg2000(page):
            check_region(self.file, page, x / scale, y / scale, width, height)
        if scale == self._assumed[level]:
            return self._read_region(level, x, y, width, height)
        (x, left), (y, top) = (_start(p / scale, self._assumed[level]) for p in (x, y))
        return self._read_region(level, x, y, left + width, top + height)[top:, left:].copy()

    def _read_region(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        try:
            return self._as_rgb(level, self._handle.read_region((x, y), level, (width, height)))
        except openslide.OpenSlideError:
            self.file.check_readable()
            # One bad tile, perhaps an earlier one, leaves a handle in error for good.
            try:
                fresh = openslide.OpenSlide(self.path)
            except openslide.OpenSlideError as error:
                raise as_slide_error(error) from error
            try:
                pixels = self._as_rgb(level, fresh.read_region((x, y), level, (width, height)))
            except openslide.OpenSlideError as error:
                raise UnreadableRegion(str(error)) from error
            self._handle = fresh
            return pixels

    def _as_rgb(self, level: int, region: Image.Image) -> Pixels:
        """OpenSlide believes a DICOM header, so it leaves such frames as YCbCr."""
        if (stated := self._dicom.get(self._sizes[level])) and stated.is_ycbcr_called_rgb:
            *samples, alpha = region.split()
            region = Image.merge("YCbCr", samples).convert("RGB")
            region.putalpha(alpha)
        return on_white(region)

    def close(self) -> None:
        self.__dict__.pop("_handle", None)
        super().close()


def _start(pixel: float, assumed: float) -> tuple[int, int]:
    """Return the position to ask OpenSlide for, and how many of the level's pixels early it is.
    OpenSlide takes whole positions only, and blurs a region that then starts between two pixels."""
    leads = range(min(abs(int(pixel)), _MAX_LEAD_PIXELS) + 1)
    starts = [(pixel - lead) * assumed for lead in leads]
    errors = [abs(start - round(start)) for start in starts]
    lead = errors.index(min(errors))
    return round(starts[lead]), lead
