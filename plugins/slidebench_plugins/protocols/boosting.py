"""Gradient-boosted trees, for regression and for classes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.class_weight import compute_sample_weight

from slidebench import Predictor, TrainingData, UserError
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
    booster = xgboost.train(parameters, matrix, settings.trees)

    def predict(inputs: NDArray[np.float32]) -> NDArray[np.float64]:
        found = np.asarray(booster.inplace_predict(inputs), np.float64).reshape(len(inputs), -1)
        return np.hstack([1 - found, found]) if data.classes == 2 else found * spread + centre

    return predict
