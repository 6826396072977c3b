"""A heatmap is drawn here, by `Picture.write`.

The page is laid out in inches, and every map's axes are in the slide's level-0 pixels.
"""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from slidebench.errors import UserError
from slidebench.files import write_bytes
from slidebench.heatmaps.tile_scores import Floats, TileScores, paint
from slidebench.report.figures.page import FAINT, INK, STYLE, FigurePage, draw_grid, wrapped
from slidebench.results.folders import HEATMAP_METADATA, is_heatmap

if TYPE_CHECKING:  # These would import the slide readers.
    from slidebench.slides.blocks import Pixels
    from slidebench.slides.overview import Box


_LABEL_INCHES = 0.15
_LABEL = {"boxstyle": "round,pad=0.15", "fc": INK, "lw": 0}
_LEADER = {"arrowstyle": "-", "color": INK, "lw": 0.5, "shrinkA": 0, "shrinkB": 1}
# A label tries these places, ring by ring around its tile.
_LABEL_PLACES = np.array(
    [
        (ring * math.cos(turn), ring * math.sin(turn))
        for ring in np.arange(1.5, 10)
        for turn in np.arange(-2, 4.2, 0.5)
    ]
)

MAP_PX = 1200
_DPI = 250
_WIDTH, _MAX_HEIGHT, _GAP = 9.0, 5.0, 0.12
_TILES_A_ROW = 8
_COLOURS, _OPACITY = "turbo", 0.5


@dataclass(frozen=True)
class MapArea:
    """The maps show this box of the slide, over its pixels if the slide is at hand."""

    box: Box
    pixels: Pixels | None
    mpp: float | None


@dataclass(frozen=True)
class Picture:
    title: str
    note: str
    synthetic: bool
    scene: MapArea | None
    """Pre-tiled images have no positions, and so no map."""
    tiles: TileScores
    members: Mapping[str, TileScores]
    correlation: Floats | None
    top: Sequence[int]
    crops: Sequence[tuple[str, Pixels]]

    def write(self, path: Path) -> None:
        """Draw the maps, the top tiles and an ensemble's members, and save them as a PNG."""
        content = io.BytesIO()
        with style.context(["default", STYLE]):
            page = FigurePage(self.title, self.note, self.synthetic)
            below = self._draw_maps(page, self.scene) if self.scene else 0
            below = self._draw_crops(page, below)
            if self.scene and self.members:
                below = self._draw_members(page, self.scene, below)
            if self.correlation is not None:
                self._draw_correlation(page, self.correlation, below)
            box = page.finished()
            page.figure.savefig(content, dpi=_DPI, bbox_inches=box, metadata=HEATMAP_METADATA)
        write_bytes(path, content.getbuffer())

    def _draw_maps(self, page: FigurePage, scene: MapArea) -> float:
        name = "Attention, mean of the members" if self.members else "Attention"
        titles = [name] if scene.pixels is None else ["Slide", name]
        panels, bottom = _panels(page, scene, titles, 0)
        _overlay(panels[-1], scene, self.tiles)
        if scene.mpp:
            _draw_scale_bar(panels[0], scene.mpp)
        assert self.tiles.coords is not None and self.tiles.tile_size
        _mark_top_tiles(panels[-1], self.tiles.coords[list(self.top)], self.tiles.tile_size)
        position = panels[-1].get_position()
        bar = page.axes(0.11, max(0.9, min(2, position.height)), position.x1 + _GAP)
        colours = ScalarMappable(Normalize(0, 1), _COLOURS)
        page.figure.colorbar(colours, bar, label="Scaled attention", ticks=[0, 0.5, 1])
        return max(bottom, 1.2)

    def _draw_crops(self, page: FigurePage, top: float) -> float:
        step = (_WIDTH + _GAP) / _TILES_A_ROW
        for number, (caption, pixels) in enumerate(self.crops):
            row, column = divmod(number, _TILES_A_ROW)
            axes = page.axes(step - _GAP, step - _GAP, column * step, top + row * (step + 0.4))
            axes.imshow(pixels)
            axes.set_title(wrapped(caption, 20), size=6.5, pad=3)
            axes.set_axis_off()
        return top + math.ceil(len(self.crops) / _TILES_A_ROW) * (step + 0.4)

    def _draw_members(self, page: FigurePage, scene: MapArea, top: float) -> float:
        panels, bottom = _panels(page, scene, list(self.members), top, at_least=3)
        for axes, tiles in zip(panels, self.members.values(), strict=True):
            _overlay(axes, scene, tiles)
        return bottom

    def _draw_correlation(self, page: FigurePage, correlation: Floats, top: float) -> None:
        names = [wrapped(name, 22) for name in self.members]
        axes = page.axes(0.42 * len(names), 0.3 * len(names), 1.3, top)
        texts = [["" if np.isnan(r) else f"{r:.2f}" for r in row] for row in correlation]
        draw_grid(axes, correlation, names, names, texts, 90, (-1, 1))
        axes.set_title("Pearson correlation of the members' attention")


def refuse_to_replace(path: Path) -> None:
    """Refuse to overwrite any file but an earlier heatmap, since a slide can be a PNG too."""
    if path.exists() and not is_heatmap(path):
        raise UserError(f"{path} exists and is not a heatmap. Move it, or choose another --out.")


def _mark_top_tiles(axes: Axes, corners: NDArray[np.int64], side: int) -> None:
    """Number the top tiles from 1. On a large slide they are specks, and often neighbours."""
    low, high = np.sort([axes.get_xlim(), axes.get_ylim()]).T
    room = _LABEL_INCHES * (high[0] - low[0]) / axes.get_position().width
    taken = corners + side / 2
    options: dict[str, Any] = {"color": "white", "size": 6, "ha": "center", "va": "center"}
    for rank, (x, y) in enumerate(corners.tolist(), 1):
        axes.add_patch(Rectangle((x, y), side, side, fill=False, ec=INK, lw=0.8))
        if side > 1.5 * room:
            axes.text(x + room / 2, y + room / 2, str(rank), bbox=_LABEL, **options)
            continue
        centre = taken[rank - 1]
        places = centre + _LABEL_PLACES * room
        is_inside = ((places > low + room / 2) & (places < high - room / 2)).all(1)
        is_clear = np.abs(places[:, None] - taken).max(2).min(1) >= room
        place = places[np.argmax(is_inside & is_clear)]
        taken = np.vstack([taken, place])
        axes.annotate(
            str(rank), tuple(centre), tuple(place), bbox=_LABEL, arrowprops=_LEADER, **options
        )


def _draw_scale_bar(axes: Axes, mpp: float) -> None:
    across = float(np.ptp(axes.get_xlim()))
    most = across * mpp / 4
    power = 10 ** math.floor(math.log10(most))
    microns = max(digit * power for digit in (1, 2, 5) if digit * power <= most)
    text = f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"
    inches = axes.get_position()
    share, y = microns / mpp / across, -0.07 / inches.height
    line: dict[str, Any] = {"color": INK, "lw": 2, "solid_capstyle": "butt", "clip_on": False}
    axes.plot([0, share], [y, y], transform=axes.transAxes, **line)
    axes.text(share + 0.05 / inches.width, y, text, transform=axes.transAxes, va="center", size=7)


def _panels(
    page: FigurePage, scene: MapArea, titles: Sequence[str], top: float, at_least: int = 2
) -> tuple[list[Axes], float]:
    left, upper, across, down = scene.box
    columns = max(at_least, min(len(titles), 5 if down > across else 3))
    room = (_WIDTH + _GAP) / columns - _GAP
    width = min(room, _MAX_HEIGHT * across / down)
    height, panels = width * down / across, []
    for number, title in enumerate(titles):
        row, column = divmod(number, columns)
        step = max(width, 1.6) + _GAP
        axes = page.axes(width, height, column * step, top + row * (height + 0.4))
        axes.set(xlim=(left, left + across), ylim=(upper + down, upper), xticks=[], yticks=[])
        axes.set_title(wrapped(title, int(14 * step)))
        axes.spines[:].set(visible=True, color=FAINT)
        if scene.pixels is not None:
            _show(axes, scene, scene.pixels)
        panels.append(axes)
    return panels, top + math.ceil(len(titles) / columns) * (height + 0.4)


def _overlay(axes: Axes, scene: MapArea, tiles: TileScores) -> None:
    painted = paint(tiles, scene.box, MAP_PX)
    colours = ScalarMappable(Normalize(0, 1), _COLOURS).to_rgba(painted, bytes=True)
    _show(axes, scene, colours, alpha=1 if scene.pixels is None else _OPACITY)


def _show(axes: Axes, scene: MapArea, image: Any, **options: Any) -> None:
    left, top, across, down = scene.box
    axes.imshow(image, extent=(left, left + across, top + down, top), aspect="auto", **options)
