"""What a column's name says about whose IDs it holds."""

import re
from enum import Enum, auto
from functools import cache

from slidebench.cohort.table import words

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


def _any(choices: set[str]) -> str:
    return f"(?:{'|'.join(sorted(choices))})"


_GLUED = re.compile(
    r"(patient|subject|participant|pseudonym|mrn$)(?:s|en)?"
    rf"|^({_any(_PATIENT_WORDS | _RECORDS)})(?={_any(_KEY_WORDS)}$)"
)
_PATIENTS_ID = re.compile(
    rf"{_any(_PATIENT_WORDS)}(?:s|en)?[\W_]*(?:{_any(_ID_WORDS)}|{_any(_KEY_WORDS)}\W*$)"
)


class Named(Enum):
    PATIENT = auto()
    """Only as a patient's ID: `patient_id`, `MRN`."""
    PATIENT_AND_MORE = auto()
    """As that, with other words: `site_patient_id`."""
    ABOUT_PATIENT = auto()
    """With a patient word, and none for an ID: `patient_old`, `patient_town`."""
    RECORD = auto()
    """As an ID that patients are often known by: `Study ID`, `hospital number`."""
    OTHER_ID = auto()
    """As the ID of something else: `stain_id`, `mouse_id`."""


def _words(column: str) -> set[str]:
    """Also parts those that are written together, as in `patientno`."""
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
