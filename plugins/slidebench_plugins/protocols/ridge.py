"""Ridge regression on standardised embeddings."""

import numpy as np
from numpy.typing import NDArray

from slidebench import Predictor, TrainingData
from slidebench.stats.metrics import Floats
from slidebench_plugins.protocols.penalised import Spectrum, fitted_rows, untuned_penalty

PATH = np.logspace(4, -5, 37)
"""Multiples of the untuned penalty. Of equally good ones, the first and strongest wins."""


def fit(data: TrainingData, c: float | None) -> Predictor:
    """At the penalty 1 / `c`, or else at the one with the least squared validation error."""
    penalty = None if c is None else 1 / c
    if penalty is None and data.tuning:
        path = untuned_penalty(data) * PATH
        errors = np.zeros(len(path))
        for rows, held_out in data.tuning:
            predicted = _models(data, rows, path)(data.embeddings[held_out])
            errors += np.square(predicted - data.labels[held_out, None]).sum(axis=0)
        penalty = path[errors.argmin()]
    return _models(data, fitted_rows(data), np.array([penalty or untuned_penalty(data)]))


def _models(data: TrainingData, rows: NDArray[np.intp], penalties: Floats) -> Predictor:
    spectrum, values = Spectrum(data.embeddings[rows]), data.labels[rows]
    shares = spectrum.along_axes(values - values.mean())
    coefficients = shares[:, None] / (spectrum.squares[:, None] + penalties)
    return spectrum.predictor(coefficients, values.mean())
