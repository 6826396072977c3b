"""The slides and features that `init` was pointed at."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from slidebench.cache.notes import Notes
from slidebench.cohort.matching import Names, match
from slidebench.cohort.records import Cohort, Exclusion
from slidebench.errors import SlideError, UserError, some
from slidebench.extraction.headers import read_headers
from slidebench.features.imported import open_features
from slidebench.runner.init_report import InitReport
from slidebench.slides.discover import SlideFile, discover
from slidebench.slides.known import KnownSlide
from slidebench.slides.reader_choice import SlideReaders

NOT_STATED = "not stated"


class Files:
    def __init__(
        self, slides: Path | None, features: Mapping[str, Path], notes: Notes, readers: SlideReaders
    ) -> None:
        self._root, self._notes, self._readers = slides, notes, readers
        self._entries = {p: open_features(n, p, notes).entries for n, p in features.items()}
        self._slides: dict[str, SlideFile] = {}
        self.examples = [entry for entries in self._entries.values() for entry in entries]
        if slides:
            # Until the IDs are known, images may be slides, or the tiles of one.
            self.examples[:0] = [
                *_found(slides, Names([]), readers),
                *_found(slides, None, readers),
            ]
            if len(self.examples) == sum(map(len, self._entries.values())):
                state = "holds no slide" if slides.is_dir() else "does not exist"
                raise UserError(f"The slides folder {slides} {state}.")
        self.names = Names(self.examples)

    def join(self, ids: Sequence[str], report: InitReport) -> list[Exclusion]:
        """The IDs that lack a slide or features."""
        entries, lacking = dict(self._entries), []
        files = _found(self._root, Names(ids), self._readers) if self._root else {}
        entries |= {self._root: list(files)} if self._root else {}
        for place, names in entries.items():
            matched = match(ids, names, str(place))
            lacking += [Exclusion(i, f"no file in {place}") for i in ids if i not in matched]
            report.files_without_row += sorted(set(names) - set(matched.values()))
            if place == self._root:
                self._slides = {slide: files[name] for slide, name in matched.items()}
        return lacking

    def read_resolutions(self, cohort: Cohort, report: InitReport) -> None:
        stated = {record.slide: record.mpp for record in cohort.records}
        files = {slide: file for slide, file in self._slides.items() if slide in stated}
        known, failed = read_headers(files, stated, self._notes)
        cohort.exclude([Exclusion(slide, error.reason) for slide, error in failed.items()])
        scales = {name: _scale(slide) for name, slide in known.items()}
        report.resolutions = dict(Counter(scales.values()).most_common())
        if unknown := [name for name, scale in scales.items() if scale == NOT_STATED]:
            report.problems.append(
                f"{len(unknown):,} slide(s) state no resolution ({some(unknown, 3)}). Give their "
                "microns a pixel as `mpp:` in the task: a 20x scan has about 0.5, and 40x 0.25."
            )


def _found(root: Path, ids: Names | None, readers: SlideReaders) -> dict[str, SlideFile]:
    slides = discover(root, (lambda name: bool(ids.find(name))) if ids else None, readers)
    return {slide.path.relative_to(root).as_posix(): slide for slide in slides}


def _scale(slide: KnownSlide) -> str:
    try:
        return "ready-cut tiles" if slide.is_ready_cut else f"{slide.mpp:.2f} um/px"
    except SlideError as error:
        return error.reason if slide.resolution else NOT_STATED
