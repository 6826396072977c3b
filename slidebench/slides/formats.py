"""Choosing the reader that opens a slide."""

from pathlib import Path

import openslide

from slidebench.slides.image import ImageSlide
from slidebench.slides.limits import check_levels
from slidebench.slides.slide import Slide, as_slide_error
from slidebench.slides.tiff import TiffSlide
from slidebench.slides.vendor import VendorSlide

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff")


def open_slide(path: Path) -> Slide:
    vendor = openslide.OpenSlide.detect_format(path)
    kind: type[Slide] = VendorSlide if vendor else ImageSlide
    if vendor in (None, "generic-tiff") and path.suffix.lower() in TIFF_SUFFIXES:
        kind = TiffSlide
    slide = kind(path)
    try:
        slide.load()
        check_levels(slide.levels)
    except Exception as error:
        slide.close()
        raise as_slide_error(error) from error
    return slide
