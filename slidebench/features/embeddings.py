"""This module embeds each unit as one vector, which is cached by the content of the unit's bags."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import key_of
from slidebench.cache.store import Cache, Namespace
from slidebench.cohort.design import Unit
from slidebench.errors import UserError
from slidebench.features.bags import BagMetadata, BagSource, views_of
from slidebench.models.model import Model
from slidebench.parallel import core_count, map_ahead, thread_pool
from slidebench.plugin.code import load_code
from slidebench.plugin.specs import SlideEncoderSpec
from slidebench.plugin.tracking import refuse_untracked
from slidebench.terminal import log, progress

Vectors = dict[str, NDArray[np.float32]]

_SAVE_EVERY_S = 60
MAX_READERS = 8
"""Threads are limited because each holds a unit's bags in memory."""


@dataclass(frozen=True)
class Inputs:
    """A slide encoder's inputs are the tile features of a list of units, from each source."""

    sources: Sequence[BagSource]
    metadata: Sequence[Mapping[str, BagMetadata]]
    units: Sequence[Unit]

    @cached_property
    def widths(self) -> list[int]:
        return [metadata[self.units[0].slides[0]].width for metadata in self.metadata]

    @cached_property
    def tiles(self) -> list[int]:
        return [sum(self.metadata[0][slide].tiles for slide in unit.slides) for unit in self.units]

    @cached_property
    def keys(self) -> list[str]:
        return [
            key_of([[metadata[slide].key for metadata in self.metadata] for slide in unit.slides])
            for unit in self.units
        ]


@dataclass(frozen=True)
class Embedded:
    vectors: NDArray[np.float32]
    key: str
    """This one cache key identifies all the vectors together."""
    precision: str


def embed_units(
    model: Model[SlideEncoderSpec], inputs: Inputs, cache: Cache, device_name: str, exact: bool
) -> Embedded:
    """Embed all units in one precision: one in which all are cached, or else the device's."""
    state, wanted = model.key(inputs.widths), set(inputs.keys)
    for precision in _allowed_precisions(exact):
        vectors = _read_packs(_namespace(cache, model, state_in(precision, state)), wanted)
        if len(vectors) == len(wanted):
            break
    else:
        rows = range(len(inputs.units))
        precision, vectors = embed_rows(model, inputs, rows, cache, device_name, exact)
        if model.checkpoint:  # A download may have brought other weights.
            state = model.key(inputs.widths)
    embeddings = np.stack([vectors[key] for key in inputs.keys])
    return Embedded(embeddings, key_of(state_in(precision, state), inputs.keys), precision)


def warn_if_alike(model: Model[SlideEncoderSpec], embedded: Embedded) -> None:
    embeddings = embedded.vectors
    spread = np.ptp(embeddings, axis=0).max()
    if len(embeddings) > 1 and spread <= 1e-4 * np.abs(embeddings[0]).max():
        log.warning("%s embeds all units alike. Check its inputs.", model.spec.name)


def embed_rows(
    model: Model[SlideEncoderSpec],
    inputs: Inputs,
    rows: Sequence[int],
    cache: Cache,
    device_name: str,
    exact: bool,
) -> tuple[str, Vectors]:
    """Embed and cache the units at `rows`. The precision is chosen from all of `inputs`."""
    precision, embed = _embedder(model, inputs, device_name, exact)
    # The key is taken now, since a download may bring other weights than the cache remembered.
    namespace = _namespace(cache, model, state_in(precision, model.key(inputs.widths)))
    units = {inputs.keys[row]: inputs.units[row] for row in rows}
    vectors = _read_packs(namespace, set(units))
    todo = {key: unit for key, unit in units.items() if key not in vectors}
    pack: Vectors = {}
    saved_at = monotonic()
    try:
        with progress(f"Embedding ({model.spec.name})", len(todo)) as advance:
            for (key, unit), vector in zip(todo.items(), embed(todo.values()), strict=True):
                if not np.isfinite(vector).all():
                    name, slide = model.spec.name, unit.slides[0]
                    raise UserError(f"{name} gave values that are not finite for '{slide}'.")
                refuse_untracked(model.spec)
                pack[key] = vectors[key] = vector
                advance(1)
                if monotonic() - saved_at > _SAVE_EVERY_S:
                    _write_pack(namespace, pack)
                    pack, saved_at = {}, monotonic()
    finally:
        _write_pack(namespace, pack)
    return precision, vectors


def state_in(precision: str, state: str) -> str:
    """Return the cache key of a slide encoder that runs in this precision."""
    return state if precision == "float32" else key_of(state, precision)


def unembedded(
    model: Model[SlideEncoderSpec], inputs: Inputs, cache: Cache, exact: bool, in_one: bool
) -> list[int]:
    """Return the rows of the units that the cache has in no precision. With `in_one`, return those
    that may have to be embedded before it has all units in a single precision."""
    state, wanted = model.key(inputs.widths), set(inputs.keys)
    states = [state_in(precision, state) for precision in _allowed_precisions(exact)]
    cached = [set(_read_packs(_namespace(cache, model, key), wanted)) for key in states]
    needs_all = in_one and wanted not in cached
    done = set.intersection(*cached) if needs_all else set.union(*cached)
    return [row for row, key in enumerate(inputs.keys) if key not in done]


def _allowed_precisions(exact: bool) -> list[str]:
    return ["float32"] if exact else ["float32", "float16"]


def _embedder(
    model: Model[SlideEncoderSpec], inputs: Inputs, device_name: str, exact: bool
) -> tuple[str, Callable[[Iterable[Unit]], Iterator[NDArray[np.float32]]]]:
    if model.spec.on_arrays is None or model.checkpoint:
        from slidebench.features.slide_model import SlideModel

        encoder = SlideModel(model, inputs.widths, device_name)
        if not exact:
            encoder.try_half_precision([unit.slides for unit in inputs.units], inputs.sources)
        return encoder.precision, lambda units: encoder.embed(
            (unit.slides for unit in units), inputs.sources
        )
    pool = partial(load_code(model.spec.on_arrays), **model.spec.options)

    def pooled(unit: Unit) -> NDArray[np.float32]:
        (bags,) = views_of(unit.slides, inputs.sources, by_slide=False)
        return np.asarray(pool([bag.features for bag in bags]), np.float32)

    def on_all_cores(units: Iterable[Unit]) -> Iterator[NDArray[np.float32]]:
        workers = min(core_count(), MAX_READERS)
        with thread_pool(workers) as threads:
            yield from map_ahead(threads, pooled, units, 2 * workers)

    return "float32", on_all_cores


def _namespace(cache: Cache, model: Model[SlideEncoderSpec], state: str) -> Namespace:
    return cache.namespace("embeddings", state, model.spec.name)


def _write_pack(namespace: Namespace, pack: Vectors) -> None:
    """Write many units to one file, since opening a file costs more than computing a mean."""
    if pack:
        arrays = {"keys": np.array(list(pack), "S"), "embeddings": np.stack(list(pack.values()))}
        namespace.put(key_of(list(pack)), arrays, {"units": len(pack)})


def _read_packs(namespace: Namespace, wanted: set[str]) -> Vectors:
    vectors = {}
    for entry in namespace.entries():
        index = namespace.arrays(entry, "keys")
        keys = index["keys"].astype(str).tolist() if index else []
        if not wanted.isdisjoint(keys) and (pack := namespace.arrays(entry, "embeddings")):
            rows = zip(keys, pack["embeddings"], strict=True)
            vectors.update({key: row for key, row in rows if key in wanted})
    return vectors
