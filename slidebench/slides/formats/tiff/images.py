"""This module lists a TIFF's images with their levels and focal planes. Where the header does not
say how planes relate, a few patches of them are compared."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import cv2
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

from slidebench.slides.blocks import BlockGrid, OpenFile, UnreadableRegion
from slidebench.slides.formats.tiff.plane import Plane
from slidebench.slides.resolution import Resolution, from_ome, from_tags, microns
from slidebench.slides.slide import Level, without_padding

Patch = tuple[int, int, int, int]
"""A patch is its left, top, width and height, in pixels of the plane."""

_SIDE, _SMALLEST_SIDE, _MAX_READ_SIDE = 128, 24, 2048
_LATTICE, _BUSIEST, _KEPT = 5, 4, 5
_SAME_PICTURE = 0.3
_FEATURELESS = 2.0

_ASSOCIATED = re.compile(r"(?<![a-z])(label|macro|overview|thumbnail|preview)(image)?(?![a-z])")
# Bio-Formats puts the name of the original file before an image's own.
_FILE_NAME = re.compile(r"^.*\.[a-z]{3,7}\b")
_FLUOROPHORE = re.compile(r"dapi|hoechst|fitc|tritc|gfp|alexa|opal|texas|\bcy ?\d|\baf ?\d{3}")
_MAX_CAPTION = 120
_PAGE_AXES = "IQR"
"""These are tifffile's names for a run of pages that may be anything, and for positions."""


@dataclass(frozen=True, eq=False)
class TiffImage:
    stacks: list[list[Plane]]
    """A stack holds one level's focal planes."""
    mpp: Resolution | None
    position: tuple[float, float] | None = None
    """The position is on the scanner's stage, in microns."""
    is_associated: bool = False
    """An associated image is named as a label, a macro image or the like."""
    is_fluorescence: bool = False

    @property
    def plane(self) -> Plane:
        return self.middle(0)

    def middle(self, level: int) -> Plane:
        return self.stacks[level][len(self.stacks[level]) // 2]

    @cached_property
    def size(self) -> tuple[int, int]:
        page = self.stacks[0][0].page
        return page.imagewidth, page.imagelength

    @property
    def is_reduced(self) -> bool:
        return bool(self.plane.page.is_reduced or self.plane.page.is_subifd)

    @property
    def levels(self) -> list[Level]:
        return without_padding([stack[0].stored for stack in self.stacks])


def images_in(tiff: Any, file: OpenFile) -> list[TiffImage]:
    """List the file's images. Of a time series only the first time point is taken."""
    images = []
    for series, described in zip(tiff.series, _ome_images(tiff), strict=True):
        for level in series.levels:
            _correct_colour_space(level.keyframe)
        channels = [] if described is None else described.findall(".//{*}Channel")
        levels = [_stacks(level, file, _rgb_order(channels), tiff) for level in series.levels]
        parts = []
        for index, stack in enumerate(levels[0]):
            if stack:
                stacks = [level[index] for level in levels if len(level) == len(levels[0])]
                whole = [planes for planes in stacks if len(planes) == len(stack)]
                parts.append(_image(whole, series.name, described, channels))
        for image in _joined_if_focal_planes(parts):
            images += _split_if_not_levels(image) if series.kind == "generic" else [image]
    return images


def is_reduction(image: TiffImage, smaller: TiffImage) -> bool:
    """Tell whether `smaller` shows the same field as `image`, by their shapes and pixels."""
    (width, height), (columns, rows) = image.size, smaller.size
    if columns > width or rows > height or (columns, rows) == (width, height):
        return False
    is_in_proportion = abs(columns * height - rows * width) <= 1.5 * (width + height)
    if not (is_in_proportion or smaller.plane.stored.is_whole_tiles):
        return False
    if image.plane.problem or smaller.plane.problem:
        return False
    finer = [stack for stack in image.stacks if stack[0].page.imagewidth >= columns]
    *_, nearest, level = replace(image, stacks=[*finer, smaller.stacks[0]]).levels
    across, down = nearest.width / level.width, nearest.height / level.height
    if (level.width, level.height) != smaller.size:
        across = down = level.downsample / nearest.downsample
    elif not is_in_proportion:
        return False
    for plane in (image.middle(len(finer) - 1), smaller.plane):
        plane.check()
    return _show_the_same(image.middle(len(finer) - 1), smaller.plane, across, down)


def sharpest(planes: list[Plane]) -> int:
    """Return the focal plane with the most fine detail, or among equals the most central."""
    if len(planes) == 1:
        return 0
    middle = len(planes) // 2
    page = planes[middle].page
    patches = _detailed_patches(planes[middle], _SIDE, (page.imagewidth, page.imagelength))
    bits = planes[middle].own_bits

    def sharpness(index: int) -> int:
        grid, total = planes[index].grid(bits), 0
        for patch in patches:
            with suppress(UnreadableRegion):
                edges = cv2.Laplacian(_grey(grid, patch), cv2.CV_16S, ksize=3)
                total += int(np.square(edges, dtype=np.int64).sum())
        return total

    return max(sorted(range(len(planes)), key=lambda index: abs(index - middle)), key=sharpness)


def _show_the_same(fine: Plane, coarse: Plane, across: float = 1, down: float = 1) -> bool:
    """Return False only if the planes' detail differs, with `fine` reduced by these factors."""
    if (side := min(_SIDE, int(_MAX_READ_SIDE / across))) < _SMALLEST_SIDE:
        return True
    grids, correlations = (fine.grid(), coarse.grid()), []
    unpadded = int(grids[0].width / across), int(grids[0].height / down)
    for patch in _detailed_patches(coarse, side, unpadded):
        left, top, width, height = patch
        wide = round(left * across), round(top * down), round(width * across), round(height * down)
        with suppress(UnreadableRegion):
            ours = _texture(_grey(grids[0], wide), patch)
            theirs = _texture(_grey(grids[1], patch), patch)
            if max(ours.std(), theirs.std()) > _FEATURELESS:
                correlations.append((ours * theirs).mean() / max(ours.std() * theirs.std(), 1e-6))
    return not correlations or bool(np.median(correlations) > _SAME_PICTURE)


def _detailed_patches(plane: Plane, side: int, size: tuple[int, int]) -> list[Patch]:
    """Blocks with tissue compress worst, and a lattice serves files that are not compressed."""
    grid = plane.grid()
    width, height = min(side, size[0]), min(side, size[1])
    right, bottom = size[0] - width, size[1] - height
    shares = [(i + 0.5) / _LATTICE for i in range(_LATTICE)]
    corners = {(int(right * x), int(bottom * y)) for x in shares for y in shares}
    for index in np.argsort(plane.page.databytecounts[: grid.count], kind="stable")[-_BUSIEST:]:
        row, column = divmod(int(index), grid.columns)
        corners.add((min(column * grid.block_width, right), min(row * grid.block_height, bottom)))
    detail = {}
    for top, left in sorted((y, x) for x, y in corners):
        patch = left, top, width, height
        with suppress(UnreadableRegion):
            detail[patch] = float(np.abs(_texture(_grey(grid, patch), patch)).mean())
    return sorted(detail, key=detail.__getitem__)[-_KEPT:]


def _grey(grid: BlockGrid, patch: Patch) -> NDArray[np.uint8]:
    return np.asarray(cv2.cvtColor(grid.region(*patch), cv2.COLOR_RGB2GRAY), np.uint8)


def _texture(grey: NDArray[np.uint8], patch: Patch) -> NDArray[np.float32]:
    """Return detail at a quarter of the patch's size, which outlasts defocus and a small shift."""
    size = max(1, patch[2] // 4), max(1, patch[3] // 4)
    small = cv2.resize(grey, size, interpolation=cv2.INTER_AREA).astype(np.float32)
    return np.asarray(small - cv2.blur(small, (5, 5)), np.float32)


def _correct_colour_space(page: Any) -> None:
    """Bio-Formats calls all colour JPEG YCbCr, even where it stores red, green and blue apart."""
    if (
        (page.photometric, page.compression) == (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG)
        and page.planarconfig == PLANARCONFIG.SEPARATE
        and "Bio-Formats" in page.parent.pages.first.software
    ):
        page.photometric = PHOTOMETRIC.RGB


def _ome_images(tiff: Any) -> Iterator[Element | None]:
    """Yield the OME description of each series. tifffile leaves out images that have no data."""
    root = ElementTree.fromstring(tiff.ome_metadata) if tiff.is_ome else Element("OME")
    remaining = root.findall(".//{*}Image")
    for series in tiff.series:
        size = [str(series.keyframe.imagewidth), str(series.keyframe.imagelength)]
        for image in remaining:
            sizes = [p.get(f"Size{axis}") for p in image.iterfind("{*}Pixels") for axis in "XY"]
            if sizes == size and (series.kind != "ome" or image.get("Name", "") == series.name):
                remaining.remove(image)
                yield image
                break
        else:
            yield None


def _stacks(level: Any, file: OpenFile, order: list[int], tiff: Any) -> list[list[Plane]]:
    """Return the focal planes that this file has for each field that the level holds."""
    outer = len(level.axes) - len(level.keyframe.axes)
    count = math.prod(level.shape) // max(1, level.keyframe.size)
    axes, shape = level.axes[:outer], level.shape[:outer]
    if math.prod(shape) != count:
        axes, shape = "I", (count,)
    numbers = np.arange(count).reshape(shape)
    wanted = _PAGE_AXES + "ZCS"
    numbers = numbers[tuple(slice(None) if axis in wanted else 0 for axis in axes)]
    axes = "".join(axis for axis in axes if axis in wanted)
    sides = [
        math.prod(side for axis, side in zip(axes, numbers.shape, strict=True) if axis in group)
        for group in (_PAGE_AXES, "Z", "CS")
    ]
    by_role = sorted(range(len(axes)), key=lambda i: wanted.index(axes[i]))
    numbers = np.transpose(numbers, by_role).reshape(sides)
    if len(order) == sides[2]:
        numbers = numbers[..., order]
    stacks = []
    for field in numbers.tolist():
        planes = [[_page(level, number, tiff) for number in plane] for plane in field]
        stacks.append([Plane(file, pages) for pages in planes if all(p is not None for p in pages)])
    return stacks


def _page(level: Any, number: int, tiff: Any) -> Any:
    """Return a whole page, where tifffile keeps only the places of its blocks. Return None if it is
    missing, or in another file of an OME set."""
    page = copy.copy(level.keyframe)
    if level.is_truncated:
        page.dataoffsets = tuple(start + number * page.nbytes for start in page.dataoffsets)
        return page
    if (frame := level.pages[number]) is None or frame.parent is not tiff:
        return None
    if frame is frame.keyframe:
        return frame
    page.dataoffsets, page.databytecounts = frame.dataoffsets, frame.databytecounts
    page.jpegtables = frame.jpegtables or page.jpegtables
    return page


def _rgb_order(channels: list[Element]) -> list[int]:
    """Return the places of the channels named red, green and blue, or none for other names."""
    names = [channel.get("Name", "").lower() for channel in channels]
    for colours in (["red", "green", "blue"], ["r", "g", "b"]):
        if sorted(names) == sorted(colours):
            return [names.index(colour) for colour in colours]
    return []


def _image(
    stacks: list[list[Plane]], name: str, described: Element | None, channels: list[Element]
) -> TiffImage:
    plane = stacks[0][0]
    page, mpp, position = plane.page, None, None
    if described is not None:
        mpp, position = from_ome(described.findall("{*}Pixels")[0]), _position(described)
    captions = [name, str(page.tags.valueof("PageName", ""))]
    if len(page.description) <= _MAX_CAPTION:
        captions.append(page.description)
    is_named = any(_ASSOCIATED.search(_FILE_NAME.sub("", text.lower())) for text in captions)
    is_fluorescence = plane.is_channels and any(map(_is_fluorescent, channels))
    return TiffImage(
        stacks, mpp or from_tags(page), position, is_named or page.is_mask, is_fluorescence
    )


def _is_fluorescent(channel: Element) -> bool:
    """Wavelengths and `Fluor` say nothing: Bio-Formats fills them in for brightfield too."""
    is_named = _FLUOROPHORE.search(channel.get("Name", "").lower())
    return bool(is_named or channel.get("ContrastMethod") == "Fluorescence")


def _position(image: Element) -> tuple[float, float] | None:
    for tag, prefix in (("Plane", "Position"), ("StageLabel", "")):
        if (element := image.find(f".//{{*}}{tag}")) is not None:
            x, y = (
                microns(element.get(prefix + axis), element.get(f"{prefix}{axis}Unit", "µm"))
                for axis in "XY"
            )
            if x is not None and y is not None and math.isfinite(x + y):
                return x, y
    return None


def _joined_if_focal_planes(parts: list[TiffImage]) -> list[TiffImage]:
    """Pages of one size are focal planes if each shows what the one before it does."""
    if len(parts) < 2 or parts[0].plane.problem or len({len(p.stacks) for p in parts}) > 1:
        return parts
    parts[0].plane.check()
    if not all(_show_the_same(a.plane, b.plane) for a, b in pairwise(parts)):
        return parts
    levels = zip(*(part.stacks for part in parts), strict=True)
    return [replace(parts[0], stacks=[[p for stack in level for p in stack] for level in levels])]


def _split_if_not_levels(image: TiffImage) -> list[TiffImage]:
    """tifffile takes any page of half the size for a level, though it may be another scene."""
    for level in range(1, len(image.stacks)):
        finer = replace(image, stacks=image.stacks[:level])
        rest = _image(image.stacks[level:], "", None, [])
        if not rest.is_reduced and rest.mpp == image.mpp and not is_reduction(finer, rest):
            return [finer, *_split_if_not_levels(rest)]
    return [image]
