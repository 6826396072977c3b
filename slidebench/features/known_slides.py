"""Slides by what they are rather than where they lie."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

from slidebench.cache.notes import Notes
from slidebench.errors import SlideError, some
from slidebench.parallel import core_count, map_ahead, stop_if_unwanted, thread_pool
from slidebench.progress import log, progress
from slidebench.slides.discover import SlideFile
from slidebench.slides.resolution import Resolution, refuse_coarse, settle
from slidebench.slides.watch import Watch
from slidebench.specs.plugins import Tiling

Found = TypeVar("Found")

_RUNS_A_WORKER = 200


@dataclass
class KnownSlide:
    file: SlideFile | None
    """None where only the cache remembers the slide."""
    is_ready_cut: bool
    stated_mpp: float | None = None
    resolution: Resolution | None = None
    digest: str | None = None
    shift: tuple[float, float] = (0, 0)
    """Moves its grid right and down, by shares of a tile. Overlapping tiles are several grids."""

    @property
    def mpp(self) -> float:
        return settle(self.resolution, self.stated_mpp)

    def check(self, tiling: Tiling) -> None:
        if not self.is_ready_cut:
            refuse_coarse(self.mpp, tiling)


def each_slide(
    label: str, slides: Iterable[str], work: Callable[[str], Found], most: int | None = None
) -> tuple[dict[str, Found], dict[str, SlideError]]:
    """Do some reading for each slide on up to `most` cores. Gives what worked and what did not."""

    def attempt(slide: str) -> Found | SlideError:
        stop_if_unwanted()
        try:
            return work(slide)
        except SlideError as error:
            return error.bare()
        except OSError as error:
            return SlideError("unreadable file", str(error))

    names, workers = list(slides), min(core_count(), most or core_count())
    # Where all is remembered, handing a slide to a thread costs more than its work.
    size = 1 + len(names) // (workers * _RUNS_A_WORKER)
    runs = [names[start : start + size] for start in range(0, len(names), size)]
    found, failed = {}, {}
    with thread_pool(workers) as pool, progress(label, len(names)) as advance:
        outcomes = map_ahead(pool, lambda run: [*map(attempt, run)], runs, 8 * workers)
        for name, outcome in zip(names, chain.from_iterable(outcomes), strict=True):
            if isinstance(outcome, SlideError):
                failed[name] = outcome
            else:
                found[name] = outcome
            advance(1)
    return found, failed


def read_headers(
    files: Mapping[str, SlideFile], stated_mpp: Mapping[str, float | None], notes: Notes
) -> tuple[dict[str, KnownSlide], dict[str, SlideError]]:
    def header(file: SlideFile) -> list[float]:
        from slidebench.slides.formats import open_slide

        with open_slide(file.files[0]) as slide:
            return list(slide.mpp or ())

    def know(name: str) -> KnownSlide:
        file = files[name]
        known = KnownSlide(file, file.is_tile_folder, stated_mpp[name])
        if not file.is_tile_folder:
            read = partial(Watch(name).read, partial(header, file))
            known.resolution = tuple(notes.about_files("mpp", file.files, read)) or None
        known.digest = notes.known_digest(file.files)
        return known

    known, failed = each_slide("Opening slides", files, know)
    if overruled := [
        name
        for name, slide in known.items()
        if slide.resolution
        and slide.stated_mpp
        and abs(slide.resolution[0] / slide.stated_mpp - 1) > 0.1
    ]:
        log.warning(
            "These state another resolution than you did, and keep it: %s.", some(overruled)
        )
    return known, failed


def read_digests(slides: Mapping[str, KnownSlide], notes: Notes) -> dict[str, SlideError]:
    """Reads each new or changed slide from end to end, once."""

    def digest(name: str) -> None:
        if file := slides[name].file:
            slides[name].digest = Watch(name).read(lambda: notes.digest(file.files))

    unread = [name for name, slide in slides.items() if slide.digest is None]
    return each_slide("Fingerprinting slides", unread, digest)[1]
