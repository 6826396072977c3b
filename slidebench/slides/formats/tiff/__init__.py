"""OME-TIFF and plain TIFF, through tifffile."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from slidebench.slides.blocks import Pixels
from slidebench.slides.formats.canvas import Canvas, Scene
from slidebench.slides.formats.depth import not_brightfield, refuse_fluorescence, significant_bits
from slidebench.slides.formats.padding import nominal, without_padding
from slidebench.slides.formats.tiff.detail import sharpest
from slidebench.slides.formats.tiff.images import TiffImage, images_in
from slidebench.slides.formats.tiff.plane import Plane
from slidebench.slides.formats.tiff.scan import scenes_of
from slidebench.slides.limits import check_levels
from slidebench.slides.resolution import is_believable
from slidebench.slides.slide import Slide

# It reports each oddity of a vendor's tags; a slide that cannot be read gets a reason instead.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)

_MIN_SAMPLED_SIDE = 256
_MAX_SAMPLED_SCENES = 8


class TiffSlide(Canvas):
    """TIFFs from no scanner that OpenSlide knows. It would miss OME's pyramids and resolution."""

    def load(self) -> None:
        tiff = self.resources.enter_context(tifffile.TiffFile(self.path))
        images = [_with_sound_levels(image) for image in scenes_of(images_in(tiff, self.file))]
        for image in images:
            _check(image)
        self._pyramids = [_in_focus(image) for image in images]
        self._bits = self._settle_depth()
        self.mpp = max((image.mpp for image in images if image.mpp), default=None)
        mpp = self.mpp[0] if self.mpp else 1
        scenes = [
            Scene(image.levels, image.position, nominal(mpp / image.mpp[0]) if image.mpp else 1)
            for image in images
        ]
        self.arrange(scenes, mpp if self.mpp and is_believable(self.mpp) else None)
        self.reading = self._name_reading(tiff)

    def open_scene(self, index: int) -> Slide:
        scene = _Pyramid(self.path, self._pyramids[index], self._bits)
        scene.load()
        return scene

    def _settle_depth(self) -> int:
        """Also refuses fluorescence, which scaling or the canvas's white would disguise."""
        first = self._pyramids[0][0]
        if not (first.is_deep or first.is_channels or len(self._pyramids) > 1):
            return 8
        samples = []
        for planes in self._pyramids[:: -(-len(self._pyramids) // _MAX_SAMPLED_SCENES)]:
            large = [plane for plane in planes if plane.page.imagewidth >= _MIN_SAMPLED_SIDE]
            samples.append((large or planes[:1])[-1].sample())
        sample = np.concatenate(samples)
        refuse_fluorescence(sample)
        return significant_bits(sample)

    def _name_reading(self, tiff: Any) -> str:
        """The first release took the widest series, if it was 8-bit RGB, with its samples as they
        came and the ratios of its sizes as factors."""
        series = max(tiff.series, key=lambda series: series.keyframe.imagewidth)
        planes = self._pyramids[0]
        if not all(map(_was_accepted, series.levels)) or planes[0].is_subsampled:
            return ""
        then = [[page and page.dataoffsets[:1] for page in level.pages] for level in series.levels]
        now = [[page.dataoffsets[:1] for page in plane.pages] for plane in planes]
        if len(self._pyramids) > 1 or now[0][0] not in then[0]:
            return "scenes"
        if now[0] != then[0] or not all(plane.is_plain for plane in planes):
            return "colours"
        if now != then:
            return "levels"
        sizes = [(plane.page.imagewidth, plane.page.imagelength) for plane in planes]
        return "" if sizes == [(lv.width, lv.height) for lv in self.levels] else "spacing"


class _Pyramid(Slide):
    """One scene in one focal plane."""

    def __init__(self, path: Path, planes: list[Plane], bits: int) -> None:
        super().__init__(path)
        self._planes, self._bits = planes, bits

    def load(self) -> None:
        self.levels = without_padding([plane.stored for plane in self._planes])
        self._grids = [plane.grid(self._bits) for plane in self._planes]

    def page_of(self, level: int) -> Any:
        return self._planes[level].page

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self.read_grid(self._grids[level], level, x, y, width, height, 1)

    def close(self) -> None:
        self._grids = []
        super().close()


def _with_sound_levels(image: TiffImage) -> TiffImage:
    """libvips 8.18 makes each level from the YCbCr of the last, and converts it once more."""
    return replace(image, stacks=image.stacks[:1]) if image.plane.is_vips_ycbcr else image


def _check(image: TiffImage) -> None:
    if image.is_fluorescence:
        raise not_brightfield("its channels are of fluorescence")
    for stack in image.stacks:
        stack[0].check()
    check_levels(image.levels)


def _in_focus(image: TiffImage) -> list[Plane]:
    plane = sharpest(image.stacks[0])
    return [stack[plane] for stack in image.stacks]


def _was_accepted(level: Any) -> bool:
    page, count = level.keyframe, len(level.pages)
    is_rgb = page.samplesperpixel in (3, 4) and count == 1
    is_channels = page.samplesperpixel * count == 3 and "C" in level.axes
    return bool(page.dtype == np.uint8 and (is_rgb or is_channels))
