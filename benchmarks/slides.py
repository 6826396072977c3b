"""Simulated Aperio-style slides for timing. Blocks that repeat are encoded once, so that a slide
of any size is quick to write."""

from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import repeat
from math import ceil
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile

GLASS = 243
CENTRE = [(0.125, 0.125, 0.875, 0.875)]
_PERIOD_BLOCKS = 8
_REPEATED_BLOCKS = 24
_COMPRESSION = {"jpeg": "jpeg", "jpeg2000": "aperio_jp2000_rgb"}


@cache
def texture(mpp, side, factor):
    """Drawn nuclei on stroma, with a scanner's noise, at 1 / `factor` of its size."""
    if factor > 1:
        size = (side // factor, side // factor)
        return cv2.resize(texture(mpp, side, 1), size, interpolation=cv2.INTER_AREA)
    random, microns = np.random.default_rng(0), round(side * mpp)
    fibres = random.normal(0, 14, (microns // 4, microns // 8)).astype("float32")
    fibres = cv2.resize(fibres, (side, side))[..., None]
    image = (np.float32([225, 155, 195]) + fibres).clip(0, 255).astype("uint8")
    for x, y, long, short, angle, shade in random.random((round(0.007 * microns**2), 6)):
        shape = ((x * side, y * side), ((6 + 6 * long) / mpp, (4 + 3 * short) / mpp), angle * 180)
        cv2.ellipse(image, shape, (70 + 60 * shade, 40 + 50 * shade, 130 + 40 * shade), cv2.FILLED)
    grain = 14 * random.standard_normal((side, side, 1), "float32")
    return cv2.GaussianBlur((image + grain).clip(0, 255).astype("uint8"), (0, 0), 0.25 / mpp)


@cache
def _encoded(mpp, tile, codec, factor, parts):
    """`parts` are boxes in the block, each with the block's place in the texture."""
    pixels = texture(mpp, _PERIOD_BLOCKS * tile, factor)
    block = np.full((tile, tile, 3), GLASS, "uint8")
    for left, top, x0, y0, x1, y1 in parts:
        rows = pixels.take(range(top + y0, top + y1), 0, mode="wrap")
        block[y0:y1, x0:x1] = rows.take(range(left + x0, left + x1), 1, mode="wrap")
    if codec == "jpeg":
        return imagecodecs.jpeg8_encode(block, level=70, subsampling=(2, 2))
    return imagecodecs.jpeg2k_encode(block, level=38, codecformat="j2k", mct=True)


def write_slide(path, width=16_000, height=12_000, mpp=0.25, tile=240, codec="jpeg", tissue=CENTRE):
    """`tissue` lists boxes as left, top, right and bottom, in shares of the slide's sides."""

    def blocks(factor):
        across, down, period = width // factor, height // factor, _PERIOD_BLOCKS * tile // factor
        boxes = (np.array(tissue) * [across, down, across, down]).round().astype(int)
        for top in range(0, down, tile):
            band = boxes[(boxes[:, 1] < top + tile) & (boxes[:, 3] > top)]
            for left in range(0, across, tile):
                inside = (band - [left, top] * 2).clip(0, tile).tolist() if len(band) else []
                parts = [(left % period, top % period, *box) for box in inside if box[0] < box[2]]
                yield _encoded(mpp, tile, codec, factor, tuple(parts))

    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        # A small slide has fewer levels.
        for factor in (f for f in (1, 4, 16, 32) if f == 1 or max(width, height) // f > 500):
            writer.write(
                blocks(factor),
                shape=(height // factor, width // factor, 3),
                dtype="uint8",
                tile=(tile, tile),
                compression=_COMPRESSION[codec],
                photometric="rgb",
                metadata=None,
                description=f"Aperio Image Library\nSimulated {path.stem}|MPP = {mpp}",
            )
    return path


def write_repeated(path, source, tiles, seed, mpp=0.2527):
    """All tissue, shuffled from the busiest blocks of a real Aperio file, JPEG or JPEG 2000.
    Real blocks take longer to decode than drawn ones."""
    with tifffile.TiffFile(source) as tiff:
        page = tiff.pages.first
        busiest = np.argsort(page.databytecounts)[-_REPEATED_BLOCKS:]
        spans = [page.dataoffsets[i] for i in busiest], [page.databytecounts[i] for i in busiest]
        blocks = [data for data, _ in tiff.filehandle.read_segments(*spans)]
        coding = {"compression": page.compression, "tile": page.tile}
        if page.compression == tifffile.COMPRESSION.JPEG:
            coding |= {"jpegtables": page.jpegtables, "subsampling": (1, 1)}
            coding["compressionargs"] = {"outcolorspace": "rgb"}
    random, side = np.random.default_rng(seed), round(tiles**0.5) * round(128 / mpp) + 8
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for length in (side // f for f in (1, 4, 16, 32) if f == 1 or side // f >= page.tilewidth):
            picks = random.integers(len(blocks), size=ceil(length / page.tilewidth) ** 2)
            writer.write(
                (blocks[pick] for pick in picks),
                shape=(length, length, 3),
                dtype="uint8",
                photometric="rgb",
                metadata=None,
                description=f"Aperio Image Library\nSimulated {seed}|MPP = {mpp}",
                **coding,
            )
    return Path(path)


def write_cohort(folder, source, slides, tiles):
    """From the blocks of `source`, or drawn if that is None."""
    folder.mkdir()
    paths = [folder / f"{number:04}.svs" for number in range(slides)]
    with ProcessPoolExecutor() as pool:
        if source:
            return list(
                pool.map(write_repeated, paths, repeat(source), repeat(tiles), range(slides))
            )
        width, height = sides_for(tiles, 0.2527)
        return list(pool.map(partial(write_slide, width=width, height=height, mpp=0.2527), paths))


def sides_for(tiles, mpp):
    """A square slide whose central tissue holds about this many tiles of 128 microns."""
    return (round(tiles**0.5 * 128 / mpp / 0.75),) * 2
