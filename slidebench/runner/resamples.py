"""The bootstrap's resamples of a cohort's patients, and the secret behind them.

Published replicates are a thousand equations in the patients' errors, which anyone who can draw
the same resamples can solve. So the seed comes from the labels themselves: everyone who has the
cohort draws alike, and nobody else can.
"""

import hashlib
import hmac
import math
import os
import secrets
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_config_path

from slidebench.cache.keys import digest_of, key_of
from slidebench.cohort.answers import Fit
from slidebench.cohort.questions import Design, Question
from slidebench.errors import UserError
from slidebench.stats.intervals import patient_resamples
from slidebench.stats.metrics import Floats

KEY_VARIABLE = "SLIDEBENCH_KEY"
_AT_ONCE = 100
# How many bits of labels are out of reach of trying them all, behind scrypt and a quick hash.
_SAFE_BITS_SLOW, _SAFE_BITS_QUICK = 32, 64


@dataclass(frozen=True)
class Resamples:
    """Every encoder and target of a task meets the same resamples of a cohort's patients."""

    secret: bytes
    patients: str
    """A digest of who they are, too short to confirm a guess."""
    counts: NDArray[np.uint8]
    owners: NDArray[np.intp]

    @classmethod
    def of(cls, design: Design, cohort: str | None, is_published: bool = True) -> "Resamples":
        patients = design.population(cohort)
        secret = _secret(design, patients) if is_published else key_of(patients).encode()
        draws = patient_resamples(len(patients), np.frombuffer(_signed(secret, "seed"), "<u4"))
        counts = np.concatenate([draw.astype(np.uint8) for draw in draws])
        place = {patient: i for i, patient in enumerate(patients)}
        owners = np.array([place.get(unit.patient, 0) for unit in design.units])
        return cls(secret, key_of(patients)[:8], counts, owners)

    @property
    def key(self) -> str:
        return _signed(self.secret, "resamples").hex()[:32]

    def published_digest(self, question: Question, design: Design, cohort: str | None) -> str:
        """Labels that are few enough to try one by one get a digest that needs the secret."""
        digest = design_digest(question, design, cohort)
        rows = np.concatenate([question.cohorts.get(cohort or "", f.test) for f in question.folds])
        labels = {
            design.units[row].patient: question.labels[row].tobytes()
            for row in np.unique(rows if len(rows) else question.folds[0].train)
        }
        if _bits(labels.values()) >= _SAFE_BITS_QUICK:
            return digest
        return _signed(self.secret, digest).hex()[:32]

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
    return key_of(units, places, digest_of(_portable(question)[used].tobytes()))


def _portable(question: Question) -> NDArray[np.generic]:
    """The labels, in bytes that are the same on every machine."""
    if question.labels.dtype.kind == "f":
        return np.where(np.isnan(question.labels), np.nan, question.labels).astype("<f8")
    return question.labels.astype("<i2")


def _secret(design: Design, patients: list[str]) -> bytes:
    """Only tested patients count towards it, since the training labels may be public."""
    questions = sorted(design.questions, key=lambda question: question.title)
    tables, tested = [*map(_portable, questions)], set(patients)
    labels = {
        unit.patient: digest_of(b"".join(table[row].tobytes() for table in tables))
        for row, unit in enumerate(design.units)
        if unit.patient in tested
    }
    content = key_of(labels)
    if _bits(labels.values()) >= _SAFE_BITS_SLOW:
        return _slow_hash(content)
    return _signed(_slow_hash(_users_key()), content)


def _bits(labels: Iterable[Hashable]) -> float:
    """The logarithm of the number of ways to deal these labels to the patients."""
    sizes = Counter(labels).values()
    return (math.lgamma(sum(sizes) + 1) - sum(math.lgamma(n + 1) for n in sizes)) / math.log(2)


@cache
def _slow_hash(text: str) -> bytes:
    return hashlib.scrypt(text.encode(), salt=b"slidebench", n=2**15, r=8, p=1, maxmem=2**26)


def _signed(secret: bytes, text: str) -> bytes:
    return hmac.digest(secret, text.encode(), "sha256")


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
