"""This module reads one or several cBioPortal studies as a table of samples by biomarkers."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from slidebench.errors import UserError, abbreviate
from slidebench.genomics.alterations import (
    FileCalls,
    read_copy_number,
    read_fusions,
    read_mutations,
)
from slidebench.genomics.genes import current_symbol
from slidebench.genomics.layout import Content, Layout, Sample, find_studies, read_samples
from slidebench.genomics.panels import Assay, Coverage, Panels
from slidebench.genomics.text import Table
from slidebench.plugin.interface import UNKNOWN, AlterationKind, Biomarker

_KINDS: dict[Content, tuple[AlterationKind, ...]] = {
    Content.MUTATIONS: ("mutation",),
    Content.COPY_NUMBER: ("amplification", "deletion"),
    Content.STRUCTURAL_VARIANTS: ("fusion",),
}


@dataclass(frozen=True)
class Study:
    """The lists from `samples` to `changes` have one item a sample."""

    samples: list[str]
    """They are spelt as `tcga.sample_key` gives them."""
    patients: list[str]
    panels: list[str | None]
    """A sample with no panel, such as an exome, has None."""
    cancer_types: list[str | None]
    sample_types: list[str | None]
    changes: list[tuple[tuple[str, str], ...]]
    """(gene, protein change as written, perhaps empty) for each mutation that counts."""
    biomarkers: list[Biomarker]
    calls: NDArray[np.int8]
    """[samples, biomarkers] of 1, 0 and `UNKNOWN`."""
    panel_genes: dict[str, frozenset[str]]
    notes: list[str]
    """They give only counts, so that they can be published."""


@dataclass(frozen=True)
class _Source:
    title: str
    found: FileCalls
    assays: list[Assay]


@dataclass(frozen=True)
class _Part:
    """This is one study of the folder."""

    folder: Path
    samples: list[Sample]
    sources: list[_Source]


def read_study(
    folder: Path, genes: Collection[str] | None = None, intragenic_fusions: bool = False
) -> Study:
    """Reads the study in `folder`, or those in its subfolders as one. `genes` restricts the
    biomarkers and changes. Without it an exome has some 20,000 genes."""
    layouts, notes = find_studies(folder), Counter[str]()
    panels = Panels(folder, layouts)
    wanted = None if genes is None else frozenset(map(current_symbol, genes))
    parts = [_read_part(layout, panels, wanted, intragenic_fusions, notes) for layout in layouts]
    _refuse_shared_samples(parts)
    samples = [sample for part in parts for sample in part.samples]
    sources = [source for part in parts for source in part.sources]
    named = {assay.panel for source in sources for assay in source.assays if assay.panel}
    covered = _covered_genes(sources, wanted)
    kinds = {kind for source in sources for kind in source.found.kinds}
    biomarkers = sorted(Biomarker(gene, kind) for kind in kinds for gene in covered)
    calls = np.full((len(samples), len(biomarkers)), UNKNOWN, np.int8)
    ends = np.cumsum([len(part.samples) for part in parts])
    for part, own_calls in zip(parts, np.split(calls, ends[:-1]), strict=True):
        for source in part.sources:
            discarded = _fill(own_calls, biomarkers, source)
            notes.update(_notes(source, discarded))
    return Study(
        samples=[sample.key for sample in samples],
        patients=[sample.patient for sample in samples],
        panels=[
            _main_panel(assays)
            for part in parts
            for assays in zip(*(source.assays for source in part.sources), strict=True)
        ],
        cancer_types=[sample.cancer_type for sample in samples],
        sample_types=[sample.sample_type for sample in samples],
        changes=[changes for part in parts for changes in _changes(part.sources[0])],
        biomarkers=biomarkers,
        calls=calls,
        panel_genes={name: panels.genes(name) for name in sorted(named)},
        notes=[
            *_absent_data(parts),
            *(note.format(count=count) for note, count in notes.items() if count),
        ],
    )


def _read_part(
    layout: Layout,
    panels: Panels,
    wanted: frozenset[str] | None,
    intragenic_fusions: bool,
    notes: Counter[str],
) -> _Part:
    samples = read_samples(layout, notes)
    coverage = Coverage(layout, samples, panels)
    rows = {sample.key: row for row, sample in enumerate(samples)}
    readers: dict[Content, Callable[[Table, FileCalls], None]] = {
        Content.MUTATIONS: read_mutations,
        Content.COPY_NUMBER: read_copy_number,
        Content.STRUCTURAL_VARIANTS: partial(read_fusions, intragenic=intragenic_fusions),
    }
    sources = []
    for content, read in readers.items():
        if file := layout.find(content):
            found = FileCalls(_KINDS[content], rows, wanted)
            read(Table(file.path), found)
            assays = coverage.assays(content, file, _rows_mentioned(found, file.path, rows))
            sources.append(_Source(_title(content), found, assays))
    if "data_fusions.txt" in layout.entries:
        notes["Structural variants: a file in the retired fusion format was not read."] += 1
    if not sources:
        raise UserError(f"{layout.folder} has no data_mutations.txt, data_cna.txt or data_sv.txt.")
    return _Part(layout.folder, samples, sources)


def _refuse_shared_samples(parts: Sequence[_Part]) -> None:
    """Two releases of a cohort disagree in their calls, and neither can be preferred."""
    first_in: dict[str, Path] = {}
    for part in parts:
        if shared := [sample.key for sample in part.samples if sample.key in first_in]:
            other = first_in[shared[0]]
            names = abbreviate((key for key in shared if first_in[key] == other), 3)
            raise UserError(
                f"{other} and {part.folder} share the samples {names}. Keep one of the two studies."
            )
        first_in |= {sample.key: part.folder for sample in part.samples}


def _title(content: Content) -> str:
    return content.name.replace("_", " ").capitalize()


def _absent_data(parts: Sequence[_Part]) -> Iterator[str]:
    present = Counter(source.title for part in parts for source in part.sources)
    for title in map(_title, _KINDS):
        if not present[title]:
            yield f"{title}: the study has none."
        elif absent := len(parts) - present[title]:
            yield f"{title}: {absent} of the {len(parts)} studies have none."


def _rows_mentioned(found: FileCalls, path: Path, rows: Mapping[str, int]) -> set[int]:
    mentioned = {row for row in found.mentioned.values() if row is not None}
    if found.mentioned and not mentioned:
        raise UserError(
            f"{path} has none of the study's samples: it has {abbreviate(found.mentioned, 3)}, "
            f"and the study has {abbreviate(rows, 3)}."
        )
    return mentioned


def _covered_genes(sources: Sequence[_Source], wanted: frozenset[str] | None) -> frozenset[str]:
    panels = {assay.genes for source in sources for assay in source.assays if assay.genes}
    on_panels = frozenset[str]().union(*panels)
    exomes = [source for source in sources if Assay(None, is_done=True) in source.assays]
    if wanted is not None:
        return wanted if exomes else wanted & on_panels
    return on_panels.union(*(source.found.genes for source in exomes))


def _fill(calls: NDArray[np.int8], biomarkers: Sequence[Biomarker], source: _Source) -> int:
    """Writes the source's columns, and returns how many positive calls were not covered."""
    numbers = {assay: number for number, assay in enumerate(set(source.assays))}
    assay_of_sample = np.array([numbers[assay] for assay in source.assays])
    discarded = 0
    for column, biomarker in enumerate(biomarkers):
        if biomarker.kind in source.found.kinds:
            by_assay = np.array([assay.covers(biomarker.gene) for assay in numbers])
            is_covered, in_file = by_assay[assay_of_sample], source.found.calls(biomarker)
            calls[:, column] = np.where(is_covered, in_file, UNKNOWN)
            discarded += int(np.count_nonzero((in_file == 1) & ~is_covered))
    return discarded


def _main_panel(assays: Sequence[Assay]) -> str | None:
    """Returns the panel of the first assay that was done. That for mutations comes first."""
    return next((assay for assay in assays if assay.is_done), assays[0]).panel


def _changes(source: _Source) -> list[tuple[tuple[str, str], ...]]:
    changes: list[list[tuple[str, str]]] = [[] for _ in source.assays]
    for row, gene, change in source.found.changes:
        if source.assays[row].covers(gene):
            changes[row].append((gene, change))
    # Two vials of one sample report the same mutation twice.
    return [tuple(dict.fromkeys(of_sample)) for of_sample in changes]


def _notes(source: _Source, discarded: int) -> dict[str, int]:
    assays, found = source.assays, source.found
    counts = {
        "samples were not profiled or failed, and are unknown": sum(not a.is_done for a in assays),
        "samples have no panel, and count as covering every gene": assays.count(Assay(None, True)),
        "samples in the file are not in the study": list(found.mentioned.values()).count(None),
        "positive calls are off the sample's panel or unprofiled, and are unknown": discarded,
    } | {f"rows were left out ({why})": count for why, count in found.left_out.items()}
    return {f"{source.title}: {{count:,}} {what}.": count for what, count in counts.items()}
