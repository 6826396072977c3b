"""Fingerprinting and extraction as jobs."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

from slidebench.cache.keys import files_digest
from slidebench.cache.metadata import state_of
from slidebench.cluster.dispatch import Cluster, Stage
from slidebench.cluster.payload import Requirements
from slidebench.errors import SlideError
from slidebench.evaluation.plan import Plan
from slidebench.evaluation.readiness import fetch_all, fetch_tile_weights, lacking
from slidebench.extraction.readers import MAX_READERS, reader_pool
from slidebench.extraction.summary import ExtractionSummary
from slidebench.features.extracted import Extracted
from slidebench.plugin.code import heavy_imports
from slidebench.slides.known import KnownSlide, each_slide

if TYPE_CHECKING:
    from slidebench.extraction.engine import Extractor

Files = Mapping[str, Sequence[Path]]

_MAX_BATCH_BYTES = 4e9
_MAX_BATCH_SLIDES = 64
_BATCHES_A_WORKER = 4
_FOLDERS_CHECKED = 50
_FILES_SIZED = 50


def batches_by_size(sizes: Mapping[str, int], workers: int) -> list[list[str]]:
    """The largest go first, and batches shrink towards the end, so that workers end together.
    Within a batch a worker opens the next slide while it encodes the last."""
    batches: list[list[str]] = []
    left, room = sum(sizes.values()), -1.0
    for slide in sorted(sizes, key=lambda slide: -sizes[slide]):
        if sizes[slide] > room or len(batches[-1]) == _MAX_BATCH_SLIDES:
            batches.append([])
            room = min(_MAX_BATCH_BYTES, left / (_BATCHES_A_WORKER * workers))
        batches[-1].append(slide)
        left, room = left - sizes[slide], room - sizes[slide]
    return batches


def fingerprint_on(cluster: Cluster, slides: Mapping[str, KnownSlide]) -> None:
    """Leaves notes for `Plan.fingerprint`, which also finds out why a slide cannot be read."""
    if files := _files_of(slides, (name for name in slides if slides[name].digest is None)):
        stage = Stage("Fingerprinting slides", partial(_digests, files), _seen(files), True)
        for _, reply in cluster.run(stage, _batches(cluster, files)).replies:
            for slide, (state, digest) in reply.outcome.items():
                cluster.cache.metadata.put_about("digests", files[slide], state, digest)


def extract_plan_on(cluster: Cluster, plan: Plan) -> ExtractionSummary:
    if lacking(plan.extracted, plan.slide_ids):
        # A faulty slide encoder must not surface only after days of extraction.
        models = [encoder.model for encoder in plan.encoders]
        fetch_all([model.checkpoint for model in models if model.checkpoint])
        trial = Stage(
            "Trying the encoders", lambda _: plan.try_building(), Requirements(models=models)
        )
        cluster.run(trial, [[0]])
    return extract_on(cluster, plan.extracted, plan.slide_ids)


def extract_on(
    cluster: Cluster, sources: Sequence[Extracted], slides: Sequence[str]
) -> ExtractionSummary:
    """As `extract_for`."""
    summary, started = ExtractionSummary(), perf_counter()
    if waiting := lacking(sources, slides):
        fetch_tile_weights(waiting)
        files = _files_of(sources[0].slides, (n for n in slides if lacking(waiting, [n])))
        readers = (slide.file and slide.file.reader for slide in sources[0].slides.values())
        plugins = {reader.key: reader.spec for reader in readers if reader and reader.key}
        needs = Requirements(_seen(files).files, [s.model for s in waiting], list(plugins.values()))
        label = f"Encoding slides ({', '.join(source.name for source in waiting)})"
        work = _Encoding(waiting, cluster.device)
        stage = Stage(label, work, needs, True, logging.INFO, work.undone)
        done = cluster.run(stage, _batches(cluster, files))
        for _, reply in done.replies:
            summary.merge(reply.outcome[0])
            for source, failures in zip(waiting, reply.outcome[1], strict=True):
                source.failures |= {name: SlideError(*why) for name, why in failures.items()}
        for source in waiting:
            if summary.precision.get(source.name) != source.precision:
                source.precision = None  # The workers could not give it, so it will never appear.
            source.failures |= {
                s: SlideError(*why) for s, why in done.lost.items() if source.lacks(s)
            }
        cluster.wait_to_see(lambda: lacking(waiting, slides))
        summary.readers *= done.most_workers
        summary.wall_s = perf_counter() - started
    return summary


@dataclass
class _Encoding:
    sources: Sequence[Extracted]
    device: str

    @cached_property
    def _extractor(self) -> "Extractor":
        with heavy_imports():
            from slidebench.extraction.engine import Extractor

        return Extractor(self.device)

    def undone(self, slides: list[str]) -> int:
        return sum(source.lacks(slide) for source in self.sources for slide in slides)

    def __call__(
        self, slides: list[str]
    ) -> tuple[ExtractionSummary, list[dict[str, tuple[str, str]]]]:
        summary = self._extractor.run(self.sources, slides)
        return summary, [
            {name: (why.reason, why.detail) for name in slides if (why := each.failures.get(name))}
            for each in self.sources
        ]


def _digests(files: Files, slides: list[str]) -> dict[str, tuple[str, str]]:
    def digest(slide: str) -> tuple[str, str]:
        return state_of(files[slide]), readers.call(slide, files_digest, files[slide])

    with reader_pool() as readers:
        return each_slide("", slides, digest, MAX_READERS)[0]


def _files_of(slides: Mapping[str, KnownSlide], names: Iterable[str]) -> Files:
    return {name: file.files for name in names if (file := slides[name].file)}


def _seen(files: Files) -> Requirements:
    """A worker without the mount would otherwise call each slide unreadable."""
    one_a_folder = list({paths[0].parent: paths[0] for paths in files.values()}.values())
    return Requirements([file for file in one_a_folder[:_FOLDERS_CHECKED] if file.exists()])


def _batches(cluster: Cluster, files: Files) -> list[list[str]]:
    sizes = dict.fromkeys(files, 0)
    for slide, paths in files.items():
        with suppress(OSError):  # The worker will say what is wrong with it.
            step = 1 + len(paths) // _FILES_SIZED  # Pre-tiled images are too many to ask each.
            sizes[slide] = step * sum(path.stat().st_size for path in paths[::step])
    return batches_by_size(sizes, cluster.size)
