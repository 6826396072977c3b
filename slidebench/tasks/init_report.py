"""This module finds the files for `init`, and reports on the cohort by reading it as a run will."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slidebench.cache.metadata import MetadataStore
from slidebench.cohort.design import TargetData
from slidebench.cohort.matching import Names, match
from slidebench.cohort.records import Cohort, Exclusion, keep_scorable
from slidebench.cohort.splits import design_or_reasons
from slidebench.cohort.values import is_known
from slidebench.errors import SlideError, UserError, abbreviate
from slidebench.extraction.headers import read_headers
from slidebench.features.imported import Imported
from slidebench.slides.discover import SlideFile, discover
from slidebench.slides.known import KnownSlide
from slidebench.slides.reader_choice import SlideReaders
from slidebench.specs.task import TaskSpec
from slidebench.terminal import printable

NOT_STATED = "not stated"


@dataclass
class InitReport:
    task: Path
    columns: dict[str, str] = field(default_factory=dict)
    encoder: str = "mean:resnet50"
    """This is an encoder to try first."""
    split: str = ""
    patients: int = 0
    slides: int = 0
    targets: dict[str, str] = field(default_factory=dict)
    resolutions: dict[str, int] = field(default_factory=dict)
    """It counts the slides by their microns a pixel."""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """It lists the rows by the reason for leaving them out."""
    files_without_row: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """These must be put right before the whole task runs."""

    def describe(self, task: TaskSpec) -> None:
        self.columns = task.columns.model_dump(exclude_none=True)
        split = task.split
        self.split = abbreviate(split.columns) or split.column or f"{split.folds} folds"

    def count(self, task: TaskSpec, cohort: Cohort) -> None:
        cohort = keep_scorable(task, cohort, needs_labels=True)
        design = design_or_reasons(task, cohort, None, seeds=(0,), to_fit=False)
        self.patients = len({record.patient for record in cohort.records})
        self.slides = len(cohort.records)
        self.targets = {target.name: _summary(target, task.unit) for target in design.targets}
        for exclusion in cohort.excluded:
            self.left_out.setdefault(exclusion.reason, []).append(
                exclusion.slide or exclusion.detail
            )
        self.problems += [
            f"'{name}' cannot be scored: {why}." for name, why in design.skipped.items()
        ]

    def __str__(self) -> str:
        unmatched = self.files_without_row
        lines = [f"{self.patients:,} patients, {self.slides:,} slides"] if self.slides else []
        columns = abbreviate((f"{role} = {name}" for role, name in self.columns.items()), 10)
        lines += [
            f"Columns: {columns}",
            f"Split: {self.split}",
            *(f"Target {name}: {summary}" for name, summary in self.targets.items()),
        ]
        if self.resolutions:
            counts = abbreviate(f"{scale} ({n:,})" for scale, n in self.resolutions.items())
            lines.append(f"Resolution: {counts}")
        for reason, rows in self.left_out.items():
            lines.append(f"Rows left out ({reason}): {len(rows):,} ({abbreviate(rows, 3)})")
        if unmatched:
            lines.append(f"Files with no row: {len(unmatched):,} ({abbreviate(unmatched, 3)})")
        lines += [f"Check: {note}" for note in self.notes]
        lines += [f"To fix: {problem}" for problem in self.problems]
        return "\n".join(map(printable, [*lines, f"Wrote {self.task}"]))


class CohortFiles:
    """These are the slides and features that `init` was pointed at."""

    def __init__(
        self,
        slides: Path | None,
        features: Sequence[Imported],
        metadata: MetadataStore,
        readers: SlideReaders,
    ) -> None:
        self._root, self._metadata, self._readers = slides, metadata, readers
        self._features = features
        self._slides: dict[str, SlideFile] = {}
        self.examples = [entry for source in features for entry in source.possible_entries()]
        if slides:
            # Until the IDs are known, images may be slides, or the tiles of one.
            found = [*_found(slides, Names([]), readers), *_found(slides, None, readers)]
            self.examples = found + self.examples
            if not found:
                state = "holds no slide" if slides.is_dir() else "does not exist"
                raise UserError(f"The slides folder {slides} {state}.")
        self.names = Names(self.examples)

    def join(self, patient_of: Mapping[str, str], report: InitReport) -> list[Exclusion]:
        """Matches the IDs to files, and returns those that lack a slide or features."""
        ids, lacking = list(patient_of), []
        joined = {}
        for source in self._features:
            source.join(patient_of)
            joined[source.path] = source.entries, source.entry_of
        if self._root:
            files = _found(self._root, Names(ids), self._readers)
            matched = match(ids, list(files), str(self._root))
            self._slides = {slide: files[name] for slide, name in matched.items()}
            joined[self._root] = list(files), matched
        for place, (names, matched) in joined.items():
            lacking += [Exclusion(i, f"no file in {place}") for i in ids if i not in matched]
            report.files_without_row += sorted(set(names) - set(matched.values()))
        return lacking

    def read_resolutions(self, cohort: Cohort, report: InitReport) -> Cohort:
        stated = {record.slide: record.mpp for record in cohort.records}
        files = {slide: file for slide, file in self._slides.items() if slide in stated}
        known, failed = read_headers(files, stated, self._metadata)
        scales = {name: _scale(slide) for name, slide in known.items()}
        report.resolutions = dict(Counter(scales.values()).most_common())
        if unknown := [name for name, scale in scales.items() if scale == NOT_STATED]:
            report.problems.append(
                f"{len(unknown):,} slide(s) state no resolution ({abbreviate(unknown, 3)}). Give "
                "their microns a pixel as `mpp:` in the task: a 20x scan has about 0.5, and 40x "
                "0.25."
            )
        return cohort.without(Exclusion(slide, error.reason) for slide, error in failed.items())


def _summary(target: TargetData, unit: str) -> str:
    labels = target.labels[is_known(target.labels)]
    if target.kind.has_times:
        details = f"{int(labels[:, 1].sum()):,} events"
    elif target.kind.is_continuous:
        details = f"from {labels.min():g} to {labels.max():g}"
    else:
        counts = sorted(Counter(labels.tolist()).items())
        details = abbreviate((f"{target.outputs[index]} ({n:,})" for index, n in counts), 12)
        if target.kind.has_positive:
            details += f"; {target.outputs[1]} is positive"
    return f"{target.kind.name}, {len(labels):,} {unit}s; {details}"


def _found(root: Path, ids: Names | None, readers: SlideReaders) -> dict[str, SlideFile]:
    slides = discover(root, (lambda name: bool(ids.find(name))) if ids else None, readers)
    return {slide.path.relative_to(root).as_posix(): slide for slide in slides}


def _scale(slide: KnownSlide) -> str:
    try:
        return "pre-tiled images" if slide.is_pretiled else f"{slide.mpp:.2f} um/px"
    except SlideError as error:
        return error.reason if slide.resolution else NOT_STATED
