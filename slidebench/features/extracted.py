"""One tile encoder's features for a set of slides, as the cache holds them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from numpy.typing import NDArray

from slidebench.cache.keys import key_of
from slidebench.cache.store import Cache, Shelf
from slidebench.errors import SlideError, UserError
from slidebench.features.bags import BagFacts, StoredBag
from slidebench.features.mode import Mode
from slidebench.models.model import Model
from slidebench.slides.known import KnownSlide
from slidebench.specs.plugins import TileEncoderSpec

TILING_VERSION = 1
"""Raise it when the same slide and tiling would give other tiles."""
ENTRY_FORMAT = 2
_LOSSY = {"int8", "scaled"}


class Extracted:
    def __init__(
        self,
        name: str,
        model: Model[TileEncoderSpec],
        slides: Mapping[str, KnownSlide],
        cache: Cache,
        mode: Mode,
    ) -> None:
        self.name, self.model, self.slides = name, model, slides
        self.cache, self.mode, self.tiling = cache, mode, model.spec.tiling
        self.failures: dict[str, SlideError] = {}
        """This run's. They may pass, so they are never stored."""
        self.precision: str | None = None
        """What new features are made in. None leaves it to the device."""
        self.keyed_as: Sequence[str] | None = None
        """Stands in for the entries' precision and decoding in keys, to check an earlier result."""
        self.on_stored: Callable[[str], object] | None = None
        """Hears of each slide whose features have just been written."""
        self._redoes_odd_ones = False
        self._stored: dict[str, dict[str, Any]] = {}

    @cached_property
    def shelf(self) -> Shelf:
        label = self.model.spec.name + ("" if self.mode == Mode.DEFAULT else f" ({self.mode})")
        mode = {Mode.EXACT: True, Mode.DEFAULT: False}.get(self.mode, self.mode)
        return self.cache.shelf("features", key_of(self.model.key(), mode), label)

    def rekey(self) -> None:
        """A download may bring other weights than the cache remembered."""
        if self.model.checkpoint and self.__dict__.pop("shelf", None) != self.shelf:
            self._stored.clear()

    def entry(self, slide: str) -> str:
        known = self.slides[slide]
        if known.is_ready_cut:
            return key_of(known.digest)
        grid = [self.tiling.px, self.tiling.mpp, TILING_VERSION]
        return key_of(known.digest, known.mpp, *grid, *[known.shift] * any(known.shift))

    def key(self, slide: str) -> str:
        """Stands for the slide's features. What was computed from them must not outlive their
        being encoded again, so their arithmetic counts, except in entries of the first format."""
        if (arithmetic := self.keyed_as) is None:
            stored = self.stored(slide) or {}
            arithmetic = [stored["precision"], stored["decoding"]] if "format" in stored else []
        columns = self.model.spec.columns
        return key_of(self.shelf.folder.name, self.entry(slide), columns, *arithmetic)

    def of(self, slides: Mapping[str, KnownSlide]) -> "Extracted":
        """The same features, of other slides."""
        other = Extracted(self.name, self.model, slides, self.cache, self.mode)
        other.precision = self.precision
        return other

    def stored(self, slide: str) -> dict[str, Any] | None:
        """None also for a slide that has not been fingerprinted."""
        if (facts := self._stored.pop(slide, None) or self._read_stored(slide)) is None:
            return None
        if not self._is_odd(slide, facts):  # An odd one is about to be replaced.
            self._stored[slide] = facts
        return facts

    def _read_stored(self, slide: str) -> dict[str, Any] | None:
        if self.slides[slide].digest is None:
            return None
        entry, topic = self.entry(slide), f"facts-{self.shelf.folder.name}"
        read = partial(self.shelf.facts, entry)
        # Remembered, because opening a cohort's files takes minutes.
        with suppress(OSError):
            return self.cache.notes.about_files(topic, [self.shelf.path(entry)], read) or None
        return None

    def lacks(self, slide: str) -> bool:
        if slide in self.failures:
            return False
        return (stored := self.stored(slide)) is None or self._is_odd(slide, stored)

    def agree_on_precision(self, slides: Sequence[str]) -> None:
        """Takes the commonest precision among these slides' entries, unless more are missing than
        have it. From now on an entry is odd, and is made again, if it has another or is lossy."""
        self._redoes_odd_ones, self.precision = True, None
        missing, counts = 0, Counter[str]()
        for slide in slides:
            if self.lacks(slide):
                missing += 1
            elif slide not in self.failures and "shape" in (stored := self._stored[slide]):
                counts[stored["precision"]] += 1
        # In a tie float16 loses, since a CPU has to emulate it.
        commonest = min(counts, key=lambda name: (-counts[name], name == "float16"), default=None)
        self.precision = commonest if commonest and counts[commonest] >= missing else None

    def is_lossy(self, stored: Mapping[str, Any]) -> bool:
        """Earlier releases took the shortcuts of --fast by default, on large slides."""
        return self.mode != Mode.FAST and bool(_LOSSY & {stored["precision"], stored["decoding"]})

    def _is_odd(self, slide: str, stored: Mapping[str, Any]) -> bool:
        if not (self._redoes_odd_ones and "shape" in stored and self.slides[slide].file):
            return False
        return self.is_lossy(stored) or self.precision not in (None, stored["precision"])

    def put(self, slide: str, arrays: Mapping[str, NDArray[Any]], facts: Mapping[str, Any]) -> None:
        about = {"format": ENTRY_FORMAT, "shape": arrays["features"].shape, **facts}
        self.shelf.put(self.entry(slide), arrays, about)
        if self.on_stored:
            self.on_stored(slide)

    def put_empty(self, slide: str, why: SlideError, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.shelf.put(self.entry(slide), arrays, {"reason": why.reason, "detail": why.detail})

    def facts(self, slide: str) -> BagFacts:
        if slide in self.failures or (stored := self.stored(slide)) is None:
            raise self.failures.get(slide) or SlideError("neither slide nor features are here")
        if "reason" in stored:
            raise SlideError(stored["reason"], stored["detail"])
        tiles, width = stored["shape"]
        kept = len(range(width)[self._columns])
        return BagFacts(self.key(slide), tiles, kept, "geometry" in stored, stored["lost_tiles"])

    def note_rate(self, tiles: int, rate: float, device: str | None) -> None:
        """Keeps the longest measurement, for results that come from the cache."""
        if tiles > (self.rate() or {"tiles": 0})["tiles"]:
            noted = {"tiles": tiles, "rate": rate, "device": device}
            self.cache.notes.put("rates", self.shelf.folder.name, noted)

    def rate(self) -> dict[str, Any] | None:
        noted: dict[str, Any] | None = self.cache.notes.get("rates", self.shelf.folder.name)
        return noted

    def geometry(self, slide: str) -> dict[str, Any]:
        return dict((self.stored(slide) or {}).get("geometry", {}))

    def load(self, slide: str) -> StoredBag:
        if (arrays := self.shelf.arrays(self.entry(slide))) is None:
            self.shelf.path(self.entry(slide)).unlink(missing_ok=True)
            raise UserError(
                f"The cached features of '{slide}' went missing. Run again to redo them."
            )
        size = self.geometry(slide).get("patch_size_level0")
        return StoredBag(arrays["features"][:, self._columns], arrays.get("coords"), size)

    @property
    def _columns(self) -> slice:
        return slice(*self.model.spec.columns or (None,))
