"""What runs in a reader's process. It never imports torch, which would take seconds."""

import mmap
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from multiprocessing.connection import Connection
from threading import Thread
from time import monotonic, process_time

import cv2
import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError
from slidebench.parallel import on_stop_checks, stop_if_unwanted
from slidebench.plugin.specs import Tiling
from slidebench.slides.blocks import Pixels
from slidebench.slides.formats import open_slide
from slidebench.slides.known import KnownSlide
from slidebench.slides.overview import read_overview
from slidebench.slides.preview import compact
from slidebench.slides.tiles import (
    MAX_PRETILED_PX,
    Decoding,
    FolderTiles,
    GridTiles,
    resize_with_pillow,
)

_REPORT_EVERY_S = 0.25

_buffer: NDArray[np.uint8]
_tiles: FolderTiles | GridTiles | None = None


@dataclass(frozen=True)
class Layout:
    """A layout says where a slide's tiles are. Pre-tiled images have only an order."""

    order: NDArray[np.intp]
    """The tiles' indices, in the order that is quickest to read."""
    can_scale: bool = False
    coords: NDArray[np.int64] | None = None
    geometry: dict[str, float] | None = None
    overview_jpeg: bytes = b""
    doubts: tuple[str, ...] = ()
    refusal: SlideError | None = None
    """Why the slide has no tiles, if its pixels were read and refused."""


@dataclass
class BufferRead:
    """This says what one read has left in the shared memory."""

    tried: int = 0
    """How many of the tiles asked for were read or found damaged. The others did not fit."""
    kept: list[int] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    """The kept tiles lie one after another, in arrays of [tiles, height, width, 3]."""


def serve() -> None:
    """Answers calls until the parent has gone."""
    global _buffer
    # A scheduler signals all of a job's processes, and that is not the fault of the slide in hand.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=_exit_with_parent, daemon=True).start()
    cv2.setNumThreads(1)
    connection = Connection(int(sys.argv[1]))
    _buffer = np.frombuffer(mmap.mmap(int(sys.argv[2]), 0), np.uint8)
    reported_at = monotonic()

    def report_progress() -> None:
        nonlocal reported_at
        if monotonic() - reported_at > _REPORT_EVERY_S:
            reported_at = monotonic()
            connection.send(())

    on_stop_checks(report_progress)
    with suppress(EOFError, ConnectionError):
        connection.send((None, 0))
        while True:
            function, arguments = connection.recv()
            reported_at = monotonic()
            cpu_started = process_time()
            try:
                outcome = function(*arguments)
            except SlideError as error:
                outcome = error.bare()
            except Exception as error:  # A decoder may fail in any way on a strange file.
                detail = str(error) if isinstance(error, OSError) else repr(error)
                outcome = SlideError("unreadable file", detail)
            connection.send((outcome, process_time() - cpu_started))
    os._exit(0)


def _exit_with_parent() -> None:
    """The parent never writes, so this read returns when it has ended, however it did."""
    os.read(0, 1)
    os._exit(0)


def open_tiles(
    slide: KnownSlide, tiling: Tiling, coords: NDArray[np.int64] | None = None
) -> Layout:
    """Opens the slide that later reads are from. `coords` spare a second search for tissue."""
    global _tiles
    assert slide.file is not None
    if isinstance(_tiles, GridTiles):
        _tiles.close()
    _tiles = None
    if slide.is_pretiled:
        _tiles = FolderTiles(slide.file.files)
        return Layout(np.arange(_tiles.count))
    path, reader = slide.file.files[0], slide.file.reader
    try:
        _tiles = grid = GridTiles(path, slide.mpp, tiling, slide.shift, coords, slide.mask, reader)
    except SlideError as error:
        if not error.is_final:
            raise
        # Only its overview lets the user tell whether the refusal is right.
        with open_slide(path, reader) as opened:
            overview = compact(read_overview(opened, slide.mpp)[0])
        return Layout(np.arange(0), overview_jpeg=overview, refusal=error.bare())
    order, geometry = grid.reading_order(), grid.geometry()
    return Layout(order, grid.can_scale, grid.coords, geometry, grid.overview_jpeg, grid.doubts)


def read_tile(index: int, decoding: Decoding) -> Pixels | None:
    """Returns a tile at its stored size, unless that is huge, since the device resizes faster."""
    assert _tiles is not None
    stop_if_unwanted()
    pixels = _tiles.read(index, decoding)
    if pixels is not None and _tiles.px and len(pixels) > MAX_PRETILED_PX:
        return resize_with_pillow(pixels, _tiles.px, "bicubic")
    return pixels


def fill_buffer(indices: list[int], decoding: Decoding) -> BufferRead:
    """Reads tiles into the shared memory until it is full. Damaged ones are left out."""
    read, shapes, used = BufferRead(), [], 0
    for index in indices:
        if (pixels := read_tile(index, decoding)) is not None:
            if used + pixels.size > len(_buffer):
                break
            _buffer[used : used + pixels.size].reshape(pixels.shape)[:] = pixels
            used += pixels.size
            read.kept.append(index)
            shapes.append(pixels.shape)
        read.tried += 1
        if pixels is not None and used + pixels.size > len(_buffer):
            break  # The next tile is likely to be as large, and would be decoded in vain.
    read.shapes = [(len(list(alike)), *shape) for shape, alike in groupby(shapes)]
    return read
