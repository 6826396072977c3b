"""The picture that `heatmap` draws. Every map's axes are in the slide's level-0 pixels."""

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
from PIL import Image

from slidebench.errors import UserError
from slidebench.files import write_bytes
from slidebench.heatmaps.tile_scores import paint
from slidebench.report.figures.page import FAINT, INK, STYLE, FigurePage, draw_grid, wrapped

if TYPE_CHECKING:
    from slidebench.heatmaps.tile_scores import Floats, TileScores
    from slidebench.slides.blocks import Pixels
    from slidebench.slides.overview import Box

# @@ Marks on a map whose axes are in a slide's pixels, on a sheet that is laid out in inches.


_LABEL_INCHES = 0.15
_LABEL = {"boxstyle": "round,pad=0.15", "fc": INK, "lw": 0}
_LEADER = {"arrowstyle": "-", "color": INK, "lw": 0.5, "shrinkA": 0, "shrinkB": 1}
# Places for a label, ring by ring around its tile.
_AROUND = np.array(
    [
        (ring * math.cos(turn), ring * math.sin(turn))
        for ring in np.arange(1.5, 10)
        for turn in np.arange(-2, 4.2, 0.5)
    ]
)


def mark_tiles(axes: Axes, corners: NDArray[np.int64], side: int) -> None:
    """Numbered from 1. On a large slide the top tiles are specks, and often neighbours."""
    low, high = np.sort([axes.get_xlim(), axes.get_ylim()]).T
    room = _LABEL_INCHES * (high[0] - low[0]) / axes.get_position().width
    taken = corners + side / 2
    look: dict[str, Any] = {"color": "white", "size": 6, "ha": "center", "va": "center"}
    for rank, (x, y) in enumerate(corners.tolist(), 1):
        axes.add_patch(Rectangle((x, y), side, side, fill=False, ec=INK, lw=0.8))
        if side > 1.5 * room:
            axes.text(x + room / 2, y + room / 2, str(rank), bbox=_LABEL, **look)
            continue
        centre = taken[rank - 1]
        places = centre + _AROUND * room
        is_inside = ((places > low + room / 2) & (places < high - room / 2)).all(1)
        is_clear = np.abs(places[:, None] - taken).max(2).min(1) >= room
        place = places[np.argmax(is_inside & is_clear)]
        taken = np.vstack([taken, place])
        axes.annotate(
            str(rank), tuple(centre), tuple(place), bbox=_LABEL, arrowprops=_LEADER, **look
        )


def scale_bar(axes: Axes, mpp: float) -> None:
    across = float(np.ptp(axes.get_xlim()))
    most = across * mpp / 4
    power = 10 ** math.floor(math.log10(most))
    microns = max(each * power for each in (1, 2, 5) if each * power <= most)
    text = f"{microns / 1000:g} mm" if microns >= 1000 else f"{microns:g} µm"
    inches = axes.get_position()
    share, y = microns / mpp / across, -0.07 / inches.height
    line: dict[str, Any] = {"color": INK, "lw": 2, "solid_capstyle": "butt", "clip_on": False}
    axes.plot([0, share], [y, y], transform=axes.transAxes, **line)
    axes.text(share + 0.05 / inches.width, y, text, transform=axes.transAxes, va="center", size=7)


MAP_PX = 1200
_DPI = 250
_WIDTH, _TALLEST, _GAP = 9.0, 5.0, 0.12
_TILES_A_ROW = 8
_COLOURS, _OPACITY = "turbo", 0.5
_MADE_BY = {"Software": "slidebench heatmap"}


@dataclass(frozen=True)
class Scene:
    box: Box
    pixels: Pixels | None
    mpp: float | None


@dataclass(frozen=True)
class Picture:
    title: str
    note: str
    synthetic: bool
    scene: Scene | None
    """None for pre-tiled images."""
    tiles: TileScores
    members: Mapping[str, TileScores]
    correlation: Floats | None
    top: Sequence[int]
    crops: Sequence[tuple[str, Pixels]]

    def write(self, path: Path) -> None:
        content = io.BytesIO()
        with style.context(["default", STYLE]):
            sheet = FigurePage(self.title, self.note, self.synthetic)
            below = self._draw_crops(sheet, self._draw_maps(sheet, self.scene) if self.scene else 0)
            if self.scene and self.members:
                below = self._draw_members(sheet, self.scene, below)
            if self.correlation is not None:
                self._draw_correlation(sheet, self.correlation, below)
            box = sheet.finished()
            sheet.figure.savefig(content, dpi=_DPI, bbox_inches=box, metadata=_MADE_BY)
        write_bytes(path, content.getbuffer())

    def _draw_maps(self, sheet: FigurePage, scene: Scene) -> float:
        name = "Attention, mean of the members" if self.members else "Attention"
        panels, bottom = _panels(sheet, scene, ["Slide"] * (scene.pixels is not None) + [name], 0)
        _overlay(panels[-1], scene, self.tiles)
        if scene.mpp:
            scale_bar(panels[0], scene.mpp)
        assert self.tiles.coords is not None and self.tiles.tile_size
        mark_tiles(panels[-1], self.tiles.coords[list(self.top)], self.tiles.tile_size)
        place_of = panels[-1].get_position()
        bar = sheet.axes(0.11, max(0.9, min(2, place_of.height)), place_of.x1 + _GAP)
        colours = ScalarMappable(Normalize(0, 1), _COLOURS)
        sheet.figure.colorbar(colours, bar, label="Scaled attention", ticks=[0, 0.5, 1])
        return max(bottom, 1.2)

    def _draw_crops(self, sheet: FigurePage, top: float) -> float:
        step = (_WIDTH + _GAP) / _TILES_A_ROW
        for number, (caption, pixels) in enumerate(self.crops):
            row, column = divmod(number, _TILES_A_ROW)
            axes = sheet.axes(step - _GAP, step - _GAP, column * step, top + row * (step + 0.4))
            axes.imshow(pixels)
            axes.set_title(wrapped(caption, 20), size=6.5, pad=3)
            axes.set_axis_off()
        return top + math.ceil(len(self.crops) / _TILES_A_ROW) * (step + 0.4)

    def _draw_members(self, sheet: FigurePage, scene: Scene, top: float) -> float:
        panels, bottom = _panels(sheet, scene, list(self.members), top, at_least=3)
        for axes, tiles in zip(panels, self.members.values(), strict=True):
            _overlay(axes, scene, tiles)
        return bottom

    def _draw_correlation(self, sheet: FigurePage, correlation: Floats, top: float) -> None:
        names = [wrapped(name, 22) for name in self.members]
        axes = sheet.axes(0.42 * len(names), 0.3 * len(names), 1.3, top)
        texts = [["" if np.isnan(r) else f"{r:.2f}" for r in row] for row in correlation]
        draw_grid(axes, correlation, names, names, texts, 90, (-1, 1))
        axes.set_title("Pearson correlation of the members' attention")


def refuse_to_replace(path: Path) -> None:
    """A slide, too, can be a PNG."""
    if not path.exists():
        return
    try:
        with Image.open(path) as image:
            is_ours = _MADE_BY.items() <= image.info.items()
    except (OSError, Image.DecompressionBombError):
        is_ours = False
    if not is_ours:
        raise UserError(f"{path} exists and is not a heatmap. Move it, or choose another --out.")


def _panels(
    sheet: FigurePage, scene: Scene, titles: Sequence[str], top: float, at_least: int = 2
) -> tuple[list[Axes], float]:
    left, upper, across, down = scene.box
    columns = max(at_least, min(len(titles), 5 if down > across else 3))
    room = (_WIDTH + _GAP) / columns - _GAP
    width = min(room, _TALLEST * across / down)
    height, panels = width * down / across, []
    for number, title in enumerate(titles):
        row, column = divmod(number, columns)
        step = max(width, 1.6) + _GAP
        axes = sheet.axes(width, height, column * step, top + row * (height + 0.4))
        axes.set(xlim=(left, left + across), ylim=(upper + down, upper), xticks=[], yticks=[])
        axes.set_title(wrapped(title, int(14 * step)))
        axes.spines[:].set(visible=True, color=FAINT)
        if scene.pixels is not None:
            _show(axes, scene, scene.pixels)
        panels.append(axes)
    return panels, top + math.ceil(len(titles) / columns) * (height + 0.4)


def _overlay(axes: Axes, scene: Scene, tiles: TileScores) -> None:
    painted = paint(tiles, scene.box, MAP_PX)
    colours = ScalarMappable(Normalize(0, 1), _COLOURS).to_rgba(painted, bytes=True)
    _show(axes, scene, colours, alpha=1 if scene.pixels is None else _OPACITY)


def _show(axes: Axes, scene: Scene, image: Any, **look: Any) -> None:
    left, top, across, down = scene.box
    axes.imshow(image, extent=(left, left + across, top + down, top), aspect="auto", **look)
