"""A known slide has what planning has learnt about a file: its content's digest, scale and mask."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain

from slidebench.errors import Outcome, SlideError
from slidebench.parallel import core_count, map_ahead, stop_if_unwanted, thread_pool
from slidebench.plugin.specs import Tiling
from slidebench.slides.discover import SlideFile
from slidebench.slides.masks import Mask
from slidebench.slides.resolution import Resolution, choose_mpp, refuse_coarse
from slidebench.terminal import progress

TISSUE_RULE = 2
"""Raise this version when the same slide and tiling would give other tiles of the grid."""
FIRST_TISSUE_RULE = 1
"""Its features are still in users' caches, though nothing here can choose tiles by it."""
_BATCHES_A_WORKER = 200


@dataclass
class KnownSlide:
    file: SlideFile | None
    """A slide that only the cache remembers has no file."""
    is_pretiled: bool
    stated_mpp: float | None = None
    resolution: Resolution | None = None
    digest: str | None = None
    reading: str = ""
    """This is the open slide's `Slide.reading`."""
    tissue_rule: int = TISSUE_RULE
    mask: Mask | None = None
    shift: tuple[float, float] = (0, 0)
    """This moves the grid right and down by shares of a tile, for a heatmap's overlapping grids."""

    @property
    def can_be_tiled(self) -> bool:
        return bool(self.file) and (self.is_pretiled or self.tissue_rule == TISSUE_RULE)

    @property
    def mpp(self) -> float:
        return choose_mpp(self.resolution, self.stated_mpp)

    def check(self, tiling: Tiling) -> None:
        if not self.is_pretiled:
            refuse_coarse(self.mpp, tiling)


def each_slide(
    label: str, slides: Iterable[str], work: Callable[[str], Outcome], most: int | None = None
) -> tuple[dict[str, Outcome], dict[str, SlideError]]:
    """Call `work` for each slide on up to `most` cores. Return the results and the failures."""

    def attempt(slide: str) -> Outcome | SlideError:
        stop_if_unwanted()
        try:
            return work(slide)
        except SlideError as error:
            return error.bare()
        except OSError as error:
            return SlideError("unreadable file", str(error))

    names, workers = list(slides), min(core_count(), most or core_count())
    # Where everything is cached, handing a slide to a thread costs more than its work.
    size = 1 + len(names) // (workers * _BATCHES_A_WORKER)
    batches = [names[start : start + size] for start in range(0, len(names), size)]
    found, failed = {}, {}
    with thread_pool(workers) as pool, progress(label, len(names)) as advance:
        outcomes = map_ahead(pool, lambda batch: list(map(attempt, batch)), batches, 8 * workers)
        for name, outcome in zip(names, chain.from_iterable(outcomes), strict=True):
            if isinstance(outcome, SlideError):
                failed[name] = outcome
            else:
                found[name] = outcome
            advance(1)
    return found, failed
