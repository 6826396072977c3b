"""Each subject gets one description: the user's, else the LLM's, else one built from UniProt.

Descriptions are kept in a table that users edit and share. A checksum tells which rows they edited.
"""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slidebench import UserError
from slidebench.toolkit import (
    Cache,
    abbreviate,
    digest_of,
    log,
    normalise_name,
    read_table,
    write_bytes,
)
from slidebench_plugins.knowledge import llm, wording
from slidebench_plugins.knowledge.pretrained import public_name
from slidebench_plugins.knowledge.settings import Settings
from slidebench_plugins.knowledge.uniprot import Entry
from slidebench_plugins.knowledge.wording import Subject, salvage

TEMPLATE = "template"
_NEEDED = ("gene", "alteration", "cancer_type", "description")
_COLUMNS = (*_NEEDED, "source", "checksum")
_WORKBOOKS = (".xlsx", ".xlsm")
# A checksum's first letter is its row's version, and keeps a spreadsheet from reading a number.
_UNCHECKED, _FINISHED = "x", "y"


@dataclass(frozen=True)
class Description:
    subject: Subject
    text: str
    source: str
    """`TEMPLATE`, or an LLM's name."""
    checksum: str
    other_cells: dict[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def generated(cls, subject: Subject, text: str, source: str) -> "Description":
        # A spreadsheet would run a leading sign as a formula, and may rewrite quotes.
        safe = text.replace('"', "'").lstrip("=+-@' ")
        return cls(subject, safe, source, _FINISHED + _digest(safe))

    @property
    def is_edited(self) -> bool:
        return bool(self.text) and self.checksum[1:] != _digest(self.text)

    @property
    def is_unchecked(self) -> bool:
        """An LLM's reply that was stored as it came: it may hold reasoning, or be cut off."""
        is_reply = self.source != TEMPLATE and not self.is_edited
        return is_reply and self.checksum.startswith(_UNCHECKED)


def key_of_subject(subject: Subject) -> tuple[str, ...]:
    return tuple(map(normalise_name, subject))


def read_descriptions(path: Path) -> list[Description]:
    try:
        if not path.exists() or not path.stat().st_size:
            return []
        others = _other_columns(path)
        rows = read_table(path, _NEEDED, [*_COLUMNS[len(_NEEDED) :], *others])
    except OSError as error:
        raise UserError(f"Cannot read the descriptions file {path}: {error.strerror}.") from error
    return [
        Description(
            Subject(*(row.cells[column] for column in Subject._fields)),
            row.cells["description"],
            row.cells.get("source", ""),
            row.cells.get("checksum", ""),
            {column: row.cells[column] for column in others if column in row.cells},
        )
        for row in rows
    ]


def add_descriptions(path: Path, new: Iterable[Description]) -> None:
    """Each replaces the unedited row of its subject and source, if there is one."""
    if path.suffix.lower() in _WORKBOOKS:
        log.warning("New descriptions are not added to the workbook %s. Save it as .tsv.", path)
        return
    adding = {(key_of_subject(row.subject), row.source): row for row in new}
    lines = []
    # Read again, because the file may have been edited while the LLM worked.
    for row in read_descriptions(path):
        key = (key_of_subject(row.subject), row.source)
        lines.append(_cells(row if row.is_edited else adding.pop(key, row)) | row.other_cells)
    lines += map(_cells, adding.values())
    text = io.StringIO()
    separator = "," if path.suffix.lower() == ".csv" else "\t"
    writer = csv.DictWriter(text, list(lines[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(sorted(lines, key=lambda line: [line[name] for name in Subject._fields]))
    try:
        # The byte order mark makes Excel read Greek letters as such.
        write_bytes(path.resolve(), text.getvalue().encode("utf-8-sig"))
    except OSError as error:
        log.warning("New descriptions could not be added to %s: %s.", path, error.strerror)


def _cells(row: Description) -> dict[str, str]:
    return dict(zip(_COLUMNS, (*row.subject, row.text, row.source, row.checksum), strict=True))


def _other_columns(path: Path) -> list[str]:
    """Returns the columns that a user added, such as comments, which a rewrite must keep."""
    if path.suffix.lower() in _WORKBOOKS:
        return []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        header = next((line for line in file if "cancer_type" in line.casefold()), "")
    separator = max("\t,;|", key=header.count)
    names = [name.strip() for name in next(csv.reader([header], delimiter=separator))]
    return [name for name in names if name and normalise_name(name) not in _COLUMNS]


def _digest(text: str) -> str:
    return digest_of(" ".join(text.split()).encode())[:8]


def file_of(settings: Settings) -> Path:
    return settings.descriptions or Cache().root / "descriptions.tsv"


def describe(
    subjects: Sequence[Subject], entries: Mapping[str, Entry], settings: Settings, device: str
) -> tuple[list[str], str]:
    """Returns the texts, and a note on who wrote how many."""
    if settings.descriptions and not settings.descriptions.exists():
        log.warning("%s does not exist, so the descriptions start afresh.", settings.descriptions)
    chosen = saved_descriptions(subjects, settings)
    if settings.llm:
        lacking = [subject for subject in subjects if subject not in chosen]
        prompts = [wording.description_prompt(s, entries[s.gene]) for s in lacking]
        texts = llm.ask(prompts, settings, device)
    else:
        # Built afresh, so that they follow the UniProt files of this run.
        lacking = [s for s in subjects if s not in chosen or _is_template(chosen[s])]
        texts = [wording.description(s, entries[s.gene]) for s in lacking]
    made = (
        Description.generated(subject, text, _source(settings))
        for subject, text in zip(lacking, texts, strict=True)
    )
    if new := {row.subject: row for row in made if row != chosen.get(row.subject)}:
        add_descriptions(file_of(settings), new.values())
    if subjects:
        log.info(
            "The biomarker descriptions are in %s, where they can be edited", file_of(settings)
        )
    rows = [new.get(subject) or chosen[subject] for subject in subjects]
    authors = sorted(Counter(map(_author, rows)).items())
    counts = "; ".join(f"{count:,} {author}" for author, count in authors)
    return [row.text for row in rows], f"Biomarker descriptions: {counts or 'none'}."


def are_all_written(subjects: Sequence[Subject], settings: Settings) -> bool:
    """Then UniProt is not needed, and a shared file serves on a node without a network."""
    saved = saved_descriptions(subjects, settings)
    return all(subject in saved and not _is_template(saved[subject]) for subject in subjects)


def saved_descriptions(
    subjects: Sequence[Subject], settings: Settings
) -> dict[Subject, Description]:
    """Returns the best row that this run may use, for each subject that has one."""
    path, wanted = file_of(settings), _source(settings)
    # Without an LLM, any LLM's rows serve, but only from a file that the user named: in the
    # cache's file they would make the result depend on earlier runs.
    takes_any = bool(settings.descriptions) and not settings.llm
    rows = defaultdict(list)
    for row in read_descriptions(path):
        if row.text:
            rows[key_of_subject(row.subject)].append(row)
    chosen, cut_off = {}, []
    for subject in subjects:
        candidates = rows[key_of_subject(subject)]
        edited = [row for row in candidates if row.is_edited]
        if len({row.text for row in edited}) > 1:
            raise UserError(
                f"{path} has {len(edited)} edited rows for {' '.join(subject)}. Keep one."
            )
        if usable := edited or [row for row in candidates if takes_any or row.source == wanted]:
            best = min(usable, key=lambda row: (row.source == TEMPLATE, row.source))
            if not best.is_unchecked:
                chosen[subject] = best
            elif text := salvage(best.text, settings):
                chosen[subject] = Description.generated(best.subject, text, best.source)
            else:
                cut_off.append(" ".join(subject).strip())
    if cut_off and not settings.llm:
        raise UserError(
            f"{path} has descriptions that were cut off: {abbreviate(cut_off)}. "
            "Add `--set llm=NAME` to have them written again, or else edit or delete those rows."
        )
    return chosen


def _source(settings: Settings) -> str:
    """Goes into a file that is shared, so a local model is named without its parent folders."""
    if not settings.llm:
        return TEMPLATE
    return settings.llm if public_name(settings.llm) == settings.llm else Path(settings.llm).name


def _is_template(row: Description) -> bool:
    return row.source == TEMPLATE and not row.is_edited


def _author(row: Description) -> str:
    if row.is_edited:
        return "edited or supplied by the user"
    if row.source == TEMPLATE:
        return "built from the UniProt entry, without an LLM"
    return f"written by {public_name(row.source)}"
