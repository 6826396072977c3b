"""One slide on its way through extraction."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slidebench.errors import SlideError
from slidebench.extraction.reader_process import Layout, open_tiles
from slidebench.extraction.readers import Reader
from slidebench.extraction.reuse import Reuse
from slidebench.features.extracted import Extracted
from slidebench.features.mode import Mode
from slidebench.slides.known import KnownSlide
from slidebench.slides.tiles import Decoding
from slidebench.specs.plugins import Tiling

_MAX_LOST_SHARE = 0.25


@dataclass(eq=False)
class SlideJob:
    name: str
    slide: KnownSlide
    tiling: Tiling
    mode: Mode
    sources: list[Extracted] = field(default_factory=list)
    """Those that lack this slide, which is known once it has been fingerprinted."""
    layout: Layout | None = None
    error: SlideError | None = None
    reuse: dict[Extracted, Reuse] = field(default_factory=dict)
    to_read: list[int] = field(default_factory=list)
    """The tiles that some source lacks, in the order that is quickest to read."""
    kept: list[int] = field(default_factory=list)
    """The tiles that have been read. Damaged ones are not among them."""
    is_read: bool = False
    unencoded: int = 0
    """How many tiles the models still hold, each counted once for each model."""
    _features: dict[Extracted, NDArray[np.floating]] = field(default_factory=dict)

    def open(self, reader: Reader) -> Layout:
        """Only the first reader to open a slide looks for its tissue."""
        coords = self.layout.coords if self.layout else None
        layout = reader.call(self.name, open_tiles, self.slide, self.tiling, coords)
        self.layout = self.layout or layout
        return self.layout

    def find_reusable(self, precisions: Mapping[Extracted, str]) -> None:
        """`precisions` are those of the models that run now."""
        assert self.layout is not None and self.layout.coords is not None
        self.sources = [source for source in self.sources if source in precisions]
        is_wanted = np.zeros(len(self.layout.order), bool)
        for source in self.sources:
            precision = precisions[source]
            if found := Reuse.find(source, self.name, self.layout.coords, precision, self.decoding):
                self.reuse[source] = found
            is_wanted |= ~found.is_cached if found else True
        self.to_read = self.layout.order[is_wanted[self.layout.order]].tolist()

    def lacked_by(
        self, source: Extracted, rows: list[int], pixels: Tensor
    ) -> tuple[list[int], Tensor]:
        """Some of the tiles may have been read only for another model."""
        if source not in self.reuse:
            return rows, pixels
        places = np.flatnonzero(self.reuse[source].rows[rows] < 0).tolist()
        return [rows[place] for place in places], pixels[places]

    @property
    def px(self) -> int | None:
        """The size that tiles are brought to before a model's own resizing."""
        return None if self.slide.is_ready_cut else self.tiling.px

    @property
    def decoding(self) -> Decoding:
        if self.mode == Mode.EXACT:
            return Decoding.REFERENCE
        is_scaled = self.mode == Mode.FAST and self.layout and self.layout.can_scale
        return Decoding.SCALED if is_scaled else Decoding.DIRECT

    def collect(self, source: Extracted, rows: list[int], features: NDArray[np.float32]) -> None:
        assert self.layout is not None
        self.unencoded -= len(rows)
        peaks = np.abs(features).max(axis=1)
        if not np.isfinite(peaks).all():
            self.error = SlideError("features are not finite", f"from {source.name}")
            return
        found = features if self.mode == Mode.EXACT else _rounded(features, peaks)
        if (bag := self._features.get(source)) is None:
            bag = np.empty((len(self.layout.order), found.shape[1]), found.dtype)
        with np.errstate(invalid="ignore"):  # Rows that are not filled yet may hold anything.
            self._features[source] = bag = bag.astype(np.result_type(bag, found), copy=False)
        bag[rows] = found

    def store(self, metadata: Mapping[Extracted, Mapping[str, Any]]) -> None:
        """Writes each source's features with its `metadata`, or raises the slide's error."""
        if self.error:
            raise self.error
        assert self.layout is not None
        if not (count := len(self.layout.order)):
            reason = "no tile in its mask" if self.slide.mask else "no tissue found"
            raise self.layout.refusal or SlideError(reason, is_final=True)
        kept = np.setdiff1d(np.arange(count), np.setdiff1d(self.to_read, self.kept))
        lost = count - len(kept)
        if not len(kept) or lost > max(1, _MAX_LOST_SHARE * count):
            raise SlideError("damaged image data", f"{lost} of {count} tiles are lost")
        arrays = self.picture()
        shared: dict[str, Any] = {"lost_tiles": lost, "decoding": self.decoding}
        if self.layout.coords is not None:
            arrays["coords"], shared["geometry"] = self.layout.coords[kept], self.layout.geometry
            shared["doubts"] = self.layout.doubts
        for source, reuse in self.reuse.items():
            self._features[source] = reuse.complete(self._features.get(source))
        for source, features in self._features.items():
            arrays["features"] = features[kept] if lost else features
            source.put(self.name, arrays, {**shared, **metadata[source]})

    def picture(self) -> dict[str, NDArray[Any]]:
        """It is kept with the features, so that a thumbnail never needs the slide again."""
        if self.layout is None or not self.layout.overview_jpeg:
            return {}
        return {"overview": np.frombuffer(self.layout.overview_jpeg, np.uint8)}

    def release(self) -> None:
        self.layout, self.to_read, self.kept, self.reuse, self._features = None, [], [], {}, {}


def _rounded(features: NDArray[np.float32], peaks: NDArray[np.float32]) -> NDArray[np.floating]:
    """Float16 takes half the disk. A tile outside its range stays as it is, and the slide's other
    tiles are still rounded, since they must not depend on it."""
    fits = (peaks > 0.01) & (peaks < 60_000)
    half = torch.from_numpy(features).half().numpy()  # NumPy's own cast is many times slower.
    return half if fits.all() else np.where(fits[:, None], half, features)
