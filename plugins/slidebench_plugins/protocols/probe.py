"""The protocol `linear`: the linear model that suits each kind of target."""

from slidebench import Predictor, TrainingData
from slidebench_plugins.protocols import linear, ridge


def fit_probe(data: TrainingData, c: float | None, balanced: bool) -> Predictor:
    if data.kind == "regression":
        return ridge.fit(data, c)
    if data.kind == "survival":
        from slidebench_plugins.protocols import cox  # Its solver is slow to import.

        return cox.fit_cox(data, c)
    return linear.fit(data, c, balanced)
