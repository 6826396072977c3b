"""Reading what is needed of slides before their tiles: resolutions and fingerprints."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from slidebench.cache.keys import files_digest
from slidebench.cache.metadata import MetadataStore
from slidebench.errors import SlideError, abbreviate
from slidebench.extraction.readers import MAX_READERS, Reader, ReaderPool, reader_pool
from slidebench.features.extracted import Extracted
from slidebench.parallel import core_count
from slidebench.slides.discover import SlideFile
from slidebench.slides.known import KnownSlide, each_slide
from slidebench.slides.resolution import is_believable
from slidebench.terminal import log


def read_headers(
    files: Mapping[str, SlideFile],
    stated_mpp: Mapping[str, float | None],
    metadata_store: MetadataStore,
    override_mpp: bool = False,
) -> tuple[dict[str, KnownSlide], dict[str, SlideError]]:
    def read_header(name: str) -> KnownSlide:
        file = files[name]
        known = KnownSlide(file, file.is_tile_folder, stated_mpp[name])
        if not file.is_tile_folder:
            read = partial(readers.call, name, _header_of, file)
            topic = f"headers{file.reader_key}"
            resolution, known.reading = metadata_store.about_files(topic, file.files, read)
            if not (override_mpp and known.stated_mpp):
                known.resolution = tuple(resolution) or None
        known.digest = metadata_store.known_digest(file.files)
        return known

    with reader_pool() as readers:
        known, failed = each_slide("Opening slides", files, read_header, MAX_READERS)
    if overruled := [
        name
        for name, slide in known.items()
        if slide.resolution
        and is_believable(slide.resolution)
        and slide.stated_mpp
        and abs(slide.resolution[0] / slide.stated_mpp - 1) > 0.1
    ]:
        log.warning(
            "These state another resolution than you did, and keep it: %s. If theirs is wrong, add "
            "`override_mpp: true` to the task, or --override-mpp to `extract`.",
            abbreviate(overruled),
        )
    return known, failed


def _header_of(file: SlideFile) -> tuple[list[float], str]:
    from slidebench.slides.formats import open_slide

    with open_slide(file.files[0], file.reader) as slide:
        return list(slide.mpp or ()), slide.reading


def fingerprint(
    name: str, slide: KnownSlide, metadata_store: MetadataStore, reader: Reader | ReaderPool
) -> None:
    """Reads a new or changed slide from end to end, once."""
    if slide.digest is None and slide.file:
        read = partial(reader.call, name, files_digest, slide.file.files)
        slide.digest = metadata_store.about_files("digests", slide.file.files, read)


def fingerprint_all(
    slides: Mapping[str, KnownSlide], metadata_store: MetadataStore
) -> dict[str, SlideError]:
    unread = [name for name, slide in slides.items() if slide.digest is None]
    with reader_pool() as readers:

        def read(name: str) -> None:
            fingerprint(name, slides[name], metadata_store, readers)

        return each_slide("Fingerprinting slides", unread, read, MAX_READERS)[1]


def fingerprint_while_cached(
    slides: Mapping[str, KnownSlide], sources: Sequence[Extracted], metadata_store: MetadataStore
) -> dict[str, SlideError]:
    """Fingerprints slides until one is new to the cache, and leaves the rest to extraction.
    Slides that have only moved need no model, or need it in the precision of their cached tiles."""
    unread = [name for name, slide in slides.items() if slide.digest is None]
    failed: dict[str, SlideError] = {}
    count = core_count()
    while unread and all(source.namespace.folder.is_dir() for source in sources):
        names, unread = unread[:count], unread[count:]
        failed |= fingerprint_all({name: slides[name] for name in names}, metadata_store)
        pairs = ((source, name) for source in sources for name in names if name not in failed)
        if any(source.lacks(name) and not source.reusable(name) for source, name in pairs):
            break
        count *= 2
    return failed


def possible_copies(slides: Mapping[str, KnownSlide]) -> dict[str, KnownSlide]:
    """Returns the slides that share their size with another. No other slide can be a copy."""
    if all(slide.digest for slide in slides.values()):
        return {}
    sizes = dict.fromkeys(slides, 0)
    for name, slide in slides.items():
        with suppress(OSError):  # Reading it will say what is wrong.
            sizes[name] = sum(file.stat().st_size for file in slide.file.files) if slide.file else 0
    counts = Counter(sizes.values())
    return {name: slides[name] for name, size in sizes.items() if counts[size] > 1}
