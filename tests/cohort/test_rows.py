"""Several tables, and the keys that say how each is read."""

from pathlib import Path

import pytest

from slidebench import UserError
from slidebench.cohort.records import Partition, keep_scorable, read_cohort
from slidebench.specs.yaml_file import read_yaml
from slidebench.tasks.loading import parse_task

BASE = {
    "table": "a.csv",
    "columns": "{slide: slide, patient: patient}",
    "slides": "slides",
    "targets": "[{column: y, kind: binary}]",
}
RECODE = "{y: {M: 1, FAIL: null}}"
FILES = {
    "a.csv": "slide,patient,y,stain\nP1-a.svs,p1,M,HE\nP2-a.svs,p2,WT,he\ncontrol,p3,FAIL,IHC\n",
    "b.csv": "File,patient,Status\nP2-b,p2,1\nP4-a,p4,0\n",
    "slides.csv": "slide\nP1-a.svs\nP2-a.svs\n",
    "owners.csv": "scan,patient\nP1-a,p1\nP2-a,p2\n",
    "patients.csv": "id,Y\np1,1\np1,1.0\np2,0\n,1\n",
}


def cohort(**keys):
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("t.yaml").write_text("".join(f"{key}: {text}\n" for key, text in (BASE | keys).items()))
    file = read_yaml(Path("t.yaml"))
    task = parse_task(file)
    found = read_cohort(task, Path, file.naming)
    return keep_scorable(task, found, needs_labels=True)


def labels(found):
    return {record.patient: record.cells["y"] for record in found.records}


def test_recode_in_any_letter_case_and_with_missing_values():
    found = cohort(recode="{Y: {wt: 0, FAIL: , '*': 1}}")
    assert labels(found) == {"p1": "1", "p2": "0"}
    assert [(exclusion.slide, exclusion.reason) for exclusion in found.excluded] == [
        ("control", "no label")
    ]


def test_a_pattern_need_not_fit_the_rows_that_where_drops():
    patterns = r"{patient: {match: 'P(\d)', write: 'case{1:03}'}}"
    assert labels(cohort(where="{stain: HE}", patterns=patterns)) == {
        "case001": "M",
        "case002": "WT",
    }
    with pytest.raises(UserError, match="line 4: 'control' does not fit"):
        cohort(patterns=patterns)


def test_a_patient_of_an_external_cohort_is_not_trained_on():
    tables = "{train: a.csv, Oslo: {file: b.csv, rename: {slide: File, Y: Status}}}"
    found = cohort(table=tables, recode=RECODE)
    assert {r.slide: (r.partition, r.cohort) for r in found.records if r.patient == "p2"} == {
        "P2-b": (Partition.TEST, "Oslo")
    }
    assert [exclusion.slide for exclusion in found.excluded] == ["P2-a.svs", "control"]


def test_one_join_gives_the_id_for_the_next():
    joins = "[{file: owners.csv, slide: scan, columns: patient}, "
    joins += "{file: patients.csv, patient: id, columns: Y}]"
    assert labels(cohort(table="slides.csv", join=joins)) == {"p1": "1", "p2": "0"}


def test_a_table_may_lack_a_column_or_be_absent():
    found = cohort(
        table="{train: a.csv, Oslo: {file: b.csv, rename: {slide: File, y: Status}, lacks: stain},"
        " Rome: {file: c.csv, optional: true}}",
        clinical="{markers: stain}",
        recode=RECODE,
    )
    assert [r.cells["stain"] for r in found.records if r.cohort] == ["", ""]
    assert found.notes == ["The cohort Rome is left out: c.csv is absent."]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"where": "{stain: H&E}"}, "line 5: no row has 'H&E' under 'stain'. Did you mean"),
        ({"where": "{stian: HE}"}, "line 5: a.csv has no column 'stian'. Did you mean 'stain'"),
        ({"rename": "{patinet: id}"}, "line 5: .*no 'patinet'. Did you mean 'patient'"),
        ({"join": "{file: b.csv, slide: File, columns: Status}"}, "Only 0 .*'P2-b'.*'P1-a'"),
        ({"join": "{file: owners.csv, patient: patient, columns: stage}"}, "no column 'stage'"),
        ({"table": "{train: {file: a.csv, lacks: slide}}"}, "needs its own 'slide'"),
        ({"table": "\n  train: a.csv\n  tset: b.csv"}, "line 3: .*Did you mean 'test'"),
        ({"table": "\n  file: a.csv\n  sheet: b"}, "line 2: .*`table: FILE`"),
        ({"table": "{Oslo: a.csv, Rome: b.csv}"}, "line 1: .*`train` or `development`"),
        ({"table": "{train: {file: a.csv, optional: true}}"}, "only an external cohort"),
    ],
)
def test_a_slip_is_named(keys, message):
    with pytest.raises(UserError, match=message):
        cohort(**keys)
