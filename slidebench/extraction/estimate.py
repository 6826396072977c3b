"""Estimates of what an extraction will cost, made without doing it."""

from collections.abc import Sequence
from functools import cache
from time import perf_counter

import torch
from torch.utils.flop_counter import FlopCounterMode

from slidebench.extraction.readers import reader_pool
from slidebench.extraction.slide_job import SlideJob
from slidebench.features.extracted import Extracted
from slidebench.models.build import build_empty
from slidebench.models.device import half_types
from slidebench.plugin.specs import TileEncoderSpec
from slidebench.slides.known import each_slide

_SAMPLED_SLIDES = 12
# Networks reach about this share of a large matrix product's rate.
_EFFICIENCY = 0.5


def count_tiles(source: Extracted, slides: Sequence[str]) -> tuple[int, int]:
    """Returns the number of tiles, and how many of them the cache lacks under every tissue rule.
    Beyond a few slides, it scales a sample up by file size, which follows the amount of tissue."""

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
    picks = min(_SAMPLED_SLIDES, len(by_size))
    sample = [by_size[int((i + 0.5) * len(by_size) / picks)] for i in range(picks)]
    with reader_pool() as readers:
        counted, _ = each_slide("Sampling slides", sample, count)
    scale = sum(sizes.values()) / max(1, sum(sizes[slide] for slide in sample))
    tiles = round(scale * sum(total for total, _ in counted.values()))
    new = round(scale * sum(uncached for _, uncached in counted.values()))
    return pretiled + tiles, pretiled + new


def seconds_a_tile(spec: TileEncoderSpec, device: torch.device, exact: bool) -> float | None:
    """Divides the model's operations by the device's measured rate. It needs no weights."""
    if (flops := _flops_per_tile(spec)) is None:
        return None
    halves = [] if exact else half_types(device, spec.half)
    dtype = halves[0] if halves else torch.float32
    return flops / (_EFFICIENCY * _flops_per_second(device, dtype))


def _flops_per_tile(spec: TileEncoderSpec) -> int | None:
    pixels = torch.empty(1, 3, spec.input_px, spec.input_px, device="meta")
    try:
        module = build_empty(spec, ()).to("meta").eval()
        with FlopCounterMode(display=False) as counter:
            module(pixels)
    except Exception:  # Not all code runs on shapes alone.
        return None
    return int(counter.get_total_flops())


@cache
def _flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    side = 1536 if device.type == "cpu" else 8192
    matrix = torch.rand(side, side, device=device, dtype=dtype)
    seconds = []
    for _ in range(4):
        started = perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(perf_counter() - started)
    return float(2 * side**3 / min(seconds))
