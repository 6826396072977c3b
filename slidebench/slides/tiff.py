"""OME-TIFF and plain TIFF, through tifffile."""

import logging
from functools import partial
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from slidebench.errors import SlideError
from slidebench.slides.blocks import WHITE, BlockGrid, Pixels, UnreadableRegion, check_jpeg
from slidebench.slides.codestream import Codestream
from slidebench.slides.jpeg2000 import JPEG_2000
from slidebench.slides.limits import check_page
from slidebench.slides.resolution import from_tiff
from slidebench.slides.slide import Level, Slide, on_white

# It reports each oddity of a vendor's tags; a slide that cannot be read gets a reason instead.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class TiffSlide(Slide):
    """TIFFs from no scanner that OpenSlide knows. It would miss OME's pyramids and resolution."""

    def load(self) -> None:
        tiff = self.resources.enter_context(tifffile.TiffFile(self.path))
        self.mpp = from_tiff(tiff)
        series = max(tiff.series, key=lambda each: each.keyframe.imagewidth)
        self._planes = [self._rgb_planes(level) for level in series.levels]
        self._grids = [
            BlockGrid(planes[0].keyframe, partial(self._decode, planes)) for planes in self._planes
        ]
        full = self._grids[0]
        self.levels = [
            Level(g.width, g.height, (full.width / g.width + full.height / g.height) / 2)
            for g in self._grids
        ]

    @staticmethod
    def _rgb_planes(level: Any) -> list[Any]:
        page, pages = level.keyframe, list(level.pages)
        channels = page.samplesperpixel * len(pages)
        is_rgb = page.samplesperpixel in (3, 4) and len(pages) == 1
        if page.dtype != np.uint8 or not (is_rgb or (channels == 3 and "C" in level.axes)):
            raise SlideError("not 8-bit RGB", f"it has {channels} planes of {page.dtype}")
        check_page(page)
        return pages

    def _decode(self, planes: list[Any], index: int, _shrink: int) -> Pixels:
        page = planes[0].keyframe
        runs = page.samplesperpixel if page.planarconfig == tifffile.PLANARCONFIG.SEPARATE else 1
        step = len(page.dataoffsets) // runs
        parts = []
        for plane in planes:
            for place in range(index, runs * step, step):
                try:
                    data = self.file.block(plane, place) or None
                    if data and page.compression == tifffile.COMPRESSION.JPEG:
                        check_jpeg(page, data)
                    elif data and page.compression in JPEG_2000:
                        Codestream(page, data)  # Checks its size and its end.
                    part, _, shape = page.decode(data, place, jpegtables=plane.jpegtables)
                except (ValueError, RuntimeError, IndexError) as error:
                    raise UnreadableRegion(str(error)) from error
                parts.append(np.full(shape[1:], WHITE, np.uint8) if part is None else part[0])
        block: Pixels = np.concatenate(parts, axis=2)
        return block if block.shape[2] == 3 else on_white(Image.fromarray(block))

    def page_of(self, level: int) -> Any:
        return self._planes[level][0].keyframe

    def read(self, level: int, x: int, y: int, width: int, height: int) -> Pixels:
        return self.read_grid(self._grids[level], level, x, y, width, height, 1)

    def close(self) -> None:
        self._grids = []
        super().close()
