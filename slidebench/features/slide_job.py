"""One slide on its way through extraction."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError
from slidebench.features import shortcuts
from slidebench.features.extracted import Extracted
from slidebench.features.known_slides import KnownSlide
from slidebench.features.lanes import Features
from slidebench.features.resize import resize
from slidebench.features.tile_model import TileModel
from slidebench.parallel import stop_if_unwanted
from slidebench.slides.blocks import Pixels
from slidebench.slides.tiles import Decoding, FolderTiles, GridTiles, Tiles
from slidebench.slides.watch import Watch
from slidebench.specs.plugins import Tiling

CHECK_TILES = 8
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_MAX_LOST_SHARE = 0.25


def open_tiles(slide: KnownSlide, tiling: Tiling) -> Tiles:
    assert slide.file is not None
    if slide.is_ready_cut:
        return FolderTiles(slide.file.files)
    return GridTiles(slide.file.files[0], slide.mpp, tiling, slide.shift)


def read_tiles(tiles: Tiles, indices: Iterable[int], decoding: Decoding) -> dict[int, Pixels]:
    """At the tiling's size. Damaged tiles are left out."""
    found = {}
    for index in indices:
        stop_if_unwanted()
        if (pixels := tiles.read(index, decoding)) is not None:
            found[index] = resize(pixels, tiles.px, "bicubic", decoding == Decoding.REFERENCE)
    return found


@dataclass
class Batch:
    job: "SlideJob"
    indices: list[int]
    is_last: bool
    kept: list[int] = field(default_factory=list)
    features: dict[Extracted, Features] = field(default_factory=dict)
    read_s: float = 0
    model_s: dict[Extracted, float] = field(default_factory=dict)


@dataclass
class SlideJob:
    slide: str
    tiles: Tiles | None = None
    error: SlideError | None = None
    read_s: float = 0
    models: dict[Extracted, TileModel] = field(default_factory=dict)
    decoding: Decoding = Decoding.REFERENCE
    _features: dict[Extracted, Features] = field(default_factory=dict)
    _kept: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._watch = Watch(self.slide)

    def open(self, known: KnownSlide, tiling: Tiling) -> None:
        self.tiles = self._watch.read(partial(open_tiles, known, tiling))

    def _read(self, indices: list[int], decoding: Decoding) -> dict[int, Pixels]:
        assert self.tiles is not None
        return self._watch.read(partial(read_tiles, self.tiles, indices, decoding))

    def sample(self, decoding: Decoding = Decoding.REFERENCE) -> list[Pixels]:
        """A few tiles from all over the slide."""
        if self.tiles is None or self.error:
            return []
        count = min(CHECK_TILES, self.tiles.count)
        # At equal steps, all could fall in one column of a rectangle of tissue.
        places = np.arange(count) + (0.5 + np.arange(count) * _GOLDEN_RATIO) % 1
        spread = (places * self.tiles.count / max(count, 1)).astype(int)
        try:
            return list(self._read(spread.tolist(), decoding).values())
        except SlideError as error:
            self.error = error
            return []

    def assign(self, models: Mapping[Extracted, TileModel]) -> None:
        """Chooses the slide's shortcuts."""
        self.models = dict(models)
        if self.tiles is None or any(model.exact for model in models.values()):
            return
        self.decoding = Decoding.DIRECT
        can_scale = self.tiles.can_scale
        is_large = self.tiles.count >= shortcuts.MIN_TILES
        if is_large and (can_scale or any(model.in_int8() for model in models.values())):
            if not (sample := self.sample()):
                return
            trial = shortcuts.Trial(models, sample)
            self.models = trial.models
            if can_scale and trial.accepts(self.sample(Decoding.SCALED)):
                self.decoding = Decoding.SCALED

    def batches(self, size: int, readers: int) -> Iterable[Batch]:
        tiles = self.tiles if self.models else None
        order = tiles.plan_reading(size, readers).tolist() if tiles else []
        for start in range(0, max(len(order), 1), size):
            yield Batch(self, order[start : start + size], is_last=start + size >= len(order))

    def encode(self, batch: Batch) -> None:
        if self.tiles is None or self.error:
            return
        started = perf_counter()
        pixels = self._read(batch.indices, self.decoding)
        batch.kept, inputs = list(pixels), {}
        for source, model in self.models.items() if pixels else ():
            if (prepare := model.preparation) not in inputs:
                inputs[prepare] = prepare(list(pixels.values()))
            called = perf_counter()
            batch.features[source], batch.model_s[source] = model.encode(inputs[prepare])
            started += perf_counter() - called
        batch.read_s = perf_counter() - started

    def collect(self, batch: Batch) -> None:
        for source, features in batch.features.items():
            assert self.tiles is not None
            if source not in self._features:
                self._features[source] = np.empty((self.tiles.count, features.shape[1]), np.float32)
            self._features[source][batch.kept] = features
        self._kept += batch.kept

    def store(self) -> None:
        """Raises the slide's error, if it has one."""
        if self.error:
            raise self.error
        assert self.tiles is not None
        if not self.tiles.count:
            raise SlideError("no tissue found", is_final=True)
        kept, lost = np.sort(self._kept), self.tiles.count - len(self._kept)
        if self.models and (not len(kept) or lost > max(1, _MAX_LOST_SHARE * self.tiles.count)):
            raise SlideError("damaged image data", f"{lost} of {self.tiles.count} tiles are lost")
        arrays = self.picture()
        facts: dict[str, Any] = {"lost_tiles": lost, "decoding": self.decoding}
        if isinstance(self.tiles, GridTiles) and self.models:
            arrays["coords"], facts["geometry"] = self.tiles.coords[kept], self.tiles.geometry()
        for source, model in self.models.items():
            features = self._features.pop(source)
            arrays["features"] = features[kept] if lost else features
            source.put(self.slide, arrays, facts | {"precision": model.precision})

    def picture(self) -> dict[str, NDArray[Any]]:
        """Kept with the features, so that a thumbnail never needs the slide again."""
        if not isinstance(self.tiles, GridTiles):
            return {}
        return {"overview": np.frombuffer(self.tiles.overview_jpeg, np.uint8)}

    def close(self) -> None:
        # Closing a file waits for its reads.
        if self.tiles and not self._watch.is_given_up:
            self.tiles.close()
        self.tiles = None
        self._features.clear()
