"""This module finds a folder's studies, which of their files holds what, and their samples."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from slidebench.errors import UserError, abbreviate
from slidebench.genomics.tcga import CANCER_NAMES, is_barcode, sample_key
from slidebench.genomics.text import Table, read_settings

_ARCHIVES = (".tar.gz", ".tgz", ".tar", ".zip")
_CANCER_COLUMNS = ("CANCER_TYPE", "CANCER_TYPE_DETAILED", "ONCOTREE_CODE")
_PATIENT_PREFIX = re.compile(r"(TCGA-\w\w-\w{4}|P-\d{7})(?=-)")
_REPEATED = "Samples: {count:,} repeated rows or further vials were merged."
_FAILED = (
    "Samples: {count:,} are failed assays (CTDNA_STATUS Negative), "
    "so their biomarkers are unknown, not negative."
)
_UNLISTED = "Samples: {count:,} have no clinical file, so their patients were read off their IDs."


@dataclass(frozen=True)
class Format:
    alteration_type: str
    datatypes: tuple[str, ...]
    usual_names: tuple[str, ...]
    profile_ids: tuple[str, ...] = ()
    """The panel matrix calls it by one of these."""
    case_list: str = ""
    case_category: str = ""


class Content(Enum):
    SAMPLES = Format("CLINICAL", ("SAMPLE_ATTRIBUTES",), ("clinical_sample", "clinical_samples"))
    PATIENTS = Format("CLINICAL", ("PATIENT_ATTRIBUTES",), ("clinical_patient",))
    PANEL_MATRIX = Format(
        "GENE_PANEL_MATRIX", ("GENE_PANEL_MATRIX",), ("gene_panel_matrix", "gene_matrix")
    )
    MUTATIONS = Format(
        "MUTATION_EXTENDED",
        ("MAF",),
        ("mutations", "mutations_extended"),
        ("mutations",),
        "sequenced",
        "all_cases_with_mutation_data",
    )
    COPY_NUMBER = Format(
        "COPY_NUMBER_ALTERATION",
        ("DISCRETE", "DISCRETE_LONG"),
        ("cna", "cna_long", "cna_discrete_long"),
        ("cna", "gistic"),
        "cna",
        "all_cases_with_cna_data",
    )
    STRUCTURAL_VARIANTS = Format(
        "STRUCTURAL_VARIANT",
        ("SV",),
        ("sv", "structural_variants"),
        ("structural_variants", "sv"),
        "sv",
        "all_cases_with_sv_data",
    )


@dataclass(frozen=True)
class DataFile:
    path: Path
    meta: dict[str, str]


@dataclass(frozen=True)
class Sample:
    key: str
    patient: str
    cancer_type: str | None = None
    sample_type: str | None = None
    panel: str = ""
    assay_failed: bool = False


class Layout:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            cause = "is not a folder: unpack it first" if folder.exists() else "does not exist"
            raise UserError(f"The study folder {folder} {cause}.")
        self.folder, self.entries = folder, entries(folder)
        self._metas = {
            path: read_settings(path)
            for name, path in self.entries.items()
            if "meta" in name.removesuffix(".txt").split("_") and path.is_file()
        }
        lists = entries(self.entries.get("case_lists"))
        self._case_lists = {path: read_settings(path) for path in lists.values() if path.is_file()}

    @property
    def is_study(self) -> bool:
        return bool(self._case_lists) or any(map(self.find, Content))

    def find(self, content: Content) -> DataFile | None:
        """Returns the file that a meta file names, or else one with a usual name."""
        wanted = content.value
        for path, meta in self._metas.items():
            if (
                meta.get("genetic_alteration_type", "").upper() == wanted.alteration_type
                and meta.get("datatype", "").upper() in wanted.datatypes
            ):
                return DataFile(self._named_by(path, meta), meta)
        names = (
            f"data_{name}.{ending}" for name in wanted.usual_names for ending in ("txt", "tsv")
        )
        return next((DataFile(self.entries[n], {}) for n in names if n in self.entries), None)

    def cases(self, name: str, category: str) -> list[str] | None:
        for path, settings in self._case_lists.items():
            if (
                path.stem.casefold() == f"cases_{name}"
                or settings.get("case_list_category", "").casefold() == category
            ):
                if "case_list_ids" not in settings:
                    raise UserError(f"{path} has no line `case_list_ids:` that lists its samples.")
                ids = settings["case_list_ids"]
                return [case.strip() for case in ids.split("\t" if "\t" in ids else None)]
        return None

    def _named_by(self, meta_path: Path, meta: dict[str, str]) -> Path:
        if not (name := meta.get("data_filename")):
            raise UserError(f"{meta_path} has no line `data_filename:`.")
        path = self.entries.get(name.casefold(), self.folder / name)
        if not path.is_file():
            raise UserError(
                f"{meta_path} names {name}, which is not in the folder. "
                "Add that file, or remove the meta file to go without those data."
            )
        return path


def find_studies(folder: Path) -> list[Layout]:
    """Returns the study in `folder`, or else those in its subfolders."""
    layout = Layout(folder)
    if layout.is_study:
        return [layout]
    studies = [
        study
        for name, path in layout.entries.items()
        if path.is_dir() and name != "gene_panels"
        for study in _studies_in(path)
    ]
    unpacked = {
        part.casefold() for study in studies for part in study.folder.relative_to(folder).parts
    }
    packed = [
        path.name
        for name, path in layout.entries.items()
        for ending in _ARCHIVES
        if name.endswith(ending) and name.removesuffix(ending) not in unpacked
    ]
    if packed:
        raise UserError(
            f"Unpack {abbreviate(packed)} in {folder}, each into a folder of the same name."
        )
    # A folder without a study is read as one, which tells what it lacks.
    return studies or [layout]


def read_samples(layout: Layout, notes: Counter[str]) -> list[Sample]:
    """Reads the samples from clinical files, never from alterations. It adds to `notes`, whose keys
    are sentences with a field for their `count`."""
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


def entries(folder: Path | None) -> dict[str, Path]:
    """Lists a folder by name in lower case, without hidden files and editors' backups."""
    if folder is None or not folder.is_dir():
        return {}
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from error
    return {
        path.name.casefold(): path
        for path in paths
        if not path.name.startswith(".") and not path.name.endswith(("~", ".bak"))
    }


def _studies_in(folder: Path) -> list[Layout]:
    """Some programs unpack an archive's folder into a further one."""
    if (layout := Layout(folder)).is_study:
        return [layout]
    inner = (Layout(path) for path in layout.entries.values() if path.is_dir())
    return [study for study in inner if study.is_study]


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
    """Prefers words to a code such as LUAD, as the name ends up in text for a language model."""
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
