"""What extraction will cost, without doing it."""

from collections.abc import Sequence
from functools import cache
from time import perf_counter

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from slidebench.extraction.readers import reader_pool
from slidebench.extraction.slide_job import SlideJob
from slidebench.features.extracted import Extracted
from slidebench.models.build import build_empty
from slidebench.models.device import half_types
from slidebench.plugin.specs import TileEncoderSpec
from slidebench.slides.known import each_slide

SAMPLED_SLIDES = 12
# Networks reach about this share of a large matrix product's rate.
_EFFICIENCY = 0.5


def count_tiles(source: Extracted, slides: Sequence[str]) -> tuple[int, int]:
    """All their tiles, and those that the cache has under no other rule. Exact for pre-tiled images
    and for a few slides. Otherwise scaled up from a sample by file size, which follows the amount
    of tissue."""

    def count(slide: str) -> tuple[int, int]:
        job = SlideJob(slide, source.slides[slide], source.tiling, source.mode, [source])
        with readers.borrow() as reader:
            tiles = len(job.open(reader).order)
        if not (tiles and source.precision):
            return tiles, tiles
        job.find_reusable({source: source.precision})
        return tiles, len(job.to_read)

    sizes, pretiled = {}, 0
    for slide in slides:
        if (file := source.slides[slide].file) and file.is_tile_folder:
            pretiled += len(file.files)
        elif file:
            sizes[slide] = sum(part.stat().st_size for part in file.files)
    by_size = sorted(sizes, key=sizes.__getitem__)
    picks = min(SAMPLED_SLIDES, len(by_size))
    sample = [by_size[int((i + 0.5) * len(by_size) / picks)] for i in range(picks)]
    with reader_pool() as readers:
        counted, _ = each_slide("Sampling slides", sample, count)
    scale = sum(sizes.values()) / max(1, sum(sizes[slide] for slide in sample))
    tiles, new = (round(scale * sum(each[i] for each in counted.values())) for i in (0, 1))
    return pretiled + tiles, pretiled + new


def seconds_a_tile(spec: TileEncoderSpec, device: torch.device, exact: bool) -> float | None:
    """From the model's arithmetic and the device's measured rate. It needs no weights."""
    if (flops := flops_a_tile(spec)) is None:
        return None
    dtype = next(iter([] if exact else half_types(device, spec.half)), torch.float32)
    return flops / (_EFFICIENCY * matmul_rate(device, dtype))


def flops_a_tile(spec: TileEncoderSpec) -> int | None:
    pixels = torch.empty(1, 3, spec.input_px, spec.input_px, device="meta")
    try:
        module = build_empty(spec, ()).to("meta").eval()
        with FlopCounterMode(display=False) as counter:
            module(pixels)
    except Exception:  # Not all code runs on shapes alone.
        return None
    return int(counter.get_total_flops())


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second."""
    side = 1536 if device.type == "cpu" else 8192
    matrix = torch.rand(side, side, device=device, dtype=dtype)
    seconds = []
    for _ in range(4):
        started = perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(perf_counter() - started)
    return float(2 * side**3 / np.min(seconds))
