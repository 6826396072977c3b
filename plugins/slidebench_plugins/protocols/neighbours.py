"""The protocols `knn`, `prototype` and `retrieval` classify an embedding by the training embeddings
near it. They tune nothing."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench import Predictor, SavedPredictor, TrainingData
from slidebench.plugin.interface import RETRIEVED
from slidebench_plugins.protocols.penalised import Floats, fitted_rows

State = Mapping[str, NDArray[Any]]


class NeighbourVote:
    """A class's probability is its share of the nearest training units, by Euclidean distance."""

    def __init__(self, state: State) -> None:
        from sklearn.neighbors import NearestNeighbors  # A cached run does without it.

        self._state, self._rows, self._labels = state, state["rows"], state["labels"]
        self._classes, self._voters = int(state["classes"]), int(state["voters"])
        self._transform = partial(_centred, mean=state["mean"]) if "mean" in state else np.asarray
        # The search goes block by block, so it never holds a matrix of all distances.
        self._index = NearestNeighbors(algorithm="brute").fit(self._transform(state["embeddings"]))

    def state(self) -> State:
        return self._state

    def __call__(self, inputs: Floats) -> NDArray[np.float64]:
        votes = self._labels[self.neighbours(inputs, self._voters)]
        return np.column_stack([(votes == label).mean(axis=1) for label in range(self._classes)])

    def neighbours(self, inputs: Floats, count: int) -> NDArray[np.intp]:
        """Returns rows of the training data, nearest first, and all of them if they are too few."""
        count = min(count, len(self._rows))
        nearest = self._index.kneighbors(self._transform(inputs), count, return_distance=False)
        return np.asarray(self._rows[nearest])


@dataclass(frozen=True)
class Prototypes:
    """The probabilities are the softmax of the negated squared distances to the classes' means."""

    mean: Floats
    prototypes: Floats
    is_present: NDArray[np.bool_]
    """Only a class that has training units has a prototype."""

    def __call__(self, inputs: Floats) -> NDArray[np.float64]:
        # The input's own squared length is the same for every class, so it cancels.
        squares = (self.prototypes**2).sum(axis=1)
        logits = 2 * _centred(inputs, self.mean) @ self.prototypes.T - squares
        odds = np.zeros((len(inputs), len(self.is_present)))
        odds[:, self.is_present] = np.exp(logits)
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def state(self) -> State:
        return asdict(self)


def fit_knn(data: TrainingData, neighbours: int) -> Predictor:
    return _fit_vote(data, neighbours, centre=True)


def fit_retrieval(data: TrainingData, centre: bool) -> Predictor:
    """Only training units can be retrieved, and no tested patient has one."""
    return _fit_vote(data, RETRIEVED, centre)


def fit_prototypes(data: TrainingData) -> Predictor:
    """A prototype is its class's mean, which is not normalised again."""
    rows = fitted_rows(data)
    mean, labels = _mean(data.embeddings[rows]), data.labels[rows]
    points, present = _centred(data.embeddings[rows], mean), np.unique(labels)
    prototypes = np.array([points[labels == label].mean(axis=0, dtype=float) for label in present])
    return Prototypes(mean, prototypes, np.isin(np.arange(data.classes), present))


def restore_vote(saved: SavedPredictor, **_: object) -> Predictor:
    return NeighbourVote(saved.state)


def restore_prototypes(saved: SavedPredictor) -> Predictor:
    return Prototypes(**saved.state)


def _fit_vote(data: TrainingData, voters: int, centre: bool) -> NeighbourVote:
    rows = fitted_rows(data)
    # If all of a few-shot draw voted, every prediction would be the same.
    voters = min(voters, int(np.bincount(data.labels[rows]).max()))
    state: dict[str, NDArray[Any]] = {
        "embeddings": data.embeddings[rows],
        "rows": rows,
        "labels": data.labels,
    }
    state |= {"classes": np.array(data.classes), "voters": np.array(voters)}
    return NeighbourVote(state | ({"mean": _mean(state["embeddings"])} if centre else {}))


def _mean(training: Floats) -> Floats:
    return np.asarray(training.mean(axis=0, dtype=float), training.dtype)


def _centred(embeddings: Floats, mean: Floats) -> Floats:
    """Subtracts the training mean, and then scales rows to length 1."""
    centred: Floats = embeddings - mean
    lengths = np.sqrt(np.einsum("ij,ij->i", centred, centred, dtype=float))
    centred /= np.where(lengths > 0, lengths, 1)[:, None]
    return centred
