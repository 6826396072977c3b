"""A few tiles from all over a cohort, on which to measure what a faster arithmetic changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log2

import numpy as np
import torch
from torch import Tensor

from slidebench.errors import SlideError
from slidebench.extraction.reader_process import read_tile
from slidebench.extraction.readers import ReaderPool
from slidebench.extraction.slide_job import SlideJob
from slidebench.grouping import grouped
from slidebench.parallel import core_count, map_ahead, thread_pool
from slidebench.slides.tiles import Decoding

_SLIDES = 8
_TILES = 16
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class SampledTile:
    reference: Tensor
    decoded: Tensor
    """As the run decodes it. Both are batches of one tile."""
    px: int | None


def sample_tiles(jobs: Sequence[SlideJob], pool: ReaderPool) -> list[SampledTile]:
    # Formats and resolutions are decoded in different ways, so each gets its share.
    kinds = grouped(jobs, _kind_of).values()
    count = ceil(_SLIDES / len(kinds))
    chosen = [kind[place] for kind in kinds for place in spread(count, len(kind))]

    def from_slide(job: SlideJob) -> list[SampledTile]:
        try:
            return _read(job, pool, ceil(_TILES / len(chosen)))
        except SlideError as error:
            # A slide that hangs is not waited for twice. A final error needs its fingerprint.
            job.error = None if error.is_final else error.bare()
            return []

    with thread_pool(core_count()) as threads:
        return [tile for tiles in map_ahead(threads, from_slide, chosen, _SLIDES) for tile in tiles]


def _kind_of(job: SlideJob) -> tuple[str, int] | None:
    if job.slide.is_ready_cut or job.slide.file is None:
        return None
    return job.slide.file.files[0].suffix.lower(), round(log2(job.slide.mpp))


def _read(job: SlideJob, pool: ReaderPool, count: int) -> list[SampledTile]:
    tiles = []
    with pool.borrow() as reader:
        for index in spread(count, len(job.open(reader).order)):
            reference = reader.call(job.name, read_tile, index, Decoding.REFERENCE)
            decoded = reader.call(job.name, read_tile, index, job.decoding)
            if reference is not None and decoded is not None:
                pair = torch.tensor(reference[None]), torch.tensor(decoded[None])
                tiles.append(SampledTile(*pair, job.px))
    return tiles


def spread(count: int, total: int) -> list[int]:
    """At equal steps, all could fall in one column of a rectangle of tissue."""
    steps = np.arange(min(count, total))
    places = (steps + (0.5 + steps * _GOLDEN_RATIO) % 1) * total / max(len(steps), 1)
    return sorted(set(places.astype(int).tolist()))
