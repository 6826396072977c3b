"""A canvas lays several scenes out as one slide, and reads across them with white between."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slidebench.errors import SlideError
from slidebench.slides.blocks import WHITE, Pixels, UnreadableRegion
from slidebench.slides.overview import Box, read_area
from slidebench.slides.slide import Level, Slide, nominal, resized

_GAP = 1024
# Stage positions are given up where the emptiness between scenes would coarsen the overview.
_MAX_STAGE_AREA_UM2, _MAX_STAGE_SHARE, _MAX_STAGE_SIDE_UM = 600e6, 3, 100_000
_COARSE_FACTORS = (16, 64)
_SAME_FACTOR = 1.1
_KEPT_OPEN = 4


@dataclass(frozen=True)
class Scene:
    levels: list[Level]
    position: tuple[float, float] | None = None
    """The position is on the scanner's stage, in microns."""
    scale: float = 1
    """This many of the scene's pixels make one of the canvas."""

    @property
    def size(self) -> tuple[int, int]:
        full = self.levels[0]
        return max(1, int(full.width / self.scale)), max(1, int(full.height / self.scale))


class Canvas(Slide):
    """A slide of one scene is that scene, and every read goes straight to it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._open: dict[int, Slide] = {}
        self._shrinks: dict[tuple[int, float], int] = {}

    @abstractmethod
    def open_scene(self, index: int) -> Slide: ...

    def arrange(self, scenes: list[Scene], mpp: float | None) -> None:
        """Lay the scenes out, and set `scenes` and `levels`."""
        self._parts = scenes
        self.scenes = _by_stage(scenes, mpp) or _side_by_side([scene.size for scene in scenes])
        self.levels = scenes[0].levels if len(scenes) == 1 else _levels(scenes, self.scenes)
        self.origin = (0, 0) if len(scenes) == 1 else None

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self.read_level(level, x, y, width, height, None)

    def read_level(
        self,
        level: int,
        x: int,
        y: int,
        width: int,
        height: int,
        shrink: int | None,
        px: int | None = None,
    ) -> Pixels:
        if len(self._parts) == 1:
            return self._scene(0).read_level(level, x, y, width, height, shrink, px)
        factor = self.levels[level].downsample
        whole = x, y, round(width * factor), round(height * factor)
        shape = math.ceil(height / (shrink or 1)), math.ceil(width / (shrink or 1)), 3
        pixels = np.full(shape, WHITE, np.uint8)
        across, down = pixels.shape[1] / whole[2], pixels.shape[0] / whole[3]
        for index, box in enumerate(self.scenes):
            if (part := _intersection(box, whole)) is None:
                continue
            left, top, columns, rows = part
            inside = left - box[0], top - box[1], columns, rows
            # A tile's side is rounded to the level's pixels, so it may pass the edge by one.
            if (left, top) == (x, y) and max(whole[2] - columns, whole[3] - rows) < factor:
                return self._read_scene(index, factor, inside, (width, height), shrink, px)
            x0, x1 = round((left - x) * across), round((left + columns - x) * across)
            y0, y1 = round((top - y) * down), round((top + rows - y) * down)
            if x1 > x0 and y1 > y0:
                size = max(1, round(columns / factor)), max(1, round(rows / factor))
                piece = self._read_scene(index, factor, inside, size, shrink, None)
                pixels[y0:y1, x0:x1] = resized(piece, (x1 - x0, y1 - y0))
        return pixels

    def _read_scene(
        self,
        index: int,
        factor: float,
        box: Box,
        size: tuple[int, int],
        shrink: int | None,
        px: int | None,
    ) -> Pixels:
        scene, scale = self._scene(index), self._parts[index].scale
        left, top, width, height = (round(value * scale) for value in box)
        level = scene.level_for(factor * scale)
        if abs(factor * scale / scene.levels[level].downsample - 1) * max(size) < 1:
            return scene.read_level(level, left, top, *size, shrink, px)
        try:
            area, _ = read_area(scene, (left, top, width, height), factor * scale, max_lost_share=0)
        except SlideError as error:
            if isinstance(error.__cause__, UnreadableRegion):
                raise error.__cause__ from None
            raise
        return resized(area, size)

    def shrink_for(self, level: int, most: float) -> int:
        if (level, most) not in self._shrinks:
            shrinks = (scene.shrink_for(own, most) for scene, own in self._scenes_storing(level))
            self._shrinks[level, most] = min(shrinks, default=1)
        return self._shrinks[level, most]

    def is_jpeg(self, level: int) -> bool:
        first = next(self._scenes_storing(level), None)
        return first is not None and first[0].is_jpeg(first[1])

    def _scenes_storing(self, level: int) -> Iterator[tuple[Slide, int]]:
        """Yield the scenes that store this level of the canvas, and their own number for it."""
        wanted = nominal(self.levels[level].downsample)
        for index, part in enumerate(self._parts):
            for own, stored in enumerate(part.levels):
                if nominal(stored.downsample / part.scale) == wanted:
                    yield self._scene(index), own

    def _scene(self, index: int) -> Slide:
        """Open a scene. Few stay open, since each keeps its recent blocks decoded."""
        self._open[index] = self._open.pop(index) if index in self._open else self.open_scene(index)
        if len(self._open) > _KEPT_OPEN:
            self._open.pop(next(iter(self._open))).close()
        return self._open[index]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
        super().close()


def _by_stage(scenes: list[Scene], mpp: float | None) -> list[Box] | None:
    """Place the scenes as on the stage, if all have positions, none overlap and they lie close."""
    positions = [scene.position for scene in scenes if scene.position]
    if not mpp or len(positions) < len(scenes):
        return None
    sizes = np.array([scene.size for scene in scenes])
    most = max(_MAX_STAGE_AREA_UM2 / mpp**2, _MAX_STAGE_SHARE * sizes.prod(axis=1).sum())
    # OME does not say whether a position is the corner or the centre, and writers differ.
    for anchor in (0, 0.5):
        corners = np.array(positions) / mpp - anchor * sizes
        corners = (corners - corners.min(axis=0)).round()
        ends = corners + sizes
        extent = ends.max(axis=0)
        overlaps = ((corners[:, None] < ends) & (corners < ends[:, None])).all(axis=2)
        is_compact = extent.max() * mpp <= _MAX_STAGE_SIDE_UM and extent.prod() <= most
        if is_compact and overlaps.sum() == len(scenes):
            return [tuple(box) for box in np.hstack([corners, sizes]).astype(int).tolist()]
    return None


def _side_by_side(sizes: Sequence[tuple[int, int]]) -> list[Box]:
    """Place the scenes in rows, so that many of them make no long ribbon."""
    rooms = [[(math.ceil(side / _GAP) + 1) * _GAP for side in size] for size in sizes]
    row_width = 1.5 * math.sqrt(sum(map(math.prod, rooms)))
    boxes, left, top, bottom = [], 0, 0, 0
    for (width, height), (across, down) in zip(sizes, rooms, strict=True):
        if left >= row_width:
            left, top = 0, bottom
        boxes.append((left, top, width, height))
        left, bottom = left + across, max(bottom, top + down)
    return boxes


def _levels(scenes: list[Scene], boxes: list[Box]) -> list[Level]:
    """Return the levels of any scene, and coarse ones so that white is never read at full size."""
    stored = {nominal(lv.downsample / scene.scale) for scene in scenes for lv in scene.levels}
    factors = [1.0]
    for factor in sorted(stored | set(map(float, _COARSE_FACTORS))):
        if factor > factors[-1] * _SAME_FACTOR:
            factors.append(factor)
    width = max(left + columns for left, _, columns, _ in boxes)
    height = max(top + rows for _, top, _, rows in boxes)
    return [Level(math.ceil(width / f), math.ceil(height / f), f) for f in factors]


def _intersection(one: Box, other: Box) -> Box | None:
    left, top = max(one[0], other[0]), max(one[1], other[1])
    width = min(one[0] + one[2], other[0] + other[2]) - left
    height = min(one[1] + one[3], other[1] + other[3]) - top
    return (left, top, width, height) if width > 0 and height > 0 else None
