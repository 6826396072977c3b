"""Somatic mutations that change a protein, and those in TERT's promoter, from a MAF."""

from slidebench.contracts import UNKNOWN
from slidebench.genomics.findings import Findings
from slidebench.genomics.genes import gene_of
from slidebench.genomics.text import Table

_COUNTED = frozenset(
    {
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
)
_NOT_COUNTED = frozenset(
    {"silent", "splice_region", "intron", "3'utr", "5'utr", "3'flank", "5'flank", "igr", "rna"}
)
_TERT_PROMOTER = ("TERT", "5'flank")
# cBioPortal's importer rejects these, in any letter case and whatever follows them.
_REJECTED_STATUS = ("loh", "wildtype", "none")
_REJECTED_VALIDATION = ("redacted", "wildtype")


def read_mutations(table: Table, found: Findings) -> None:
    table.require("Hugo_Symbol", "Entrez_Gene_Id")
    table.require("Variant_Classification")
    columns = ("Hugo_Symbol", "Entrez_Gene_Id", "Variant_Classification", "Mutation_Status")
    for _, cells in table.rows(
        ["Tumor_Sample_Barcode"], (*columns, "Validation_Status", "HGVSp_Short")
    ):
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
            found.left_out[
                "of an unknown Variant_Classification, which makes the call unknown"
            ] += 1
