"""The protocols `knn`, `prototype` and `retrieval` classify an embedding by the training embeddings
near it. They tune nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench import Predictor, TrainingData
from slidebench.plugin.interface import RETRIEVED
from slidebench_plugins.protocols.penalised import Floats, fitted_rows


class NeighbourVote:
    """A class's probability is its share of the nearest training units, by Euclidean distance."""

    def __init__(self, data: TrainingData, voters: int, centre: bool) -> None:
        from sklearn.neighbors import NearestNeighbors  # A cached run does without it.

        self._rows, self._labels, self._classes = fitted_rows(data), data.labels, data.classes
        embeddings = data.embeddings[self._rows]
        self._transform = _centring(embeddings) if centre else np.asarray
        # The search goes block by block, so it never holds a matrix of all distances.
        self._index = NearestNeighbors(algorithm="brute").fit(self._transform(embeddings))
        # If all of a few-shot draw voted, every prediction would be the same.
        self._voters = min(voters, int(np.bincount(data.labels[self._rows]).max()))

    def __call__(self, inputs: Floats) -> NDArray[np.float64]:
        votes = self._labels[self.neighbours(inputs, self._voters)]
        return np.column_stack([(votes == label).mean(axis=1) for label in range(self._classes)])

    def neighbours(self, inputs: Floats, count: int) -> NDArray[np.intp]:
        """Returns rows of the training data, nearest first, and all of them if they are too few."""
        count = min(count, len(self._rows))
        nearest = self._index.kneighbors(self._transform(inputs), count, return_distance=False)
        return np.asarray(self._rows[nearest])


def fit_knn(data: TrainingData, neighbours: int) -> Predictor:
    return NeighbourVote(data, neighbours, centre=True)


def fit_retrieval(data: TrainingData, centre: bool) -> Predictor:
    """Only training units can be retrieved, and no tested patient has one."""
    return NeighbourVote(data, RETRIEVED, centre)


def fit_prototypes(data: TrainingData) -> Predictor:
    """A prototype is its class's mean, which is not normalised again. The probabilities are the
    softmax of the negated squared distances."""
    rows = fitted_rows(data)
    transform, labels = _centring(data.embeddings[rows]), data.labels[rows]
    points, present = transform(data.embeddings[rows]), np.unique(labels)
    prototypes = np.array([points[labels == label].mean(axis=0, dtype=float) for label in present])

    def predict(inputs: Floats) -> NDArray[np.float64]:
        # The input's own squared length is the same for every class, so it cancels.
        logits = 2 * transform(inputs) @ prototypes.T - (prototypes**2).sum(axis=1)
        odds = np.zeros((len(inputs), data.classes))
        odds[:, present] = np.exp(logits)
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    return predict


def _centring(training: Floats) -> Callable[[Floats], NDArray[Any]]:
    """Returns the function that subtracts the training mean, and then scales rows to length 1."""
    mean = training.mean(axis=0, dtype=float).astype(training.dtype)

    def transform(embeddings: Floats) -> Floats:
        centred: Floats = embeddings - mean
        lengths = np.sqrt(np.einsum("ij,ij->i", centred, centred, dtype=float))
        centred /= np.where(lengths > 0, lengths, 1)[:, None]
        return centred

    return transform
