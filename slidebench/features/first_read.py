"""Pooling new feature files while they are read for their fingerprints, to spare a second read."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from slidebench.cohort.questions import Unit
from slidebench.features.bags import joined
from slidebench.features.embeddings import MAX_READERS, Vectors, array_pooling, unit_key
from slidebench.features.imported import FeatureFolder
from slidebench.slides.known import each_slide
from slidebench.specs.plugins import SlideEncoderSpec


def pool_new_files(
    spec: SlideEncoderSpec, folders: Sequence[FeatureFolder], units: Sequence[Unit]
) -> Vectors:
    """By the units' keys. A unit that fails is skipped: the usual steps meet it and say why."""
    pool, slides_of = array_pooling(spec), {unit.id: unit.slides for unit in units}

    def read(unit: str) -> Vectors:
        slides = slides_of[unit]
        with suppress(Exception):
            if not any(folder.known_facts(slide) for folder in folders for slide in slides):
                found = [[folder.read(slide) for slide in slides] for folder in folders]
                vector = pool([joined([bag for bag, _ in each]) for each in found])
                if np.isfinite(vector).all():
                    by_slide = zip(*found, strict=True)
                    return {unit_key([facts for _, facts in each] for each in by_slide): vector}
        return {}

    pooled, _ = each_slide("Reading features", slides_of, read, MAX_READERS)
    return {key: vector for each in pooled.values() for key, vector in each.items()}
