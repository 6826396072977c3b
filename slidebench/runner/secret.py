"""The secret behind a record's resamples and digests.

Published replicates are a thousand equations in the patients' errors, which anyone who can draw
the same resamples can solve. So the secret comes from the labels themselves: everyone who has the
cohort draws alike, and nobody else can. Labels that could be guessed get the user's key as well.
"""

import hashlib
import hmac
import math
import os
import secrets
from collections import Counter
from contextlib import suppress
from functools import cache

import numpy as np
from platformdirs import user_config_path

from slidebench.cache.keys import digest_of, key_of
from slidebench.cohort.questions import Design, Question
from slidebench.errors import UserError

KEY_VARIABLE = "SLIDEBENCH_KEY"
# How many bits of labels are out of reach of trying them all, behind scrypt and a quick hash.
_SAFE_BITS_SLOW, SAFE_BITS_QUICK = 32, 64


def secret_of(design: Design, cohort: str | None) -> bytes:
    """Only tested patients count towards it, since the training labels may be public."""
    questions = sorted(design.questions, key=lambda question: question.title)
    tables, tested = [q.portable_labels for q in questions], set(design.population(cohort))
    content = key_of(
        {
            unit.id: [unit.patient, digest_of(b"".join(table[row].tobytes() for table in tables))]
            for row, unit in enumerate(design.units)
            if unit.patient in tested
        }
    )
    bits = sorted(label_bits(question, design, cohort) for question in questions)
    # One target, such as the organ, may be no secret, and must not vouch for the others.
    if sum(bits[:-1] or bits) >= _SAFE_BITS_SLOW:
        return _slow_hash(content)
    return under_users_key(content)


def label_bits(question: Question, design: Design, cohort: str | None) -> float:
    """The logarithm of the number of ways to deal the labels to the tested patients."""
    rows = np.concatenate([question.cohorts.get(cohort or "", f.test) for f in question.folds])
    labels = {
        design.units[row].patient: question.labels[row].tobytes()
        for row in np.unique(rows if len(rows) else question.folds[0].train)
    }
    sizes = Counter(labels.values()).values()
    return (math.lgamma(sum(sizes) + 1) - sum(math.lgamma(n + 1) for n in sizes)) / math.log(2)


def signed(secret: bytes, text: str) -> bytes:
    return hmac.digest(secret, text.encode(), "sha256")


def under_users_key(text: str) -> bytes:
    return signed(_slow_hash(_users_key()), text)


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
