import csv
import re
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import tifffile

from slidebench.genomics.study import read_study
from slidebench.plugin.interface import UNKNOWN
from slidebench.plugin.specs import Tiling
from slidebench.slides.tiles import GridTiles
from slidebench_tasks.drawing import Morphology, draw_tissue
from slidebench_tasks.simulate_panels import (
    PATHWAY_TRAITS,
    make_genes,
    make_patients,
    write_cohort,
    write_study,
)


@pytest.fixture(scope="module")
def population(tmp_path_factory):
    """The full cohort, less its slides."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("study")
    genes = make_genes(random)
    patients = make_patients(500, genes, random)
    write_study(folder, genes, patients, random)
    return genes, patients, read_study(folder), folder


def rows_of(path, delimiter=","):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter=delimiter))


def test_slides_match_the_table_and_the_study(tmp_path):
    write_cohort(tmp_path, patients=12)
    rows, study = rows_of(tmp_path / "slides.csv"), read_study(tmp_path / "study")
    assert len(rows) == 13
    assert {(row["sample_id"], row["patient_id"], row["cancer_type"]) for row in rows} == set(
        zip(study.samples, study.patients, study.cancer_types, strict=True)
    )
    for row in rows:
        path = tmp_path / "slides" / f"{row['slide_id']}.tif"
        with tifffile.TiffFile(path) as file:
            assert file.pages[0].get_resolution("MICROMETER") == (2, 2) and len(file.pages) == 2
        tiles = GridTiles(path, 0.5, Tiling())
        tiles.close()
        assert 4 <= tiles.count <= 6


def test_the_seed_decides_every_byte(tmp_path):
    def written(name, seed):
        write_cohort(tmp_path / name, patients=4, seed=seed)
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.*"))]

    assert written("a", 1) == written("b", 1) != written("c", 2)


def test_the_study_reports_what_each_panel_covers(population):
    _, patients, study, _ = population
    assert Counter(study.panels) == {"SIM3": 40, "SIM5": 70, "SIM6": 140, "SIM7": 250}
    sim3, sim5, sim6, sim7 = study.panel_genes.values()
    assert sim3 < sim5 < sim6 < sim7 and (len(sim7), len(sim7 - sim6)) == (24, 6)
    for patient, calls in zip(patients, study.calls.tolist(), strict=True):
        truth = {(gene.symbol, kind) for gene, kind in patient.alterations}
        assert calls == [
            (b.gene, b.kind) in truth if b.gene in study.panel_genes[patient.panel] else UNKNOWN
            for b in study.biomarkers
        ]


def test_most_biomarkers_have_a_few_positives_among_70_patients(population):
    study = population[2]
    rates = (study.calls[np.array(study.panels) == "SIM7"] == 1).mean(axis=0)
    assert np.mean(70 * rates[rates > 0] >= 3) > 0.75


def test_changes_fit_the_sequences(population):
    *_, study, folder = population
    entries = rows_of(folder / "uniprot_functions.tsv", "\t")
    sequences = {entry["Gene Names (primary)"]: entry["Sequence"] for entry in entries}
    assert all(60 <= len(sequence) <= 120 for sequence in sequences.values())
    changes = [change for of_sample in study.changes for change in of_sample]
    for gene, change in changes:
        stated = re.findall(r"[._]([A-Z])(\d+)", change)
        assert stated and all(aa in ("X", sequences[gene][int(at) - 1]) for aa, at in stated)
    assert all(any(kind in c for _, c in changes) for kind in ("fs", "dup", "delins", "splice"))


def test_a_pathway_joins_old_and_new_genes_by_text_and_sequence(population):
    genes, *_, folder = population
    for gene, entry in zip(genes, rows_of(folder / "uniprot_functions.tsv", "\t"), strict=True):
        assert gene.pathway in entry["Function [CC]"] and "simulated" in entry["Function [CC]"]
    assert len({(gene.pathway, gene.is_on("SIM6")) for gene in genes}) == 2 * len(PATHWAY_TRAITS)
    for a, b in combinations(genes, 2):
        identity = np.mean([x == y for x, y in zip(a.sequence, b.sequence, strict=False)])
        assert (identity > 0.3) == (a.pathway == b.pathway)


@pytest.mark.parametrize(("pathway", "trait"), PATHWAY_TRAITS.items())
def test_an_altered_pathway_changes_the_tissue(population, pathway, trait):
    patients = population[1]
    altered = np.array([any(g.pathway == pathway for g, _ in p.alterations) for p in patients])
    values = np.log([getattr(patient.look, trait) for patient in patients])
    assert values[altered].mean() - values[~altered].mean() > values[~altered].std()
    assert values[altered].min() < values[~altered].max()
    usual = Morphology(1800, 5, 1.3)
    raised = usual._replace(**{trait: 1.5 * getattr(usual, trait)})
    before, after = (draw_tissue(m, (256, 256), np.random.default_rng(0)) for m in (usual, raised))
    assert after.std() > before.std()
