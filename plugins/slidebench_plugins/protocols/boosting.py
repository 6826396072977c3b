"""Gradient-boosted trees, for regression and for classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.class_weight import compute_sample_weight

from slidebench import Predictor, SavedPredictor, TrainingData, UserError
from slidebench_plugins.protocols.options import Boosting
from slidebench_plugins.protocols.penalised import fitted_rows

try:
    import xgboost
except ModuleNotFoundError as error:
    raise UserError(
        "The protocol xgboost needs a package that is not installed. "
        'Run `pip install ".[xgboost]"` in the project\'s folder.'
    ) from error


def fit_boosting(data: TrainingData, **options: Any) -> Predictor:
    """Every tree is grown. The first tuning pair chooses among the learning rates."""
    settings = Boosting(**options)
    rate = settings.learning_rates[0]
    if len(settings.learning_rates) > 1 and data.tuning:
        rows, held_out = data.tuning[0]
        models = {trial: boost(data, rows, settings, trial) for trial in settings.learning_rates}
        unseen, truth = data.embeddings[held_out], data.labels[held_out]
        rate = min(models, key=lambda trial: _loss(models[trial](unseen), truth))
        if not data.refit:
            return models[rate]
    return boost(data, fitted_rows(data), settings, rate)


def _loss(outputs: NDArray[np.float64], truth: NDArray[Any]) -> float:
    if outputs.shape[1] == 1:
        return float(np.square(outputs[:, 0] - truth).sum())
    given = outputs[np.arange(len(truth)), truth].clip(1e-12)
    return float(-np.log(given) @ compute_sample_weight("balanced", truth))


def boost(data: TrainingData, rows: NDArray[np.intp], settings: Boosting, rate: float) -> Predictor:
    labels, weights, centre, spread = data.labels[rows], None, 0.0, 1.0
    parameters: dict[str, Any] = {
        "max_depth": settings.depth,
        "learning_rate": rate,
        "subsample": settings.row_share,
        "colsample_bytree": settings.column_share,
        "seed": data.seed % 2**31,
    }
    if data.classes:
        weights = compute_sample_weight("balanced", labels)
        many = {"objective": "multi:softprob", "num_class": data.classes}
        parameters |= many if data.classes > 2 else {"objective": "binary:logistic"}
    else:
        # XGBoost ignores gains below a fixed size, so a target in small units would never split.
        centre, spread = labels.mean(), labels.std() or 1.0
    matrix = xgboost.DMatrix(data.embeddings[rows], (labels - centre) / spread, weight=weights)
    return Trees(xgboost.train(parameters, matrix, settings.trees), data.classes, centre, spread)


def restore_boosting(saved: SavedPredictor, **_: object) -> Predictor:
    booster = xgboost.Booster(model_file=bytearray(saved.state["trees"].tobytes()))
    return Trees(booster, int(saved.state["classes"]), *saved.state["scale"].tolist())


@dataclass(frozen=True)
class Trees:
    booster: xgboost.Booster
    classes: int
    centre: float
    spread: float

    def __call__(self, inputs: NDArray[np.float32]) -> NDArray[np.float64]:
        found = np.asarray(self.booster.inplace_predict(inputs), np.float64)
        found = found.reshape(len(inputs), -1)
        if self.classes == 2:
            return np.hstack([1 - found, found])
        return found * self.spread + self.centre

    def state(self) -> dict[str, NDArray[Any]]:
        """The trees are in XGBoost's own binary JSON, which holds no code."""
        return {
            "trees": np.frombuffer(self.booster.save_raw("ubj"), np.uint8),
            "classes": np.array(self.classes),
            "scale": np.array([self.centre, self.spread]),
        }
