"""Stating the precision and decoding of a cohort's features, as their cache entries record it."""

from collections.abc import Sequence

from slidebench.features.extracted import Extracted
from slidebench.features.mode import Cosine, Mode
from slidebench.grouping import grouped
from slidebench.progress import log
from slidebench.report.record import TileFeatures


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
