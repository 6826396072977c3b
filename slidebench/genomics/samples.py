"""A study's samples, from its clinical files and never from its alterations."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from slidebench.errors import UserError
from slidebench.genomics.layout import Content, Layout
from slidebench.genomics.tcga import CANCER_NAMES, is_barcode, sample_key
from slidebench.genomics.text import Table

_CANCER_COLUMNS = ("CANCER_TYPE", "CANCER_TYPE_DETAILED", "ONCOTREE_CODE")
_PATIENT_PREFIX = re.compile(r"(TCGA-\w\w-\w{4}|P-\d{7})(?=-)")
_REPEATED = "Samples: {count:,} repeated rows or further vials were merged."
_FAILED = (
    "Samples: {count:,} are failed assays (CTDNA_STATUS Negative), "
    "so their biomarkers are unknown, not negative."
)
_UNLISTED = "Samples: {count:,} have no clinical file, so their patients were read off their IDs."


@dataclass(frozen=True)
class Sample:
    key: str
    patient: str
    cancer_type: str | None = None
    sample_type: str | None = None
    panel: str = ""
    assay_failed: bool = False


def read_samples(layout: Layout, notes: Counter[str]) -> list[Sample]:
    """Adds to `notes`, whose keys are sentences with a field for their `count`."""
    file = layout.find(Content.SAMPLES)
    listed = list(_clinical(Table(file.path), layout) if file else _from_case_list(layout, notes))
    source = file.path if file else layout.folder
    samples: dict[str, Sample] = {}
    for sample in listed:
        if samples.setdefault(sample.key, sample).patient != sample.patient:
            raise UserError(f"{source} gives the sample {sample.key} to two patients.")
    if not samples:
        raise UserError(f"{source} lists no samples.")
    notes[_REPEATED] += len(listed) - len(samples)
    notes[_FAILED] += sum(sample.assay_failed for sample in samples.values())
    return list(samples.values())


def _clinical(table: Table, layout: Layout) -> Iterator[Sample]:
    of_patient = {}
    has_cancer = any(table.position(column) is not None for column in _CANCER_COLUMNS)
    if not has_cancer and (file := layout.find(Content.PATIENTS)):
        rows = Table(file.path).rows(["PATIENT_ID"], _CANCER_COLUMNS)
        of_patient = {patient: names for _, (patient, *names) in rows}
    optional = ("SAMPLE_TYPE", "GENE_PANEL", "CTDNA_STATUS", *_CANCER_COLUMNS)
    for _, cells in table.rows(["SAMPLE_ID", "PATIENT_ID"], optional):
        name, patient, sample_type, panel, status, *cancer_names = cells
        cancer = _most_readable(of_patient.get(patient, cancer_names), name)
        failed = status.casefold() == "negative"
        yield Sample(sample_key(name), patient, cancer, sample_type or None, panel, failed)


def _most_readable(names: list[str], sample: str) -> str | None:
    """Words before a code such as LUAD, since the name ends up in text for a language model."""
    best = min(filter(None, names), key=str.isupper, default=None)
    return CANCER_NAMES.get(best, best) if best and is_barcode(sample) else best


def _from_case_list(layout: Layout, notes: Counter[str]) -> Iterator[Sample]:
    if (cases := layout.cases("all", "all_cases_in_study")) is None:
        raise UserError(
            f"{layout.folder} is not a cBioPortal study folder: "
            "it has neither data_clinical_sample.txt nor case_lists/cases_all.txt."
        )
    for key in map(sample_key, filter(None, cases)):
        notes[_UNLISTED] += 1
        prefix = _PATIENT_PREFIX.match(key)
        yield Sample(key, prefix[0] if prefix else key)
