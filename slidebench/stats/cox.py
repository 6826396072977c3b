"""This module computes Cox's partial likelihood, with Efron's ties, in time linear in the units."""

import numpy as np

from slidebench.stats.metrics import Floats


class RiskSets:
    """These say who was still at risk at each event. Events that tie with it count only in part."""

    def __init__(self, outcomes: Floats) -> None:
        """`outcomes` is [units, 2]: the time, and 1 for an event or 0 for censoring."""
        times, self.is_event = outcomes[:, 0], outcomes[:, 1] == 1
        self._latest_first = np.argsort(-times, kind="stable")
        self._events = self._latest_first[self.is_event[self._latest_first]]
        negated = -times[self._events]
        self._at_risk = np.searchsorted(-times[self._latest_first], negated, "right")
        self._first_seen = np.searchsorted(negated, -times)
        _, self._tie_starts, self._tie, sizes = np.unique(
            negated, return_index=True, return_inverse=True, return_counts=True
        )
        places = np.arange(len(negated)) - self._tie_starts[self._tie]
        self._discounts = (places / sizes[self._tie])[:, None]

    def over_units(self, values: Floats) -> Floats:
        """Sums [units, columns] over each event's risk set."""
        sums = values[self._latest_first].cumsum(axis=0)[self._at_risk - 1]
        return np.asarray(sums - self._discounts * self._over_ties(values[self._events]))

    def over_events(self, values: Floats) -> Floats:
        """Sums [events, columns] over the risk sets that hold each unit, which is the transpose."""
        earlier = np.zeros((len(values) + 1, values.shape[1]))
        earlier[:-1] = values[::-1].cumsum(axis=0)[::-1]
        sums = earlier[self._first_seen]
        sums[self._events] -= self._over_ties(self._discounts * values)
        return sums

    def _over_ties(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._tie_starts)[self._tie]


class PartialLikelihood:
    """This is the log likelihood at these log hazards, and its derivatives with respect to them."""

    def __init__(self, risk_sets: RiskSets, log_hazards: Floats) -> None:
        self._sets, shifted = risk_sets, log_hazards - log_hazards.max()
        # The floor keeps a wild trial step finite.
        self._hazards = np.exp(shifted.clip(-300))[:, None]
        self._totals = risk_sets.over_units(self._hazards)
        self.value = float(shifted[risk_sets.is_event].sum() - np.log(self._totals).sum())
        self.expected: Floats = (self._hazards * risk_sets.over_events(1 / self._totals))[:, 0]
        """The model expects this many events of each unit during its follow-up."""
        self.gradient: Floats = risk_sets.is_event - self.expected

    def information_times(self, columns: Floats) -> Floats:
        """Multiplies the negated Hessian, which is never formed, by [units, columns]."""
        means = self._sets.over_units(self._hazards * columns) / self._totals
        shared = self._hazards * self._sets.over_events(means / self._totals)
        return np.asarray(self.expected[:, None] * columns - shared)
