import io
import re
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import slidebench
from made_up import glass, write_svs
from slidebench.cache.store import Cache, Namespace
from slidebench.errors import SlideError
from slidebench.evaluation.encoders import Resolver
from slidebench.features.extracted import Extracted
from slidebench.features.mode import Mode
from slidebench.report.contact_sheet import few_tiles, leave_contact_sheet, odd_resolutions
from slidebench.slides.known import KnownSlide
from slidebench.slides.preview import compact, draw_small

SHEET = Path("out/contact-sheet.html")
OVERVIEW = compact(glass(90, 120))
PICTURE = {"overview": np.frombuffer(OVERVIEW, np.uint8)}


def geometry(side):
    sizes = {"level0_width": 120_000, "level0_height": 90_000, "level0_mpp": 0.5}
    return sizes | {"patch_size_level0": side}


@pytest.fixture
def source(tiny):
    cache = Cache()
    return Extracted("tiny", Resolver(cache).tile(tiny).model, {}, cache, Mode.DEFAULT)


def add(source, slide, tiles=50, is_pretiled=False, **metadata):
    source.slides[slide] = KnownSlide(None, is_pretiled, 0.5, digest=slide)
    if not tiles:
        source.put_empty(slide, SlideError("no tissue found"), PICTURE)
        return
    arrays = {"features": np.zeros((tiles, 2), "float16")}
    metadata = {"precision": "float32", "decoding": "direct", "lost_tiles": 0} | metadata
    if not is_pretiled:
        arrays |= PICTURE | {"coords": np.arange(tiles)[:, None] * [256, 0]}
        metadata["geometry"] = geometry(256)
    source.put(slide, arrays, metadata)


def write(source, slides=None, left_out=None, synthetic=False):
    slides = list(source.slides) if slides is None else slides
    leave_contact_sheet(SHEET.parent, "a <study>", source, slides, left_out or {}, synthetic)
    return SHEET.read_text() if SHEET.exists() else ""


def names(page):
    return re.findall("<b>(.*?)</b>", page.read_text())


def test_doubtful_slides_come_first_with_their_reasons(source):
    for slide in ("a", "<script>", "c"):
        add(source, slide)
    add(source, "ink", doubts=["much ink"])
    add(source, "small", 2)
    add(source, "torn", lost_tiles=3)
    add(source, "blank", 0)
    source.slides["vague"] = KnownSlide(None, False, digest="vague")
    left_out = {"blank": "no tissue found", "gone": "no slide file", "vague": "no resolution"}
    assert "9 slides, 6 of them doubtful" in write(source, left_out=left_out, synthetic=True)
    assert names(SHEET) == ["blank", "ink", "small", "torn", "a", "&lt;script&gt;", "c"]
    text = SHEET.read_text()
    reasons = ["no tissue found", "much ink", "median of 50", "3 tiles could not be read"]
    for figure, reason in zip(text.split("<figure")[1:5], reasons, strict=True):
        assert reason in figure
    assert "no slide file (1)</summary>gone" in text and "60.0 \u00d7 45.0 mm" in text
    assert "SIMULATED" in text and "not for publishing" in text
    assert not re.search("<script|<study|https?:", text)
    pictures = re.findall('base64,(.*?)"', text)
    assert [Image.open(io.BytesIO(b64decode(p))).size for p in pictures] == [(360, 270)] * 7


def test_only_what_changed_is_drawn_and_stale_pages_go(source, monkeypatch):
    monkeypatch.setattr("slidebench.report.contact_sheet.PAGE_SIZE", 2)
    for slide in "abcde":
        add(source, slide)
    assert "none of them doubtful" in write(source)
    pages = [SHEET, *(SHEET.with_stem(f"contact-sheet-{n}") for n in (2, 3))]
    assert [names(page) for page in pages] == [["a", "b"], ["c", "d"], ["e"]]
    assert "SIMULATED" not in SHEET.read_text() and "contact-sheet-3.html" in SHEET.read_text()
    inodes = [page.stat().st_ino for page in pages]
    (own := SHEET.with_stem("contact-sheet-4")).write_text("the user's own")
    monkeypatch.setattr(Namespace, "arrays", pytest.fail)
    monkeypatch.setattr(Namespace, "metadata", pytest.fail)
    write(source)
    assert [page.stat().st_ino for page in pages] == inodes
    write(source, list("bcde"))
    assert [names(page) for page in pages[:2]] == [["b", "c"], ["d", "e"]]
    assert all(page.read_text().count("<img") == 2 for page in pages[:2])
    assert not pages[2].exists()
    write(source, [])
    assert list(SHEET.parent.iterdir()) == [own]


def test_pretiled_slides_get_a_sheet_only_for_a_reason(source):
    add(source, "a", is_pretiled=True)
    assert not write(source) and not SHEET.parent.exists()
    add(source, "b", is_pretiled=True, lost_tiles=1)
    assert "1 tile could not be read (1)</summary>b" in write(source)


def test_a_slide_that_is_refused_for_its_pixels_is_shown(tiny):
    write_svs("dark.svs", np.full((512, 768, 3), (5, 5, 20), "uint8"))
    (status,) = slidebench.extract("dark.svs", tiny, "out", exact=True)
    assert status.reason.startswith("not a brightfield scan")
    (picture,) = re.findall('base64,(.*?)"', SHEET.read_text())
    assert np.array(Image.open(io.BytesIO(b64decode(picture)))).max() < 30
    assert names(SHEET) == ["dark"] and "not a brightfield scan" in SHEET.read_text()


@pytest.mark.parametrize("side", [200, 10_000])
def test_kept_tiles_show_at_any_size(side):
    """The left half of the slide is kept, in 135,000 tiles or in 54."""
    coords = np.indices((60_000 // side, 90_000 // side)).reshape(2, -1).T * side
    picture = np.array(Image.open(io.BytesIO(draw_small(OVERVIEW, coords, geometry(side)))), int)
    is_bright, is_green = picture.min(axis=2) > 220, picture[..., 1] - picture[..., 0] > 40
    assert is_bright[:, :178].mean() > 0.8 and is_green[:, 178:182].any(axis=1).all()
    assert not (is_bright | is_green)[:, 184:].any()


def test_ordinary_cohorts_raise_few_doubts():
    random = np.random.default_rng(0)
    resections, biopsies = random.lognormal(9.2, 0.7, 850), random.lognormal(6, 0.5, 150)
    assert len(few_tiles(dict(enumerate(resections.astype(int).tolist())))) <= 2
    mixed = dict(enumerate(np.append(resections, biopsies).astype(int).tolist()))
    assert len(few_tiles(mixed)) <= 2 and "crumb" in few_tiles(mixed | {"crumb": 12})
    assert few_tiles({"a": 5000, "b": 40}) == {}
    scanners = dict(enumerate([0.2527] * 150 + [0.2277] * 40 + [0.499] * 8))
    assert odd_resolutions(scanners | {"typo": 0.025}).keys() == {"typo"}
