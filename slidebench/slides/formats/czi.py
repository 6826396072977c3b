"""This module reads Zeiss CZI files through pylibCZIrw.

A file holds scenes, which are the scanned regions at their places on the glass. A scene is stored
as subblocks: the camera's overlapping frames, and the pieces of each layer of its own pyramid.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError
from slidebench.grouping import grouped
from slidebench.slides.blocks import WHITE, Pixels, UnreadableRegion
from slidebench.slides.formats.depth import (
    not_brightfield,
    refuse_fluorescence,
    sample_of,
    significant_bits,
    to_eight_bits,
)
from slidebench.slides.resolution import resolution_of
from slidebench.slides.slide import MAX_STRIP_PIXELS, Level, Slide, resized

Edges = tuple[int, int, int, int]
"""Edges are left, top, right and bottom in the file's level-0 pixels, and may be negative."""

_BYTES_A_PIXEL = {"Bgr24": 3, "Bgr48": 6}
_KEPT_BYTES = 256 << 20
"""This holds enough decoded subblocks for two rows of a stripe of tiles."""
_MIN_KEPT, _MAX_KEPT = 4, 48
_CHUNK = 2048
_SMALL_SCENE = 4096
_FRAMES_SAMPLED = 5
_COLOURS_A_FRAME = 20_000


@dataclass(frozen=True)
class _Subblock:
    box: Edges
    zoom: float
    pixels: int
    pixel_type: str
    is_compressed: bool
    plane: dict[str, int]
    scene: int | None


class _Scene:
    """A scene is read in one plane: the middle of a Z-stack, and the first of other dimensions."""

    def __init__(self, subblocks: list[_Subblock], pyramid_step: int) -> None:
        self.index, self.plane = subblocks[0].scene, {}
        for dimension in subblocks[0].plane:
            places = sorted({block.plane.get(dimension, 0) for block in subblocks})
            self.plane[dimension] = place = places[len(places) // 2 if dimension == "Z" else 0]
            subblocks = [block for block in subblocks if block.plane.get(dimension, 0) == place]
        # Sizes are whole pixels, so a subblock at an edge is a little off its layer's scale.
        layers = grouped(subblocks, lambda block: _nearest_power(1 / block.zoom, pyramid_step))
        self.boxes = {layer: np.array([b.box for b in found]) for layer, found in layers.items()}
        self.zooms = {layer: np.array([b.zoom for b in found]) for layer, found in layers.items()}
        self.scanned = self.boxes[min(layers)]
        self.box = _around(self.scanned)
        self.is_compressed = any(block.is_compressed for block in subblocks)

    def layer_for(self, downsample: int) -> int:
        return max((layer for layer in self.boxes if layer <= downsample), default=min(self.boxes))

    def serves(self, downsample: int) -> bool:
        """A small scene has fewer layers than its neighbours, and is shrunk as it is read."""
        layer, (left, top, right, bottom) = self.layer_for(downsample), self.box
        return layer >= downsample or max(right - left, bottom - top) <= layer * _SMALL_SCENE


class CziSlide(Slide):
    """Positions count from the corner of the box around all scenes."""

    reading = "czi"

    def load(self) -> None:
        directory = self._open(kept=0)
        subblocks = _in_colour(_subblocks_of(directory))
        metadata = ElementTree.fromstring(directory.raw_metadata)
        self.mpp = resolution_of(*(_microns(metadata, axis) for axis in "XY"))
        self._pixel_type = subblocks[0].pixel_type
        if (largest := max(block.pixels for block in subblocks)) > MAX_STRIP_PIXELS:
            raise SlideError("image too large", "save it in tiles, or as a pyramidal OME-TIFF")
        kept = _KEPT_BYTES // (largest * _BYTES_A_PIXEL[self._pixel_type])
        self._reader = self._open(min(max(kept, _MIN_KEPT), _MAX_KEPT))
        self._chunk = lru_cache(_KEPT_BYTES // (3 * _CHUNK**2))(self._read_chunk)
        self.resources.callback(self._chunk.cache_clear)

        step = _pyramid_step(subblocks)
        by_scene = grouped(subblocks, lambda block: block.scene or 0)
        self._scenes = [_Scene(by_scene[index], step) for index in sorted(by_scene)]
        left, top, right, bottom = _around(np.array([scene.box for scene in self._scenes]))
        self._corner = left, top
        self.origin = (0, 0) if len(self._scenes) == 1 else None
        self.levels = [
            Level(max(1, (right - left) // layer), max(1, (bottom - top) // layer), layer)
            for layer in sorted({1}.union(*(scene.boxes for scene in self._scenes)))
            if all(scene.serves(layer) for scene in self._scenes)
        ]
        self._bits = self._bits_used(metadata)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        """Only what a scene has scanned is taken from it. Its pyramid has filler around that,
        which may be black, and may lie over another scene's tissue."""
        scale = round(self.levels[level].downsample)
        left, top = x + self._corner[0], y + self._corner[1]
        wanted = left, top, left + width * scale, top + height * scale
        pixels = np.full((height, width, 3), WHITE, np.uint8)
        for scene in self._scenes:
            frames = scene.scanned[_touching(scene.scanned, wanted)] - (left, top, left, top)
            frames = np.floor(frames / scale + 0.5).astype(int).clip(0, (width, height) * 2)
            if not len(frames):
                continue
            x0, y0, x1, y1 = _around(frames)
            if x0 == x1 or y0 == y1:
                continue
            box = left + x0 * scale, top + y0 * scale, left + x1 * scale, top + y1 * scale
            part = self._read_scene(scene, scene.layer_for(scale), box)
            part = resized(part, (x1 - x0, y1 - y0))
            for a, b, c, d in frames.tolist():
                pixels[b:d, a:c] = part[b - y0 : d - y0, a - x0 : c - x0]
        return pixels

    def _open(self, kept: int) -> Any:
        """`kept` is how many decoded subblocks the library holds on to."""
        try:
            from pylibCZIrw import czi
        except ImportError as error:
            raise SlideError(
                "no reader",
                "CZI needs pylibCZIrw, which comes ready-made for Python 3.11 to 3.13. "
                "Use one of those, or build it with `pip install pylibCZIrw`",
            ) from error
        try:
            reader = czi.CziReader(
                str(self.path.absolute()),
                czi.ReaderFileInputTypes.Standard,  # The other type fetches URLs.
                czi.CacheOptions(max_sub_block_count=kept),
                czi.ReaderOptions(enable_mask_awareness=True),
            )
        except RuntimeError as error:
            raise SlideError(
                "unreadable file", f"it is cut short, damaged or no CZI file ({error})"
            ) from error
        self.resources.callback(reader.close)
        return reader

    def _read_scene(self, scene: _Scene, layer: int, box: Edges) -> Pixels:
        if scene.is_compressed:
            return self._as_rgb(self._decode(scene, layer, box))
        # The library keeps no subblock that is uncompressed, and would read it whole for each tile.
        left, top = (box[0] - scene.box[0]) // layer, (box[1] - scene.box[1]) // layer
        width, height = (max(1, (box[i + 2] - box[i]) // layer) for i in (0, 1))
        pixels = np.empty((height, width, 3), np.uint8)
        for row, down, down_in_chunk in _spans(top, height):
            for column, across, across_in_chunk in _spans(left, width):
                chunk = self._chunk(scene, layer, column, row)
                pixels[down, across] = chunk[down_in_chunk, across_in_chunk]
        return pixels

    def _read_chunk(self, scene: _Scene, layer: int, column: int, row: int) -> Pixels:
        side = _CHUNK * layer
        left, top = scene.box[0] + column * side, scene.box[1] + row * side
        return self._as_rgb(self._decode(scene, layer, (left, top, left + side, top + side)))

    def _decode(self, scene: _Scene, layer: int, box: Edges) -> NDArray[Any]:
        """Return BGR at the file's own depth, and at 1 / `layer` of the box's size."""
        left, top, right, bottom = box
        width, height = max(right - left, 2 * layer), max(bottom - top, 2 * layer)
        # The library leaves out any subblock that is even slightly coarser than the zoom.
        zoom = scene.zooms[layer][_touching(scene.boxes[layer], box)].min(initial=1 / layer)
        try:
            stored = self._reader.read(
                (left, top, width, height),
                scene.plane,
                scene.index,
                zoom,
                self._pixel_type,
                background_pixel=(1, 1, 1),
            )
        except (RuntimeError, ValueError) as error:
            self.file.check_readable()
            raise UnreadableRegion(str(error)) from error
        # A pixel that the zoom has cost is repeated, since interpolating would blur them all.
        stored = resized(stored, (width // layer, height // layer), cv2.INTER_NEAREST_EXACT)
        return stored[: max(1, (bottom - top) // layer), : max(1, (right - left) // layer)]

    def _as_rgb(self, stored: NDArray[Any]) -> Pixels:
        return to_eight_bits(cv2.cvtColor(stored, cv2.COLOR_BGR2RGB), self._bits)

    def _sample(self) -> Iterator[NDArray[Any]]:
        """Yield a few frames from all over the slide."""
        frames = [(scene, box) for scene in self._scenes for box in scene.scanned.tolist()]
        for scene, (left, top, right, bottom) in frames[:: 1 + len(frames) // _FRAMES_SAMPLED]:
            box = left, top, min(right, left + _CHUNK), min(bottom, top + _CHUNK)
            try:
                yield self._decode(scene, scene.layer_for(1), box)
            except UnreadableRegion:
                continue

    def _bits_used(self, metadata: ElementTree.Element) -> int:
        """Return the bit depth, and refuse fluorescence, which a colour camera may record too."""
        image = "Metadata/Information/Image"
        channel = f"{image}/Dimensions/Channels/Channel[{self._scenes[0].plane.get('C', 0) + 1}]"
        says_fluorescence = metadata.findtext(f"{channel}/ContrastMethod") == "Fluorescence"
        if self._pixel_type == "Bgr24" and not says_fluorescence:
            return 8
        colours = [sample_of(frame, _COLOURS_A_FRAME) for frame in self._sample()]
        sample = np.concatenate(colours) if colours else np.zeros((1, 3), np.uint16)
        refuse_fluorescence(sample)
        stated = int(metadata.findtext(f"{image}/ComponentBitCount") or 16)
        return stated if 8 <= stated < 16 else significant_bits(sample)


def _subblocks_of(reader: Any) -> list[_Subblock]:
    found = []

    def take(_index: int, info: Any) -> bool:
        box, size, plane = info.logicalRect, info.physicalSize, info.coordinate.to_dict()
        scene = plane.pop("S", None)
        if min(box.w, box.h, size.w, size.h) > 0:
            found.append(
                _Subblock(
                    box=(box.x, box.y, box.x + box.w, box.y + box.h),
                    zoom=min(1, info.get_zoom()),
                    pixels=size.w * size.h,
                    pixel_type=info.pixelType.name,
                    is_compressed=info.compressionModeRaw != 0,
                    plane=plane,
                    scene=scene,
                )
            )
        return True

    reader.enumerate_subblocks(take)
    return found


def _in_colour(subblocks: list[_Subblock]) -> list[_Subblock]:
    """Return the subblocks of the first channel that is in colour."""
    if not subblocks:
        raise SlideError("unreadable file", "it holds no image")
    channels = grouped(subblocks, lambda block: block.plane.get("C", 0))
    for channel in sorted(channels):
        if channels[channel][0].pixel_type in _BYTES_A_PIXEL:
            return channels[channel]
    raise not_brightfield(
        f"it has {len(channels)} channel(s) of {subblocks[0].pixel_type}, as a fluorescence or "
        "monochrome image does, and none of 24-bit or 48-bit colour"
    )


def _pyramid_step(subblocks: list[_Subblock]) -> int:
    """Each layer is two or three times smaller than the last."""
    smaller = [block for block in subblocks if block.zoom < 1]
    if not smaller:
        return 2
    downsample = 1 / max(smaller, key=lambda block: block.pixels).zoom
    return min((2, 3), key=lambda step: abs(_nearest_power(downsample, step) - downsample))


def _nearest_power(value: float, base: int) -> int:
    return int(base ** round(math.log(value, base)))


def _microns(metadata: ElementTree.Element, axis: str) -> float | None:
    metres = metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value")
    return round(float(metres) * 1e6, 9) if metres else None


def _around(boxes: NDArray[Any]) -> Edges:
    (left, top), (right, bottom) = boxes[:, :2].min(0).tolist(), boxes[:, 2:].max(0).tolist()
    return left, top, right, bottom


def _touching(boxes: NDArray[Any], box: Edges) -> NDArray[np.bool_]:
    left, top, right, bottom = boxes.T
    return np.asarray((left < box[2]) & (top < box[3]) & (right > box[0]) & (bottom > box[1]))


def _spans(start: int, length: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield each chunk along a run of pixels, with its part's place in the run and in the chunk."""
    for index in range(start // _CHUNK, math.ceil((start + length) / _CHUNK)):
        edge = index * _CHUNK
        first, last = max(start, edge), min(start + length, edge + _CHUNK)
        yield index, slice(first - start, last - start), slice(first - edge, last - edge)
