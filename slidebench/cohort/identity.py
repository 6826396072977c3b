"""Which slides are one patient's. `run` and `init` both follow this rule.

A sign of identity is a column that is named like a patient's ID or holds TCGA barcodes. Any other
column of IDs is a weak sign, which counts only if it groups the rows as patients would. No two
patients may share a sign.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from slidebench.cohort.labels import Ambiguous, is_missing
from slidebench.cohort.table import plain, words
from slidebench.genomics.tcga import patient_barcode
from slidebench.grouping import grouped
from slidebench.specs.task import Identity
from slidebench.specs.yaml_file import as_yaml

Ids = dict[str, str]
"""A row's IDs by column. An empty cell gives an empty ID."""

ID_FILLERS = {"id", "no", "nr", "num", "number", "name", "code", "barcode", "bcr", "tcga"}
_PATIENT_WORDS = {"patient", "pat", "pt", "case", "subject", "participant", "donor", "person"}
_PATIENT_WORDS |= {"individual", "submitter", "pid", "mrn", "usubjid", "subjid"}
_PATIENT_WORDS |= {f"{word}id" for word in _PATIENT_WORDS}
_QUALIFIERS = {"study", "anon", "anonymous", "unique", "cases", "identifier", "uuid", "x", "y", "1"}
_ID_WORDS = {"id", "identifier", "uuid", "guid", "accession", "barcode", "pseudonym", "pseudonyms"}
_ID_WORDS |= {"studyid", "sampleid", "specimenid", "recordid", "empi", "uhid"}
_NUMBERED = {"nhs", "hospital", "medical", "record", "chart", "study", "trial", "pathology", "path"}
_NUMBERED |= {"histology", "sample", "specimen", "biopsy"}
_NOT_PEOPLE = {"slide", "file", "image", "scan", "scanner", "batch", "run", "plate", "tma", "block"}
_NOT_PEOPLE |= {"site", "center", "centre", "project", "pathologist", "class", "label", "fold"}
_USUAL_NAMES = ["patient_id", "patient id", "patientid", "patient"]
_USUAL_NAMES += [n.replace("patient", who) for who in ("case", "subject") for n in _USUAL_NAMES]
_USUAL_NAMES += ["case_submitter_id", "submitter_id", "bcr_patient_barcode"]
_LEAST_IDS = 6
_MOST_SLIDES_AN_ID, _MOST_PATIENTS_AN_ID = 12, 5
"""On average. A weak sign with larger groups is more likely a batch or a site."""
_FLOAT = re.compile(r"(\d+)[.,]0")

NO_SIGN = (
    "Slides with no sign of whose they are were each taken as a patient. If a patient has several, "
    "they may be on both sides of a split, which inflates scores."
)


class Identified(Protocol):
    @property
    def patient(self) -> str: ...
    @property
    def ids(self) -> Ids: ...
    @property
    def place(self) -> str: ...


@cache
def names_patient(column: str) -> bool:
    own = words(column)
    is_telling = bool(own & _PATIENT_WORDS) and own not in ({"submitter"}, {"pt"})  # pT is a stage.
    return is_telling and own <= _PATIENT_WORDS | _QUALIFIERS | ID_FILLERS


@cache
def _names_id(column: str) -> bool:
    own = words(column)
    is_numbered = bool(own & _NUMBERED) and own <= _NUMBERED | ID_FILLERS
    return (is_numbered or bool(own & _ID_WORDS)) and not own & _NOT_PEOPLE


def may_identify(column: str, cell: str, slide: str) -> bool:
    """Whether a column is worth reading, to judge by one row."""
    is_named = names_patient(column) or _names_id(column)
    return is_named or bool(cell and (slide.startswith(cell) or patient_barcode(cell)))


def patient_in(cell: str) -> str:
    """The ID that a cell gives, or an empty one. Data frames write 101 as 101.0, and the barcode
    of a TCGA sample or slide stands for its patient."""
    if is_missing(cell) or cell == "-":
        return ""
    return whole[1] if (whole := _FLOAT.fullmatch(cell)) else patient_barcode(cell) or cell


def ids_of(rows: Sequence[Mapping[str, str]], slides: str, taken: Collection[str]) -> list[Ids]:
    """The IDs in each row of one file. `taken` are the columns known to hold something else."""
    found: list[Ids] = [{} for _ in rows]
    others = {plain(column) for column in taken}
    for column, first in rows[0].items():
        if plain(column) in others or not may_identify(column, first, rows[0][slides]):
            continue
        cells = [row[column] for row in rows]
        starts_slides = all(row[column] and row[slides].startswith(row[column]) for row in rows)
        is_weak = (_names_id(column) or starts_slides) and not _counts_rows(cells)
        holds_ids = column != slides and (names_patient(column) or is_weak)
        for ids, cell in zip(found, cells, strict=True):
            if holds_ids:
                ids[column] = patient_in(cell)
            elif barcode := patient_barcode(cell):
                ids[column] = barcode
    return found


def _counts_rows(cells: Sequence[str]) -> bool:
    return any(all(c == str(i) for i, c in enumerate(cells, first)) for first in (0, 1))


@dataclass(frozen=True)
class Signs:
    strong: list[str]
    """First the one that keeps most slides together, since that cannot leak."""
    weak: list[str]

    @classmethod
    def of(cls, rows: Sequence[Ids], slides: str) -> "Signs":
        cells: dict[str, list[str]] = defaultdict(list)
        for ids in rows:
            for column in filter(ids.get, ids):
                cells[column].append(ids[column])
        counts = {column: len(set(own)) for column, own in cells.items()}

        def rank(column: str) -> tuple[int, int, bool]:
            usual = [*_USUAL_NAMES, plain(column)].index(plain(column))
            return counts[column] - len(cells[column]), usual, column != slides

        ranked = sorted(cells, key=rank)
        named = [c for c in ranked if names_patient(c) or all(map(patient_barcode, cells[c]))]
        # `case` may mean case or control, and `case_no` may count one patient's visits.
        least = min(_LEAST_IDS, max((counts[column] for column in named), default=0))
        strong = [
            column
            for column in named
            if counts[column] >= (least if len(words(column)) > 1 else max(3, least))
            or patient_barcode(cells[column][0])
        ]
        return cls(strong, [column for column in ranked if column not in named])

    def chosen(self, rows: Sequence[Ids]) -> list[str]:
        """Where the task names no patient, a row's is in the first of these that it has."""
        numbered = [str(number) for number in range(len(rows))]
        filled = (c for c in self.weak if 2 * sum(bool(ids.get(c)) for ids in rows) > len(rows))
        grouping = (c for c in filled if _groups_as_people(c, rows, numbered, _MOST_SLIDES_AN_ID))
        return self.strong or list(grouping)[:1]


def _groups_as_people(column: str, rows: Sequence[Ids], members: Sequence[str], most: int) -> bool:
    """Whether a weak sign puts each member in one group, and the groups are many and small."""
    pairs = {
        (ids[column], member) for ids, member in zip(rows, members, strict=True) if ids.get(column)
    }
    groups = len({group for group, _ in pairs})
    is_nested = len(pairs) == len({member for _, member in pairs})
    return is_nested and _LEAST_IDS <= groups < len(pairs) <= most * groups


def _similar_id(text: str) -> str:
    """The form in which IDs that may be one compare equal: P-07 and p7, but not P1-1 and P11."""
    if patient_barcode(text):
        return text
    runs = re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(run.lstrip("0") or "0" for run in runs) or text


def one_spelling(rows: Sequence[Identified], identity: Identity) -> dict[str, str]:
    """Each patient's ID by its spellings. An ID with only one keeps it, as folds follow from it."""
    first = {row.patient: row for row in reversed(rows) if row.patient}
    spelt: dict[str, str] = {}
    form = str if identity.spellings == "different" else _similar_id
    for one, *others in grouped(sorted(first), form).values():
        if others and not identity.spellings:
            raise Ambiguous(
                f"'{one}' ({first[one].place}) and '{others[0]}' ({first[others[0]].place}) may be "
                "one patient. If all such IDs are, add `identity: {spellings: same}` to the task. "
                "If none are, add `identity: {spellings: different}`."
            )
        spelt |= dict.fromkeys([one, *others], one)
    return spelt


def refuse_split_patients(rows: Sequence[Identified], signs: Signs, identity: Identity) -> None:
    """Stops if two patients share a sign."""
    ids, patients = [row.ids for row in rows], [row.patient for row in rows]
    weak = [c for c in signs.weak if _groups_as_people(c, ids, patients, _MOST_PATIENTS_AN_ID)]
    form = cache(str if identity.spellings == "different" else _similar_id)
    holders: dict[tuple[str, str], Identified] = {}
    for column in signs.strong + weak:
        for row in (row for row in rows if row.ids.get(column)):
            shared = form(row.ids[column])
            # A barcode means the same in every column.
            first = holders.setdefault(("" if patient_barcode(shared) else column, shared), row)
            if first.patient != row.patient:
                raise Ambiguous(
                    f"'{first.patient}' ({first.place}) and '{row.patient}' ({row.place}) count as "
                    f"two patients, but share '{row.ids[column]}' in '{column}'. If they are one, "
                    f"write `patient: {as_yaml(column)}` under `columns`, in place of any other "
                    f"patient column or pattern. If '{column}' says nothing of the patient, add "
                    f"`identity: {{ignore: {as_yaml([*identity.ignore, column])}}}` to the task."
                )
