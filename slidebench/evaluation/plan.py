"""A task joined to its files and encoders, with all that can be checked quickly checked."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from slidebench.cache.store import Cache
from slidebench.cohort.design import Design, Unit
from slidebench.cohort.matching import Names, match
from slidebench.cohort.records import Exclusion, copies, keep_scorable, read_cohort
from slidebench.cohort.samples import Genomics
from slidebench.cohort.splits import make_design
from slidebench.errors import DataAbsent, SlideError, UserError, abbreviate, attempt_all, raise_all
from slidebench.evaluation.encoders import Encoder, Input
from slidebench.evaluation.readiness import extract_for, in_one_precision, lacking
from slidebench.extraction.headers import (
    fingerprint_all,
    fingerprint_while_cached,
    possible_copies,
    read_headers,
)
from slidebench.extraction.summary import ExtractionSummary
from slidebench.features.bags import MIN_EMBEDDING_WIDTH, BagMetadata, BagSource
from slidebench.features.embeddings import Inputs
from slidebench.features.extracted import Extracted
from slidebench.features.imported import FeatureFolder, implausible, open_features
from slidebench.features.mode import Mode
from slidebench.models.model import Model
from slidebench.slides.discover import discover
from slidebench.slides.known import FIRST_TISSUE_RULE, TISSUE_RULE, KnownSlide, each_slide
from slidebench.slides.masks.attach import (
    attach_masks,
    attach_remembered_masks,
    memory_of,
    without_masks,
)
from slidebench.slides.reader_choice import SlideReaders
from slidebench.tasks.loading import Task, missing_files, missing_labels
from slidebench.terminal import log

MAX_FAILED_SHARE = 0.2


class TooManyFailures(UserError):
    """So many slides cannot be used that the rest would be another cohort."""


class Plan:
    def __init__(
        self,
        task: Task,
        encoders: Sequence[Encoder],
        cache: Cache,
        mode: Mode,
        readers: SlideReaders,
    ) -> None:
        self.readers = readers
        self.task, self.encoders, self.cache, self.mode = task, encoders, cache, mode
        self._refuse_missing_files()
        self.genomics: Genomics | None = None
        self.cohort = read_cohort(task.spec, task.path, task.named_at)
        self.slides: dict[str, KnownSlide] = {}
        self.metadata: dict[BagSource, dict[str, BagMetadata]] = {}
        self.extraction = ExtractionSummary()
        self.unlisted = 0
        """Slides or feature files that no row of the table names."""
        self._listed = self.slide_ids
        self.failed: list[Exclusion] = []
        """The slides that were left out for a fault of their own."""
        self._sources: dict[object, BagSource] = {}
        for each in (each for encoder in encoders for each in encoder.inputs):
            if _identity(each) not in self._sources:
                self._sources[_identity(each)] = self._source(each)
        if self.extracted:
            self._find_slides()
        for encoder in encoders:
            self._check_inputs(encoder)

    @property
    def exact(self) -> bool:
        return self.mode == Mode.EXACT

    @property
    def slide_ids(self) -> list[str]:
        return [record.slide for record in self.cohort.records]

    @property
    def extracted(self) -> list[Extracted]:
        return [source for source in self._sources.values() if isinstance(source, Extracted)]

    @property
    def models(self) -> list[Model[Any]]:
        return [*(e.model for e in self.encoders), *(source.model for source in self.extracted)]

    def inputs(self, encoder: Encoder, units: Sequence[Unit]) -> Inputs:
        sources = self.sources_of(encoder)
        return Inputs(sources, [self.metadata[source] for source in sources], units)

    def keep_scorable(self, needs_labels: bool = True) -> None:
        spec = self.task.spec
        if spec.genomics:
            self.genomics = Genomics(spec, self.task.path(spec.genomics))
            self.cohort = self.genomics.join(spec, self.cohort)
        self.cohort = keep_scorable(spec, self.cohort, needs_labels)

    def design(self, seed: int) -> Design:
        return make_design(self.task.spec, self.cohort, self.genomics, seed)

    def sources_of(self, encoder: Encoder) -> list[BagSource]:
        return [self._sources[_identity(each)] for each in encoder.inputs]

    def fingerprint(self, all_slides: bool = False) -> None:
        """Reads what the inputs hold: imported features, and the bytes of new slides. Unless
        `all_slides`, slides that are sure to be no copies may wait until they are extracted."""
        for source in self._sources.values():
            if not isinstance(source, Extracted):
                self._read_metadata(source)
        slides, notes = self._slides_left(), self.cache.metadata
        self._fail(fingerprint_all(slides if all_slides else possible_copies(slides), notes))
        self._fail(fingerprint_while_cached(self._slides_left(), self.extracted, notes))
        self.settle_tissue_rule()
        for encoder in self.encoders:
            self._check_inputs(encoder)

    def settle_tissue_rule(self) -> None:
        """Without the slides, the rule under which the cache has more of them serves for all."""

        def cached(rule: int) -> int:
            slides = self.slide_ids
            return sum(all(s.has_under_rule(n, rule) for s in self.extracted) for n in slides)

        is_absent = self.slides and not any(slide.file for slide in self.slides.values())
        if is_absent and cached(FIRST_TISSUE_RULE) > cached(TISSUE_RULE):
            self.use_tissue_rule(FIRST_TISSUE_RULE)
            self.cohort = self.cohort.with_notes(
                "The cached tiles were chosen by the first tissue rule, which keeps some pen ink "
                "and drops fat and pale stains. A run that has the slides brings them up to date."
            )

    def use_tissue_rule(self, rule: int) -> None:
        for slide in self.slides.values():
            slide.tissue_rule = rule

    def drop_copies(self) -> None:
        contents = [
            {slide: metadata.key for slide, metadata in known.items()}
            for source, known in self.metadata.items()
            if (self._width(source) or 0) >= MIN_EMBEDDING_WIDTH
        ]
        if self.slides:
            contents.append(
                {name: slide.digest or f"unread {name}" for name, slide in self.slides.items()}
            )
        for digests in contents:
            self._fail(
                {
                    c.slide: SlideError(c.reason, c.detail)
                    for c in copies(self.cohort.records, digests)
                }
            )

    def extract(
        self, device: str, elsewhere: Callable[[], ExtractionSummary] | None = None
    ) -> None:
        """`elsewhere` has a cluster do it."""
        if not self.extracted:
            return
        for slide in self.slides.values():  # An earlier task of the run may have read it.
            if slide.file and not slide.digest:
                with suppress(OSError):
                    slide.digest = self.cache.metadata.known_digest(slide.file.files)
        here = partial(self.extract_here, device)
        self.extraction = in_one_precision(self.extracted, self.slide_ids, elsewhere or here)
        if any(slide.file for slide in self.slides.values()):
            known = {
                n: [s.is_pretiled, s.resolution, s.digest, s.reading]
                for n, s in self.slides.items()
                if s.digest
            }
            self.cache.metadata.put("cohorts", self._portable_name, known)
        self.read_extracted()

    def extract_here(self, device: str) -> ExtractionSummary:
        if lacking(self.extracted, self.slide_ids):
            self.try_building()
        return extract_for(self.extracted, self.slide_ids, device)

    def read_extracted(self) -> None:
        for source in self.extracted:
            self._read_metadata(source)
        for encoder in self.encoders:
            self._check_inputs(encoder)

    def try_building(self) -> None:
        attempt_all(self._try_building, self.encoders)

    def report_exclusions(self) -> None:
        by_reason = defaultdict(list)
        for each in self.cohort.excluded:
            by_reason[each.reason].append(each.slide or each.detail)
        for reason, slides in by_reason.items():
            log.warning("Left out %d (%s): %s.", len(slides), reason, abbreviate(slides, 3))
        for note in self.cohort.notes:
            log.info("%s", note)

    def _refuse_missing_files(self) -> None:
        spec = self.task.spec
        inputs = [each for encoder in self.encoders for each in encoder.inputs]
        missing = missing_labels(self.task)
        needed = [
            (f"features '{i.name}'", spec.features[i.name].path) for i in inputs if not i.model
        ]
        # With a table, the cache may stand in for the slides.
        if missing and spec.slides and any(each.model for each in inputs):
            needed.append(("slides folder", spec.slides))
        if missing := missing + missing_files(self.task, needed):
            raise_all([*missing, *filter(None, [spec.get])])

    def _source(self, wanted: Input) -> BagSource:
        if wanted.model:
            return Extracted(wanted.name, wanted.model, self.slides, self.cache, self.mode)
        if self.task.spec.masks:
            raise UserError(
                f"The `masks` of '{self.task.spec.name}' cannot choose the tiles of the "
                f"precomputed '{wanted.name}'. Use a tile encoder, or a task without `masks`."
            )
        path = self.task.path(self.task.spec.features[wanted.name].path)
        source = open_features(wanted.name, path, self.cache.metadata)
        source.entry_of = self._join(source.entries, path, f"no '{wanted.name}' features")
        return source

    def _join(self, entries: Sequence[str], where: Path, reason: str) -> dict[str, str]:
        matched = match(self._listed, entries, str(where))
        self.cohort = self.cohort.without(
            [Exclusion(s, reason) for s in self._listed if s not in matched]
        )
        index = Names(entries if self.cohort.filtered else [])
        filtered = {entry for slide in self.cohort.filtered for entry in index.find(slide)}
        if unlisted := sorted(set(entries) - set(matched.values()) - filtered):
            log.warning("%d in %s have no row: %s.", len(unlisted), where, abbreviate(unlisted, 3))
        self.unlisted = max(self.unlisted, len(unlisted))
        return matched

    def _find_slides(self) -> None:
        spec = self.task.spec
        if spec.slides is None:
            raise UserError(
                f"The task '{spec.name}' has no `slides` for {self.extracted[0].name} "
                f"to read. Add them, or use its features: {abbreviate(spec.features)}."
            )
        root, stated = self.task.path(spec.slides), {r.slide: r.mpp for r in self.cohort.records}
        listed = Names(self._listed)
        found = discover(root, lambda name: bool(listed.find(name)), self.readers)
        if spec.masks:
            found = without_masks(found, self.task.path(spec.masks.path))
        if found:
            files = {s.path.relative_to(root).as_posix(): s for s in found}
            entry_of = self._join(list(files), root, "no slide file")
            wanted = {slide: files[entry_of[slide]] for slide in self.slide_ids}
            known, failures = read_headers(wanted, stated, self.cache.metadata, spec.override_mpp)
            self.slides.update(known)
            self._fail(failures)
        elif portable := self.cache.metadata.get("cohorts", self._portable_name):
            log.warning("%s has no slides; using the cache's memory of them.", root)
            self.cohort = self.cohort.with_notes(
                "The slides were absent, and the cache stood in for them."
            )
            for slide in stated.keys() & portable.keys():
                is_pretiled, *remembered = portable[slide]
                self.slides[slide] = KnownSlide(None, is_pretiled, stated[slide], *remembered)
            self.cohort = self.cohort.without(
                [Exclusion(s, "no slide file") for s in stated if s not in portable]
            )
        else:
            state = "holds no slide" if root.is_dir() else "does not exist"
            raise DataAbsent(f"The slides folder {root} {state}. {spec.get}".strip())
        self._find_masks()
        if any(slide.is_pretiled for slide in self.slides.values()):
            self.cohort = self.cohort.with_notes(
                "Pre-tiled images are used at their own scale, not a model's."
            )
        finest = min((source.tiling for source in self.extracted), key=lambda tiling: tiling.mpp)
        self._fail(
            each_slide("Checking", self.slide_ids, lambda s: self.slides[s].check(finest))[1]
        )

    def _find_masks(self) -> None:
        if (spec := self.task.spec.masks) is None:
            return
        folder, notes = self.task.path(spec.path), self.cache.metadata
        subject = [*self._portable_name, Path(spec.path).name]
        if any(slide.file for slide in self.slides.values()):
            failures = attach_masks(self.slides, folder, spec, notes)
            notes.put("cohort-masks", subject, memory_of(self.slides, folder))
        elif remembered := notes.get("cohort-masks", subject):
            failures = attach_remembered_masks(self.slides, folder, spec, notes, remembered)
        else:
            raise DataAbsent(
                f"The masks in {folder} are new to the cache, so they need the slides."
            )
        self._fail(failures)

    @property
    def _portable_name(self) -> list[object]:
        """With the IDs, so that two cohorts that share a task name are not mistaken."""
        return [self.task.spec.name, Path(str(self.task.spec.slides)).name, self._listed]

    def _slides_left(self) -> dict[str, KnownSlide]:
        return {slide: self.slides[slide] for slide in self.slide_ids if slide in self.slides}

    def _read_metadata(self, source: BagSource) -> None:
        self.metadata[source], failures = each_slide(
            "Reading features", self.slide_ids, source.metadata
        )
        self._fail(failures)
        examples = {metadata.width: slide for slide, metadata in self.metadata[source].items()}
        if len(examples) > 1:
            widths = abbreviate(f"{width} for '{slide}'" for width, slide in examples.items())
            raise UserError(f"The features '{source.name}' differ in width: {widths}.")
        if isinstance(source, FeatureFolder):
            source.refuse_two_tissue_rules(self.metadata[source])
        values = {slide: f.values for slide, f in self.metadata[source].items() if f.values}
        self._fail(implausible(values, width=next(iter(examples))))

    def _fail(self, failures: Mapping[str, SlideError]) -> None:
        failed = [Exclusion(slide, error.reason, error.detail) for slide, error in failures.items()]
        self.cohort = self.cohort.without(failed)
        self.failed += failed
        total = len(self.failed) + len(self.cohort.records)
        if len(self.failed) > MAX_FAILED_SHARE * total:
            example = {each.reason: each for each in reversed(self.failed)}
            causes = "".join(
                f"\n  {count} x {reason}, such as '{example[reason].slide}'"
                + (f": {example[reason].detail}" if example[reason].detail else "")
                for reason, count in Counter(each.reason for each in self.failed).items()
            )
            raise TooManyFailures(
                f"{len(self.failed)} of the {total} slides of '{self.task.spec.name}' cannot be "
                f"used, which is too many to leave out. Fix them, or remove their rows:{causes}"
            )
        for each in failed[:10]:
            log.warning("'%s': %s.", each.slide, failures[each.slide])
        if not self.cohort.records:
            reasons = abbreviate(Counter(each.reason for each in self.cohort.excluded))
            raise UserError(f"No slide of '{self.task.spec.name}' is left ({reasons}).")

    def _width(self, source: BagSource) -> int | None:
        if known := self.metadata.get(source):
            return next(iter(known.values())).width
        return source.model.spec.width if isinstance(source, Extracted) else None

    def _try_building(self, encoder: Encoder) -> None:
        widths = [self._width(source) for source in self.sources_of(encoder)]
        if all(widths):
            encoder.model.start(widths, seed=0)

    def _check_inputs(self, encoder: Encoder) -> None:
        spec = encoder.model.spec
        for source in self.sources_of(encoder):
            if spec.input_width and (width := self._width(source)) not in (None, spec.input_width):
                raise UserError(
                    f"{spec.name} takes features of width {spec.input_width}, "
                    f"and those of '{source.name}' have {width}."
                )
            unplaced = [
                s
                for s, metadata in self.metadata.get(source, {}).items()
                if not metadata.has_coords
            ]
            if isinstance(source, Extracted):
                unplaced = [name for name, slide in self.slides.items() if slide.is_pretiled]
                if unplaced and "@" in source.name:
                    raise UserError(f"'{source.name}': pre-tiled images cannot be tiled again.")
            if spec.needs_coords and unplaced:
                raise UserError(
                    f"{spec.name} needs the tiles' coordinates and size, and '{source.name}' has "
                    f"none for {abbreviate(unplaced, 3)}. Use whole slides, or .h5 files with `coords`."
                )


def _identity(wanted: Input) -> object:
    """One name can stand for two tilings, since a slide encoder may bring its own."""
    return wanted.name, wanted.model.spec.model_dump_json() if wanted.model else None
