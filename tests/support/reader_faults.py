"""Faults to put into a reader's process, with the fixture `in_readers`."""

import ctypes
import errno
import io
import os
import time
from pathlib import Path

import openslide
from PIL import Image

from slidebench.extraction import reader_process
from slidebench.slides import formats
from slidebench.slides.blocks import OpenFile
from slidebench.slides.tiles import GridTiles


def hang():
    Path("hanging").touch()
    time.sleep(600)


def crash():
    ctypes.string_at(0)


def wait():
    time.sleep(0.1)


def compute():
    started = time.process_time()
    while time.process_time() - started < 0.1:
        pass


def by_slide_name(fault):
    """Slides called `header`, `digest`, `overview` and `tile` have the fault in that step."""
    from slidebench.cache import keys

    def before(owner, name, is_hit):
        real = getattr(owner, name)

        def faulty(*arguments):
            if is_hit(*arguments):
                globals()[fault]()
            return real(*arguments)

        setattr(owner, name, faulty)

    before(formats, "open_slide", lambda path, *_: path.stem == "header")
    before(keys, "files_digest", lambda paths: paths[0].stem == "digest")
    before(OpenFile, "block", lambda _, page, __: page.parent.filename == "overview.svs")
    before(GridTiles, "read", lambda tiles, *_: tiles.slide.path.stem == "tile")


def at_each_chunk(fault, slide=None):
    """The few tiles that are sampled first are spared."""
    real = reader_process.fill_buffer

    def faulty(indices, decoding):
        for _ in indices if slide in (None, reader_process._tiles.slide.path.stem) else ():
            globals()[fault]()
        return real(indices, decoding)

    reader_process.fill_buffer = faulty


class Failing(io.FileIO):
    """Storage that gives out in the middle of a file."""

    def read(self, size=-1):
        if self.tell() <= os.fstat(self.fileno()).st_size // 2 < self.tell() + size:
            raise OSError(errno.EIO, "Input/output error")
        return super().read(size)


def failing_storage(reader):
    real_open, real_image, real_region = Path.open, Image.open, openslide.OpenSlide.read_region

    def open_file(file, *arguments, **options):
        is_slide = options.get("buffering") == 0 and file.stem == "a"
        return Failing(file) if is_slide else real_open(file, *arguments, **options)

    def open_image(file):
        if file.name == "5.png":
            raise OSError(errno.EIO, "Input/output error")
        return real_image(file)

    def read_region(handle, corner, level, size):
        if reader == "OpenSlide" and (corner, level) == ((256, 256), 0):
            raise openslide.OpenSlideError("Cannot read raw tile")
        return real_region(handle, corner, level, size)

    Path.open, Image.open, openslide.OpenSlide.read_region = open_file, open_image, read_region
