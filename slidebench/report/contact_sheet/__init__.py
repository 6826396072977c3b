"""This module writes a cohort's contact sheet: HTML pages that need no network, and show each
slide's thumbnail with its tiles. Doubtful slides come first.

A group, such as the biopsies among resections or the scans of a second scanner, is ordinary, so a
slide stands out only if few are like it.
"""

import re
from base64 import b64encode
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from math import ceil
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

from slidebench.cache.keys import key_of
from slidebench.errors import SlideError
from slidebench.features.extracted import Extracted
from slidebench.files import write_bytes
from slidebench.grouping import grouped
from slidebench.parallel import core_count, thread_pool
from slidebench.terminal import log, progress
from slidebench.version import VERSION

_SMALLEST_COHORT = 5
_FEW_TILES = 1 / 10
_HARDLY_ANY_TILES = 1 / 200
_SIMILAR_TILES = 3
_SMALLEST_GROUP = 0.05
_SMALLEST_COHORT_FOR_RESOLUTION = 10
_SIMILAR_RESOLUTION = 1.25
_RARE_RESOLUTION = 0.01
PAGE_SIZE = 200
_START = b"<!doctype html><!-- slidebench contact sheet "
_PICTURE = re.compile(rb'data-picture="([\w-]+)" src="data:image/jpeg;base64,([^"]+)"')


class _Card(NamedTuple):
    slide: str
    caption: str
    reasons: Sequence[str]
    is_left_out: bool
    picture: str
    """This names what the picture shows, so that an earlier one can serve. It may be empty."""


def leave_contact_sheet(
    folder: Path,
    title: str,
    source: Extracted,
    slides: Sequence[str],
    left_out: Mapping[str, str],
    synthetic: bool,
) -> None:
    """Writes the sheet. `left_out` has the reason for each slide that could not be used."""
    stored = {slide: _stored(source, slide) for slide in dict.fromkeys([*slides, *left_out])}
    tiled = [slide for slide in stored if "geometry" in stored[slide] and slide not in left_out]
    odd = [
        few_tiles({slide: stored[slide]["shape"][0] for slide in tiled}),
        odd_resolutions({slide: stored[slide]["geometry"]["level0_mpp"] for slide in tiled}),
    ]
    cards = []
    for slide, metadata in stored.items():
        why = left_out.get(slide) or metadata.get("reason")
        reasons = [f"left out: {why}"] if why else []
        reasons += metadata.get("doubts", [])
        reasons += [phrases[slide] for phrases in odd if slide in phrases]
        if lost := metadata.get("lost_tiles"):
            reasons.append(f"{_tiles(lost)} could not be read")
        has_picture = bool(metadata) and not source.slides[slide].is_pretiled
        if has_picture or reasons:
            picture = source.entry(slide) if has_picture else ""
            cards.append(_Card(slide, _caption(metadata), reasons, bool(why), picture))
    cards.sort(key=lambda card: (not card.is_left_out, not card.reasons))

    def draw(slide: str) -> bytes | None:
        # A run that changes nothing should not wait for the image libraries.
        from slidebench.features.export import thumbnail
        from slidebench.slides.preview import draw_small

        return thumbnail(source, slide, draw_small)

    path = folder / "contact-sheet.html"
    _write_pages(path, title, str(source.tiling), cards, draw, synthetic)
    if doubtful := sum(bool(card.reasons) for card in cards):
        log.warning("%d slide(s) are doubtful or left out. See %s.", doubtful, path)
    elif cards:
        log.info("The slides and their tiles are shown in %s.", path)


def few_tiles(tiles: Mapping[str, int]) -> dict[str, str]:
    """Returns a phrase for each slide that has far fewer tiles than the others."""
    if len(counts := sorted(tiles.values())) < _SMALLEST_COHORT:
        return {}
    usual, most_alike = median_low(counts), max(2, _SMALLEST_GROUP * len(counts))

    def is_odd(count: int) -> bool:
        is_rare = bisect_right(counts, count * _SIMILAR_TILES) <= most_alike
        return count < usual * (_FEW_TILES if is_rare else _HARDLY_ANY_TILES)

    phrase = f"far fewer tiles than the cohort's median of {usual:,}"
    return {slide: phrase for slide, count in tiles.items() if is_odd(count)}


def odd_resolutions(mpp: Mapping[str, float]) -> dict[str, str]:
    """Returns a phrase for each slide whose resolution is so rare that it may be wrong."""
    if len(values := sorted(mpp.values())) < _SMALLEST_COHORT_FOR_RESOLUTION:
        return {}

    def is_odd(value: float) -> bool:
        low, high = value / _SIMILAR_RESOLUTION, value * _SIMILAR_RESOLUTION
        alike = bisect_right(values, high) - bisect_left(values, low)
        return alike <= max(1, _RARE_RESOLUTION * len(values))

    phrase = f"an odd resolution: the cohort's median is {median_low(values):.3g} µm a pixel"
    return {slide: phrase for slide, value in mpp.items() if is_odd(value)}


def _stored(source: Extracted, slide: str) -> Mapping[str, Any]:
    # A slide that was left out may have no resolution, and so no name in the cache.
    with suppress(SlideError):
        if slide in source.slides:
            return source.stored(slide) or {}
    return {}


def _caption(metadata: Mapping[str, Any]) -> str:
    if "geometry" not in metadata:
        return ""
    geometry = metadata["geometry"]
    mpp = geometry["level0_mpp"]
    width, height = (geometry[f"level0_{side}"] * mpp / 1000 for side in ("width", "height"))
    size = f"{width:.1f} \N{MULTIPLICATION SIGN} {height:.1f} mm"
    return f"{_tiles(metadata['shape'][0])} · {size} · {mpp:.3g}\N{NO-BREAK SPACE}µm/px"


def _tiles(count: int) -> str:
    return "1 tile" if count == 1 else f"{count:,} tiles"


def _write_pages(
    path: Path,
    title: str,
    tiling: str,
    cards: Sequence[_Card],
    draw: Callable[[str], bytes | None],
    synthetic: bool,
) -> None:
    """Writes only the pages that have changed. `draw` gives a slide's picture as a JPEG."""
    shown = [card for card in cards if card.picture]
    count = max(ceil(len(shown) / PAGE_SIZE), 1) if cards else 0
    paths = [path, *(_page_path(path, number) for number in range(2, count + 1))][:count]
    names = [page.name for page in paths]
    common = {"title": title, "tiling": tiling, "synthetic": synthetic, "pages": names}
    unseen = grouped((c for c in cards if not c.picture), lambda card: "; ".join(card.reasons))
    first = {
        "total": len(cards),
        "doubtful": sum(bool(card.reasons) for card in cards),
        "unseen": [(why, [card.slide for card in alike]) for why, alike in unseen.items()],
    }
    outdated = {}
    for index, page in enumerate(paths):
        on_page = shown[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
        content = common | {"number": index + 1, "cards": on_page} | ({} if index else first)
        if not _starts_with(page, _first_line(content)):
            outdated[index + 1] = content
    if outdated:
        _write(path, outdated, draw)
    _remove_pages_after(path, count)


def _write(
    path: Path, pages: Mapping[int, Mapping[str, Any]], draw: Callable[[str], bytes | None]
) -> None:
    from jinja2 import Template

    template = Template(_template(), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pictures_on = lru_cache(3)(lambda number: _pictures_in(_page_path(path, number)))
    total = sum(len(content["cards"]) for content in pages.values())
    with thread_pool(core_count()) as pool, progress("Contact sheet", total) as advance:
        for number, content in pages.items():
            # A slide that comes or goes moves the others, but seldom past the next page.
            pictures = pictures_on(number - 1) | pictures_on(number) | pictures_on(number + 1)
            new = [card for card in content["cards"] if card.picture not in pictures]
            for card, jpeg in zip(new, pool.map(draw, [c.slide for c in new]), strict=True):
                pictures[card.picture] = b64encode(jpeg or b"").decode()
            text = template.render(content, pictures=pictures).encode(errors="replace")
            write_bytes(_page_path(path, number), _first_line(content) + text)
            advance(len(content["cards"]))


@cache
def _template() -> str:
    return (files(__name__) / "page.html").read_text("utf-8")


def _first_line(content: Mapping[str, Any]) -> bytes:
    return _START + f"{key_of(VERSION, _template(), content)} -->\n".encode()


def _page_path(path: Path, number: int) -> Path:
    return path if number == 1 else path.with_stem(f"{path.stem}-{number}")


def _starts_with(page: Path, start: bytes) -> bool:
    try:
        with page.open("rb") as file:
            return file.read(len(start)) == start
    except OSError:
        return False


def _pictures_in(page: Path) -> dict[str, str]:
    found = _PICTURE.findall(page.read_bytes()) if _starts_with(page, _START) else []
    return {name.decode(): picture.decode() for name, picture in found}


def _remove_pages_after(path: Path, count: int) -> None:
    """Removes only pages that this module wrote, whatever else has such a name."""
    pattern = rf"{re.escape(path.stem)}(?:-([0-9]+))?{re.escape(path.suffix)}"
    for page in list(path.parent.glob(f"*{path.suffix}")):
        match = re.fullmatch(pattern, page.name)
        if match and int(match[1] or 1) > count and _starts_with(page, _START):
            page.unlink(missing_ok=True)
