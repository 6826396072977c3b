"""This module draws the bootstrap's resamples, and makes the digests by which records are paired.

Published replicates are a thousand equations in the patients' errors, which anyone who can draw the
same resamples can solve. So the resamples follow from a secret that comes from the labels: everyone
who has the cohort draws alike, and nobody else can. Guessable labels get the user's key as well.
"""

import hashlib
import hmac
import math
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_config_path

from slidebench.cache.keys import digest_of, key_of
from slidebench.cohort.design import Design, TargetData
from slidebench.errors import UserError
from slidebench.results.predictions import FoldPredictions
from slidebench.stats.intervals import patient_resamples
from slidebench.stats.metrics import Floats

KEY_VARIABLE = "SLIDEBENCH_KEY"
# Labels with this many bits cannot all be tried, behind scrypt and behind a quick hash.
_SAFE_BITS_SLOW, _SAFE_BITS_QUICK = 32, 64
_AT_ONCE = 100
_FEWEST_UNGUESSABLE = 20
"""Fewer patients could be picked out of a list of candidates by trying each set."""


@dataclass(frozen=True)
class Resamples:
    """Every encoder and target of a task meets the same resamples of a cohort's patients."""

    secret: bytes
    patients: str
    """This digest of the patients shows whether two tasks share them."""
    counts: NDArray[np.uint8]
    owners: NDArray[np.intp]

    @classmethod
    def of(cls, design: Design, cohort: str | None, is_published: bool = True) -> "Resamples":
        patients = design.population(cohort)
        who = key_of(patients)
        secret = _secret_of(design, cohort) if is_published else who.encode()
        if is_published and len(patients) < _FEWEST_UNGUESSABLE:
            who = _under_users_key(who).hex()
        draws = patient_resamples(len(patients), np.frombuffer(_signed(secret, "seed"), "<u4"))
        counts = np.concatenate([draw.astype(np.uint8) for draw in draws])
        place = {patient: i for i, patient in enumerate(patients)}
        owners = np.array([place.get(unit.patient, 0) for unit in design.units])
        return cls(secret, who[:8], counts, owners)

    @property
    def key(self) -> str:
        return _signed(self.secret, "resamples").hex()[:32]

    def published_digest(
        self, digest: str, target: TargetData, design: Design, cohort: str | None
    ) -> str:
        """Labels that are few enough to try one by one get a digest that needs the secret."""
        if _label_bits(target, design, cohort) >= _SAFE_BITS_QUICK:
            return digest
        return _signed(self.secret, digest).hex()[:32]

    def weights(self, fit: FoldPredictions, count: int) -> Iterator[Floats]:
        for start in range(0, count, _AT_ONCE):
            yield self.counts[start : start + _AT_ONCE, self.owners[fit.units]].astype(np.float64)

    def patients_among(self, rows: NDArray[np.intp], members: NDArray[np.bool_]) -> list[int]:
        """Counts the patients in each column of `members`, which is [rows, columns]."""
        owners = self.owners[rows]
        return [int(np.count_nonzero(np.bincount(owners[column]))) for column in members.T]


def design_digest(target: TargetData, design: Design, cohort: str | None = None) -> str:
    """Digests what a score was fitted and tested on. Other cohorts and targets play no part."""
    parts = [
        rows
        for f in target.folds
        for rows in (f.train_val, target.cohorts.get(cohort or "", f.test))
    ]
    used = np.unique(np.concatenate(parts))
    places = [digest_of(np.searchsorted(used, rows).astype("<i4").tobytes()) for rows in parts]
    units = [(design.units[row].id, design.units[row].patient) for row in used]
    return key_of(units, places, digest_of(target.portable_labels[used].tobytes()))


def _secret_of(design: Design, cohort: str | None) -> bytes:
    """Only tested patients count towards the secret, since the training labels may be public."""
    targets = sorted(design.targets, key=lambda target: target.title)
    tables, tested = [t.portable_labels for t in targets], set(design.population(cohort))
    content = key_of(
        {
            unit.id: [unit.patient, digest_of(b"".join(table[row].tobytes() for table in tables))]
            for row, unit in enumerate(design.units)
            if unit.patient in tested
        }
    )
    bits = sorted(_label_bits(target, design, cohort) for target in targets)
    # One target, such as the organ, may be no secret, and must not vouch for the others.
    if sum(bits[:-1] or bits) >= _SAFE_BITS_SLOW:
        return _slow_hash(content)
    return _under_users_key(content)


def _label_bits(target: TargetData, design: Design, cohort: str | None) -> float:
    """Returns the logarithm of the number of ways to deal the labels to the tested patients."""
    rows = np.concatenate([target.cohorts.get(cohort or "", f.test) for f in target.folds])
    labels = {
        design.units[row].patient: target.labels[row].tobytes()
        for row in np.unique(rows if len(rows) else target.folds[0].train_val)
    }
    sizes = Counter(labels.values()).values()
    return (math.lgamma(sum(sizes) + 1) - sum(math.lgamma(n + 1) for n in sizes)) / math.log(2)


def _signed(secret: bytes, text: str) -> bytes:
    return hmac.digest(secret, text.encode(), "sha256")


def _under_users_key(text: str) -> bytes:
    return _signed(_slow_hash(_users_key()), text)


@cache
def _slow_hash(text: str) -> bytes:
    return hashlib.scrypt(text.encode(), salt=b"slidebench", n=2**15, r=8, p=1, maxmem=2**26)


def _users_key() -> str:
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        return key
    file = user_config_path("slidebench") / "key"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), open(file, "x", opener=_for_owner_alone) as new:
            new.write(secrets.token_hex(16) + "\n")
        key = file.read_text().strip()
    except OSError as error:
        raise UserError(f"Cannot keep a key in {file} ({error}). Set {KEY_VARIABLE}.") from error
    if not key:
        raise UserError(f"The key {file} is empty. Delete it, or set {KEY_VARIABLE}.")
    return key


def _for_owner_alone(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
