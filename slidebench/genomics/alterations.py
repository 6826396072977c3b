"""This module reads a study's mutations, copy-number changes and fusions."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from slidebench.genomics.genes import gene_of
from slidebench.genomics.tcga import sample_key
from slidebench.genomics.text import Table, clean
from slidebench.plugin.interface import UNKNOWN, AlterationKind, Biomarker

_COUNTED = {
    "missense_mutation",
    "nonsense_mutation",
    "frame_shift_del",
    "frame_shift_ins",
    "in_frame_del",
    "in_frame_ins",
    "splice_site",
    "translation_start_site",
    "nonstop_mutation",
}
_NOT_COUNTED = frozenset(
    {"silent", "splice_region", "intron", "3'utr", "5'utr", "3'flank", "5'flank", "igr", "rna"}
)
_TERT_PROMOTER = ("TERT", "5'flank")
# cBioPortal's importer rejects these, in any letter case and whatever follows them.
_REJECTED_STATUS = ("loh", "wildtype", "none")
_REJECTED_VALIDATION = ("redacted", "wildtype")
_GENE_COLUMNS = ("Hugo_Symbol", "Entrez_Gene_Id")
_NO_DATA, _NEITHER, _AMPLIFIED, _DELETED = range(4)
# cBioPortal's importer takes -1.5 for a deep deletion.
_STATES = {-2: _DELETED, -1.5: _DELETED, -1: _NEITHER, 0: _NEITHER, 1: _NEITHER, 2: _AMPLIFIED}
_CALL_BY_STATE: dict[AlterationKind, tuple[int, ...]] = {
    "amplification": (UNKNOWN, 0, 1, 0),
    "deletion": (UNKNOWN, 0, 0, 1),
}
_SITES = ("Site1_Hugo_Symbol", "Site1_Entrez_Gene_Id", "Site2_Hugo_Symbol", "Site2_Entrez_Gene_Id")


class FileCalls:
    """These are the calls in one data file, before the panels decide which of them count."""

    def __init__(
        self,
        kinds: tuple[AlterationKind, ...],
        rows: Mapping[str, int],
        genes: Collection[str] | None,
    ) -> None:
        self.kinds, self._rows, self._wanted = kinds, rows, genes
        self.genes: set[str] = set()
        self.columns: dict[tuple[str, AlterationKind], NDArray[np.int8]] = {}
        self.unmentioned = 0
        """A gene and sample that the file says nothing about get this call."""
        self.mentioned: dict[str, int | None] = {}
        """It maps each sample ID in the file to its row, if the study has it."""
        self.changes: list[tuple[int, str, str]] = []
        self.left_out: Counter[str] = Counter()

    def row(self, sample: str) -> int | None:
        if sample not in self.mentioned:
            self.mentioned[sample] = self._rows.get(sample_key(sample))
        return self.mentioned[sample]

    def wants(self, gene: str) -> bool:
        if self._wanted is not None and gene not in self._wanted:
            return False
        self.genes.add(gene)
        return True

    def column(self, gene: str, kind: AlterationKind) -> NDArray[np.int8]:
        """Returns an array with a call for each sample, to write into."""
        if (gene, kind) not in self.columns:
            self.columns[gene, kind] = np.full(len(self._rows), self.unmentioned, np.int8)
        return self.columns[gene, kind]

    def calls(self, biomarker: Biomarker) -> NDArray[np.int8] | np.int8:
        return self.columns.get((biomarker.gene, biomarker.kind), np.int8(self.unmentioned))


def read_mutations(table: Table, found: FileCalls) -> None:
    """Reads from a MAF the somatic mutations that change a protein or TERT's promoter."""
    table.require(*_GENE_COLUMNS)
    table.require("Variant_Classification")
    columns = ("Variant_Classification", "Mutation_Status", "Validation_Status", "HGVSp_Short")
    for _, cells in table.rows(["Tumor_Sample_Barcode"], (*_GENE_COLUMNS, *columns)):
        sample, symbol, entrez, effect, status, validation, change = cells
        row, gene = found.row(sample), gene_of(symbol, entrez)
        effect = effect.casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        if gene is None:
            found.left_out["with no gene"] += 1
        elif row is None or not found.wants(gene):
            continue
        elif status.casefold().startswith("germline"):
            found.left_out["germline"] += 1
        elif status.casefold().startswith(_REJECTED_STATUS):
            found.left_out["with the status LOH, Wildtype or None"] += 1
        elif validation.casefold().startswith(_REJECTED_VALIDATION):
            found.left_out["with the validation status Redacted or Wildtype"] += 1
        elif effect in _COUNTED or (gene, effect) == _TERT_PROMOTER:
            found.column(gene, "mutation")[row] = 1
            found.changes.append((row, gene, change))
        elif effect in _NOT_COUNTED:
            found.left_out["silent or non-coding"] += 1
        else:
            # The row may well change the protein, so the sample is no negative.
            calls = found.column(gene, "mutation")
            calls[row] = calls[row] or UNKNOWN
            why = "of an unknown Variant_Classification, which makes the call unknown"
            found.left_out[why] += 1


def read_copy_number(table: Table, found: FileCalls) -> None:
    """Reads amplifications and deep deletions, from a row for each gene or for each call."""
    table.require(*_GENE_COLUMNS)
    # Rows collide once genes are renamed. The largest call wins: 1, then 0, then UNKNOWN.
    read = _read_wide if table.position("Sample_Id") is None else _read_long
    read(table, found)


def read_fusions(table: Table, found: FileCalls, intragenic: bool) -> None:
    """A variant that joins two genes counts for both. `Class` never says which are fusions."""
    table.require(*_SITES)
    for _, (sample, status, *sites) in table.rows(["Sample_Id"], ("SV_Status", *_SITES)):
        first, second = gene_of(*sites[:2]), gene_of(*sites[2:])
        if (row := found.row(sample)) is None:
            continue
        if status.casefold() == "germline":
            found.left_out["germline"] += 1
        elif first is None or second is None:
            found.left_out["without a gene on both sides"] += 1
        elif first == second and not intragenic:
            found.left_out["within one gene"] += 1
        else:
            for gene in filter(found.wants, (first, second)):
                found.column(gene, "fusion")[row] = 1


class _States(dict[str, int]):
    """Millions of cells have a handful of spellings, so each is parsed once."""

    def __missing__(self, cell: str) -> int:
        text = clean(cell)
        try:
            self[cell] = _NO_DATA if text.upper() in ("", "NP", "NS") else _STATES[float(text)]
        except (KeyError, ValueError):
            raise ValueError(f"'{text}' is not a discrete copy number (-2 to 2, or NA)") from None
        return self[cell]


def _read_wide(table: Table, found: FileCalls) -> None:
    found.unmentioned = UNKNOWN
    gene_at = [table.position(column) for column in _GENE_COLUMNS]
    not_samples = (*gene_at, table.position("Cytoband"))
    row_at = {at: found.row(name) for at, name in enumerate(table.header) if at not in not_samples}
    positions = [at for at, row in row_at.items() if row is not None]
    rows = np.array([row_at[at] for at in positions], np.intp)
    states, leading = _States(), 1 + max(at or 0 for at in gene_at)
    for number, line in table.lines:
        start = line.split("\t", leading) + [""] * leading
        gene = gene_of(*("" if at is None else clean(start[at]) for at in gene_at))
        if gene is None:
            found.left_out["with no gene"] += 1
        elif found.wants(gene):
            cells, width = line.split("\t"), len(table.header)
            if len(cells) < width or "".join(cells[width:]).strip():
                raise table.error(number, f"it has {len(cells)} cells and the header has {width}")
            try:
                state = np.array([states[cells[at]] for at in positions], np.intp)
            except ValueError as error:
                raise table.error(number, str(error)) from None
            for kind, calls in _CALL_BY_STATE.items():
                np.maximum.at(found.column(gene, kind), rows, np.array(calls, np.int8)[state])


def _read_long(table: Table, found: FileCalls) -> None:
    """A long table may list only what is altered, so a pair that it leaves out is negative."""
    table.require("Value")
    found.unmentioned = not_listed = UNKNOWN - 1
    states = _States()
    for number, cells in table.rows(["Sample_Id"], (*_GENE_COLUMNS, "Value")):
        sample, symbol, entrez, value = cells
        row, gene = found.row(sample), gene_of(symbol, entrez)
        if gene is None:
            found.left_out["with no gene"] += 1
        elif row is not None and found.wants(gene):
            try:
                state = states[value]
            except ValueError as error:
                raise table.error(number, str(error)) from None
            for kind, calls in _CALL_BY_STATE.items():
                column = found.column(gene, kind)
                column[row] = max(column.item(row), calls[state])
    found.unmentioned = 0
    for column in found.columns.values():
        column[column == not_listed] = 0
