"""The protocol `elf-authors`: the probes of the five scripts in the ELF repository's `evaluation/`.

Every candidate is fitted on the training rows alone, and the first with the best validation score
wins. The fits are scikit-learn's, since where its solver stops is part of the authors' result.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.preprocessing import StandardScaler
from sklearn.utils import resample

from slidebench import Predictor, TrainingData, UserError
from slidebench_plugins.protocols.options import Boosting

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

_SEED = 42
_HIGH_ANEUPLOIDY = 16
_LEAST_LOGIT = 1e-3


@dataclass(frozen=True)
class Logistic:
    strengths: Floats
    tolerance: float = 1e-4
    iterations: int = 2000

    def __call__(self, data: TrainingData, rows: Indices) -> Iterator[Predictor]:
        embeddings, labels = data.embeddings[rows], data.labels[rows]
        for c in self.strengths:
            model = LogisticRegression(
                C=c, class_weight="balanced", tol=self.tolerance, max_iter=self.iterations
            )
            with warnings.catch_warnings():
                # Most of these strengths are far beyond where a fit can converge.
                warnings.simplefilter("ignore", ConvergenceWarning)
                model.fit(embeddings, labels)
            yield _probabilities(model, embeddings, data.classes)


def _probabilities(model: Any, fitted: NDArray[Any], classes: int) -> Predictor:
    # At a tiny C the logits still choose a class, but would all round to the same probability.
    largest = np.abs(model.decision_function(fitted)).max()
    scale = _LEAST_LOGIT / largest if 0 < largest < _LEAST_LOGIT else 1

    def predict(inputs: Floats) -> Floats:
        logits = scale * model.decision_function(inputs)
        if logits.ndim == 1:
            logits = np.column_stack([np.zeros_like(logits), logits])
        probabilities = np.zeros((len(inputs), classes))
        probabilities[:, model.classes_] = softmax(logits, axis=1)
        return probabilities

    return predict


def _boosted(data: TrainingData, rows: Indices) -> Iterator[Predictor]:
    from slidebench_plugins.protocols.boosting import boost

    settings = Boosting(
        trees=1000, depth=10, learning_rates=[0.03, 0.05], row_share=0.8, column_share=0.8
    )
    for rate in settings.learning_rates:
        yield boost(replace(data, seed=_SEED), rows, settings, rate)


def _balanced_accuracy(truth: NDArray[Any], outputs: Floats) -> float:
    return float(recall_score(truth, outputs.argmax(1), labels=np.unique(truth), average="macro"))


def _auroc(is_positive: NDArray[Any], outputs: Floats) -> float:
    if len(np.unique(is_positive)) != 2:
        raise UserError(
            "This script chooses by validation AUROC, which needs two classes (for "
            f"tcga_aneuploidy, values on both sides of {_HIGH_ANEUPLOIDY}). "
            "Choose another with --set script=NAME."
        )
    return float(roc_auc_score(is_positive, outputs[:, -1]))


def _auroc_of_high_aneuploidy(truth: NDArray[Any], outputs: Floats) -> float:
    return _auroc(truth >= _HIGH_ANEUPLOIDY, outputs)


@dataclass(frozen=True)
class Script:
    candidates: Callable[[TrainingData, Indices], Iterator[Predictor]]
    score: Callable[[NDArray[Any], Floats], float]
    kind: str = "classes"
    z_scores: bool = True
    upsamples: bool = False


_WIDE_GRID = np.logspace(-100, 100, 50)
SCRIPTS = {
    "bracs": Script(Logistic(_WIDE_GRID), _balanced_accuracy, z_scores=False, upsamples=True),
    "ebrains_12": Script(Logistic(_WIDE_GRID), _balanced_accuracy),
    "ebrains_30": Script(Logistic(1 / _WIDE_GRID, tolerance=1e-5), _balanced_accuracy),
    "tcga_wgd": Script(Logistic(np.logspace(-10, 10, 21), iterations=10_000), _auroc),
    "tcga_aneuploidy": Script(_boosted, _auroc_of_high_aneuploidy, kind="regression"),
}


def fit_as_elf_authors(data: TrainingData, script: str) -> Predictor:
    steps = SCRIPTS[script]
    if data.kind != steps.kind:
        others = ", ".join(name for name in SCRIPTS if SCRIPTS[name].kind == data.kind)
        raise UserError(f"--set script={script} does not fit {data.kind}. Choose from: {others}.")
    if not data.tuning:
        raise UserError("elf-authors needs validation patients, and there are too few for that.")
    rows, held_out = data.tuning[0]
    if steps.upsamples:
        rows = _upsampled(rows, data.labels[rows])

    def prepared(embeddings: NDArray[Any]) -> Floats:
        values = embeddings.astype(np.float64)
        return _z_scored(values) if steps.z_scores else values

    embeddings = prepared(data.embeddings)
    scaler = StandardScaler().fit(embeddings[rows])
    scaled = replace(data, embeddings=scaler.transform(embeddings))
    validation, truth = scaled.embeddings[held_out], data.labels[held_out]
    best = max(steps.candidates(scaled, rows), key=lambda fit: steps.score(truth, fit(validation)))
    return lambda inputs: best(scaler.transform(prepared(inputs)))


def _z_scored(embeddings: Floats) -> Floats:
    """Unit by unit. An embedding whose members are each z-scored stays as it is."""
    spread = embeddings.std(axis=1, keepdims=True)
    centred: Floats = embeddings - embeddings.mean(axis=1, keepdims=True)
    return centred / np.where(spread > 0, spread, 1)


def _upsampled(rows: Indices, labels: NDArray[Any]) -> Indices:
    """Each smaller class is drawn, with replacement, to the size of the largest."""
    by_class = [rows[labels == label] for label in np.unique(labels)]
    size = max(map(len, by_class))
    return np.concatenate(
        [
            own if len(own) == size else resample(own, n_samples=size, random_state=_SEED)
            for own in by_class
        ]
    )
