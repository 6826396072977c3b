"""Which studies a folder holds, and which file of a study holds what."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from slidebench.errors import UserError, some
from slidebench.genomics.text import read_settings

_ARCHIVES = (".tar.gz", ".tgz", ".tar", ".zip")


@dataclass(frozen=True)
class Format:
    alteration_type: str
    datatypes: tuple[str, ...]
    usual_names: tuple[str, ...]
    profile_ids: tuple[str, ...] = ()
    """What the panel matrix calls it."""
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
        """The file that a meta file names, else one with a usual name."""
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
    """The study in `folder`, or else those in its subfolders."""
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
        raise UserError(f"Unpack {some(packed)} in {folder}, each into a folder of the same name.")
    # A folder without a study is read as one, which tells what it lacks.
    return studies or [layout]


def _studies_in(folder: Path) -> list[Layout]:
    """Some programs unpack an archive's folder into a further one."""
    if (layout := Layout(folder)).is_study:
        return [layout]
    inner = (Layout(path) for path in layout.entries.values() if path.is_dir())
    return [study for study in inner if study.is_study]


def entries(folder: Path | None) -> dict[str, Path]:
    """By name in lower case, without hidden files and editors' backups."""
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
