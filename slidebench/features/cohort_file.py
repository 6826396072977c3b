"""One file can hold a whole cohort's embeddings. This module has what its readers share, and finds
which of a file's IDs are those of the task's slides or patients."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from slidebench.cohort.id_columns import names_patient, patient_in
from slidebench.cohort.matching import pair, too_few_match
from slidebench.cohort.table import normalise_name, words
from slidebench.errors import UserError, abbreviate, suggest
from slidebench.genomics.tcga import is_barcode
from slidebench.specs.task import Features
from slidebench.specs.yaml_file import as_yaml

Per = Literal["slide", "patient"]

_SLIDE_WORDS = {"slide", "slides", "file", "files", "filename", "filenames", "wsi", "image"}
_NOT_FEATURES = {"label", "target", "class", "y", "fold", "split", "coord", "id", "index"}
_NOT_FEATURES |= {"prob", "probability", "pred", "prediction", "logit"}


@dataclass(frozen=True)
class FeatureFile:
    """This is a file or folder of features, with what the task says of it."""

    name: str
    path: Path
    spec: Features
    labels: Collection[str] = ()
    """These are the columns that the task's targets read."""

    def unclear(self, problem: str, key: str, example: object) -> UserError:
        """Return an error that names the line which would settle the problem."""
        entry = self.spec.model_dump(mode="json", exclude_defaults=True) | {key: example}
        return UserError(
            f"{self.path}: {problem} State `{key}` under the task's `features`, as in "
            f"`{self.name}: {as_yaml(entry)}`, or give `init` a further "
            f"--features {self.name}.{key}=VALUE."
        )

    def require(self, key: str, wanted: str, present: Collection[str]) -> None:
        if wanted not in present:
            raise UserError(
                f"{self.path} has no '{wanted}' that can be the `{key}` of '{self.name}'. "
                + suggest(wanted, present)
            )

    def refuse_labels(self, columns: Collection[str]) -> None:
        taken = {normalise_name(name) for name in (*self.labels, self.spec.ids) if name}
        if found := [f"'{column}'" for column in columns if normalise_name(column) in taken]:
            raise UserError(
                f"{self.path}: {abbreviate(found)} holds IDs or the task's labels, so it cannot be "
                f"among the `values` of '{self.name}'."
            )

    def choose_values(self, candidates: Collection[str]) -> str:
        """Return the one array, or run of columns, that may hold the features."""
        likely = [name for name in candidates if not self._is_label(name)]
        if len(likely) != 1:
            problem = f"it is not clear which of {abbreviate(candidates)} holds the features."
            if len(candidates) == 1:
                problem = f"'{abbreviate(candidates)}' is not named like features."
            raise self.unclear(problem, "values", next(iter(likely or candidates)))
        return likely[0]

    def layers_of(self, row: Any) -> Any:
        """Return those of a row's vectors that `layer` keeps."""
        layer = self.spec.layer
        if layer is None or layer == "all":
            return row
        if not -len(row) <= layer < len(row):
            raise UserError(
                f"{self.path} has no `layer: {layer}`. A row has {len(row)} vector(s), and they "
                "are counted from 0."
            )
        return row[layer % len(row) :][:1]

    def _is_label(self, name: str) -> bool:
        own = {word.rstrip("0123456789") for word in words(name)}
        is_named_so = any({word, word.removesuffix("s")} & _NOT_FEATURES for word in own)
        is_embedding = any(word.startswith(("feat", "emb", "token")) for word in own)
        return name in self.labels or (is_named_so and not is_embedding)


@dataclass(frozen=True)
class Rows:
    """These are a file's rows. Each has a vector or a bag, and a cell in each column of `ids`."""

    ids: Mapping[str, Sequence[str]]
    """These are all the columns that could hold the IDs."""
    values: Sequence[NDArray[Any]] | NDArray[Any]
    per: Per | None = None
    synthetic: bool = False
    made_by: str | None = None
    """A file from `embed` names its encoder."""


@dataclass(frozen=True)
class Join:
    column: str
    per: Per
    entry_of: dict[str, str]
    """It maps a slide to its ID in the column."""


def as_id(cell: object) -> str:
    """Return a cell as text. A data frame turns 101 into 101.0 where a column has gaps."""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace").strip()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else ""
    return str(cell).strip() if isinstance(cell, str | int) else ""


def likeliest_first(ids: Mapping[str, Sequence[str]]) -> list[str]:
    """Order columns by how much they look like a list of slides."""

    def likeness(column: str) -> tuple[bool, ...]:
        is_text = not ids[column][0].replace(".", "").isdigit()
        return not has_repeats(ids[column]), names_slides(column), names_patient(column), is_text

    return sorted(ids, key=likeness, reverse=True)


def find_join(
    file: FeatureFile,
    ids: Mapping[str, Sequence[str]],
    patient_of: Mapping[str, str],
    per: Per | None,
) -> Join:
    """Find the column that names the task's slides, or else its patients. Two readings that would
    give a slide different rows are never chosen between."""
    columns = likeliest_first(ids)
    unique = [column for column in columns if not has_repeats(ids[column])]
    kinds: list[Per] = [per] if per else ["slide", "patient"]
    # Each list of readings is tried only if none before it fits.
    attempts = [
        [(column, kinds[0]) for column in unique if names_slides(column)],
        [(column, kind) for kind in kinds for column in unique],
        [(column, kind) for kind in kinds for column in columns if column not in unique],
    ]
    for readings in attempts:
        joins = [_join(file, column, ids[column], kind, patient_of) for column, kind in readings]
        if fitting := [join for join in joins if join]:
            best = max(fitting, key=lambda join: (join.per == "slide", len(join.entry_of)))
            for other in fitting:
                _refuse_disagreement(file, ids, best, other)
            others = [column for column in unique if names_slides(column) and column != best.column]
            if best.per == "patient" and others and not per:
                problem = f"its patients are the table's, but its slides in '{others[0]}' are not."
                raise file.unclear(problem, "per", "patient")
            return best
    wanted = list(patient_of if kinds[0] == "slide" else dict.fromkeys(patient_of.values()))
    raise too_few_match(wanted, ids[columns[0]], str(file.path), kinds[0])


def _join(
    file: FeatureFile, column: str, cells: Sequence[str], per: Per, patient_of: Mapping[str, str]
) -> Join | None:
    entries, where = [cell for cell in dict.fromkeys(cells) if cell], str(file.path)
    if per == "slide":
        wanted = list(patient_of)
        found = entry_of = pair(wanted, entries, where)
    else:
        wanted = [patient for patient in dict.fromkeys(patient_of.values()) if patient]
        # A slide's barcode holds its patient's, but its vector is not the patient's.
        spelled = {e if is_barcode(e) else patient_in(e): e for e in entries}
        found = pair(wanted, list(spelled), where)
        entry_of = {slide: spelled[found[p]] for slide, p in patient_of.items() if p in found}
    is_enough = found and 2 * len(found) >= min(len(wanted), len(cells))
    return Join(column, per, entry_of) if is_enough else None


def _refuse_disagreement(
    file: FeatureFile, ids: Mapping[str, Sequence[str]], best: Join, other: Join
) -> None:
    if best.column == other.column:
        if any(other.entry_of.get(s, entry) != entry for s, entry in best.entry_of.items()):
            problem = f"'{best.column}' fits both the slides' IDs and the patients'."
            raise file.unclear(problem, "per", "patient" if names_patient(best.column) else "slide")
        return
    beside = set(zip(ids[best.column], ids[other.column], strict=True))
    shared = best.entry_of.keys() & other.entry_of.keys()
    if any((best.entry_of[slide], other.entry_of[slide]) not in beside for slide in shared):
        problem = f"'{best.column}' and '{other.column}' both fit the table's IDs, and disagree."
        raise file.unclear(problem, "ids", best.column)


def has_repeats(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(set(filled)) < len(filled)


def names_slides(column: str) -> bool:
    return bool(words(column) & _SLIDE_WORDS)
