"""The contact sheet's pages: HTML files that hold their own pictures and need no network."""

import re
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from slidebench.cache.keys import key_of
from slidebench.files import write_bytes
from slidebench.grouping import grouped
from slidebench.parallel import core_count, thread_pool
from slidebench.progress import progress
from slidebench.version import VERSION

PAGE_SIZE = 200
_START = b"<!doctype html><!-- slidebench contact sheet "
_PICTURE = re.compile(rb'data-picture="([\w-]+)" src="data:image/jpeg;base64,([^"]+)"')


class Card(NamedTuple):
    slide: str
    caption: str
    reasons: Sequence[str]
    is_left_out: bool
    picture: str
    """Names what the picture shows, so that an earlier one can serve. Empty if there is none."""


def write_pages(
    path: Path,
    title: str,
    tiling: str,
    cards: Sequence[Card],
    draw: Callable[[str], bytes | None],
    synthetic: bool,
) -> None:
    """Writes only the pages that have changed. `draw` gives a slide's picture as a JPEG."""
    shown = [card for card in cards if card.picture]
    count = max(bool(cards), -(-len(shown) // PAGE_SIZE))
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
    """Only our own, whatever else has such a name."""
    pattern = rf"{re.escape(path.stem)}(?:-([0-9]+))?{re.escape(path.suffix)}"
    for page in list(path.parent.glob(f"*{path.suffix}")):
        match = re.fullmatch(pattern, page.name)
        if match and int(match[1] or 1) > count and _starts_with(page, _START):
            page.unlink(missing_ok=True)
