"""A cohort's contact sheet: each slide's thumbnail with its tiles, the doubtful slides first."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from slidebench.errors import SlideError
from slidebench.features.extracted import Extracted
from slidebench.progress import log
from slidebench.report.contact_sheet import Card, write_pages
from slidebench.runner.odd_slides import few_tiles, odd_resolutions


def leave_contact_sheet(
    folder: Path,
    title: str,
    source: Extracted,
    slides: Sequence[str],
    left_out: Mapping[str, str],
    synthetic: bool,
) -> None:
    """`left_out` gives the reason for each slide that the command could not use."""
    stored = {slide: _stored(source, slide) for slide in dict.fromkeys([*slides, *left_out])}
    tiled = {s: facts for s, facts in stored.items() if "geometry" in facts and s not in left_out}
    odd = [
        few_tiles({slide: facts["shape"][0] for slide, facts in tiled.items()}),
        odd_resolutions({slide: facts["geometry"]["level0_mpp"] for slide, facts in tiled.items()}),
    ]
    cards = []
    for slide, facts in stored.items():
        why = left_out.get(slide) or facts.get("reason")
        reasons = [f"left out: {why}"] if why else []
        reasons += facts.get("doubts", [])
        reasons += [phrases[slide] for phrases in odd if slide in phrases]
        if lost := facts.get("lost_tiles"):
            reasons.append(f"{_tiles(lost)} could not be read")
        has_picture = bool(facts) and not source.slides[slide].is_ready_cut
        if has_picture or reasons:
            picture = source.entry(slide) if has_picture else ""
            cards.append(Card(slide, _caption(facts), reasons, bool(why), picture))
    cards.sort(key=lambda card: (not card.is_left_out, not card.reasons))

    def draw(slide: str) -> bytes | None:
        # A run that changes nothing should not wait for the image libraries.
        from slidebench.features.export import thumbnail
        from slidebench.slides.preview import draw_small

        return thumbnail(source, slide, draw_small)

    path = folder / "contact-sheet.html"
    write_pages(path, title, str(source.tiling), cards, draw, synthetic)
    if doubtful := sum(bool(card.reasons) for card in cards):
        log.warning("%d slide(s) are doubtful or left out. See %s.", doubtful, path)
    elif cards:
        log.info("The slides and their tiles are shown in %s.", path)


def _stored(source: Extracted, slide: str) -> Mapping[str, Any]:
    # A slide that was left out may have no resolution, and so no name in the cache.
    with suppress(SlideError):
        if slide in source.slides:
            return source.stored(slide) or {}
    return {}


def _caption(facts: Mapping[str, Any]) -> str:
    if "geometry" not in facts:
        return ""
    geometry = facts["geometry"]
    mpp = geometry["level0_mpp"]
    width, height = (geometry[f"level0_{side}"] * mpp / 1000 for side in ("width", "height"))
    size = f"{width:.1f} \N{MULTIPLICATION SIGN} {height:.1f} mm"
    return f"{_tiles(facts['shape'][0])} · {size} · {mpp:.3g}\N{NO-BREAK SPACE}µm/px"


def _tiles(count: int) -> str:
    return "1 tile" if count == 1 else f"{count:,} tiles"
