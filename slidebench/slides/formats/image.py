"""This module reads plain images through Pillow."""

from pathlib import Path

import imagecodecs
from PIL import Image

from slidebench.errors import SlideError
from slidebench.slides.blocks import Pixels, UnreadableRegion
from slidebench.slides.formats.depth import (
    refuse_fluorescence,
    sample_of,
    significant_bits,
    to_eight_bits,
)
from slidebench.slides.slide import MAX_SIDE, Level, Slide, as_slide_error, on_white

_SAMPLE_PIXELS = 250_000


class ImageSlide(Slide):
    """A plain image's dpi is a print setting, so it never has a resolution of its own."""

    _pixels: Pixels | None = None

    def load(self) -> None:
        with Image.open(self.path) as image:
            self.levels = [Level(*image.size, 1.0)]
            is_deep = image.format == "PNG" and image.tile[0][3] in ("RGB;16B", "RGBA;16B")
        if not is_deep:
            return
        # Pillow keeps the upper byte, which is nearly black if the camera has 12 bits.
        samples = imagecodecs.png_decode(self.path.read_bytes())
        sample = sample_of(samples, _SAMPLE_PIXELS)
        refuse_fluorescence(sample)
        bits = significant_bits(sample)
        self._pixels = on_white(Image.fromarray(to_eight_bits(samples, bits)))
        self.reading = "depth" if bits < 16 else ""

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        if self._pixels is None:
            try:
                self._pixels = read_image(self.path)
            except UnreadableRegion as error:
                raise as_slide_error(error) from error
        return self._pixels[y : y + height, x : x + width]


def read_image(path: Path, max_side: int = MAX_SIDE) -> Pixels:
    try:
        with Image.open(path) as image:
            if max(image.size) > max_side:
                raise Image.DecompressionBombError
            if image.mode.startswith(("I", "F")):
                raise SlideError("not RGB", f"its pixels are of type {image.mode}")
            return on_white(image)
    except (OSError, SyntaxError, ValueError) as error:
        # The system's errors have a number and may pass. Pillow's have none.
        if isinstance(error, OSError) and error.errno:
            raise as_slide_error(error) from error
        raise UnreadableRegion(str(error)) from error
