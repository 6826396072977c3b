import csv
import unicodedata
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import slidebench
from made_up import feature_cohort, write_table, write_task
from slidebench import UserError
from slidebench.cohort.labels import find_classes, numbers
from slidebench.cohort.matching import match
from slidebench.cohort.table import read_table
from slidebench.specs.task import Target

CLEAN = [{"slide": "007", "label": "a"}, {"slide": "NA", "label": "b"}]


def cells(content, name="t.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.cells for row in read_table(Path(name), ["slide", "label"])]


@pytest.mark.parametrize(
    "text",
    [
        "slide,label\n007,a\nNA,b\n",
        "\ufeffslide;label\r\n007;a\r\nNA;b",
        "slide\tlabel\r007\ta\rNA\tb\r",
        "Lung cohort, 2020\n\n Slide , LABEL ,\n007 , a,\n,,\nNA,b,\n\n",
        'sep=;\n"slide";"label"\n"007";"a"\n"slide";"label"\n"NA";"b"\n',
        'slide,label,note\n007,a,"two\nlines"\nNA,b\n',
    ],
)
def test_tables_as_people_save_them(text):
    assert cells(text) == CLEAN


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text('ab7,;"\t|é=', min_size=1).map(lambda text: f"x{text}x"), min_size=1),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_any_separator(values, separator):
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows(
            [("slide", "label"), *((v, v) for v in values)]
        )
    rows = read_table(Path("t.csv"), ["slide", "label"])
    assert [row.cells["label"] for row in rows] == values


@pytest.mark.parametrize(
    ("encoding", "label"),
    [
        *((e, "Lobulär, größer ±5 µm €") for e in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *((e, label) for e in ("utf-8", "utf-16") for label in ("≥5", "肺癌", "ÉÈ")),
        ("cp1252", "é"),
    ],
)
def test_excels_encodings(encoding, label):
    content = f"slide\tlabel\r\n007\t{label}\r\n".encode(encoding)
    assert cells(content) == [{"slide": "007", "label": label}]


def test_a_workbooks_cells_read_as_they_are_shown():
    shown = {
        "007": (7, "000"),
        "1000000000000000000": (1e18, "General"),
        "0.125": (0.125, "0.0"),
        "7%": (0.07, "0%"),
        "50": (50, '0"%"'),
        "True": (True, "General"),
        "2020-03-01": (datetime(2020, 3, 1), "dd/mm/yy"),
    }
    book = openpyxl.Workbook()
    book.active.append(["value"])
    for line, (value, style) in enumerate(shown.values(), 2):
        book.active.cell(line, 1, value).number_format = style
    book.save("t.xlsx")
    assert [row.cells["value"] for row in read_table(Path("t.xlsx"), ["value"])] == list(shown)


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["0,5", "12", "-1,25", "NA", "#DIV/0!"], [0.5, 12, -1.25]),
        (["1.234", "0.5", "1E-03", "50 %"], [1.234, 0.5, 0.001, 50]),
        (["1\xa0749,5", "850"], [1749.5, 850]),
    ],
)
def test_numbers_as_people_write_them(texts, values):
    assert list(numbers("c", dict.fromkeys(texts, "here")).values()) == values


@pytest.mark.parametrize("texts", [["1,234", "850"], ["1.234", "850"], ["0,5", "0.5"], ["<1"]])
def test_an_unclear_number_is_not_guessed(texts):
    with pytest.raises(UserError, match=f"here: .*'{texts[0]}'"):
        numbers("c", dict.fromkeys(texts, "here"))


def test_a_workbook_is_searched_for_the_sheet():
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("Data")
    for row in (["Title"], [], ["slide", "label"], ["007", "a"], [12, 1]):
        sheet.append(row)
    book.save("t.xlsx")
    rows = read_table(Path("t.xlsx"), ["slide", "label"])
    assert [row.cells for row in rows] == [CLEAN[0], {"slide": "12", "label": "1"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("slide,lable\n1,a\n", "no column 'label'. Did you mean 'lable'"),
        ("slide,label\n1,a,b\n", "line 2: 3 cells"),
        ('slide,label\n1,"a\n2,b\n3,b\n', "quote"),
        ("slide,label,label\n1,a,b\n", "2 columns called 'label'"),
        ("slide,label\n", "no rows"),
        ("", "empty"),
        ("slide,label\n1,a\n".encode("utf-32"), "Save it as UTF-8"),
    ],
)
def test_a_faulty_table_names_the_cause(content, message):
    with pytest.raises(UserError, match=message):
        cells(content)


def classes(values, **keys):
    found = find_classes(Target(**{"column": "c", "kind": "binary"} | keys), values)
    return [found.index.get(value) for value in values]


def test_one_class_for_each_meaning():
    values = ["Yes", "yes", "YES", "1.0", "no", "0", "not provided", "[Not Available]", "", "-"]
    assert classes(values) == [1, 1, 1, 1, 0, 0, None, None, None, None]
    assert classes(["-", "+"]) == [0, 1]
    assert classes(["0", "1"], positive="0") == [1, 0]
    assert classes(["MSI/dMMR", "MSS", "mss"], positive="msi/dmmr") == [1, 0, 0]
    assert classes(["10", "2", "2.0", "None"], kind="multiclass") == [2, 1, 1, 0]
    assert classes(["high", "low"], kind="multiclass", map={"1": "low", "2": "high"}) == [1, 0]


@pytest.mark.parametrize(
    ("values", "keys", "message"),
    [
        (["LUAD", "LUSC"], {}, "positive: VALUE"),
        (["yes", "no", "yse"], {}, "3 values"),
        (["LUAD", "LUSC"], {"positive": "LUDA"}, "Did you mean 'LUAD'"),
    ],
)
def test_unclear_binary_labels_are_refused(values, keys, message):
    with pytest.raises(UserError, match=message):
        classes(values, **keys)


def test_ids_are_text_and_stay_distinct():
    expected = {
        "007": "007.svs",
        "7": "7.svs",
        "a.1": "a.1.svs",
        "a.2.svs": "deep/a.2.svs",
        "b.svs": "b.h5",
        "c": "c.ome.tif",
        "d": "D.SVS",
        "x/e": "x/e.svs",
        "1e3": "1e3.svs",
        "1000": "1000.svs",
        "NA": "NA.svs",
        "Müller": unicodedata.normalize("NFD", "Müller.svs"),
    }
    assert match([*expected, "absent"], [*expected.values(), "y/e.svs"], "here") == expected


def test_a_clash_lists_both_files():
    with pytest.raises(UserError, match=r"x/e\.svs, y/e\.svs"):
        match(["e"], ["x/e.svs", "y/e.svs"], "here")


def test_a_poor_join_shows_one_of_each_side():
    with pytest.raises(UserError, match=r"'case-1'.*'scan-1\.svs'"):
        match(["case-1", "case-2"], ["scan-1.svs", "scan-2.svs"], "here")


def test_what_a_run_leaves_out_is_told(cli):
    rows = feature_cohort(split={"kind": "fixed", "column": "split"})
    with np.load("feats.npz") as file:
        ids, embedding = file["slide_id"], file["embedding"]
    embedding[12] = embedding[10]
    np.savez("feats.npz", slide_id=ids, embedding=embedding)
    rows[0]["split"], rows[2]["slide"] = "test", "lost"
    write_table([row | {"label": ["MSS", "../MSI/dMMR"][row["label"]]} for row in rows])
    target = {"column": "label", "kind": "binary", "positive": "../MSI/dMMR"}
    split = {"kind": "fixed", "column": "split"}
    write_task(features={"f": "feats.npz"}, split=split, targets=[target])
    outcome = cli("run --encoder mean:f --task task.yaml --json")
    assert outcome.json["scores"][0]["n"] == 13
    assert "(no 'f' features): lost" in outcome.err
    assert "have no row: slide-001a" in outcome.err
    assert "nearer to test): slide-000b" in outcome.err
    assert "(same content as another slide): slide-005a, slide-006a" in outcome.err
    (record,) = Path("results").rglob("result.json")
    assert "nearer to test" in record.read_text()
    assert not list(Path().rglob("*MSI*"))


def test_two_positives_are_refused_for_five_folds():
    rows = feature_cohort(20)
    write_table([row | {"label": int(i < 4)} for i, row in enumerate(rows)])
    with pytest.raises(UserError, match=r"2 patient\(s\), too few for 5 folds"):
        slidebench.dry_run("mean:f", "task.yaml")
