"""Calling a metric's function, which may be a plugin's."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import files_digest, helper_digests, key_of
from slidebench.errors import UserError
from slidebench.registry.code import load_code, source_of
from slidebench.report.record import FEWEST_DESCRIBED
from slidebench.stats.metrics import Floats
from slidebench.targets.kinds import TargetKind
from slidebench.targets.metrics import Metric, MetricDefinition

_ROUNDING = 1e-6
_MOST_COINCIDENT = 0.2
"""The share of resamples whose score may equal one unit's own by chance."""


def measure(
    metric: Metric,
    kind: TargetKind,
    labels: NDArray[Any],
    outputs: Floats,
    weights: Floats,
    **options: Any,
) -> Floats:
    """Returns the score under each row of `weights`, or NaN where it is undefined."""
    function = load_code(metric.function)
    try:
        if metric.vectorised:
            values = np.asarray(function(labels, outputs, weights, **options), float)
        else:
            values = _one_by_one(function, kind, labels, outputs, weights)
        values = values.reshape(len(weights))
    except Exception as error:
        raise UserError(
            f"The metric {metric.name} gave no number for a {kind.name} target "
            f"({type(error).__name__}: {error}). Correct its function, or its `fits`."
        ) from error
    values = np.where(np.isfinite(values), values, np.nan)
    least, most = metric.bounds
    outside = values[(values < least - _ROUNDING) | (values > most + _ROUNDING)]
    if len(outside):
        raise UserError(
            f"The metric {metric.name} gave {outside[0]:.4g}, which is outside its `range` of "
            f"{least:g} to {most:g}. Correct one of the two."
        )
    return values


def _one_by_one(
    function: Callable[..., Any],
    kind: TargetKind,
    labels: NDArray[Any],
    outputs: Floats,
    weights: Floats,
) -> Floats:
    """A plain function gets each unit as many times as it was drawn."""
    predictions, members = kind.predictions(outputs), kind.members(labels, outputs.shape[1])
    values = np.full(len(weights), np.nan)
    with warnings.catch_warnings(action="ignore"):  # Each would come once for every resample.
        for place, counts in enumerate(weights):
            rows = np.repeat(np.arange(len(labels)), counts.astype(np.intp))
            if not len(rows):
                continue
            try:
                values[place] = float(function(labels[rows], predictions[rows]))
            except (ValueError, ZeroDivisionError):
                # Many functions refuse labels that lack a class. The score is then undefined.
                if members[rows].any(axis=0).all():
                    raise
    return values


def refuse_single_patients(
    metric: Metric, kind: TargetKind, labels: NDArray[Any], outputs: Floats, weights: Floats
) -> None:
    """A maximum or a median is one patient's own value, and its replicates would list several."""
    alone = np.full(len(labels), np.nan)
    for row in range(len(labels)):
        with suppress(UserError):  # Many metrics are undefined on one unit.
            alone[row] = measure(metric, kind, labels[[row]], outputs[[row]], np.ones((1, 1)))[0]
    values = np.unique(alone[np.isfinite(alone)])
    weights = weights[np.count_nonzero(weights, axis=1) >= FEWEST_DESCRIBED]
    # A few possible values, such as right and wrong, describe nobody.
    if len(values) < FEWEST_DESCRIBED or not len(weights):
        return
    # Nor does a perfect score, which any number of patients may share.
    values = np.setdiff1d(values, metric.bounds)
    if np.isin(measure(metric, kind, labels, outputs, weights), values).mean() > _MOST_COINCIDENT:
        raise UserError(
            f"The metric {metric.name} gives the value of a single patient, as a maximum or a "
            "median does, and a result may be published. Use one that averages over patients."
        )


def definition_of(metric: Metric) -> MetricDefinition:
    """Returns what a result says about a plugin's metric, which names no file or module."""
    fields = metric.model_dump(include=set(MetricDefinition.model_fields))
    if metric.version is None:
        code = files_digest([source_of(metric.function)]), helper_digests([metric.function], {})
        fields["version"] = key_of(metric.function, *code)[:12]
    return MetricDefinition(**fields)
