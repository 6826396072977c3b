"""Extraction. Each worker reads a batch and runs the models on it, so that reading overlaps the
models without queues, and slides that are further on are opened meanwhile."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from itertools import chain
from time import perf_counter

from slidebench.errors import SlideError
from slidebench.features.extracted import Extracted
from slidebench.features.lanes import lane_for
from slidebench.features.loaded_models import LoadedModels
from slidebench.features.slide_job import CHECK_TILES, Batch, SlideJob
from slidebench.features.summary import ExtractionSummary
from slidebench.features.tile_model import TileModel
from slidebench.models import device as devices
from slidebench.parallel import core_count, map_ahead, thread_pool
from slidebench.progress import log, progress
from slidebench.slides.blocks import Pixels


def extract_missing(
    sources: Sequence[Extracted],
    slides: Sequence[str],
    device_name: str,
) -> ExtractionSummary:
    """Put into the cache what `sources` lack of `slides`."""
    return Extractor(device_name, keep_models=False).run(sources, slides)


class Extractor:
    """Keeps its calibrated models on the device from one `run` to the next, while they fit."""

    def __init__(self, device_name: str, keep_models: bool = True) -> None:
        self.device = devices.pick_device(device_name)
        self.loaded, self._keep_models = LoadedModels(lane_for(self.device)), keep_models

    def run(self, sources: Sequence[Extracted], slides: Sequence[str]) -> ExtractionSummary:
        """Put into the cache what `sources` lack of `slides`. One call at a time."""
        workers = core_count() + self.loaded.lane.spare_workers
        summary = ExtractionSummary(devices.describe(self.device), workers)
        by_tiling = defaultdict(list)
        for source in sources:
            by_tiling[source.tiling].append(source)
        started = perf_counter()
        devices.reuse_freed_memory()
        with devices.torch_threads(1), devices.true_float32(), thread_pool(workers) as pool:
            for group in by_tiling.values():
                waiting = list({s.shelf.folder: s for s in reversed(group)}.values())
                while waiting := [s for s in waiting if any(s.lacks(slide) for slide in slides)]:
                    waiting = _Pass(group, self.loaded, pool, summary).run(waiting, slides)
                    if not self._keep_models:
                        self.loaded.keep_only([])
        summary.wall_s = perf_counter() - started
        return summary


class _Pass:
    """One reading of the slides, for as many models of one tiling as fit the device."""

    def __init__(
        self,
        group: Sequence[Extracted],
        loaded: LoadedModels,
        pool: Executor,
        summary: ExtractionSummary,
    ) -> None:
        self.group, self.loaded, self.pool, self.summary = group, loaded, pool, summary
        self.device = loaded.device
        self.models: dict[Extracted, TileModel] = {}

    def run(self, sources: Sequence[Extracted], slides: Sequence[str]) -> list[Extracted]:
        """Returns the sources that have to wait for another pass."""
        todo = [slide for slide in slides if any(source.lacks(slide) for source in sources)]
        ahead = self.summary.workers
        opened = map_ahead(self.pool, self._open, todo, ahead)
        first: list[SlideJob] = []
        sample: list[Pixels] = []
        is_warm = all(source in self.loaded for source in sources)
        while not is_warm and len(sample) < CHECK_TILES and (job := next(opened, None)):
            first.append(job)
            sample += job.sample()
        waiting = self._load(sources, sample[:CHECK_TILES]) if sample or is_warm else []
        jobs = map_ahead(self.pool, self._assign, chain(first, opened), ahead)
        size = self.loaded.lane.batch_size
        batches = (batch for job in jobs for batch in job.batches(size, self.summary.workers))
        names = ", ".join(source.name for source in self.models)
        slides_left = len(todo)
        with progress(f"Encoding slides ({names})", len(todo)) as advance:
            for batch in map_ahead(self.pool, self._encode, batches, 4 * ahead):
                job = batch.job
                job.collect(batch)
                self._count(batch)
                advance(len(batch.indices) / job.tiles.count if job.tiles and batch.indices else 1)
                if batch.is_last:
                    self._finish(job)
                    slides_left -= 1
                    for model in job.models.values():
                        model.after_slide(slides_left)
        return waiting

    def _load(self, sources: Sequence[Extracted], sample: list[Pixels]) -> list[Extracted]:
        self.models = self.loaded.those_that_fit(sources, sample, self.pool)
        if waiting := [source for source in sources if source not in self.models]:
            log.info("No room for %s yet: they get a later pass.", [s.name for s in waiting])
        return waiting

    def _open(self, slide: str) -> SlideJob:
        job, started = SlideJob(slide), perf_counter()
        with _noting_errors(job):
            job.open(self.group[0].slides[slide], self.group[0].tiling)
        job.read_s = perf_counter() - started
        return job

    def _assign(self, job: SlideJob) -> SlideJob:
        with _noting_errors(job):
            job.assign({s: model for s, model in self.models.items() if s.lacks(job.slide)})
        return job

    @staticmethod
    def _encode(batch: Batch) -> Batch:
        with _noting_errors(batch.job):
            batch.job.encode(batch)
        return batch

    def _count(self, batch: Batch) -> None:
        self.summary.read_s += batch.read_s + (batch.job.read_s if batch.is_last else 0)
        self.summary.tiles_read += len(batch.kept)
        at_once = self.summary.workers if self.device.type == "cpu" else 1
        for source, seconds in batch.model_s.items():
            self.summary.add(source.name, len(batch.kept), seconds, seconds / at_once)
            self.summary.note_precision(source.name, batch.job.models[source].precision)

    def _finish(self, job: SlideJob) -> None:
        try:
            job.store()
            if not self.models:
                raise SlideError("damaged image data", "none of the tiles tried can be decoded")
            self.summary.slides.add(job.slide)
        except SlideError as error:
            for source in (source for source in self.group if source.lacks(job.slide)):
                if error.is_final:
                    source.put_empty(job.slide, error, job.picture())
                else:
                    source.failures[job.slide] = error.bare()
        finally:
            job.close()


@contextmanager
def _noting_errors(job: SlideJob) -> Iterator[None]:
    try:
        yield
    except SlideError as error:
        job.error = error.bare()
    except OSError as error:
        job.error = SlideError("unreadable file", str(error))
