"""Which genes a sequencing panel covers."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from slidebench.errors import UserError, suggest
from slidebench.genomics.genes import current_symbol, impact_genes
from slidebench.genomics.layout import Layout, entries, find_studies
from slidebench.genomics.text import read_settings


def panel_genes(name: str, folder: Path) -> frozenset[str]:
    """From a panel file in the folder, its studies or their `gene_panels`, else built in."""
    return Panels(folder, find_studies(folder)).genes(name)


class Panels:
    """The panels that the studies of one folder can name, in any letter case."""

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
