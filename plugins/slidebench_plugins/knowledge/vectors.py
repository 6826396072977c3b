"""Vectors, cached by the model's content and the text. A full cache loads no model."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from slidebench.toolkit import Cache, Namespace, digest_of, key_of, progress
from slidebench_plugins.knowledge.pretrained import model_files, model_folder, width_of

_POOLING_VERSION = 1
_SAVE_EVERY_S = 30

Vectors = dict[bytes, NDArray[np.float32]]


def vectors_of(
    items: Sequence[str], model: str, *, is_protein: bool, device: str = "auto"
) -> NDArray[np.float32]:
    folder = model_folder(model, "protein_model" if is_protein else "text_model")
    with Cache() as cache:
        identity = key_of(cache.metadata.digest(model_files(folder)), is_protein, _POOLING_VERSION)
        namespace = cache.namespace("knowledge", identity, model)
    keys = [digest_of(item.encode()).encode() for item in items]
    known = _saved(namespace, set(keys))
    if new := {key: item for key, item in zip(keys, items, strict=True) if key not in known}:
        known |= _compute(new, folder, is_protein, device, namespace)
    rows = np.array([known[key] for key in keys], dtype=np.float32)
    return rows.reshape(len(keys), width_of(folder))


def _saved(namespace: Namespace, wanted: set[bytes]) -> Vectors:
    found: Vectors = {}
    for entry in namespace.entries():
        keys = (namespace.arrays(entry, "keys") or {}).get("keys", ())
        if not wanted.isdisjoint(keys) and (arrays := namespace.arrays(entry, "vectors")):
            found.update(zip(keys, arrays["vectors"], strict=True))
    return found


def _compute(
    items: dict[bytes, str], folder: Path, is_protein: bool, device: str, namespace: Namespace
) -> Vectors:
    from slidebench_plugins.knowledge.local_models import Encoder

    keys, saved_at = list(items), time.monotonic()
    done: Vectors = {}
    unsaved: Vectors = {}
    try:
        with progress("Embedding " + ("proteins" if is_protein else "texts"), len(keys)) as advance:
            encoder = Encoder(folder, is_protein, device)
            for places, vectors in encoder.batches(list(items.values())):
                unsaved.update(zip((keys[place] for place in places), vectors, strict=True))
                advance(len(places))
                if time.monotonic() - saved_at > _SAVE_EVERY_S:
                    _save(namespace, unsaved)
                    done |= unsaved
                    unsaved, saved_at = {}, time.monotonic()
    finally:
        _save(namespace, unsaved)
    return done | unsaved


def _save(namespace: Namespace, vectors: Vectors) -> None:
    if vectors:
        arrays = {"keys": np.array(list(vectors)), "vectors": np.stack(list(vectors.values()))}
        namespace.put(digest_of(b"".join(vectors)), arrays, {})
