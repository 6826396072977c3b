"""One vector a unit, cached by the content of the unit's bags."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import key_of
from slidebench.cache.store import Cache, Shelf
from slidebench.cohort.questions import Unit
from slidebench.errors import UserError
from slidebench.features.bags import BagFacts, BagSource, StoredBag, views_of
from slidebench.models.model import Model
from slidebench.parallel import core_count, map_ahead, thread_pool
from slidebench.progress import log, progress
from slidebench.registry.code import load_code
from slidebench.specs.plugins import SlideEncoderSpec

Vectors = dict[str, NDArray[np.float32]]

_SAVE_EVERY_S = 60
MAX_READERS = 8
"""Each holds a unit's bags."""


@dataclass(frozen=True)
class Inputs:
    """An encoder's tile features for a list of units."""

    sources: Sequence[BagSource]
    facts: Sequence[Mapping[str, BagFacts]]
    units: Sequence[Unit]

    @cached_property
    def widths(self) -> list[int]:
        return [facts[self.units[0].slides[0]].width for facts in self.facts]

    @cached_property
    def tiles(self) -> list[int]:
        return [sum(self.facts[0][slide].tiles for slide in unit.slides) for unit in self.units]

    @cached_property
    def keys(self) -> list[str]:
        return [
            unit_key([facts[slide] for facts in self.facts] for slide in unit.slides)
            for unit in self.units
        ]


def unit_key(slides: Iterable[Iterable[BagFacts]]) -> str:
    """For each of a unit's slides, its facts in each input."""
    return key_of([[facts.key for facts in inputs] for inputs in slides])


def is_pooling(model: Model[SlideEncoderSpec]) -> bool:
    return model.spec.on_arrays is not None and not model.checkpoint


def array_pooling(spec: SlideEncoderSpec) -> Callable[[Sequence[StoredBag]], NDArray[np.float32]]:
    assert spec.on_arrays is not None
    pool = partial(load_code(spec.on_arrays), **spec.options)
    return lambda bags: np.asarray(pool([bag.features for bag in bags]), np.float32)


def embed_units(
    model: Model[SlideEncoderSpec], inputs: Inputs, cache: Cache, device_name: str
) -> tuple[NDArray[np.float32], str]:
    """The embeddings, and a key that stands for all of them."""
    widths, keys, units = inputs.widths, inputs.keys, inputs.units
    state = model.key(widths)
    shelf = _shelf(cache, model, state)
    vectors = _read_packs(shelf, set(keys))
    if todo := {key: unit for key, unit in zip(keys, units, strict=True) if key not in vectors}:
        fresh = _embedder(model, inputs, device_name)(todo.values())
        if model.checkpoint and model.key(widths) != state:
            # The download brought other weights than the cache remembered.
            return embed_units(model, inputs, cache, device_name)
        pack: Vectors = {}
        saved_at = monotonic()
        try:
            with progress(f"Embedding ({model.spec.name})", len(todo)) as advance:
                for (key, unit), vector in zip(todo.items(), fresh, strict=True):
                    if not np.isfinite(vector).all():
                        name, slide = model.spec.name, unit.slides[0]
                        raise UserError(f"{name} gave values that are not finite for '{slide}'.")
                    pack[key] = vectors[key] = vector
                    advance(1)
                    if monotonic() - saved_at > _SAVE_EVERY_S:
                        _write_pack(shelf, pack)
                        pack, saved_at = {}, monotonic()
        finally:
            _write_pack(shelf, pack)
    embeddings = np.stack([vectors[key] for key in keys])
    if len(units) > 1 and np.ptp(embeddings, axis=0).max() <= 1e-4 * np.abs(embeddings[0]).max():
        log.warning("%s embeds all units alike. Check its inputs.", model.spec.name)
    return embeddings, key_of(state, keys)


def _embedder(
    model: Model[SlideEncoderSpec], inputs: Inputs, device_name: str
) -> Callable[[Iterable[Unit]], Iterator[NDArray[np.float32]]]:
    if not is_pooling(model):
        from slidebench.features.slide_model import SlideModel

        encoder = SlideModel(model, inputs.widths, device_name)
        return lambda units: encoder.embed((unit.slides for unit in units), inputs.sources)
    pool = array_pooling(model.spec)

    def pooled(unit: Unit) -> NDArray[np.float32]:
        (bags,) = views_of(unit.slides, inputs.sources, by_slide=False)
        return pool(bags)

    def on_all_cores(units: Iterable[Unit]) -> Iterator[NDArray[np.float32]]:
        workers = min(core_count(), MAX_READERS)
        with thread_pool(workers) as threads:
            yield from map_ahead(threads, pooled, units, 2 * workers)

    return on_all_cores


def unembedded(model: Model[SlideEncoderSpec], inputs: Inputs, cache: Cache) -> list[int]:
    """The rows of the units whose embeddings the cache lacks."""
    shelf = _shelf(cache, model, model.key(inputs.widths))
    kept = _read_packs(shelf, set(inputs.keys))
    return [row for row, key in enumerate(inputs.keys) if key not in kept]


def keep(model: Model[SlideEncoderSpec], inputs: Inputs, cache: Cache, vectors: Vectors) -> None:
    """For embeddings that were computed on the way."""
    shelf = _shelf(cache, model, model.key(inputs.widths))
    kept = _read_packs(shelf, set(vectors))
    _write_pack(shelf, {key: vector for key, vector in vectors.items() if key not in kept})


def _shelf(cache: Cache, model: Model[SlideEncoderSpec], state: str) -> Shelf:
    return cache.shelf("embeddings", state, model.spec.name)


def _write_pack(shelf: Shelf, pack: Vectors) -> None:
    """Many units to a file: a file each would cost more to open than a mean does to compute."""
    if pack:
        arrays = {"keys": np.array(list(pack), "S"), "embeddings": np.stack(list(pack.values()))}
        shelf.put(key_of(list(pack)), arrays, {"units": len(pack)})


def _read_packs(shelf: Shelf, wanted: set[str]) -> Vectors:
    vectors = {}
    for entry in shelf.entries():
        index = shelf.arrays(entry, "keys")
        keys = index["keys"].astype(str).tolist() if index else []
        if not wanted.isdisjoint(keys) and (pack := shelf.arrays(entry, "embeddings")):
            rows = zip(keys, pack["embeddings"], strict=True)
            vectors.update({key: row for key, row in rows if key in wanted})
    return vectors
