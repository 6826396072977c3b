"""A cohort sequenced on four growing panels, with drawn slides that follow its genomics.
It exercises the pipeline and says nothing about how encoders do on real tissue.

The numbers were chosen for plausibility and fixed before any encoder was scored: tuning them would
make the cohort favour a method.
"""

import csv
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slidebench.plugin.interface import AlterationKind
from slidebench.toolkit import core_count
from slidebench_tasks.drawing import Morphology, draw_tissue, on_glass, save_slide

PANEL_SHARES = {"SIM3": 0.08, "SIM5": 0.14, "SIM6": 0.28, "SIM7": 0.5}
"""Oldest first. Each panel holds the genes of those before it."""

PATHWAY_TRAITS = {
    "cell division": "density",
    "cell growth": "radius",
    "cell motility": "elongation",
    "genome repair": "pleomorphism",
    "chromatin packing": "darkness",
    "matrix remodelling": "fibres",
}
"""The trait that a pathway raises when any of its genes is altered."""

_USUAL = Morphology(1800, 5.0, 1.3, 0.15, 1.0, 8.0)
# The standard deviation of each trait's logarithm between patients, and the unit of the shifts.
_NOISE = Morphology(0.2, 0.12, 0.13, 0.3, 0.13, 0.3)
_PATHWAY_SHIFT = 2.0

_FREQUENCIES: dict[AlterationKind, float] = {
    "mutation": 0.08,
    "amplification": 0.06,
    "deletion": 0.06,
    "fusion": 0.05,
}
_METASTATIC = 0.3
_AMINO_ACIDS = list("ACDEFGHIKLMNPQRSTVWY")
_DIVERGENCE = 0.25


_CANCER_TYPES = (
    ("Simulated Amber Tumour", (1.7, 1.2, 0.7, 0.4, 1.2, 0.7), Morphology(0, -1, 1, 0, 0, 1)),
    ("Simulated Birch Tumour", (0.4, 1.7, 1.2, 0.7, 0.4, 1.7), Morphology(1, 0, -1, 1, 0, 0)),
    ("Simulated Cedar Tumour", (0.7, 0.4, 1.7, 1.2, 1.7, 0.4), Morphology(0, 1, 0, -1, 1, -1)),
    ("Simulated Dune Tumour", (1.2, 0.7, 0.4, 1.7, 0.7, 1.2), Morphology(-1, 0, 0, 0, -1, 0)),
)
"""Each has a name, how much more often each pathway is altered, and the shifts of its traits. Over
the types, a pathway's risk averages 1."""


@dataclass(frozen=True)
class Gene:
    symbol: str
    pathway: str
    first_panel: str
    kinds: tuple[AlterationKind, ...]
    sequence: str

    def is_on(self, panel: str) -> bool:
        return list(PANEL_SHARES).index(self.first_panel) <= list(PANEL_SHARES).index(panel)


@dataclass(frozen=True)
class Patient:
    name: str
    panel: str
    cancer_type: str
    sample_type: str
    alterations: tuple[tuple[Gene, AlterationKind], ...]
    """All that the tumour has, and that shape it, whether or not its panel covers them."""
    look: Morphology

    @property
    def sample(self) -> str:
        return f"{self.name}-T1"


def make_genes(random: np.random.Generator) -> list[Gene]:
    """Four a pathway: two on the oldest panel, one on a middle one, and one new in the last."""
    genes: list[Gene] = []
    for number, pathway in enumerate(PATHWAY_TRAITS):
        ancestor = random_residues(119, random)
        for place, panel in enumerate(("SIM3", "SIM3", "SIM6" if number % 2 else "SIM5", "SIM7")):
            is_oncogene = (number + place) % 2 == 0
            kinds: tuple[AlterationKind, ...] = (
                "mutation",
                "amplification" if is_oncogene else "deletion",
            )
            if is_oncogene and number % 3 == 0:
                kinds += ("fusion",)
            sequence = _descendant(ancestor, random)
            genes.append(Gene(f"FAKE{len(genes) + 1:02}", pathway, panel, kinds, sequence))
    return genes


def make_patients(count: int, genes: list[Gene], random: np.random.Generator) -> list[Patient]:
    ends = np.round(np.cumsum(list(PANEL_SHARES.values())) * count).astype(int)
    panels = random.permutation(np.repeat(list(PANEL_SHARES), np.diff(ends, prepend=0)))
    return [_patient(f"sim-{n:03}", str(panel), genes, random) for n, panel in enumerate(panels)]


def random_residues(count: int, random: np.random.Generator, other_than: str = "") -> str:
    return "".join(random.choice([a for a in _AMINO_ACIDS if a not in other_than], count))


def _descendant(ancestor: str, random: np.random.Generator) -> str:
    kept = ancestor[: random.integers(59, len(ancestor) + 1)]
    pairs = zip(kept, random_residues(len(kept), random), strict=True)
    return "M" + "".join(new if random.random() < _DIVERGENCE else old for old, new in pairs)


def _patient(name: str, panel: str, genes: list[Gene], random: np.random.Generator) -> Patient:
    cancer, own_risks, own_shifts = _CANCER_TYPES[random.integers(len(_CANCER_TYPES))]
    risks = dict(zip(PATHWAY_TRAITS, own_risks, strict=True))
    alterations = tuple(
        (gene, kind)
        for gene in genes
        for kind in gene.kinds
        if random.random() < _FREQUENCIES[kind] * risks[gene.pathway]
    )
    raised = {PATHWAY_TRAITS[gene.pathway] for gene, _ in alterations}
    shifts = _PATHWAY_SHIFT * np.array([trait in raised for trait in Morphology._fields])
    shifts += random.normal(own_shifts, 1)
    look = Morphology(*(np.exp(shifts * _NOISE) * _USUAL))
    sample_type = "Metastasis" if random.random() < _METASTATIC else "Primary"
    return Patient(name, panel, cancer, sample_type, alterations, look)


_FUSION_PARTNER = "FAKEPARTNER"


def write_study(
    folder: Path, genes: Sequence[Gene], patients: Sequence[Patient], random: np.random.Generator
) -> None:
    """Writes the patients' genomics as a laboratory would report them, in cBioPortal's layout."""
    (folder / "gene_panels").mkdir(parents=True)
    for panel in PANEL_SHARES:
        symbols = "\t".join(gene.symbol for gene in genes if gene.is_on(panel))
        (folder / "gene_panels" / f"data_gene_panel_{panel.lower()}.txt").write_text(
            f"stable_id: {panel}\ndescription: A simulated panel.\ngene_list: {symbols}\n"
        )
    _write(
        folder / "data_clinical_sample.txt",
        ("#Patient", "Sample", "Cancer Type", "Sample Type"),
        ("#Simulated patient", "Simulated sample", "Made-up type", "Primary or metastasis"),
        ("#STRING", "STRING", "STRING", "STRING"),
        ("#1", "1", "1", "1"),
        ("PATIENT_ID", "SAMPLE_ID", "CANCER_TYPE", "SAMPLE_TYPE"),
        *((p.name, p.sample, p.cancer_type, p.sample_type) for p in patients),
    )
    _write(
        folder / "data_gene_panel_matrix.txt",
        ("SAMPLE_ID", "mutations", "cna", "structural_variants"),
        *((p.sample, p.panel, p.panel, p.panel) for p in patients),
    )
    _write(
        folder / "data_mutations.txt",
        ("Hugo_Symbol", "Tumor_Sample_Barcode", "Variant_Classification", "HGVSp_Short"),
        *(
            (gene.symbol, p.sample, *_mutation(gene.sequence, random))
            for p in patients
            for gene in _reported(p, "mutation")
        ),
    )
    levels = [
        {gene.symbol: "2" for gene in _reported(p, "amplification")}
        | {gene.symbol: "-2" for gene in _reported(p, "deletion")}
        for p in patients
    ]
    # As in real files, a gene off the panel gets a 0.
    _write(
        folder / "data_cna.txt",
        ("Hugo_Symbol", *(p.sample for p in patients)),
        *((gene.symbol, *(level.get(gene.symbol, "0") for level in levels)) for gene in genes),
    )
    _write(
        folder / "data_sv.txt",
        ("Sample_Id", "SV_Status", "Site1_Hugo_Symbol", "Site2_Hugo_Symbol"),
        *(
            (p.sample, "SOMATIC", _FUSION_PARTNER, gene.symbol)
            for p in patients
            for gene in _reported(p, "fusion")
        ),
    )
    _write(
        folder / "uniprot_functions.tsv",
        ("Entry", "Gene Names (primary)", "Function [CC]", "Sequence"),
        *((f"SIM{n:03}", g.symbol, _function(g), g.sequence) for n, g in enumerate(genes, 1)),
    )


def _reported(patient: Patient, kind: AlterationKind) -> list[Gene]:
    return [gene for gene, k in patient.alterations if k == kind and gene.is_on(patient.panel)]


def _function(gene: Gene) -> str:
    role = "drives" if "amplification" in gene.kinds else "restrains"
    return (
        f"FUNCTION: Protein of the {gene.pathway} pathway, which it {role}. "
        "This gene and this text are simulated."
    )


def _mutation(sequence: str, random: np.random.Generator) -> tuple[str, str]:
    """Its class, and its protein change in HGVS."""
    at = random.integers(2, len(sequence) - 2)
    first, second = f"{sequence[at - 1]}{at}", f"{sequence[at]}{at + 1}"
    new = random_residues(3, random, other_than=sequence[at - 2 : at + 1])
    shares = {
        ("Missense_Mutation", f"p.{first}{new[0]}"): 0.62,
        ("Nonsense_Mutation", f"p.{first}*"): 0.12,
        ("Frame_Shift_Del", f"p.{first}{new[0]}fs*{random.integers(2, 40)}"): 0.1,
        ("Splice_Site", f"p.X{at}_splice"): 0.04,
        ("In_Frame_Del", f"p.{first}_{second}del"): 0.04,
        ("In_Frame_Ins", f"p.{first}_{second}ins{new}"): 0.03,
        ("In_Frame_Ins", f"p.{first}dup"): 0.03,
        ("In_Frame_Del", f"p.{first}_{second}delins{new[0]}"): 0.02,
    }
    return list(shares)[random.choice(len(shares), p=list(shares.values()))]


def _write(path: Path, *rows: Sequence[str]) -> None:
    path.write_text("".join("\t".join(row) + "\n" for row in rows))


_SIZE = (768, 512)
_SECOND_SLIDE_EVERY = 40


def write_cohort(folder: Path, patients: int = 500, seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    genes = make_genes(random)
    cohort = make_patients(patients, genes, random)
    write_study(folder / "study", genes, cohort, random)
    slides = {
        f"{patient.name}{block}": patient
        for number, patient in enumerate(cohort)
        for block in ("ab" if number % _SECOND_SLIDE_EVERY == 0 else "a")
    }
    (folder / "slides").mkdir()
    paths = [folder / "slides" / f"{slide}.tif" for slide in slides]
    looks = [patient.look for patient in slides.values()]
    with ThreadPoolExecutor(core_count()) as pool:
        # A generator for each slide, so that the threads' order changes nothing.
        list(pool.map(_write_slide, paths, looks, random.spawn(len(slides))))
    with (folder / "slides.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(("slide_id", "patient_id", "sample_id", "cancer_type"))
        table.writerows((slide, p.name, p.sample, p.cancer_type) for slide, p in slides.items())


def _write_slide(path: Path, look: Morphology, random: np.random.Generator) -> None:
    """The tissue reaches four to six of the slide's six tiles."""
    x, y = random.uniform((290, 226), (360, 286))
    radii = random.uniform((270, 220), (330, 260))
    save_slide(path, on_glass(draw_tissue(look, _SIZE, random), (x, y), radii))
