"""Making sure of every model before any heavy work, and of its features afterwards."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from slidebench.errors import attempt_all
from slidebench.extraction.readers import reader_pool
from slidebench.extraction.summary import ExtractionSummary
from slidebench.features.extracted import Extracted
from slidebench.features.mode import Cosine, Mode
from slidebench.grouping import grouped
from slidebench.models.model import Model
from slidebench.models.weights import Checkpoint
from slidebench.plugin.code import heavy_imports
from slidebench.results.record import TileFeatures
from slidebench.terminal import log, size_text


def unseen_checkpoints(models: Iterable[Model[Any]]) -> list[Checkpoint]:
    """Weights that this cache has seen need not be here: what they computed may be."""
    checkpoints = (model.checkpoint for model in models if model.checkpoint)
    return list({each.weights: each for each in checkpoints if each.digest() is None}.values())


def check_device(name: str) -> None:
    """The usual choices always work, and are not worth loading torch for."""
    if name not in ("auto", "cpu"):
        from slidebench.models.device import pick_device

        pick_device(name)


def fetch_all(checkpoints: Sequence[Checkpoint]) -> None:
    """Nothing is downloaded until all can be."""
    for checkpoint, size in zip(
        checkpoints, attempt_all(Checkpoint.check, checkpoints), strict=True
    ):
        if checkpoint.local() is None:
            log.info("Downloading %s (%s).", checkpoint.model, size_text(size))
            checkpoint.fetch()


def fetch_tile_weights(sources: Sequence[Extracted]) -> None:
    fetch_all([source.model.checkpoint for source in sources if source.model.checkpoint])
    for source in sources:
        source.rekey()


def extract_for(
    sources: Sequence[Extracted], slides: Sequence[str], device: str
) -> ExtractionSummary:
    """Loads torch only if something is missing."""
    if not (waiting := lacking(sources, slides)):
        return ExtractionSummary()
    with heavy_imports():
        from slidebench.extraction.engine import Extractor

    fetch_tile_weights(waiting)
    if len(waiting) > 1:
        # A faulty checkpoint must not surface only after another model's days of work.
        attempt_all(lambda source: source.model.build() is None, waiting)
    here = [slide for slide in slides if sources[0].slides[slide].can_be_tiled]
    return Extractor(device, keep_models=False).run(sources, here)


def in_one_precision(
    sources: Sequence[Extracted], slides: Sequence[str], extract: Callable[[], ExtractionSummary]
) -> ExtractionSummary:
    """Has `extract` make what is missing, and again what differs from the rest of the cohort."""
    for source in sources:
        source.precision = source.commonest_precision(slides)
    lacked = {source: [slide for slide in slides if source.lacks(slide)] for source in sources}
    _announce_odd_ones(sources, slides)
    summary = extract()
    # Only now is it known which precision the device has given.
    for source in sources:
        if source.precision is None or lacking([source], slides):
            fresh = [slide for slide in lacked[source] if source.stored(slide)]
            given = source.commonest_precision(fresh)
            source.precision = given or source.commonest_precision(slides)
    if lacking(sources, slides):
        _announce_odd_ones(sources, slides)
        summary.merge(extract())
    with reader_pool() as readers:
        readers.stop()  # They would hold their memory through all the training that follows.
    for source in (source for source in sources if source.name in summary.tiles):
        source.note_rate(summary.tiles[source.name], summary.rate(source.name), summary.device)
    log.info("%s", summary)
    return summary


def _announce_odd_ones(sources: Sequence[Extracted], slides: Sequence[str]) -> None:
    for source in sources:
        if odd := sum(source.lacks(slide) and bool(source.stored(slide)) for slide in slides):
            log.info(
                "Encoding %d slide(s) again with %s, since their cached features have another "
                "precision or decoding than the cohort is to have.",
                odd,
                source.name,
            )


def lacking(sources: Sequence[Extracted], slides: Sequence[str]) -> list[Extracted]:
    return [
        source
        for source in sources
        if any(source.slides[slide].can_be_tiled and source.lacks(slide) for slide in slides)
    ]


# @@ Stating the precision and decoding of a cohort's features, as their cache entries record it.


def report_arithmetic(
    sources: Sequence[Extracted], slides: Sequence[str]
) -> tuple[list[TileFeatures], list[str]]:
    """Returns how the features were made, and the notes on that, which it also logs."""
    rows, notes = [], []
    for source in sources:
        found = _arithmetic_of(source, slides)
        rows += found
        notes += _log_notes(source, found)
    return rows, notes


def _arithmetic_of(source: Extracted, slides: Sequence[str]) -> list[TileFeatures]:
    entries = (source.stored(slide) for slide in slides if slide not in source.failures)
    with_features = (entry for entry in entries if entry and "shape" in entry)
    found = []
    for key, alike in grouped(with_features, lambda e: (e["precision"], e["decoding"])).items():
        cosines = [Cosine(*entry["cosine"]) for entry in alike if entry.get("cosine")]
        found.append(
            TileFeatures(
                input=source.name,
                precision=key[0],
                decoding=key[1],
                slides=len(alike),
                median_cosine=min((cosine.median for cosine in cosines), default=None),
                worst_cosine=min((cosine.worst for cosine in cosines), default=None),
            )
        )
    return sorted(found, key=lambda made: -made.slides)


def _log_notes(source: Extracted, found: Sequence[TileFeatures]) -> list[str]:
    """Logs and returns what a reader of the scores must know about the features."""
    notes = []
    kinds = "; ".join(
        f"{f.precision} with {f.decoding} decoding, {f.slides} slide(s)" for f in found
    )
    is_lossy = any(source.is_lossy(made.model_dump()) for made in found)
    if is_lossy or len({made.precision for made in found}) > 1:
        notes.append(
            f"The cached {source.name} features serve as they are, though they were not all made "
            f"in one way without lossy shortcuts ({kinds}). A model may learn the difference. "
            "A run that has the slides encodes the odd ones again."
        )
        log.warning("%s", notes[-1])
    cosines = [(f.median_cosine, f.worst_cosine) for f in found if f.median_cosine is not None]
    if source.mode == Mode.FAST and cosines:
        median, worst = (min(column) for column in zip(*cosines, strict=True))
        notes.append(
            f"With --fast ({kinds}), {source.name} has a cosine to its exact features of "
            f"{median:.4f} in the median and {worst:.4f} at worst, on a sample of the tiles."
        )
        log.info("%s", notes[-1])
    return notes
