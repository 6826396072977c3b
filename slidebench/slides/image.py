"""Plain images, through Pillow."""

from pathlib import Path

from PIL import Image

from slidebench.errors import SlideError
from slidebench.slides.blocks import Pixels, UnreadableRegion
from slidebench.slides.limits import MAX_SIDE
from slidebench.slides.slide import Level, Slide, as_slide_error, on_white


class ImageSlide(Slide):
    """A plain image. Its dpi is a print setting, so it never has a resolution of its own."""

    _pixels: Pixels | None = None

    def load(self) -> None:
        with Image.open(self.path) as image:
            self.levels = [Level(*image.size, 1.0)]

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
                raise SlideError("not 8-bit RGB", f"its pixels are of type {image.mode}")
            return on_white(image)
    except (OSError, SyntaxError, ValueError) as error:
        # The system's errors have a number and may pass. Pillow's have none.
        if isinstance(error, OSError) and error.errno:
            raise as_slide_error(error) from error
        raise UnreadableRegion(str(error)) from error
