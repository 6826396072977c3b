"""Pooling without parameters, and without torch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def pool(features: Sequence[NDArray[np.floating]], reduction: str) -> NDArray[np.floating]:
    if reduction == "max":
        return np.concatenate([bag.max(axis=0) for bag in features])
    return np.concatenate([bag.mean(axis=0, dtype=np.float64) for bag in features])
