"""This module reads OME-TIFF and plain TIFF through tifffile, and picks the scan among its
images."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from slidebench.errors import SlideError
from slidebench.slides.blocks import Pixels
from slidebench.slides.formats.canvas import Canvas, Scene
from slidebench.slides.formats.depth import not_brightfield, refuse_fluorescence, significant_bits
from slidebench.slides.formats.tiff.images import TiffImage, images_in, is_reduction, sharpest
from slidebench.slides.formats.tiff.plane import Plane
from slidebench.slides.resolution import is_believable
from slidebench.slides.slide import Slide, check_levels, nominal, without_padding

_COARSEST_SCAN_MPP = 0.65
"""Beside a finer image, anything coarser than a 20x scan is an overview."""
_OVERVIEW_MPP = 2.0
_SAME_MPP = 0.02
_SAME_AREA = 0.8

_MIN_SAMPLED_SIDE = 256
_MAX_SAMPLED_SCENES = 8

# tifffile logs each oddity of a vendor's tags. A slide that cannot be read gets a reason instead.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class TiffSlide(Canvas):
    """This reads TIFFs from no known scanner, whose OME pyramid and scale OpenSlide would miss."""

    def load(self) -> None:
        tiff = self.resources.enter_context(tifffile.TiffFile(self.path))
        images = [_with_sound_levels(image) for image in _scenes_of(images_in(tiff, self.file))]
        for image in images:
            _check(image)
        self._pyramids = [_in_focus(image) for image in images]
        self._bits = self._bit_depth()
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

    def _bit_depth(self) -> int:
        """Return the bit depth, and refuse fluorescence, which scaling or white would disguise."""
        first = self._pyramids[0][0]
        if not (first.is_deep or first.is_channels or len(self._pyramids) > 1):
            return 8
        samples = []
        for planes in self._pyramids[:: math.ceil(len(self._pyramids) / _MAX_SAMPLED_SCENES)]:
            large = [plane for plane in planes if plane.page.imagewidth >= _MIN_SAMPLED_SIDE]
            samples.append((large or planes[:1])[-1].sample())
        sample = np.concatenate(samples)
        refuse_fluorescence(sample)
        return significant_bits(sample)

    def _name_reading(self, tiff: Any) -> str:
        """Name what differs from the first release, which took the widest series if it was 8-bit
        RGB, with its samples as they came and the ratios of its sizes as factors."""
        series = max(tiff.series, key=lambda series: series.keyframe.imagewidth)
        planes = self._pyramids[0]
        if not all(map(_first_release_read, series.levels)) or planes[0].is_subsampled:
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
    """A pyramid is one scene in one focal plane."""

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


def _scenes_of(images: list[TiffImage]) -> list[TiffImage]:
    """Return the scan's scenes in file order, each with the levels stored as separate images."""
    if not images:
        raise SlideError("unreadable file", "it holds no whole image. Is it one file of a set?")
    images = _with_flattened_levels(_with_misnamed_scans(images))
    images = [image for image in images if not image.is_associated] or images
    images = [image for image in images if not image.is_reduced] or images
    measured = [image for image in images if image.mpp]
    unmeasured = [image for image in images if not image.mpp]
    if unmeasured and all(_mpp(image) > _OVERVIEW_MPP for image in measured):
        model = max(unmeasured, key=_prominence)
        if model.plane.page.is_tiled or model is max(images, key=_prominence):
            return [
                image
                for image in unmeasured
                if _is_stored_alike(image, model)
                and (len(image.stacks) > 1) == (len(model.stacks) > 1)
            ]
    finest = min(measured, key=_mpp)
    limit = _mpp(finest) * (1 + _SAME_MPP)
    if finest.mpp and is_believable(finest.mpp):
        limit = max(limit, _COARSEST_SCAN_MPP)
    scans = [image for image in measured if _mpp(image) <= limit]
    scans = [scan for scan in scans if not (scan.plane.problem or scan.is_fluorescence)] or scans
    main = _widest_magnification(scans)
    # Some writers give every page the scan's resolution tags, and leave the label in strips.
    if not finest.plane.page.parent.is_ome:
        model = max(main, key=_prominence)
        main = [image for image in main if _is_stored_alike(image, model)]
    chosen = set(main)
    for scan in sorted(scans, key=_mpp):
        is_other = not math.isclose(_mpp(scan), _mpp(main[0]), rel_tol=_SAME_MPP)
        if is_other and all(_are_apart(scan, scene) for scene in chosen):
            chosen.add(scan)
    return [image for image in images if image in chosen]


def _with_misnamed_scans(images: list[TiffImage]) -> list[TiffImage]:
    """A scan may be called "macro section 12". It is finer and larger than all that is unnamed."""
    others = [image for image in images if not image.is_associated]
    limit = min([_COARSEST_SCAN_MPP, *(_mpp(other) * (1 - _SAME_MPP) for other in others)])
    largest = max(map(_pixels, others), default=0)
    return [
        replace(image, is_associated=False)
        if _mpp(image) <= limit and _pixels(image) > largest
        else image
        for image in images
    ]


def _with_flattened_levels(images: list[TiffImage]) -> list[TiffImage]:
    """A smaller copy of an image becomes its level, unless that has a pyramid already."""
    places = {image: place for place, image in enumerate(images)}
    grown: dict[TiffImage, TiffImage] = {}
    for image in sorted(images, key=_pixels, reverse=True):
        larger = [] if image.is_associated else [o for o in grown if o.size[0] > image.size[0]]
        # Levels follow their own scene, which settles it for pictures without any detail.
        larger.sort(key=lambda other: (places[image] - places[other]) % len(images))
        # Comparing the pixels of every pair would take minutes for the cores of an array.
        likely = larger[:1] + [other for other in larger[1:] if _is_multiple(other, image)]
        owner = next((other for other in likely if is_reduction(grown[other], image)), None)
        if owner is None:
            grown[image] = image
        elif len(owner.stacks) == 1 and _can_be_level(image, grown[owner]):
            grown[owner] = replace(owner, stacks=grown[owner].stacks + image.stacks)
    return [grown[image] for image in images if image in grown]


def _is_multiple(image: TiffImage, smaller: TiffImage) -> bool:
    factor = max(2, round(image.size[0] / smaller.size[0]))
    return all(abs(image.size[axis] / factor - smaller.size[axis]) < 2 for axis in (0, 1))


def _can_be_level(image: TiffImage, owner: TiffImage) -> bool:
    return (
        _is_stored_alike(image, owner)
        and len(image.stacks[0]) == len(owner.stacks[0])
        and image.size[0] < owner.stacks[-1][0].page.imagewidth
    )


def _widest_magnification(scans: list[TiffImage]) -> list[TiffImage]:
    """Return the finest scans that cover about as much as any, so no detail replaces a section."""
    groups: list[list[TiffImage]] = []
    for scan in sorted(scans, key=_mpp):
        if not groups or _mpp(scan) > _mpp(groups[-1][0]) * (1 + _SAME_MPP):
            groups.append([])
        groups[-1].append(scan)
    areas = [sum(_pixels(scan) * _mpp(scan) ** 2 for scan in group) for group in groups]
    return next(g for g, area in zip(groups, areas, strict=True) if area >= _SAME_AREA * max(areas))


def _are_apart(one: TiffImage, other: TiffImage) -> bool:
    """Tell whether two images cannot overlap, be their stage positions corners or centres."""
    if not (one.position and other.position):
        return False
    return any(
        abs(one.position[axis] - other.position[axis])
        >= max(image.size[axis] * _mpp(image) for image in (one, other))
        for axis in (0, 1)
    )


def _is_stored_alike(one: TiffImage, other: TiffImage) -> bool:
    a, b = one.plane, other.plane
    return (a.page.is_tiled, a.page.dtype, a.count) == (b.page.is_tiled, b.page.dtype, b.count)


def _prominence(image: TiffImage) -> tuple[bool, int]:
    return image.plane.page.is_tiled, _pixels(image)


def _pixels(image: TiffImage) -> int:
    return math.prod(image.size)


def _mpp(image: TiffImage) -> float:
    return image.mpp[0] if image.mpp else math.inf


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


def _first_release_read(level: Any) -> bool:
    page, count = level.keyframe, len(level.pages)
    is_rgb = page.samplesperpixel in (3, 4) and count == 1
    is_channels = page.samplesperpixel * count == 3 and "C" in level.axes
    return bool(page.dtype == np.uint8 and (is_rgb or is_channels))
