"""This module reads Olympus VSI through slideio. The scan is in a folder beside the .vsi file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from slidebench.errors import SlideError
from slidebench.slides.blocks import WHITE, Pixels, UnreadableRegion
from slidebench.slides.formats.canvas import Canvas, Scene
from slidebench.slides.formats.depth import not_brightfield
from slidebench.slides.resolution import resolution_of
from slidebench.slides.slide import Level, Slide

_CONVERT = "convert it to OME-TIFF, with QuPath or with bioformats2raw and `raw2ometiff --rgb`"
_SAME_RESOLUTION = 1.02
_SCAN_STACK_TYPE = "0"
_COMPRESSIONS = {"Jpeg", "Jpeg2000"}
"""The library gives uncompressed colour as blank white, without an error."""


class VsiSlide(Canvas):
    """The slide is made of the file's colour scenes of the finest resolution."""

    reading = "vsi"

    def load(self) -> None:
        folder = self.path.with_name(f"_{self.path.stem}_")
        if not any(folder.glob("stack*/*.ets")):
            raise SlideError(
                "slide data missing",
                f"a .vsi file holds only previews, and there is no .ets file below {folder}. "
                f"Copy that folder too, or rename it as you did the file. If none came, {_CONVERT}",
            )
        try:
            import slideio
        except ImportError as error:
            raise SlideError(
                "no reader", f"for VSI, run `pip install slideio`, or {_CONVERT}"
            ) from error
        file = self.resources.enter_context(slideio.open_slide(str(self.path), "VSI"))
        scenes = [file.get_scene(index) for index in range(file.num_scenes)]
        # The library passes over a scene whose data it cannot find or read.
        if len(scenes) < (stated := max(1, _scans_listed(json.loads(file.raw_metadata)))):
            raise SlideError(
                "slide data missing",
                f"{folder} holds {len(scenes)} of its {stated} scanned regions. The rest is "
                "missing or damaged, or the file is only an overview",
            )
        if not (scenes := [scene for scene in scenes if _is_colour(scene)]):
            raise not_brightfield("none of its images is in 24-bit colour")
        if odd := {scene.compression.name for scene in scenes} - _COMPRESSIONS:
            raise SlideError(
                "no reader", f"slideio cannot read VSI that is {min(odd)}, so {_CONVERT}"
            )
        finest = min(scene.resolution[0] for scene in scenes)
        scenes = [scene for scene in scenes if scene.resolution[0] <= finest * _SAME_RESOLUTION]
        # The library gives them in the order of the folder's entries, which a copy may change.
        self._scenes = sorted(scenes, key=lambda scene: (scene.name, scene.size, scene.resolution))
        self.mpp = resolution_of(*(metres * 1e6 for metres in self._scenes[0].resolution))
        self.arrange([Scene(_levels_of(scene)) for scene in self._scenes], None)

    def open_scene(self, index: int) -> Slide:
        scene = _VsiScene(self.path, self._scenes[index])
        scene.load()
        return scene

    def close(self) -> None:
        self._scenes = []
        super().close()


class _VsiScene(Slide):
    """A scene is read in its middle focal plane."""

    def __init__(self, path: Path, scene: Any) -> None:
        super().__init__(path)
        self._scene = scene

    def load(self) -> None:
        self.levels = _levels_of(self._scene)

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        pixels, scale = np.full((height, width, 3), WHITE, np.uint8), 2**level
        left, top, stored = x // scale, y // scale, self.levels[level]
        across, down = min(width, stored.width - left), min(height, stored.height - top)
        if across > 0 and down > 0:
            area = tuple(scale * value for value in (left, top, across, down))
            middle = self._scene.num_z_slices // 2
            try:
                part = self._scene.read_block(area, (across, down), slices=(middle, middle + 1))
            except RuntimeError as error:
                raise UnreadableRegion(str(error)) from error
            pixels[:down, :across] = part
        return pixels


def _levels_of(scene: Any) -> list[Level]:
    width, height = scene.size
    return [
        Level(max(1, width >> level), max(1, height >> level), 2**level)
        for level in range(scene.num_zoom_levels)
    ]


def _is_colour(scene: Any) -> bool:
    return bool(scene.num_channels == 3 and scene.get_channel_data_type(0) == np.uint8)


def _scans_listed(metadata: Any) -> int:
    """Count the images that are scans with a data file, rather than overviews or focus maps."""
    count, has_file = 0, False
    for name, value in _tags_in(metadata):
        if name == "External file present":
            has_file = value == "1"
        elif name == "Stack type":  # It comes after the image's other tag.
            if has_file and value == _SCAN_STACK_TYPE:
                count += 1
            has_file = False
    return count


def _tags_in(node: Any) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict):
        if isinstance(node.get("value"), str | int):
            yield node.get("name", ""), str(node["value"])
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _tags_in(child)
