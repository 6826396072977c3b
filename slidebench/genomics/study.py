"""A cBioPortal study folder, as a table of samples by biomarkers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from slidebench.contracts import UNKNOWN, AlterationKind, Biomarker
from slidebench.errors import UserError, some
from slidebench.genomics.copy_number import read_copy_number
from slidebench.genomics.coverage import Assay, Coverage
from slidebench.genomics.findings import Findings
from slidebench.genomics.fusions import read_fusions
from slidebench.genomics.genes import current_symbol
from slidebench.genomics.layout import Content, Layout
from slidebench.genomics.mutations import read_mutations
from slidebench.genomics.panels import Panels
from slidebench.genomics.samples import read_samples
from slidebench.genomics.text import Table

_KINDS: dict[Content, tuple[AlterationKind, ...]] = {
    Content.MUTATIONS: ("mutation",),
    Content.COPY_NUMBER: ("amplification", "deletion"),
    Content.STRUCTURAL_VARIANTS: ("fusion",),
}


@dataclass(frozen=True)
class Study:
    """The lists from `samples` to `changes` have one item a sample."""

    samples: list[str]
    """As `tcga.sample_key` gives them."""
    patients: list[str]
    panels: list[str | None]
    """None where there is no panel, as for an exome."""
    cancer_types: list[str | None]
    sample_types: list[str | None]
    changes: list[tuple[tuple[str, str], ...]]
    """(gene, protein change as written, perhaps empty) for each mutation that counts."""
    biomarkers: list[Biomarker]
    calls: NDArray[np.int8]
    """[samples, biomarkers] of 1, 0 and `UNKNOWN`."""
    panel_genes: dict[str, frozenset[str]]
    notes: list[str]
    """Counts only, so that they can be published."""


@dataclass(frozen=True)
class _Source:
    title: str
    found: Findings
    assays: list[Assay]


def read_study(
    folder: Path, genes: Collection[str] | None = None, intragenic_fusions: bool = False
) -> Study:
    """`genes` restricts the biomarkers and changes. Without it an exome has some 20,000 genes."""
    layout, notes = Layout(folder), list[str]()
    samples, panels = read_samples(layout, notes), Panels(folder)
    coverage = Coverage(layout, samples, panels)
    rows = {sample.key: row for row, sample in enumerate(samples)}
    wanted = None if genes is None else frozenset(map(current_symbol, genes))
    readers: dict[Content, Callable[[Table, Findings], None]] = {
        Content.MUTATIONS: read_mutations,
        Content.COPY_NUMBER: read_copy_number,
        Content.STRUCTURAL_VARIANTS: partial(read_fusions, intragenic=intragenic_fusions),
    }
    sources = []
    for content, read in readers.items():
        title = content.name.replace("_", " ").capitalize()
        if (file := layout.find(content)) is None:
            notes.append(f"{title}: the study has none.")
            continue
        found = Findings(_KINDS[content], rows, wanted)
        read(Table(file.path), found)
        assays = coverage.assays(content, file, _rows_mentioned(found, file.path, rows))
        sources.append(_Source(title, found, assays))
    if "data_fusions.txt" in layout.entries:
        notes.append("Structural variants: a file in the retired fusion format was not read.")
    if not sources:
        raise UserError(f"{folder} has no data_mutations.txt, data_cna.txt or data_sv.txt.")
    named = {assay.panel for source in sources for assay in source.assays if assay.panel}
    panel_genes = {name: panels.genes(name) for name in sorted(named)}
    covered = _covered_genes(sources, panel_genes, wanted)
    biomarkers = sorted(
        Biomarker(gene, kind) for s in sources for kind in s.found.kinds for gene in covered
    )
    calls = np.empty((len(samples), len(biomarkers)), np.int8)
    for source in sources:
        discarded = _fill(calls, biomarkers, source, panel_genes)
        notes += _notes(source, discarded)
    return Study(
        samples=list(rows),
        patients=[sample.patient for sample in samples],
        panels=[_main_panel(assays) for assays in zip(*(s.assays for s in sources), strict=True)],
        cancer_types=[sample.cancer_type for sample in samples],
        sample_types=[sample.sample_type for sample in samples],
        changes=_changes(sources[0], panel_genes),
        biomarkers=biomarkers,
        calls=calls,
        panel_genes=panel_genes,
        notes=notes,
    )


def _rows_mentioned(found: Findings, path: Path, rows: Mapping[str, int]) -> set[int]:
    mentioned = {row for row in found.mentioned.values() if row is not None}
    if found.mentioned and not mentioned:
        raise UserError(
            f"{path} has none of the study's samples: it has {some(found.mentioned, 3)}, "
            f"and the study has {some(rows, 3)}."
        )
    return mentioned


def _covered_genes(
    sources: Sequence[_Source],
    panel_genes: Mapping[str, frozenset[str]],
    wanted: frozenset[str] | None,
) -> frozenset[str]:
    on_panels = frozenset[str]().union(*panel_genes.values())
    exomes = [source for source in sources if Assay(None, is_done=True) in source.assays]
    if wanted is not None:
        return wanted if exomes else wanted & on_panels
    return on_panels.union(*(source.found.genes for source in exomes))


def _fill(
    calls: NDArray[np.int8],
    biomarkers: Sequence[Biomarker],
    source: _Source,
    panel_genes: Mapping[str, frozenset[str]],
) -> int:
    """Writes the source's columns, and returns how many positive calls were not covered."""
    numbers = {assay: number for number, assay in enumerate(set(source.assays))}
    assay_of_sample = np.array([numbers[assay] for assay in source.assays])
    discarded = 0
    for column, biomarker in enumerate(biomarkers):
        if biomarker.kind in source.found.kinds:
            by_assay = np.array([_covers(assay, biomarker.gene, panel_genes) for assay in numbers])
            is_covered, in_file = by_assay[assay_of_sample], source.found.calls(biomarker)
            calls[:, column] = np.where(is_covered, in_file, UNKNOWN)
            discarded += int(np.count_nonzero((in_file == 1) & ~is_covered))
    return discarded


def _covers(assay: Assay, gene: str, panel_genes: Mapping[str, frozenset[str]]) -> bool:
    return assay.is_done and (assay.panel is None or gene in panel_genes[assay.panel])


def _main_panel(assays: Sequence[Assay]) -> str | None:
    """That of the first assay that was done, which is the one for mutations if there was one."""
    return next((assay for assay in assays if assay.is_done), assays[0]).panel


def _changes(
    source: _Source, panel_genes: Mapping[str, frozenset[str]]
) -> list[tuple[tuple[str, str], ...]]:
    changes: list[list[tuple[str, str]]] = [[] for _ in source.assays]
    for row, gene, change in source.found.changes:
        if _covers(source.assays[row], gene, panel_genes):
            changes[row].append((gene, change))
    # Two vials of one sample report the same mutation twice.
    return [tuple(dict.fromkeys(of_sample)) for of_sample in changes]


def _notes(source: _Source, discarded: int) -> list[str]:
    assays, found = source.assays, source.found
    counts = {
        "samples were not profiled or failed, and are unknown": sum(not a.is_done for a in assays),
        "samples have no panel, and count as covering every gene": assays.count(Assay(None, True)),
        "samples in the file are not in the study": list(found.mentioned.values()).count(None),
        "positive calls are off the sample's panel or unprofiled, and are unknown": discarded,
    } | {f"rows were left out ({why})": count for why, count in found.left_out.items()}
    return [f"{source.title}: {count:,} {what}." for what, count in counts.items() if count]
