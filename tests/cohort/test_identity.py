"""No patient is in two partitions. Each simulated sheet has 30 patients with two slides each."""

import re
import shutil
from pathlib import Path

import pytest

from sheets import add_line, cohort, design, init, labels, spec, write_sheet, write_task
from slidebench import UserError
from slidebench.cohort.identity import NO_SIGN
from slidebench.cohort.samples import Genomics
from slidebench.genomics.tcga import patient_barcode, sample_key

NAMED = {"slide": "slide", "patient": "case_id"}
PAIRS = {(i, i + 1) for i in range(0, 60, 2)}


def filled(template):
    """{p} is the patient, {b} the block and {i} the slide."""
    return [template.format(p=i // 2 + 1, b=i % 2 + 1, i=i) for i in range(60)]


def sheet(**templates):
    columns = {name: filled(text) for name, text in ({"slide": "scan{i}"} | templates).items()}
    write_sheet(**columns, y=[i // 2 % 2 for i in range(60)])
    return columns["slide"]


def patients(slides):
    rows = {}
    for record in cohort().records:
        rows.setdefault(record.patient, []).append(slides.index(record.slide))
    return {tuple(sorted(own)) for own in rows.values()}


BARCODE = "TCGA-AB-{p:04}-01Z-00-DX{b}"
SIGNS = {
    "a submitter_id for each slide": {"slide": BARCODE, "submitter_id": "x{i}"},
    "a case_id for each sample": {"slide": BARCODE, "case_id": "TCGA-AB-{p:04}-0{b}"},
    "barcodes only in a sample column": {"Sample": "TCGA-AB-{p:04}-0{b}"},
    "lower case": {"slide": BARCODE.lower()},
    "behind a folder": {"slide": f"tcga_ov_test/{BARCODE}.svs"},
    "in a folder's name": {"slide": "TCGA-AB-{p:04}/{i}.svs"},
    "R's dots": {"slide": BARCODE.replace("-", ".")},
    "subject_id": {"case_id": "S20-{i}", "subject_id": "u{p}"},
    "MRN": {"case_id": "S20-{i}", "MRN": "{p}"},
    "case or control": {"case": "{b}", "Pat. No": "{p}"},
    "visits": {"case_no": "{b}", "PatientID": "{p}"},
    "another ID": {"NHS number": "4{p:05}"},
    "the start of the slide's ID": {"slide": "m{p:02}_{b}", "mouse": "m{p:02}"},
}


@pytest.mark.parametrize("columns", SIGNS.values(), ids=SIGNS)
def test_run_and_init_find_the_same_patients(columns):
    slides = sheet(**columns)
    write_task()
    assert patients(slides) == PAIRS and not cohort().slides_are_patients
    assert (init(target="y").problems, spec().unit, patients(slides)) == ([], "patient", PAIRS)


@pytest.mark.parametrize(
    ("columns", "better"),
    [
        ({"slide": BARCODE}, "slide"),
        ({"MRN": "{p}"}, "MRN"),
        ({"Study ID": "T{p}"}, '"Study ID"'),
        ({"original patient id": "T{p}"}, '"original patient id"'),
    ],
)
def test_a_named_column_is_checked_against_every_other_sign(columns, better):
    slides = sheet(case_id="S20-{i}", **columns)
    write_task(columns=NAMED)
    with pytest.raises(UserError, match=f"line 2.*line 3.*`patient: {better}` under `columns`"):
        cohort()
    write_task(columns=NAMED | {"patient": better.strip('"')})
    assert patients(slides) == PAIRS
    (problem,) = init(target="y", columns={"patient": "case_id"}).problems
    add_line(problem, "identity")
    assert len(patients(slides)) == 60


def test_a_sign_counts_across_tables():
    for side, block in (("train", 0), ("test", 1)):
        columns = {"slide": "s{i}", "case_id": "S20-{i}", ["MRN", "mrn"][block]: "00{p}"}
        write_sheet(
            f"{side}.csv", **{c: filled(t)[block::2] for c, t in columns.items()}, y=[0] * 30
        )
    write_task(table={"train": "train.csv", "test": "test.csv"})
    assert {record.partition.name for record in cohort().records} == {"TEST"}
    write_task(table={"train": "train.csv", "test": "test.csv"}, columns=NAMED)
    with pytest.raises(UserError, match=r"(?i)`patient: MRN`"):
        cohort()


def test_columns_that_are_no_ids_of_people_stop_nothing():
    others = {"block_id": "A{b}", "project_id": "X", "MRN": "removed", "sample_id": "{p}-{b}"}
    columns = {name: filled(text) for name, text in others.items()}
    columns["subject_id"] = [f"u{i // 2}" if i < 20 else ["NA", "-"][i % 2] for i in range(60)]
    columns |= {"batch_id": [i // 6 for i in range(60)], "tile number": [i // 4 for i in range(60)]}
    ids = [["P1-{}", "P2{}", "1.1{}"][i // 2 % 3].format(i // 6) for i in range(60)]
    write_sheet(slide=filled("s{i}"), case_id=ids, **columns, y=[0] * 60)
    write_task(columns=NAMED)
    assert {record.patient for record in cohort().records} == set(ids)


def respelt(first, second):
    ids = [pair[i % 2] for i, pair in enumerate(zip(filled(first), filled(second), strict=True))]
    write_sheet(slide=filled("s{i}"), case_id=ids, y=[i // 2 % 2 for i in range(60)])
    write_task(columns=NAMED)


@pytest.mark.parametrize(
    "spellings",
    [
        ("1{p}", "1{p}.0"),
        ("1{p}", "1{p}.00"),
        ("P{p}", "P\u200b{p}"),
        ("TCGA-AB-{p:04}", "tcga-ab-{p:04}"),
    ],
)
def test_an_id_that_is_surely_the_same_gives_the_clean_sheets_folds(spellings):
    def tested():
        found = design()
        return [[found.units[row].id for row in fold.test] for fold in found.targets[0].folds]

    respelt(spellings[0], spellings[0])
    clean = tested()
    for first in spellings:
        respelt(first, spellings[1])
        assert tested() == clean


@pytest.mark.parametrize(
    "spellings",
    [
        ("{p:03}", "{p}"),
        ("P-{p}", "P{p}"),
        ("p {p}", "P_0{p}"),
        ("1,1{p:02}", "11{p:02}"),
        ("1{p:02}-456", "1{p:02}456"),
        ("LU-AD-{p}", "LUAD-{p}"),
        ("S21-0{p:03}", "S210{p:03}"),
        ("1{p:02}.000", "1{p:02}"),
        ("1.{p:02}E+02", "1{p:02}"),
    ],
)
@pytest.mark.parametrize(("answer", "count"), [(0, 30), (1, 60)])
def test_an_id_that_may_be_the_same_is_asked_about(spellings, answer, count):
    respelt(*spellings)
    (problem,) = init(target="y").problems
    with pytest.raises(UserError, match="may be one patient"):
        cohort()
    add_line(problem, "identity", answer)
    assert len(patients(filled("s{i}"))) == count


def test_recode_merges_two_ids():
    slides = sheet(case_id="p{p}")
    write_task(columns=NAMED, recode={"case_id": {"p3": "p1"}})
    assert (0, 1, 4, 5) in patients(slides)


@pytest.mark.parametrize("columns", [{"slide": "slide"}, {"slide": "slide", "patient": "slide"}])
def test_with_no_sign_the_cohort_says_that_slides_are_patients(columns):
    sheet(sample_id="x{i}")
    write_task(columns=columns)
    assert (cohort().slides_are_patients, cohort().notes) == (True, [NO_SIGN])


@pytest.mark.parametrize("has_patients", [True, False])
def test_a_study_may_tell_whose_the_slides_are(has_patients):
    def linked():
        return Genomics(spec(), Path("study")).link(spec(), cohort())

    slides = sheet()
    Path("study").mkdir()
    header = "Hugo_Symbol\tTumor_Sample_Barcode\tVariant_Classification\n"
    rows = "".join(f"TP53\t{slide}\tMissense_Mutation\n" for slide in slides)
    Path("study/data_mutations.txt").write_text(header + rows)
    owners = filled("p{p}") if has_patients else slides
    rows = "".join(f"{slide}\t{owner}\n" for slide, owner in zip(slides, owners, strict=True))
    Path("study/data_clinical_sample.txt").write_text("SAMPLE_ID\tPATIENT_ID\n" + rows)
    write_task(genomics="study")
    assert linked().slides_are_patients == (NO_SIGN in linked().notes) == (not has_patients)
    if not has_patients:
        sheet(MRN="{p}")
        with pytest.raises(UserError, match=r"are one patient, .* but two in study"):
            linked()


def follow(message, key, which=0):
    """Pastes the line that a message quotes, in place of the old one if it says so."""
    task = Path("task.yaml")
    if key == "patient":
        line = re.findall(r"`(patient: .*?)`", str(message))[0]
        task.write_text(re.sub(r"(?m)^(  )patient: .*$", rf"\1{line}", task.read_text()))
        return
    if "replace the task's `identity`" in str(message):
        task.write_text(re.sub(r"(?m)^identity:.*\n(  .*\n)*", "", task.read_text()))
    add_line(message, key, which)


def stop():
    with pytest.raises(UserError) as caught:
        cohort()
    return str(caught.value)


@pytest.mark.parametrize(
    "name",
    re.split(
        r",\s+",
        """patient_uid, patient_key, subject_key, mrn_hash, hashed_mrn, MRN_deid, deid_patient,
        Patient (anonymised), Patient Ref, patientno, patient_index, site_patient_id, NHS number,
        slide_patient_id, Patientennummer, patient_label, patient_local_id, hospital number""",
    ),
)
@pytest.mark.parametrize("each_has", [2, 6])
def test_an_accession_does_not_beat_a_patient_column(name, each_has):
    owners = [i // each_has + 500 for i in range(120)]
    slides, cases = [f"s{i}" for i in range(120)], [f"S21-{i}" for i in range(120)]
    write_sheet(slide=slides, case_id=cases, **{name: owners}, y=[p % 2 for p in owners])
    write_task(columns=NAMED)
    follow(stop(), "patient")
    assert len(patients(slides)) == len(set(owners))


@pytest.mark.parametrize("first", ["", "C3L-0001", "17"])
def test_barcodes_count_whatever_the_first_row_has(first):
    slides = filled("s{i}")
    write_sheet(slide=slides, case_id=filled("S{i}"), old=[first, *filled(BARCODE)[1:]], y=[0] * 60)
    write_task(columns=NAMED)
    follow(stop(), "patient")
    assert patients(slides) > PAIRS - {(0, 1)}


def test_a_few_barcodes_among_remarks_are_not_the_patient_column():
    write_sheet(slide=filled("s{i}"), remark=[""] * 59 + ["like TCGA-AB-1234"], y=[0, 1] * 30)
    assert (init(target="y").problems, len(cohort().records)) == ([], 60)


CATEGORIES = ["hospital", "histology", "study", "pathology", "hospital_id", "study_id", "stain_id"]
CATEGORIES += ["diagnosis_id", "physician_id", "patient_stage", "patient_hospital_id"]


@pytest.mark.parametrize("patient", ["patient_id", "case_id"])
@pytest.mark.parametrize(("each_has", "values"), [(1, 9), (1, 12), (3, 12)])
def test_ordinary_columns_stop_no_task(patient, each_has, values):
    owners = [i // each_has for i in range(40 * each_has)]
    columns = {name: [f"H{p % values}" for p in owners] for name in CATEGORIES}
    columns |= {"patient_age": [40 + p % 27 for p in owners], patient: owners}
    columns |= {"patient_sex": ["FM"[p % 2] for p in owners]}
    columns |= {"patient_psa": [p % 30 / 4 for p in owners]}
    columns |= {"patient_town": ["x" * (1 + p % 25) for p in owners]}
    slides = [f"s{i}" for i in range(len(owners))]
    write_sheet(slide=slides, **columns, y=[p % 2 for p in owners])
    write_task(columns={"slide": "slide", "patient": patient})
    assert len(patients(slides)) == 40


@pytest.mark.parametrize(("names", "values"), [(CATEGORIES, 12), (["stain_id", "histology"], 20)])
def test_a_category_is_not_taken_for_the_patient(names, values):
    columns = {name: [f"H{i % values}" for i in range(120)] for name in names}
    write_sheet(slide=(slides := [f"s{i}" for i in range(120)]), **columns, y=[0, 1] * 60)
    write_task()
    assert (len(patients(slides)), cohort().notes) == (120, [NO_SIGN])
    assert (init(target="y").problems, spec().columns.patient) == ([], None)


@pytest.mark.parametrize("slide", ["scan{i}", "lung/scan{i}.svs"])
@pytest.mark.parametrize("columns", [NAMED, {"slide": "slide"}])
def test_a_copy_of_the_slides_id_is_no_sign(slide, columns):
    sheet(slide=slide, case_id="scan{i}")
    write_task(columns=columns)
    assert cohort().slides_are_patients and NO_SIGN in cohort().notes


def test_a_full_column_comes_before_a_half_empty_one():
    slides, numbers = filled("s{i}"), filled("7{p}")[:30] + [""] * 30
    write_sheet(slide=slides, MRN=numbers, case_id=[*filled("c{p}")[:-1], "c99"], y=[0] * 60)
    write_task()
    assert (len(cohort().records), len(patients(slides))) == (60, 31)
    write_sheet(slide=slides, MRN=numbers, case_id=filled("c{i}"), y=[0, 0, 1, 1] * 15)
    (problem,) = init(target="y").problems
    assert re.search(r"`patient: MRN`.*leaves out the slides with no ID there: 30", problem)


@pytest.mark.parametrize("text", ["ND", "n.d.", "removed", "no consent", "0", "-1", "9999"])
@pytest.mark.parametrize("template", ["P{p}", "1{p:02}"])
def test_a_placeholder_is_no_patient(text, template):
    slides, ids = filled("s{i}"), [text] * 4 + filled(template)[4:]
    write_sheet(slide=slides, patient=ids, y=[0, 0, 1, 1] * 15)
    write_task()
    assert patients(slides) == PAIRS - {(0, 1), (2, 3)}
    assert (init(target="y").problems, spec().unit) == ([], "patient")
    assert [filled.reason for filled in cohort().excluded] == ["no patient ID"] * 4


@pytest.mark.parametrize(
    "ids",
    [
        [*map(str, range(120))],
        ["ND", "AB", "JK", "LM", "RS", "TW"],
        ["abcdef", "1b2c3d", "a1b2c3", "12ab34", "ab12cd", "123abc", "a12345"],
    ],
)
def test_ids_that_are_like_the_rest_are_patients(ids):
    write_sheet(slide=[f"s{i}" for i in range(2 * len(ids))], case_id=ids * 2, y=[0] * 2 * len(ids))
    write_task(columns=NAMED)
    assert {record.patient for record in cohort().records} == set(ids)


@pytest.mark.parametrize("start", [{}, {"identity": {}}, {"identity": {"ignore": "old, no"}}])
def test_each_suggested_identity_keeps_what_the_task_had(start):
    ids = [f"{'0' * (i % 2)}{i // 2 + 1}" for i in range(60)]
    others = {name: [i % 20 + 1 for i in range(60)] for name in ("Case #", "MRN")}
    write_sheet(slide=filled("s{i}"), patient=ids, **others, y=[0] * 60)
    write_task(columns={"slide": "slide", "patient": "patient"}, **start)
    for _ in range(3):
        follow(stop(), "identity")
    assert patients(filled("s{i}")) == PAIRS
    assert ("old, no" in spec().identity.ignore) == bool(start.get("identity"))


def test_a_column_that_one_file_lacks_is_not_suggested():
    write_sheet(
        "a.csv", slide=filled("a{i}"), case_id=filled("A{i}"), MRN=filled("{p}"), y=[0] * 60
    )
    write_sheet("b.csv", slide=filled("b{i}"), case_id=filled("B{i}"), y=[0] * 60)
    write_task(table={"train": "a.csv", "test": "b.csv"}, columns=NAMED)
    assert "give them one ID" in stop() and "`patient:" not in stop()


def test_barcodes_are_found_in_any_case_and_folder():
    assert sample_key("D:\\tcga-05-4250-01z-00-dx1.svs") == "TCGA-05-4250-01"
    assert [patient_barcode(t) for t in ("TCGA-LUAD/1.svs", "tcga_ov_test/1.svs")] == [None, None]


def test_a_stored_task_of_version_2():
    shutil.copytree(Path(__file__).parents[1] / "stored" / "task_v2", ".", dirs_exist_ok=True)
    times = [100, 100, 250, 300, 420, 500, 610, 720, 830]
    assert labels() == {f"s{i + 1}": [time, i < 5] for i, time in enumerate(times)}
    assert len(design().units) == 8
