"""The penalised models work on standardised embeddings in their principal axes.

A rotation leaves an L2 penalty as it is. In these axes a problem has at most as many columns as
rows, and its Hessian is close to diagonal.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.linalg import multi_dot
from numpy.typing import DTypeLike, NDArray

from slidebench import Predictor, SavedPredictor, TrainingData

Floats = NDArray[np.floating[Any]]

_CACHED_VALUES = 100_000


@dataclass(frozen=True)
class Scaling:
    mean: Floats
    spread: Floats

    @classmethod
    def of(cls, embeddings: Floats, dtype: DTypeLike) -> Self:
        mean, squares = embeddings.mean(axis=0, dtype=float), np.zeros(embeddings.shape[1])
        for rows in np.array_split(embeddings, 1 + embeddings.size // _CACHED_VALUES):
            deviations = rows - mean
            squares += np.einsum("ij,ij->j", deviations, deviations)
        spread = np.sqrt(squares / len(embeddings))
        spread[spread <= 1e-12 * np.abs(mean)] = np.inf  # A constant column says nothing.
        return cls(mean.astype(dtype), spread.astype(dtype))

    def __call__(self, embeddings: Floats) -> Floats:
        scaled: Floats = np.subtract(embeddings, self.mean, dtype=self.mean.dtype)
        scaled /= self.spread
        return scaled

    def state(self) -> dict[str, Floats]:
        return {"mean": self.mean, "spread": self.spread}

    @classmethod
    def restore(cls, saved: SavedPredictor) -> Self:
        return cls(saved.state["mean"], saved.state["spread"])


@dataclass(frozen=True)
class LinearModel:
    """This predictor gives values or log hazards."""

    scaling: Scaling
    weights: Floats
    intercept: float

    def __call__(self, inputs: Floats) -> NDArray[np.float64]:
        return np.asarray(self.scaling(inputs) @ self.weights + self.intercept)

    def state(self) -> dict[str, Floats]:
        own = {"weights": self.weights, "intercepts": np.array(self.intercept)}
        return self.scaling.state() | own


class PrincipalAxes:
    """Points in this space are [problems, logits, axes + 1], with the intercept last. Values for
    the rows are [problems, logits, rows]."""

    def __init__(self, scaled: Floats) -> None:
        rotated, self._rotate_back = _rotate(scaled)
        self._exact = np.column_stack([rotated, np.ones(len(rotated), rotated.dtype)])
        self.scores = self._exact.astype(np.float32, copy=False)
        self.variances = np.einsum("ij,ij->j", self.scores, self.scores) / len(scaled)

    def to_rows(self, points: Floats) -> Floats:
        return times(points, self.scores.T)

    def to_axes(self, values: Floats) -> Floats:
        return times(values.astype(np.float32, copy=False), self.scores)

    def to_axes_exactly(self, values: Floats) -> Floats:
        """In float64 where rows are fewer than columns. Like rows with unlike labels then give
        errors that must cancel on axes which only a weak penalty holds."""
        return times(values.astype(self._exact.dtype, copy=False), self._exact).astype(np.float32)

    def unrotate(self, points: Floats) -> tuple[Floats, Floats]:
        """The coefficients and intercepts for the scaled embeddings."""
        return self._rotate_back(points[..., :-1]).astype(np.float32, copy=False), points[..., -1]


def times(stack: Floats, matrix: Floats) -> Floats:
    """One matrix product for the whole stack, where `@` would make one for each problem."""
    problems, logits, width = stack.shape
    flat = stack.reshape(problems * logits, width) @ matrix
    return flat.reshape(problems, logits, matrix.shape[1])


def gram_eigenpairs(rows: Floats, floor: float | None = None) -> tuple[Floats, Floats]:
    """Of the smaller Gram matrix, less those under `floor` times the largest."""
    squares, vectors = np.linalg.eigh(rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows)
    kept = slice(None) if floor is None else squares > floor * max(squares[-1], 1)
    return squares[kept], vectors[:, kept]


def _rotate(scaled: Floats) -> tuple[Floats, Callable[[Floats], Floats]]:
    """The rows' scores and the way back to the columns, from the smaller Gram matrix."""
    if len(scaled) >= scaled.shape[1]:
        axes = gram_eigenpairs(scaled)[1]
        return scaled @ axes, lambda points: times(points, axes.T)
    exact = scaled.astype(float)  # Dividing by short lengths magnifies rounding.
    squares, directions = gram_eigenpairs(exact, 1e-12)
    lengths = np.sqrt(squares)
    return directions * lengths, lambda points: times(times(points / lengths, directions.T), exact)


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
        return LinearModel(self._scaling, multi_dot([*self._axes, coefficients]), intercept)
