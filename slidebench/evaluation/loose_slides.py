"""This module finds and extracts slides that belong to no task, for `extract` and `predict`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from slidebench.cluster.executor import Executor
from slidebench.errors import UserError, abbreviate, raise_all
from slidebench.evaluation.tile_features import (
    extract_features,
    fingerprint_before_extraction,
    fingerprint_on_workers,
    report_arithmetic,
)
from slidebench.features.extracted import Extracted
from slidebench.models.model import unseen_checkpoints
from slidebench.models.weights import fetch_all
from slidebench.slides.discover import SlideFile, discover, slide_at
from slidebench.slides.known import KnownSlide
from slidebench.slides.masks.attach import without_masks
from slidebench.slides.reader_choice import SlideReaders


def check_mpp(mpp: float | None, override_mpp: bool) -> None:
    if mpp is not None and not 0 < mpp < float("inf"):
        raise UserError(f"--mpp must be a positive number of microns a pixel, not {mpp}.")
    if override_mpp and mpp is None:
        raise UserError("--override-mpp needs --mpp.")


def find_slides(
    paths: Sequence[Path | str],
    masks: Path | None,
    readers: SlideReaders,
    is_unwanted: Callable[[SlideFile], bool] = lambda _: False,
) -> dict[str, SlideFile]:
    """Returns the slides at or below the paths, by name."""
    slides = []
    for given in paths:
        path = Path(given).expanduser()
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        found = discover(path, None, readers) if path.is_dir() else [slide_at(path, readers)]
        found = [slide for slide in found if not is_unwanted(slide)]
        if not found:
            raise UserError(f"{path} holds no slide.")
        slides += found
    # A pattern such as *.tiff names the masks among the slides.
    if masks and not (slides := without_masks(slides, masks)):
        raise UserError(f"There are only masks, and no slides, in {abbreviate(paths)}.")
    by_name: dict[str, dict[Path, SlideFile]] = defaultdict(dict)
    for slide in slides:
        by_name[slide.name][slide.path.resolve()] = slide
    raise_all(
        [
            f"{abbreviate(slide.path for slide in same.values())} would share the name '{name}'. "
            "Rename one, or give them to two commands with different --out."
            for name, same in by_name.items()
            if len(same) > 1
        ][:5]
    )
    return {name: same.popitem()[1] for name, same in by_name.items()}


def extract_usable(
    sources: Sequence[Extracted], known: Mapping[str, KnownSlide], executor: Executor
) -> None:
    """Extracts what the cache lacks of the slides that some source has not yet given up."""
    wanted = {name: known[name] for name in known if any(name not in s.failures for s in sources)}
    if not wanted:
        return
    cache = sources[0].cache
    fetch_all(unseen_checkpoints(source.model for source in sources))
    fingerprint_on_workers(wanted, cache, executor)
    unread = fingerprint_before_extraction(wanted, sources, cache, executor)
    for source in sources:
        source.fail(unread)
    extract_features(sources, list(wanted), executor)
    report_arithmetic(sources, list(wanted))
