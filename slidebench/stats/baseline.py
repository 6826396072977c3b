"""What the stratum alone, such as the cancer type, predicts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.stats.metrics import Floats, Labels
from slidebench.targets.kinds import TargetKind

_PRIOR_UNITS = 5
"""A stratum's rates lean towards everyone's, as if it had this many more units."""


def predict_from_stratum(
    kind: TargetKind, labels: NDArray[Any], classes: int, strata: Labels, wanted: Labels
) -> Floats:
    """Outputs, as a protocol gives them, for units in the `wanted` strata."""
    if not classes:
        return _mean_or_hazard(kind, labels, strata, wanted)[:, None]
    table = labels if kind.is_panel else kind.members(labels, classes).astype(np.int8)
    overall = (table == 1).sum(0) / np.maximum((table >= 0).sum(0), 1)
    rates = np.empty((len(wanted), table.shape[1]))
    for stratum in np.unique(wanted):
        own = table[strata == stratum]
        rate = ((own == 1).sum(0) + _PRIOR_UNITS * overall) / ((own >= 0).sum(0) + _PRIOR_UNITS)
        rates[wanted == stratum] = rate
    if kind.is_panel:
        return rates
    balanced = rates / overall
    return np.asarray(balanced / balanced.sum(axis=1, keepdims=True))


def _mean_or_hazard(kind: TargetKind, labels: Floats, strata: Labels, wanted: Labels) -> Floats:
    """For survival, the logarithm of events over time at risk."""
    count = max(strata.max(), wanted.max()) + 1

    def totals(values: Floats) -> Floats:
        return np.asarray(np.bincount(strata, values, count) + _PRIOR_UNITS * values.mean())[wanted]

    if not kind.has_times:
        return totals(labels) / totals(np.ones(len(labels)))
    return np.log(totals(labels[:, 1]) / totals(labels[:, 0]))
