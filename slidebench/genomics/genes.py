"""This module knows old and current gene symbols, and the MSK-IMPACT genes."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

_OPEN_READING_FRAME = re.compile(r"^(C(?:\d+|X|Y))ORF(?=\d)")


class ImpactGene(NamedTuple):
    symbol: str
    entrez: str
    smallest_panel: int
    accession: str
    aliases: list[str]


@cache
def impact_genes() -> tuple[ImpactGene, ...]:
    text = files(__package__).joinpath("impact.txt").read_text("utf-8")
    rows = (line.split() for line in text.splitlines() if not line.startswith("#"))
    return tuple(
        ImpactGene(symbol, entrez, int(size), accession, aliases)
        for symbol, entrez, size, accession, *aliases in rows
    )


def accessions() -> dict[str, str]:
    """Returns each MSK-IMPACT gene's reviewed UniProt entry. Some histone genes share one."""
    return {gene.symbol: gene.accession for gene in impact_genes()}


@cache
def current_symbol(name: str) -> str:
    """Returns the current symbol for an old one in any letter case, or for an MSK-IMPACT gene's
    Entrez ID. Any other Entrez ID stays a number."""
    name = name.strip().upper()
    return _renamed().get(name) or _OPEN_READING_FRAME.sub(r"\1orf", name)


def gene_of(symbol: str, entrez: str) -> str | None:
    """Returns the gene that a row names. The symbol wins, as many files write 0 for every ID."""
    if symbol and symbol.casefold() != "unknown":
        return current_symbol(symbol)
    entrez = entrez.removesuffix(".0")  # As pandas saves a column of numbers that has gaps.
    return current_symbol(entrez) if entrez.isdigit() and int(entrez) else None


@cache
def _renamed() -> dict[str, str]:
    return {
        name.upper(): gene.symbol
        for gene in impact_genes()
        for name in (gene.entrez, *gene.aliases)
    }
