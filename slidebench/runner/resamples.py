"""The bootstrap's resamples of a cohort's patients, and the digests by which records are paired."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import digest_of, key_of
from slidebench.cohort.answers import Fit
from slidebench.cohort.questions import Design, Question
from slidebench.runner.secret import SAFE_BITS_QUICK, label_bits, secret_of, signed, under_users_key
from slidebench.stats.intervals import patient_resamples
from slidebench.stats.metrics import Floats

_AT_ONCE = 100
_FEWEST_UNGUESSABLE = 20
"""Fewer patients could be picked out of a list of candidates by trying each set."""


@dataclass(frozen=True)
class Resamples:
    """Every encoder and target of a task meets the same resamples of a cohort's patients."""

    secret: bytes
    patients: str
    """A digest of who they are, by which two tasks are seen to share them."""
    counts: NDArray[np.uint8]
    owners: NDArray[np.intp]

    @classmethod
    def of(cls, design: Design, cohort: str | None, is_published: bool = True) -> "Resamples":
        patients = design.population(cohort)
        who = key_of(patients)
        secret = secret_of(design, cohort) if is_published else who.encode()
        if is_published and len(patients) < _FEWEST_UNGUESSABLE:
            who = under_users_key(who).hex()
        draws = patient_resamples(len(patients), np.frombuffer(signed(secret, "seed"), "<u4"))
        counts = np.concatenate([draw.astype(np.uint8) for draw in draws])
        place = {patient: i for i, patient in enumerate(patients)}
        owners = np.array([place.get(unit.patient, 0) for unit in design.units])
        return cls(secret, who[:8], counts, owners)

    @property
    def key(self) -> str:
        return signed(self.secret, "resamples").hex()[:32]

    def published_digest(self, question: Question, design: Design, cohort: str | None) -> str:
        """Labels that are few enough to try one by one get a digest that needs the secret."""
        digest = design_digest(question, design, cohort)
        if label_bits(question, design, cohort) >= SAFE_BITS_QUICK:
            return digest
        return signed(self.secret, digest).hex()[:32]

    def weights(self, fit: Fit, count: int) -> Iterator[Floats]:
        for start in range(0, count, _AT_ONCE):
            yield self.counts[start : start + _AT_ONCE, self.owners[fit.units]].astype(np.float64)

    def patients_among(self, rows: NDArray[np.intp], members: NDArray[np.bool_]) -> list[int]:
        """How many patients each column of `members`, [rows, columns], has."""
        owners = self.owners[rows]
        return [int(np.count_nonzero(np.bincount(owners[column]))) for column in members.T]


def design_digest(question: Question, design: Design, cohort: str | None = None) -> str:
    """Of what a score was fitted and tested on. Other cohorts and targets play no part."""
    parts = [
        rows
        for f in question.folds
        for rows in (f.train, question.cohorts.get(cohort or "", f.test))
    ]
    used = np.unique(np.concatenate(parts))
    places = [digest_of(np.searchsorted(used, rows).astype("<i4").tobytes()) for rows in parts]
    units = [(design.units[row].id, design.units[row].patient) for row in used]
    return key_of(units, places, digest_of(question.portable_labels[used].tobytes()))
