"""This module knows which genes a sequencing panel covers, and which panel each sample had."""

from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from slidebench.errors import UserError, suggest
from slidebench.genomics.genes import current_symbol, impact_genes
from slidebench.genomics.layout import Content, DataFile, Layout, Sample, entries, find_studies
from slidebench.genomics.tcga import sample_key
from slidebench.genomics.text import Table, clean, read_settings

_PANEL_BY_SUFFIX = {
    "-IM3": "IMPACT341",
    "-IM5": "IMPACT410",
    "-IM6": "IMPACT468",
    "-IM7": "IMPACT505",
}
_EVERY_GENE = frozenset({"WES", "WXS", "WGS", "WXS/WGS"})


def panel_genes(name: str, folder: Path) -> frozenset[str]:
    """Returns a panel's genes, from a file in the folder or its studies, or else built in."""
    return Panels(folder, find_studies(folder)).genes(name)


class Panels:
    """These are the panels that the studies of one folder can name, in any letter case."""

    def __init__(self, folder: Path, studies: Sequence[Layout]) -> None:
        self._folder = folder
        self._genes = _impact_panels().copy()
        read_from: dict[str, Path] = {}
        for place in dict.fromkeys([folder, *(study.folder for study in studies)]):
            for path in _panel_files(place):
                name, genes = _read_panel(path)
                if name in read_from and genes != self._genes[name]:
                    raise UserError(
                        f"{read_from[name]} and {path} list different genes for the panel {name}. "
                        "Remove one of them."
                    )
                self._genes[name], read_from[name] = genes, path
        self._names = {name.casefold(): name for name in self._genes}

    def proper_name(self, name: str) -> str:
        if (known := self._names.get(name.strip().casefold())) is None:
            raise UserError(
                f"The gene panel '{name}' is not known. {suggest(name, self._genes)} "
                f"To add it, put its data_gene_panel_*.txt in {self._folder / 'gene_panels'}."
            )
        return known

    def genes(self, name: str) -> frozenset[str]:
        return self._genes[self.proper_name(name)]


class Assay(NamedTuple):
    panel: str | None
    is_done: bool
    genes: frozenset[str] | None = None
    """Without a panel, an assay covers every gene."""

    def covers(self, gene: str) -> bool:
        return self.is_done and (self.genes is None or gene in self.genes)


class Coverage:
    """This tells, for each type of data, which samples were assayed and with which panel."""

    def __init__(self, layout: Layout, samples: Sequence[Sample], panels: Panels) -> None:
        self._layout, self._samples, self._panels = layout, samples, panels
        self._matrix: dict[str, dict[str, str]] = {}
        if file := layout.find(Content.PANEL_MATRIX):
            table = Table(file.path)
            profiles = [name.casefold() for name in table.header if name.upper() != "SAMPLE_ID"]
            self._matrix = {profile: {} for profile in profiles}
            for _, (sample, *names) in table.rows(["SAMPLE_ID"], profiles):
                key = sample_key(sample)
                for profile, name in zip(profiles, names, strict=True):
                    self._matrix[profile][key] = name
            # Every sample would pass for an exome, and be negative for the genes off its panel.
            if not any(s.key in column for column in self._matrix.values() for s in samples):
                raise UserError(f"{file.path} gives a panel for none of the study's samples.")

    def assays(self, content: Content, file: DataFile, in_file: Collection[int]) -> list[Assay]:
        """Returns each sample's assay. `in_file` are the samples that the data file mentions."""
        profiles = (file.meta.get("stable_id", "").casefold(), *content.value.profile_ids)
        column = next((self._matrix[name] for name in profiles if name in self._matrix), {})
        cases = self._layout.cases(content.value.case_list, content.value.case_category)
        listed = None if cases is None else set(map(sample_key, cases))
        if listed and listed.isdisjoint(sample.key for sample in self._samples):
            raise UserError(f"The case list for {file.path} holds none of the study's samples.")
        assays = []
        for row, sample in enumerate(self._samples):
            name = column[sample.key] if sample.key in column else self._fallback(sample, file)
            if listed is not None:
                is_done = sample.key in listed
            else:
                # In a matrix, no panel means either an exome or no assay.
                is_done = bool(name) or not column or row in in_file
            has_panel = name and name.upper() not in _EVERY_GENE
            panel = self._panels.proper_name(name) if has_panel else None
            genes = self._panels.genes(panel) if panel else None
            assays.append(Assay(panel, is_done and not sample.assay_failed, genes))
        return assays

    def _fallback(self, sample: Sample, file: DataFile) -> str:
        return (
            clean(file.meta.get("gene_panel", ""))
            or sample.panel
            or self._matrix.get("mutations", {}).get(sample.key)
            or _PANEL_BY_SUFFIX.get(sample.key[-4:].upper(), "")
        )


@cache
def _impact_panels() -> dict[str, frozenset[str]]:
    genes = impact_genes()
    return {
        f"IMPACT{size}": frozenset(gene.symbol for gene in genes if gene.smallest_panel <= size)
        for size in sorted({gene.smallest_panel for gene in genes})
    }


def _panel_files(folder: Path) -> list[Path]:
    beside = entries(folder)
    candidates = [
        *entries(beside.get("gene_panels")).values(),
        *(path for name, path in beside.items() if "panel" in name),
    ]
    return [
        path
        for path in candidates
        if path.suffix.casefold() in (".txt", ".tsv")
        and not any(word in path.name.casefold() for word in ("matrix", "meta_", "readme"))
    ]


def _read_panel(path: Path) -> tuple[str, frozenset[str]]:
    settings = read_settings(path)
    for key in ("stable_id", "gene_list"):
        if not settings.get(key):
            raise UserError(f"The panel file {path} has no line `{key}:`, or nothing on it.")
    name = settings["stable_id"]
    genes = frozenset(map(current_symbol, settings["gene_list"].split()))
    # cBioPortal's 2020 IMPACT files took MLL2 for KMT2B; it is KMT2D.
    built_in = _impact_panels().get(name.upper())
    if built_in and "KMT2B" in genes and "KMT2D" not in genes:
        genes = (genes - {"KMT2B"}) | (built_in & {"KMT2B", "KMT2D"})
    return name, genes
