"""This module tells from a column's name and cells whether it holds patients' IDs."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from decimal import Decimal
from enum import Enum, auto
from functools import cache

from slidebench.cohort.labels import is_missing
from slidebench.cohort.table import words
from slidebench.genomics.tcga import patient_barcode


def _any(choices: set[str]) -> str:
    return f"(?:{'|'.join(sorted(choices))})"


_NUMBER_WORDS = {"no", "nr", "num", "number"}
ID_FILLERS = {"id", "name", "code", "barcode", "bcr", "tcga", *_NUMBER_WORDS}
_CASE_WORDS = {"case", "submitter"}
_PATIENT_WORDS = {"patient", "pat", "pt", "subject", "participant", "donor", "person", "individual"}
_PATIENT_WORDS |= {"pid", "mrn", "usubjid", "subjid", "nhs", "empi", "uhid", *_CASE_WORDS}
_ID_WORDS = {"id", "identifier", "uid", "uuid", "guid", "accession", "barcode", "pseudonym"}
_KEY_WORDS = {"key", "hash", "hashed", "ref", "index", "deid", *_ID_WORDS, *_NUMBER_WORDS}
_QUALIFIERS = {"study", "anon", "anonymous", "anonymised", "anonymized", "unique", "cases"}
_QUALIFIERS |= {"x", "y", "1"}
_SAMPLES = {"sample", "specimen", "biopsy"}
_RECORDS = {"medical", "record", "chart", "study", "trial", *_SAMPLES}
_ISSUERS = {"hospital", "pathology", "path", "histology"}
"""A hospital number is a patient's. A hospital ID is as likely the hospital's."""
_NOT_PEOPLE = {"slide", "file", "image", "scan", "scanner", "batch", "run", "plate", "tma", "block"}
_NOT_PEOPLE |= {"site", "center", "centre", "project", "pathologist", "class", "label", "fold"}
_MEASURES = {"age", "weight", "height", "bmi", "count", "score", "date", "dob", "birth", "time"}
_MEASURES |= {"days", "months", "year", "years"}


_GLUED = re.compile(
    r"(patient|subject|participant|pseudonym|mrn$)(?:s|en)?"
    rf"|^({_any(_PATIENT_WORDS | _RECORDS)})(?={_any(_KEY_WORDS)}$)"
)
_PATIENTS_ID = re.compile(
    rf"{_any(_PATIENT_WORDS)}(?:s|en)?[\W_]*(?:{_any(_ID_WORDS)}|{_any(_KEY_WORDS)}\W*$)"
)
_FLOAT = re.compile(r"(\d+)[.,](?:00?|0{4,})")
"""Three zeros may be thousands."""
_NUMBER = re.compile(r"\d+\.000|\d\.\d+e\+\d\d")
_CODE = re.compile(r"-\d{1,9}|0{1,12}|9{2,12}|8{3,12}")
_DIGIT = re.compile(r"\d")
_MOST_PLACEHOLDERS = 5
_FAR = 20


class Named(Enum):
    PATIENT = auto()
    """The column is named only as a patient's ID: `patient_id`, `MRN`."""
    PATIENT_AND_MORE = auto()
    """It is named so, with other words: `site_patient_id`."""
    ABOUT_PATIENT = auto()
    """It has a patient word, and none for an ID: `patient_old`, `patient_town`."""
    RECORD = auto()
    """It is an ID that patients are often known by: `Study ID`, `hospital number`."""
    OTHER_ID = auto()
    """It is the ID of something else: `stain_id`, `mouse_id`."""


def _words(column: str) -> set[str]:
    """Returns a name's words, and splits those written together, as in `patientno`."""
    return {part for word in words(column) for part in _GLUED.split(word) if part}


@cache
def named(column: str) -> Named | None:
    own = _words(column)
    if own & _PATIENT_WORDS and own not in ({"submitter"}, {"pt"}):  # pT is a stage.
        if own <= _PATIENT_WORDS | _QUALIFIERS | _KEY_WORDS | ID_FILLERS:
            return Named.PATIENT
        if _PATIENTS_ID.search(column.casefold()):
            return Named.PATIENT_AND_MORE
        if own & _ID_WORDS:
            return Named.RECORD
        return None if own & _MEASURES else Named.ABOUT_PATIENT
    usual = _RECORDS | _QUALIFIERS | _ID_WORDS | ID_FILLERS
    if own & _NUMBER_WORDS and own & (_RECORDS | _ISSUERS) and own <= usual | _ISSUERS:
        return Named.RECORD
    if own & (_ID_WORDS | _SAMPLES) and own <= usual:
        return Named.RECORD
    return Named.OTHER_ID if own & _ID_WORDS and not own & _NOT_PEOPLE else None


def names_patient(column: str) -> bool:
    return named(column) is Named.PATIENT


def names_person(column: str) -> bool:
    """A case may be one of a person's several accessions."""
    return names_patient(column) and bool(_words(column) & (_PATIENT_WORDS - _CASE_WORDS))


def patient_in(cell: str) -> str:
    """Returns the patient ID in a cell, or an empty one. Data frames write 101 as 101.0, and the
    barcode of a TCGA sample or slide stands for its patient."""
    if is_missing(cell) or cell == "-":
        return ""
    return whole[1] if (whole := _FLOAT.fullmatch(cell)) else patient_barcode(cell) or cell


def placeholders(ids: Iterable[str]) -> set[str]:
    """Returns those of the rows' IDs that stand for none, being unlike the rest: a word such as ND
    among IDs with digits, or a code such as 0 or 9999 that is out of range or far too common."""
    slides = Counter(filter(None, ids))
    codes = set(filter(_CODE.fullmatch, slides))
    bare = {text for text in slides if not _DIGIT.search(text) and not patient_barcode(text)}
    rest = slides.keys() - codes - bare
    if len(rest) <= 3 * len(bare | codes):
        return set()
    shapes = Counter(re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", text)) for text in rest)
    if 2 * max(shapes.values()) <= len(rest):  # Among random codes, one may have no digit.
        lengths = set(map(len, rest))
        bare = {text for text in bare if len(text) not in lengths}
    numbers = [float(text) for text in rest if text.isdecimal()]
    low, high = max(0, min(numbers, default=math.inf) - _FAR), max(numbers, default=0) + _FAR
    most = max(slides[text] for text in rest)
    odd = {c for c in codes if slides[c] > (2 * most if low <= int(c) <= high else 1)}
    return odd | (bare if len(bare) <= _MOST_PLACEHOLDERS else set())


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def id_parts(text: str) -> str:
    """Returns an ID's runs of letters and digits, without leading zeros, so that P-07 equals p7."""
    folded = f"{Decimal(text):.0f}" if _NUMBER.fullmatch(text.lower()) else _folded(text)
    return " ".join(run.lstrip("0") or "0" for run in re.findall(r"\d+|[^\W\d_]+", folded)) or text


def _unpunctuated(text: str) -> str:
    """Returns an ID without its punctuation, so that 1,101 equals 1101."""
    return re.sub(r"[\W_]", "", _folded(text)).lstrip("0") or text


def first_spellings(ids: Collection[str]) -> dict[str, str]:
    """Maps each ID to the first, in sorted order, of all that may be the same."""
    earlier = {text: text for text in ids}

    def first(text: str) -> str:
        while earlier[text] != text:
            text = earlier[text]
        return text

    respellable = sorted(text for text in earlier if not patient_barcode(text))
    for form in (id_parts, _unpunctuated):
        seen: dict[str, str] = {}
        for text in respellable:
            one, other = sorted((first(text), first(seen.setdefault(form(text), text))))
            earlier[other] = one
    return {text: first(text) for text in earlier}
