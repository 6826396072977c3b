"""What the penalised models share."""

from typing import Any

import numpy as np
from numpy.linalg import multi_dot
from numpy.typing import NDArray

from slidebench import Predictor, TrainingData
from slidebench.stats.metrics import Floats
from slidebench_plugins.protocols.axes import Scaling, gram_eigenpairs


def untuned_penalty(data: TrainingData) -> float:
    """As a prior, it gives the predictions the variance of the noise, whatever the width."""
    return float(data.embeddings.shape[1])


def fitted_rows(data: TrainingData) -> NDArray[np.intp]:
    return np.arange(len(data.labels)) if data.refit else data.tuning[0][0]


class Spectrum:
    """Standardised embeddings, and the eigendecomposition of their smaller Gram matrix. One
    serves every penalty. Coefficients are [axes, models], along the principal axes."""

    def __init__(self, embeddings: NDArray[Any]) -> None:
        self._scaling = Scaling.of(embeddings, np.float64)
        rows = self._scaling(embeddings)
        is_wide = len(rows) < rows.shape[1]
        squares, vectors = gram_eigenpairs(rows, 1e-11)
        self.squares: Floats = np.asarray(squares)
        vectors = np.ascontiguousarray(vectors)
        # Products are kept as their factors: most are only ever applied to a few columns.
        self._axes = [rows.T, vectors / np.sqrt(self.squares)] if is_wide else [vectors]
        self._scores = [vectors, np.diag(np.sqrt(self.squares))] if is_wide else [rows, vectors]

    def scores(self) -> Floats:
        """[units, axes]. The columns are centred and orthogonal, and their squares sum to
        `squares`."""
        return np.asarray(multi_dot(self._scores))

    def along_axes(self, values: Floats) -> Floats:
        return np.asarray(multi_dot([values, *self._scores]))

    def predictor(self, coefficients: Floats, intercept: float = 0) -> Predictor:
        weights, scaling = multi_dot([*self._axes, coefficients]), self._scaling
        return lambda inputs: scaling(inputs) @ weights + intercept
