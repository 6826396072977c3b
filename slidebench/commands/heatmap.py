"""`heatmap` draws a result's attention over one slide."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from slidebench.cache.store import Cache
from slidebench.cluster.dispatch import check_device
from slidebench.errors import UserError
from slidebench.evaluation.plan import Plan
from slidebench.evaluation.stored import StoredResult
from slidebench.files import as_path, ensure_folder, folder_name
from slidebench.heatmaps.attention import attention_on, find_slide
from slidebench.heatmaps.background import SlideBackground, tile_microns
from slidebench.heatmaps.drawing import Picture, refuse_to_replace
from slidebench.heatmaps.tile_scores import Floats, TileScores, combine, scaled, top_tiles

MAX_OVERLAP = 0.9
MAX_TOP = 64


@dataclass(frozen=True)
class Heatmap:
    file: Path
    slide: str
    tiles: TileScores
    """Scaled to [0, 1]. For an ensemble, the mean of its members."""
    top: list[int]
    """Rows of `tiles`, the highest first. No two overlap."""
    members: dict[str, TileScores]
    """Empty unless the encoder weighs each of several inputs on its own."""
    correlation: Floats | None
    overlap: float
    notes: list[str]
    synthetic: bool


def heatmap(
    result: Path | str,
    slide: str,
    out: Path | str | None = None,
    *,
    overlap: float = 0.8,
    top: int = 8,
    target: str | None = None,
    device: str = "auto",
) -> Heatmap:
    """Draw the attention of a result's encoder over one of its slides.

    The picture shows a patient's tissue. Without `out` it goes into the result's folder.
    """
    if not 0 <= overlap <= MAX_OVERLAP:
        raise UserError(f"--overlap is a share from 0 to {MAX_OVERLAP}, not {overlap:g}.")
    if not 1 <= top <= MAX_TOP:
        raise UserError(f"--top must be from 1 to {MAX_TOP}, not {top}.")
    file = as_path(out, "`out`").absolute() if out else None
    if file and file.suffix.lower() != ".png":
        raise UserError(f"--out must name a .png file, not {out}.")
    stored = StoredResult.read(as_path(result, "`result`"))
    check_device(device)
    with Cache(Cache().root.absolute()) as cache, stored.where_it_ran():
        plan = stored.plan(cache)
        slide = find_slide(plan, slide)
        name = folder_name(f"{slide}+{target}" if target else slide)
        file = file or stored.folder / "heatmaps" / f"{name}.png"
        refuse_to_replace(file)
        ensure_folder(file.parent)
        steps = round(1 / (1 - overlap)) if _can_tile(plan, slide) else 1
        inputs, notes = attention_on(stored, plan, slide, steps, target, device)
        cut = f"with {1 - 1 / steps:.0%} overlap" if steps > 1 else "as the run had them"
        count = len(inputs[0].scores)
        notes.insert(0, f"{count:,} tiles, {cut}. Raw scores are min-max scaled in this slide.")
        picture = _picture(stored, plan, slide, inputs, top, notes)
    picture.write(file)
    return Heatmap(
        *(file, slide, picture.tiles, list(picture.top), dict(picture.members)),
        *(picture.correlation, 1 - 1 / steps, notes, picture.synthetic),
    )


def _can_tile(plan: Plan, slide: str) -> bool:
    known = plan.slides.get(slide)
    is_extracted = all(tile.model for tile in plan.encoders[0].inputs)
    return bool(is_extracted and known and known.file and not known.is_pretiled)


def _picture(
    stored: StoredResult,
    plan: Plan,
    slide: str,
    inputs: list[TileScores],
    top: int,
    notes: list[str],
) -> Picture:
    """Adds to `notes` what the picture cannot show."""
    background, scene, record = SlideBackground.of(plan, slide), None, stored.record
    inputs = [replace(own, scores=scaled(own.scores)) for own in inputs]
    if inputs[0].coords is not None:
        scene, inputs = background.scene(inputs, tile_microns(plan, slide))
    tiles, members, correlation = inputs[0], {}, None
    # An encoder that joins its inputs tile by tile gives all of them one attention.
    if not all(np.array_equal(own.scores, tiles.scores) for own in inputs):
        members = dict(zip((tile.name for tile in plan.encoders[0].inputs), inputs, strict=True))
        tiles, correlation = combine(list(members.values()))
    chosen = top_tiles(tiles, top)
    captions = [f"{rank}: {tiles.scores[row]:.2f}" for rank, row in enumerate(chosen, 1)]
    if scene is None:
        notes.append("Pre-tiled images have no positions, so they are only ranked.")
        files = background.pretiled(len(tiles.scores), chosen)
        crops = [
            (f"{c}\n{name}", pixels) for c, (name, pixels) in zip(captions, files, strict=True)
        ]
    elif scene.pixels is None:
        notes.append("The slide is not here, or its scale is unknown, so the map stands alone.")
        crops = []
    else:
        crops = list(zip(captions, background.crops(tiles, chosen), strict=True))
    title, note = f"{slide}: {record.encoder} on {record.task}", " ".join(notes)
    return Picture(title, note, record.synthetic, scene, tiles, members, correlation, chosen, crops)
