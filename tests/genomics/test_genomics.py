import csv
from collections import Counter

import pytest

from slidebench.errors import UserError
from slidebench.genomics.genes import accessions, current_symbol
from slidebench.genomics.panels import panel_genes
from slidebench.genomics.study import read_study
from slidebench.genomics.tcga import sample_key
from slidebench.plugin.interface import UNKNOWN, Biomarker

MAF = "Hugo_Symbol|Tumor_Sample_Barcode|Variant_Classification|HGVSp_Short|Mutation_Status\n"
SV = "Sample_Id|SV_Status|Site1_Hugo_Symbol|Site2_Hugo_Symbol\n"
CLINICAL, MATRIX = "data_clinical_sample.txt", "data_gene_panel_matrix.txt"
MUTATIONS, CNA = "data_mutations.txt", "data_cna.txt"
# AGO1 (once EIF2C1) is new in IMPACT505, so it is off the panel of the sample `old`.
STUDY = {
    CLINICAL: "#Patient|Sample\n#a|b\nPATIENT_ID|SAMPLE_ID|CANCER_TYPE|SAMPLE_TYPE\n"
    "p1|old|Glioma|Primary\np2|new|Melanoma|Metastasis\np2|quiet|NA|\n",
    MATRIX: "SAMPLE_ID|mutations|cna|structural_variants\nold|IMPACT341|IMPACT341|IMPACT341\n"
    "new|IMPACT505|IMPACT505|IMPACT505\nquiet|IMPACT505|IMPACT505|IMPACT505\n",
    MUTATIONS: MAF + "TP53|old|Missense_Mutation|p.R175H|SOMATIC\n"
    "AGO1|old|Missense_Mutation|p.A2V|SOMATIC\nEIF2C1|new|Nonsense_Mutation|p.R58*|UNKNOWN\n",
    CNA: "Hugo_Symbol|new|old|quiet\nEGFR|2|-2|0\nEIF2C1|0|0|2\n",
    "data_sv.txt": SV + "new|SOMATIC|EML4|ALK\n",
}


@pytest.fixture
def study(tmp_path):
    """Reads `STUDY` with some files replaced, or removed by None."""

    def read(files=(), resave=lambda text: text, **options):
        for name, text in (STUDY | dict(files)).items():
            path = tmp_path / "study" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if text is not None:
                content = resave(text.replace("|", "\t"))
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_study(tmp_path / "study", **options)

    return read


def calls(study, biomarker):
    column = study.calls[:, study.biomarkers.index(Biomarker(*biomarker.split()))]
    return "".join({1: "1", 0: "0", UNKNOWN: "?"}[call] for call in column)


def meta(kind, datatype, file, more=""):
    return f"genetic_alteration_type: {kind}\ndatatype: {datatype}\ndata_filename: {file}\n{more}"


def test_samples_come_from_the_clinical_file(study):
    read = study({MUTATIONS: STUDY[MUTATIONS] + "KRAS|stranger|Missense_Mutation|p.G12D|\n"})
    assert read.samples == ["old", "new", "quiet"] and read.patients == ["p1", "p2", "p2"]
    assert read.panels == ["IMPACT341", "IMPACT505", "IMPACT505"]
    assert read.cancer_types == ["Glioma", "Melanoma", None]
    assert read.sample_types == ["Primary", "Metastasis", None]
    assert read.biomarkers == sorted(read.biomarkers) and read.calls.shape == (3, 505 * 4)
    assert "Mutations: 1 samples in the file are not in the study." in read.notes


def test_a_gene_off_the_panel_is_unknown_whatever_the_file_says(study):
    read = study()
    assert calls(read, "TP53 mutation") == "100"
    assert calls(read, "AGO1 mutation") == "?10"
    assert calls(read, "AGO1 amplification") == "?01"
    assert calls(read, "AGO1 fusion") == "?00"
    assert read.changes == [(("TP53", "p.R175H"),), (("AGO1", "p.R58*"),), ()]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\n#version 2.4\n" + text.replace("\n", "\n\n\t\t\n"),
        lambda text: text.replace("\n", "\t\t\n"),
        lambda text: text.replace("\t\n", "\n").rstrip("\n"),
        lambda text: text.replace("\t", " \t "),
        lambda text: "".join('"' + row.replace("\t", '"\t"') + '"\n' for row in text.splitlines()),
        lambda text: ("#Genève\n" + text).encode("latin-1"),
        str.lower,
    ],
)
def test_files_as_users_save_them(study, resave):
    expected, read = study(), study(resave=resave)
    assert (read.samples, read.panels) == (expected.samples, expected.panels)
    assert read.biomarkers == expected.biomarkers and (read.calls == expected.calls).all()


@pytest.mark.parametrize(
    ("row", "counts"),
    [
        ("TP53|new|Frame_Shift_Del|A363fs|", True),
        ('TP53|new|Splice_Site||#1 says "maybe', True),
        ("TERT|new|5'Flank||SOMATIC", True),
        ("TERT|new|5\u2019Flank||SOMATIC", True),
        ("TP53|new|5'Flank||SOMATIC", False),
        ("TP53|new|Silent|p.S10=|SOMATIC", False),
        ("TP53|new|Splice_Region||SOMATIC", False),
        ("TP53|new|Missense_Mutation|p.R175H|Germline", False),
    ],
)
def test_which_mutations_count(study, row, counts):
    read, (gene, _, _, change, _) = study({MUTATIONS: MAF + row}), row.split("|")
    assert calls(read, f"{gene} mutation") == ("010" if counts else "000")
    assert read.changes[1] == (((gene, change),) if counts else ())


@pytest.mark.parametrize(
    ("statuses", "counts"),
    [
        ("LOH|Valid", False),
        ("Wildtype|", False),
        ("NONE|Untested", False),
        ("Germline (pathogenic)|", False),
        ("Somatic|Redacted", False),
        ("Somatic|Wildtype", False),
        ("Somatic|Untested", True),
        (".|.", True),
        ("Unknown|None", True),
    ],
)
def test_rows_that_cbioportal_rejects_are_no_mutations(study, statuses, counts):
    header = MAF.replace("\n", "|Validation_Status\n")
    read = study({MUTATIONS: f"{header}TP53|new|Missense_Mutation|p.R175H|{statuses}"})
    assert calls(read, "TP53 mutation") == ("010" if counts else "000")
    assert bool(read.changes[1]) == counts
    assert any("1 rows were left out (" in note for note in read.notes) != counts


def test_a_mutation_of_an_unknown_class_is_no_negative(study):
    rows = "TP53|old|Missense_Mutation||\nTP53|old|Indel||\nTP53|new|missense_variant||\n"
    assert calls(study({MUTATIONS: MAF + rows}), "TP53 mutation") == "1?0"


def test_an_entrez_id_that_was_saved_as_a_decimal(study):
    rows = "Entrez_Gene_Id|Tumor_Sample_Barcode|Variant_Classification\n3845.0|new|In_Frame_Del\n"
    assert calls(study({MUTATIONS: rows}), "KRAS mutation") == "010"


def test_a_panel_matrix_of_other_samples_makes_no_exomes(study):
    with pytest.raises(UserError, match="a panel for none of the study's samples"):
        study({MATRIX: "SAMPLE_ID|mutations\nOLD-1|IMPACT341\n"})


def exomes(folder, mutated, **samples):
    """The files of a study whose first sample has one mutation."""
    rows = "".join(f"{patient}|{sample}\n" for sample, patient in samples.items())
    return {
        f"{folder}/{CLINICAL}": "PATIENT_ID|SAMPLE_ID\n" + rows,
        f"{folder}/{MUTATIONS}": f"{MAF}{mutated}|{next(iter(samples))}|Missense_Mutation|p.A2V|",
    }


# Windows unpacks an archive into a further folder, and macOS adds one of its own.
SEVERAL = (
    dict.fromkeys(STUDY)
    | exomes("luad", "TTN", a="p1", b="p2")
    | exomes("lusc/lusc", "KRAS", c="p3", d="p1")
    | {f"lusc/lusc/{CNA}": "Hugo_Symbol|c|d\nKRAS|0|2\n", "luad.tar.gz": "", "__MACOSX/._a": ""}
)


@pytest.mark.parametrize("genes", [None, ["TTN", "KRAS"]])
def test_a_folder_of_studies_is_read_as_one(study, genes):
    read = study(SEVERAL, genes=genes)
    assert read.samples == list("abcd") and read.patients == ["p1", "p2", "p3", "p1"]
    assert (calls(read, "TTN mutation"), calls(read, "KRAS mutation")) == ("1000", "0010")
    assert calls(read, "KRAS amplification") == "??01"
    assert read.changes == [(("TTN", "p.A2V"),), (), (("KRAS", "p.A2V"),), ()]
    assert "Copy number: 1 of the 2 studies have none." in read.notes
    assert "Mutations: 4 samples have no panel, and count as covering every gene." in read.notes


def test_each_study_of_a_folder_brings_its_panels(study, tmp_path):
    files = {
        "luad/data_gene_panel_own.txt": "stable_id: OWN\ngene_list: TTN",
        f"luad/{MATRIX}": "SAMPLE_ID|mutations\na|OWN\nb|OWN\n",
    }
    read = study(SEVERAL | files)
    assert read.panels == ["OWN", "OWN", None, None] and calls(read, "KRAS mutation") == "??10"
    assert panel_genes("OWN", tmp_path / "study") == {"TTN"}
    with pytest.raises(UserError, match="different genes for the panel OWN"):
        study(SEVERAL | files | {"gene_panels/own.txt": "stable_id: OWN\ngene_list: KRAS"})


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (exomes("old", "TTN", a="p1"), r"luad and .*old share the samples a\."),
        ({"brca.tar.gz": ""}, r"Unpack brca\.tar\.gz"),
        ({f"brca/{MUTATIONS}": MAF}, "brca is not a cBioPortal study"),
    ],
)
def test_no_study_of_a_folder_is_lost_or_read_twice(study, more, message):
    with pytest.raises(UserError, match=message):
        study(SEVERAL | more)


def test_wide_copy_number(study):
    read = study(
        {
            CNA: "Entrez_Gene_Id|Hugo_Symbol|Cytoband|old|new\n0|EGFR|7p|1|-1\n0|PTEN|10q|-1.5|NA\n"
            "0|CDKN2Ap16INK4A|9p|-2.0|0\n0|CDKN2A|9p|NA|2\n4609||8q|2|0\n"
        }
    )
    assert calls(read, "EGFR amplification") == calls(read, "EGFR deletion") == "00?"
    assert calls(read, "PTEN deletion") == "1??"
    assert (calls(read, "CDKN2A deletion"), calls(read, "CDKN2A amplification")) == ("10?", "01?")
    assert calls(read, "MYC amplification") == "10?"
    assert calls(read, "KRAS amplification") == "???"


def test_long_copy_number(study):
    rows = "EGFR|old|2\nEGFR|new|NA\nMLL4|new|-2\nKMT2B|new|0\n"
    read = study({CNA: "Hugo_Symbol|Sample_Id|Value\n" + rows})
    assert calls(read, "EGFR amplification") == "1?0"
    assert calls(read, "KMT2B deletion") == "?10"
    assert calls(read, "KRAS amplification") == "000"


def test_a_fusion_joins_two_genes(study):
    rows = "old|SOMATIC|ALK|RET\nnew|SOMATIC|RET|RET\nquiet|GERMLINE|ALK|RET\nquiet|SOMATIC|RET|\n"
    files = {"data_sv.txt": SV + rows + "new|SOMATIC|MLL2|KMT2D\n"}
    read = study(files)
    assert calls(read, "ALK fusion") == calls(read, "RET fusion") == "100"
    assert calls(read, "KMT2D fusion") == "000"
    assert calls(study(files, intragenic_fusions=True), "RET fusion") == "110"


def test_an_absent_data_type_has_no_biomarkers(study):
    read = study({CNA: None, "data_sv.txt": None, "data_fusions.txt": "Hugo_Symbol|Fusion\n"})
    assert {biomarker.kind for biomarker in read.biomarkers} == {"mutation"}
    assert "retired fusion format was not read" in " ".join(read.notes)


def test_meta_files_name_the_data_files(study):
    read = study(
        {
            "calls.tsv": "Hugo_Symbol|old|new|quiet\nEGFR|0|0|2\n",
            "meta_CNA.txt": meta("COPY_NUMBER_ALTERATION", "DISCRETE", "Calls.tsv", "stable_id: x"),
            "meta_a_log2.txt": meta("COPY_NUMBER_ALTERATION", "LOG2-VALUE", "absent.txt"),
            MATRIX: "SAMPLE_ID|x\nold|IMPACT341\nnew|NA\nquiet|IMPACT505\n",
        }
    )
    assert calls(read, "EGFR amplification") == "001"


def test_case_lists_tell_an_exome_from_no_assay(study):
    files = {MATRIX: "SAMPLE_ID|mutations\nold|IMPACT341\nnew|NA\nquiet|NA\n"}
    assert calls(study(files), "TP53 mutation") == "10?"
    read = study(files | {"case_lists/cases_sequenced.txt": "case_list_ids: old|quiet\n"})
    assert (calls(read, "TP53 mutation"), calls(read, "AGO1 mutation")) == ("1?0", "??0")
    assert read.panels == ["IMPACT341", None, None] and read.changes[1] == ()


def test_a_data_type_without_a_matrix_column_takes_the_panel_for_mutations(study):
    read = study({MATRIX: "SAMPLE_ID|mutations\nold|IMPACT341\nnew|IMPACT505\nquiet|IMPACT505\n"})
    assert calls(read, "AGO1 amplification") == "?01"


def test_panels_without_a_matrix(study):
    files = dict.fromkeys(STUDY) | {
        CLINICAL: "PATIENT_ID|SAMPLE_ID|GENE_PANEL\na|a-IM3|impact410\nb|b-IM6|\nc|c|\n",
        MUTATIONS: MAF,
    }
    assert study(files).panels == ["IMPACT410", "IMPACT468", None]
    files["meta_mutations.txt"] = meta(
        "MUTATION_EXTENDED", "MAF", MUTATIONS, "gene_panel: IMPACT505"
    )
    assert study(files).panels == ["IMPACT505"] * 3


def test_an_exome_covers_every_gene_asked_for(study):
    files = {MATRIX: None, CNA: None, "data_sv.txt": None}
    assert [biomarker.gene for biomarker in study(files).biomarkers] == ["AGO1", "TP53"]
    read = study(files, genes=["EIF2C1", "TTN"])
    assert [biomarker.gene for biomarker in read.biomarkers] == ["AGO1", "TTN"]
    assert (calls(read, "AGO1 mutation"), calls(read, "TTN mutation")) == ("110", "000")
    assert read.changes[0] == (("AGO1", "p.A2V"),)


def test_a_failed_assay_is_not_a_negative(study):
    rows = "a|old|Positive\nb|new|Positive\nc|quiet|Negative\n"
    read = study({CLINICAL: "PATIENT_ID|SAMPLE_ID|CTDNA_STATUS\n" + rows})
    assert calls(read, "TP53 mutation") == "10?" and "1 are failed assays" in read.notes[0]


def test_tcga_vials_join_their_sample(study):
    read = study(
        dict.fromkeys(STUDY)
        | {
            CLINICAL: "PATIENT_ID|SAMPLE_ID\nTCGA-BB-8596|TCGA-BB-8596-01A\n"
            "TCGA-BB-8596|TCGA-BB-8596-01B\nTCGA-BB-8596|TCGA-BB-8596-06\n",
            "data_clinical_patient.txt": "PATIENT_ID|CANCER_TYPE\nTCGA-BB-8596|UVM\n",
            MUTATIONS: MAF + "GNAQ|TCGA-BB-8596-01B|Missense_Mutation|p.Q209L|\n",
        }
    )
    assert read.samples == [sample_key("TCGA-BB-8596-01Z-00-DX1.0a1b"), "TCGA-BB-8596-06"]
    assert calls(read, "GNAQ mutation") == "10" and read.cancer_types == ["Uveal Melanoma"] * 2
    for other in ("TCGA-BB-8596", "P-0000012-T03-IM3", "007"):
        assert sample_key(other) == other


def test_a_case_list_stands_in_for_the_clinical_file(study):
    cases = "case_list_ids: P-0000012-T01-IM3|P-0000012-T02-IM7\n"
    read = study(dict.fromkeys(STUDY) | {"case_lists/cases_all.txt": cases, MUTATIONS: MAF})
    assert read.patients == ["P-0000012"] * 2 and read.panels == ["IMPACT341", "IMPACT505"]


@pytest.mark.parametrize("place", ["data_gene_panel_mine.txt", "gene_panels/mine.txt"])
def test_a_panel_file_wins_over_the_built_in_table(study, place):
    read = study({place: "other: 1\nstable_id: IMPACT341\ngene_list: 7157|EIF2C1|C11ORF30\n"})
    assert read.panel_genes["IMPACT341"] == {"TP53", "AGO1", "C11orf30"}
    assert (calls(read, "AGO1 mutation"), calls(read, "C11orf30 mutation")) == ("110", "0??")


def test_built_in_panels_are_nested(tmp_path):
    sizes = [341, 410, 468, 505]
    panels = [panel_genes(f"IMPACT{size}", tmp_path) for size in sizes]
    assert [len(panel) for panel in panels] == sizes and panels[0] < panels[1] < panels[2] < panels[
        3
    ]
    assert set(accessions()) == panels[3] and accessions()["KRAS"] == "P01116"
    assert (current_symbol("MLL2"), current_symbol("ftsjd1")) == ("KMT2D", "CMTR2")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({CLINICAL: None}, "not a cBioPortal study folder"),
        ({CLINICAL: "PATIENT_ID|SAMPLE_ID\n"}, f"{CLINICAL} lists no samples"),
        ({CLINICAL: "PATIENT_ID|SAMPLE_ID\na|s\nb|s\n"}, "sample s to two patients"),
        ({CLINICAL: "PATIENT_ID|SAMPLE_ID\n\n|s\n"}, f"{CLINICAL}, line 3: PATIENT_ID is empty"),
        ({CLINICAL: "PATIENT_ID,SAMPLE_ID\na,s\n"}, "tab-separated"),
        ({MUTATIONS: None, CNA: None, "data_sv.txt": None}, "has no data_mutations.txt"),
        ({MUTATIONS: ""}, f"{MUTATIONS} is empty"),
        ({MUTATIONS: "Hugo_Symbol|Tumor_Sample_Barcode\n"}, "no column Variant_Classification"),
        ({MUTATIONS: MAF + "TP53|other|Silent||\n"}, "none of the study's samples: it has other"),
        ({MUTATIONS: "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({CNA: "Hugo_Symbol|old\nEGFR|0.37\n"}, f"{CNA}, line 2: '0.37' is not a discrete"),
        ({CNA: "Hugo_Symbol|Sample_Id|Value\nEGFR|old|AMP\n"}, "line 2: 'AMP' is not a discrete"),
        ({CNA: "Hugo_Symbol|old|new\nEGFR|0"}, "line 2: it has 2 cells and the header has 3"),
        ({MATRIX: "SAMPLE_ID|mutations\nold|IMPACT50\n"}, "Did you mean 'IMPACT505'"),
        ({"meta_sv.txt": meta("STRUCTURAL_VARIANT", "SV", "lost.txt")}, "names lost.txt"),
        ({"gene_panels/a.txt": "stable_id: A\n"}, "a.txt has no line `gene_list:`"),
        ({"case_lists/cases_cna.txt": "stable_id: a\n"}, "has no line `case_list_ids:`"),
        ({"case_lists/cases_cna.txt": "case_list_ids: x\n"}, "none of the study's samples"),
    ],
)
def test_mistakes_name_the_file_and_the_cause(study, files, message):
    with pytest.raises(UserError, match=message):
        study(files)


def test_utf16_and_a_missing_folder_are_refused(study, tmp_path):
    with pytest.raises(UserError, match="UTF-8"):
        study(resave=lambda text: text.encode("utf-16"))
    with pytest.raises(UserError, match="does not exist"):
        read_study(tmp_path / "nowhere")


def rows_of(path):
    lines = [line for line in path.read_text().splitlines() if line and line[0] != "#"]
    return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


def published_panels(shared):
    files = (shared / "genomics/gene_panels").glob("data_*.txt")
    return {
        file.stem.split("_")[-1].upper(): set(file.read_text().split("gene_list:")[1].split())
        - {"GTF2I"}
        for file in files
    }


def test_panels_equal_the_published_files_old_and_new(shared, tmp_path):
    for name, genes in published_panels(shared).items():
        assert panel_genes(name, tmp_path) == genes
        assert panel_genes(name, shared / "genomics/gene_panels/legacy_2020") - {"GTF2I"} == genes


def plain_alterations(folder, renamed):
    """(sample, gene, kind), by the shortest route and with no code of the reader's."""
    coding = ("Missense", "Nonsense", "Frame_Shift", "In_Frame", "Splice_Site", "Transl", "Nonstop")
    for row in rows_of(folder / MUTATIONS):
        gene, effect = row["Hugo_Symbol"], row["Variant_Classification"]
        if effect.startswith(coding) or (gene, effect) == ("TERT", "5'Flank"):
            yield row["Tumor_Sample_Barcode"], renamed.get(gene, gene), "mutation"
    if (folder / CNA).exists():
        header, *rows = (line.split("\t") for line in (folder / CNA).read_text().splitlines())
        kinds = {"2": "amplification", "-2": "deletion"}
        for gene, *cells in rows:
            for sample, cell in zip(header[1:], cells, strict=True):
                if cell in kinds:
                    yield sample, renamed.get(gene, gene), kinds[cell]
    for row in rows_of(folder / "data_sv.txt") if (folder / "data_sv.txt").exists() else ():
        partners = {row["Site1_Hugo_Symbol"], row["Site2_Hugo_Symbol"]} - {""}
        if len(partners) == 2:
            yield from ((row["Sample_Id"], renamed.get(gene, gene), "fusion") for gene in partners)


@pytest.mark.parametrize(
    ("name", "samples", "patients", "failed"),
    [
        ("genomics/nsclc_pd1_msk_2018", 240, 240, 0),
        ("genomics/csf_msk_2024", 1007, 711, 404),
        ("tcga_pancancer/study", 5718, 5718, 0),
    ],
)
def test_real_studies_against_a_plain_count(shared, name, samples, patients, failed):
    folder, panels = shared / name, published_panels(shared)
    aliases = rows_of(shared / "genomics/gene_panels/gene_aliases.tsv")
    renamed = {row["alias"]: row["panel_symbol"] for row in aliases}
    if (folder / MATRIX).exists():
        panel_of = {row["SAMPLE_ID"]: row["mutations"] for row in rows_of(folder / MATRIX)}
    else:
        panel_of = {
            row["SAMPLE_ID"]: {"6": "IMPACT468", "7": "IMPACT505"}[row["SAMPLE_ID"][-1]]
            for row in rows_of(folder / CLINICAL)
            if row["CTDNA_STATUS"] == "Positive"
        }
    expected = {a for a in plain_alterations(folder, renamed) if a[1] in panels[panel_of[a[0]]]}

    read = read_study(folder)
    assert (len(read.samples), len(set(read.patients))) == (samples, patients)
    assert (read.calls == UNKNOWN).all(axis=1).sum() == failed
    positives = zip(*(read.calls == 1).nonzero(), strict=True)
    assert expected == {
        (read.samples[i], read.biomarkers[j].gene, read.biomarkers[j].kind) for i, j in positives
    }
    changed = zip(read.samples, read.changes, strict=True)
    assert {(sample, gene, "mutation") for sample, changes in changed for gene, _ in changes} == {
        alteration for alteration in expected if alteration[2] == "mutation"
    }
    tested, no_data = Counter(panel_of.values()), Counter()
    for line in (folder / CNA).read_text().splitlines()[1:] if (folder / CNA).exists() else ():
        no_data[line.partition("\t")[0]] = line.count("\tNA")
    for biomarker, known in zip(read.biomarkers, (read.calls != UNKNOWN).sum(axis=0), strict=True):
        covered = sum(count for panel, count in tested.items() if biomarker.gene in panels[panel])
        if biomarker.kind in ("amplification", "deletion") and no_data[biomarker.gene]:
            assert covered - no_data[biomarker.gene] <= known <= covered
        else:
            assert known == covered, biomarker
    assert not any(word in " ".join(read.notes) for word in ("P-0", "TCGA-", str(shared)))
