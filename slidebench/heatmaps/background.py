"""This module reads the pixels under a heatmap, and puts all tiles in their coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slidebench.cohort.matching import Names
from slidebench.errors import SlideError, UserError
from slidebench.evaluation.plan import Plan
from slidebench.extraction.headers import read_headers
from slidebench.features.imported import Imported
from slidebench.heatmaps.drawing import MAP_PX, MapArea
from slidebench.heatmaps.tile_scores import TileScores, box_around
from slidebench.slides.blocks import Pixels
from slidebench.slides.discover import discover
from slidebench.slides.formats import open_slide
from slidebench.slides.known import KnownSlide
from slidebench.slides.overview import Box, read_area
from slidebench.slides.tiles import Decoding, FolderTiles

_CROP_PX = 384


@dataclass(frozen=True)
class SlideBackground:
    slide: KnownSlide | None

    @classmethod
    def of(cls, plan: Plan, slide: str) -> "SlideBackground":
        """Find the slide's file, which a run on imported features has never looked for."""
        if slide in plan.slides or not plan.task.spec.slides:
            return cls(plan.slides.get(slide))
        root = plan.task.path(plan.task.spec.slides)
        listed = Names(plan.cohort.slide_ids)
        found = discover(root, lambda name: bool(listed.find(name)), plan.readers)
        files = {f.path.relative_to(root).as_posix(): f for f in found if not f.is_tile_folder}
        if len(names := Names(files).find(slide)) != 1:
            return cls(None)
        stated = {record.slide: record.mpp for record in plan.cohort.records}
        wanted = {slide: files[names.pop()]}
        known, _ = read_headers(wanted, stated, plan.cache.metadata, plan.task.spec.override_mpp)
        return cls(known.get(slide))

    @property
    def mpp(self) -> float | None:
        try:
            return self.slide.mpp if self.slide else None
        except SlideError:
            return None

    def scene(
        self, members: Sequence[TileScores], microns: Sequence[float | None]
    ) -> tuple[MapArea, list[TileScores]]:
        """Return the area to draw, and the members' tiles in its coordinates. `microns` gives a
        tile's side for each member whose positions are not level-0 pixels."""
        mpp, file = self.mpp, self.slide and self.slide.file
        if any(microns) and mpp is None:
            if not all(microns):
                raise UserError(
                    "Some inputs are placed in microns and some in pixels. To draw them together, "
                    "the task needs its `slides`, with a resolution."
                )
            mpp, file = 1.0, None
        members = [
            _resized(tiles, side / mpp) if side and mpp else tiles
            for tiles, side in zip(members, microns, strict=True)
        ]
        left, top, width, height = box = box_around(members)
        if not file:
            return MapArea(box, None, mpp), members
        with open_slide(file.files[0], file.reader) as slide:
            full, tile = slide.levels[0], max(tiles.tile_size or 0 for tiles in members)
            # Other tools let their last tiles hang over the edge.
            if max(left + width - full.width, top + height - full.height, -left, -top) > tile:
                raise UserError(
                    f"The tiles reach to ({left + width:,}, {top + height:,}), and {file.path} is "
                    f"{full.width:,} x {full.height:,} pixels. Their coordinates must be level-0 "
                    "pixels of that slide."
                )
            margin = max(width, height) // 20 + tile
            box = _clipped((left, top, width, height), margin, full.width, full.height)
            pixels, _ = read_area(slide, box, max(box[2:]) / MAP_PX, max_lost_share=1)
        return MapArea(box, pixels, mpp), members

    def crops(self, tiles: TileScores, chosen: Sequence[int]) -> list[Pixels]:
        assert self.slide and self.slide.file and tiles.coords is not None and tiles.tile_size
        side = tiles.tile_size
        with open_slide(self.slide.file.files[0], self.slide.file.reader) as slide:
            full = slide.levels[0]
            corners = tiles.coords[list(chosen)].tolist()
            boxes = [_clipped((x, y, side, side), 0, full.width, full.height) for x, y in corners]
            return [read_area(slide, box, side / _CROP_PX, max_lost_share=1)[0] for box in boxes]

    def pretiled(self, count: int, chosen: Sequence[int]) -> list[tuple[str, Pixels]]:
        """Return the file names and pixels of the `chosen` rows of a bag of `count` tiles."""
        if not (self.slide and self.slide.file):
            raise UserError("The slide's tiles are not on this machine, so they cannot be shown.")
        tiles = FolderTiles(self.slide.file.files)
        rows = list(range(tiles.count))
        if count < tiles.count:  # The bag lacks the damaged ones.
            rows = [row for row in rows if tiles.read(row, Decoding.REFERENCE) is not None]
        if len(rows) != count:
            raise UserError(f"Other tiles of {self.slide.file.path} can be read than in the run.")
        files = [tiles.files[rows[index]].name for index in chosen]
        read = [tiles.read(rows[index], Decoding.REFERENCE) for index in chosen]
        return [(name, crop) for name, crop in zip(files, read, strict=True) if crop is not None]


def tile_microns(plan: Plan, slide: str) -> list[float | None]:
    sources = plan.sources_of(plan.encoders[0])
    return [s.tile_microns(slide) if isinstance(s, Imported) else None for s in sources]


def _resized(tiles: TileScores, side: float) -> TileScores:
    assert tiles.coords is not None and tiles.tile_size
    coords = np.rint(tiles.coords * (side / tiles.tile_size)).astype(np.int64)
    return replace(tiles, coords=coords, tile_size=max(1, round(side)))


def _clipped(box: Box, margin: int, width: int, height: int) -> Box:
    left, top = min(max(0, box[0] - margin), width - 1), min(max(0, box[1] - margin), height - 1)
    right, bottom = min(width, box[0] + box[2] + margin), min(height, box[1] + box[3] + margin)
    return left, top, max(1, right - left), max(1, bottom - top)
