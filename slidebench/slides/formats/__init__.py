"""`open_slide` opens a slide with its reader, and `check_reader` tests what the core relies on in
one. The functions between are the built-in readers, which choose a class for each file."""

import sys
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from slidebench.errors import SlideError, UserError
from slidebench.slides.blocks import Pixels, UnreadableRegion
from slidebench.slides.formats.image import ImageSlide
from slidebench.slides.formats.tiff import TiffSlide
from slidebench.slides.formats.vendor import VendorSlide
from slidebench.slides.reader_choice import SlideReader, SlideReaders
from slidebench.slides.slide import Slide, as_slide_error, check_levels

_SCAN_IS_FIRST_PAGE = (".svs", ".avs")
"""In other scanners' files, the first page of the TIFF may be a label or an overview."""

Outcome = tuple[str, bool, str]
"""An outcome is a check's name, whether it passed, and a detail."""

_PATCH_SIDE = 512
_COMPARED_SIDE = 16
_MAX_DIFFERENCE = 8
_PLACES = (0.25, 0.5, 0.75)


def open_slide(path: Path, reader: SlideReader | None = None) -> Slide:
    """Open a slide with `reader`, or else with the built-in one for the file's suffix."""
    if reader := reader or SlideReaders().for_name(path.name):
        try:
            slide: Slide = reader.code()(path, **reader.spec.options)
        except SlideError:
            raise
        except UserError as error:
            raise SlideError("no reader", str(error)) from error
    else:
        slide = _unclaimed_slide(path)
    try:
        slide.load()
        check_levels(slide.levels)
        if reader and reader.key:
            _refuse_faulty_plugin(slide, reader.spec.name)
            slide.reading = f"{reader.key} {slide.reading}".strip()
    except Exception as error:
        slide.close()
        raise as_slide_error(error) from error
    return slide


def vendor_slide(path: Path) -> Slide:
    """A scanner's file goes to no general reader, which might take its preview for the scan."""
    vendor = openslide.OpenSlide.detect_format(path)
    is_plain = vendor == "generic-tiff" and path.suffix.lower() not in _SCAN_IS_FIRST_PAGE
    if vendor is None or is_plain:
        path.open("rb").close()  # A file that is missing or forbidden has a better reason.
        raise SlideError(
            "unreadable file",
            "it is damaged, or in a format that OpenSlide lacks. "
            "If it is a plain TIFF or image, give it that suffix",
        )
    return VendorSlide(path)


def mirax_slide(path: Path) -> Slide:
    if not (index := path.with_suffix("") / "Slidedat.ini").is_file():
        raise SlideError(
            "slide data missing",
            f"a .mrxs file is only a preview, and {index} is not there. "
            "Copy the folder that came with it, under the same name as the file",
        )
    return vendor_slide(path)


def tiff_slide(path: Path) -> Slide:
    vendor = openslide.OpenSlide.detect_format(path)
    return TiffSlide(path) if vendor in (None, "generic-tiff") else VendorSlide(path)


def image_slide(path: Path) -> Slide:
    return VendorSlide(path) if openslide.OpenSlide.detect_format(path) else ImageSlide(path)


def check_reader(reader: SlideReader, sample: Path | None) -> list[Outcome]:
    """Test a reader, on a `sample` slide if there is one. This runs in a reader's process."""
    try:
        reader.code()
    except UserError as error:
        return [("loads", False, str(error))]
    outcomes = [("loads", True, "" if sample else "give --slide FILE to check its pixels too")]
    if sample:
        try:
            with open_slide(sample, reader) as slide:
                outcomes += _check_pixels(slide)
        except SlideError as error:
            outcomes.append(("opens", False, str(error)))
    has_torch = "torch" in sys.modules
    advice = "each reader's process would take seconds to start" if has_torch else ""
    return [*outcomes, ("imports no torch", not has_torch, advice)]


def _unclaimed_slide(path: Path) -> Slide:
    suffix = path.suffix.lower()
    if suffix in Image.registered_extensions():
        return image_slide(path)
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor and not (vendor == "generic-tiff" and suffix):
        return VendorSlide(path)
    raise SlideError(
        "no reader",
        f"nothing installed reads {suffix or 'such'} files. Export it as a pyramidal OME-TIFF "
        "from the scanner's software, or add a slide reader (docs/plugins.md). "
        "If it is a plain TIFF or image, give it that suffix",
    )


def _refuse_faulty_plugin(slide: Slide, name: str) -> None:
    """These mistakes would otherwise give wrong features, or an error far from their cause."""

    def fault(what: str) -> SlideError:
        return SlideError("faulty reader", f"in the slide reader '{name}', {what}")

    downsamples = [level.downsample for level in slide.levels]
    if downsamples[0] != 1 or downsamples != sorted(downsamples):
        raise fault("`levels` must run from the full size, with a downsample of 1, to the smallest")
    if slide.mpp is not None and np.shape(slide.mpp) != (2,):
        raise fault("`mpp` must be None, or a pair: across and down")
    with suppress(UnreadableRegion):
        pixels = slide.read(len(downsamples) - 1, 0, 0, 2, 1)
        is_array = isinstance(pixels, np.ndarray)
        if not is_array or pixels.shape != (1, 2, 3) or pixels.dtype != np.uint8:
            found = f"{pixels.dtype} {list(pixels.shape)}" if is_array else type(pixels).__name__
            raise fault(f"`read` must give a uint8 array of [height, width, 3], not {found}")


def _check_pixels(slide: Slide) -> list[Outcome]:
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
    """Read a small picture of a square that starts a share of the way down the slide's diagonal."""
    full = slide.levels[0]
    x, y = int(full.width * place), int(full.height * place)
    span = min(_PATCH_SIDE * slide.levels[sized_by].downsample, full.width - x, full.height - y)
    side = max(1, int(span / slide.levels[level].downsample))
    pixels = slide.read(level, x, y, side, side)
    small = cv2.resize(pixels, (min(side, _COMPARED_SIDE),) * 2, interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.resize(small, (_COMPARED_SIDE,) * 2), np.uint8)
