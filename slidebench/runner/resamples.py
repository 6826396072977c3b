"""The bootstrap's resamples of a cohort's patients."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import key_of
from slidebench.cohort.answers import Fit
from slidebench.cohort.questions import Design
from slidebench.stats.intervals import patient_resamples
from slidebench.stats.metrics import Floats

_AT_ONCE = 100


@dataclass(frozen=True)
class Resamples:
    """Every encoder and target of a task meets the same resamples of a cohort's patients."""

    key: str
    counts: NDArray[np.uint8]
    owners: NDArray[np.intp]

    @classmethod
    def of(cls, design: Design, cohort: str | None) -> "Resamples":
        patients = design.population(cohort)
        key, place = key_of(patients), {patient: i for i, patient in enumerate(patients)}
        draws = patient_resamples(len(patients), int(key[:8], 16))
        owners = np.array([place.get(unit.patient, 0) for unit in design.units])
        return cls(key, np.concatenate([each.astype(np.uint8) for each in draws]), owners)

    def weights(self, fit: Fit, count: int | None = None) -> Iterator[Floats]:
        for start in range(0, count or len(self.counts), _AT_ONCE):
            yield self.counts[start : start + _AT_ONCE, self.owners[fit.units]].astype(np.float64)

    def patients_among(self, rows: NDArray[np.intp], members: NDArray[np.bool_]) -> list[int]:
        """How many patients each column of `members`, [rows, columns], has."""
        owners = self.owners[rows]
        return [int(np.count_nonzero(np.bincount(owners[column]))) for column in members.T]
