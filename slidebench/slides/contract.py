"""What the core relies on in a slide reader, as checks that run in a reader's process."""

import sys
from pathlib import Path

import cv2
import numpy as np

from slidebench.errors import SlideError, UserError
from slidebench.slides.blocks import Pixels
from slidebench.slides.formats import open_slide
from slidebench.slides.reader_choice import SlideReader
from slidebench.slides.slide import Slide

Outcome = tuple[str, bool, str]
"""A check's name, whether it passed, and a detail."""

_SIDE = 512
_COMPARED_SIDE = 16
_MAX_DIFFERENCE = 8
_PLACES = (0.25, 0.5, 0.75)


def check_reader(reader: SlideReader, sample: Path | None) -> list[Outcome]:
    try:
        reader.code()
    except UserError as error:
        return [("loads", False, str(error))]
    outcomes = [("loads", True, "" if sample else "give --slide FILE to check its pixels too")]
    if sample:
        try:
            with open_slide(sample, reader) as slide:
                outcomes += _check_slide(slide)
        except SlideError as error:
            outcomes.append(("opens", False, str(error)))
    has_torch = "torch" in sys.modules
    advice = "each reader's process would take seconds to start" if has_torch else ""
    return [*outcomes, ("imports no torch", not has_torch, advice)]


def _check_slide(slide: Slide) -> list[Outcome]:
    full = slide.levels[0]
    scale = f"{slide.mpp[0]:.4g} um a pixel" if slide.mpp else "no resolution"
    header = f"{full.width:,} x {full.height:,} pixels, {len(slide.levels)} level(s), {scale}"
    first, again = (_patch(slide, 0, 0.5, 0) for _ in range(2))
    differences = [
        cv2.absdiff(_patch(slide, level - 1, place, level), _patch(slide, level, place, level))
        for level in range(1, len(slide.levels))
        for place in _PLACES
    ]
    worst = max((float(difference.mean()) for difference in differences), default=0)
    agree = worst <= _MAX_DIFFERENCE
    advice = "" if agree else "; `read` takes x and y in level-0 pixels, and sizes in the level's"
    return [
        ("opens", True, header),
        ("deterministic", np.array_equal(first, again), ""),
        ("levels agree", agree, f"they differ by {worst:.1f} of 255{advice}"),
    ]


def _patch(slide: Slide, level: int, place: float, sized_by: int) -> Pixels:
    """A small picture of a square that starts a share of the way down the slide's diagonal."""
    full = slide.levels[0]
    x, y = int(full.width * place), int(full.height * place)
    span = min(_SIDE * slide.levels[sized_by].downsample, full.width - x, full.height - y)
    side = max(1, int(span / slide.levels[level].downsample))
    pixels = slide.read(level, x, y, side, side)
    small = cv2.resize(pixels, (min(side, _COMPARED_SIDE),) * 2, interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.resize(small, (_COMPARED_SIDE,) * 2), np.uint8)
