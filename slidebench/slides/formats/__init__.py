"""Opening a slide with its reader, and what the built-in readers do with each kind of file."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from slidebench.errors import SlideError, UserError
from slidebench.slides.blocks import UnreadableRegion
from slidebench.slides.formats.image import ImageSlide
from slidebench.slides.formats.tiff import TiffSlide
from slidebench.slides.formats.vendor import VendorSlide
from slidebench.slides.reader_choice import SlideReader, SlideReaders
from slidebench.slides.slide import Slide, as_slide_error, check_levels

_SCAN_IS_FIRST_PAGE = (".svs", ".avs")
"""In other scanners' files, the first page of the TIFF may be a label or an overview."""


def open_slide(path: Path, reader: SlideReader | None = None) -> Slide:
    """Without a `reader`, the built-in one for the file's suffix serves."""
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
            _check_plugin(slide, reader.spec.name)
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


def _check_plugin(slide: Slide, name: str) -> None:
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
