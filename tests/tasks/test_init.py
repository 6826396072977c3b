import csv
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import slidebench
from made_up import glass, slide_cohort, write_svs
from slidebench import UserError
from slidebench.specs.task import TaskSpec
from slidebench.specs.yaml_file import read_yaml
from slidebench.tasks.drafting import task_text

COUNT = 40


def cycle(*values):
    """The same for both slides of a patient."""
    return [values[i // 2 % len(values)] for i in range(COUNT)]


def cohort(**columns):
    ids = [f"s{i:02}" for i in range(COUNT)]
    np.savez("f.npz", slide_id=ids, embedding=np.random.default_rng(0).normal(size=(COUNT, 3)))
    columns = {"Scan": ids, "Patient No": cycle(*range(COUNT))} | columns
    columns = {name: values for name, values in columns.items() if values}
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def init(table="t.csv", out="task.yaml", **options):
    report = slidebench.init(table, features={"f": "f.npz"}, out=out, **options)
    return report, read_yaml(Path(out)).parse(TaskSpec)


def test_two_commands_from_slides_to_scores(cli, tiny):
    slide_cohort()
    Path("slides/s00.svs").rename("slides/stray.svs")
    outcome = cli("init labels.csv --slides slides --out tasks/lung.yaml")
    for fact in (
        "11 patients, 11 slides",
        "0 (5), 1 (6); 1 is positive",
        "0.50 um/px (11)",
        "(no file in slides): 1 (s00)",
        "Files with no row: 1 (stray.svs)",
    ):
        assert fact in outcome.out
    scores = cli(f"run --encoder mean:{tiny} --task tasks/lung.yaml --json").json["scores"]
    assert (scores[0]["task"], scores[0]["n"]) == ("lung", 11)


def test_a_missing_resolution_is_asked_for_and_not_guessed(cli):
    for name in "ab":
        write_svs(f"slides/{name}.svs", glass(64, 64), mpp=None, levels=(1,))
    Path("t.csv").write_text("file,label\na.svs,0\nb.svs,1\n")
    report = cli("init t.csv --slides slides --json").json
    assert report["resolutions"] == {"not stated": 2}
    assert ["`mpp:`" in report["problems"][0], "cannot be scored" in report["problems"][1]] == [
        1,
        1,
    ]
    assert "\n# mpp:\n" in Path("task.yaml").read_text()
    report = cli("init t.csv --slides slides --mpp 0.25 --out b.yaml --json").json
    assert report["resolutions"] == {"0.25 um/px": 2}


def test_nothing_is_overwritten(cli):
    cohort(label=cycle(0, 1))
    Path("task.yaml").write_text("mine")
    outcome = cli("init t.csv --features f=f.npz")
    assert (outcome.code, Path("task.yaml").read_text()) == (2, "mine")


def test_columns_are_found_by_name_and_content():
    cohort(
        **{
            "Tumour site": cycle("left", "right"),
            "Centre": cycle("A", "B"),
            "Patient age": cycle(7),
        },
        use=cycle("Training", "Training", "val", "test", "test"),
        label=cycle("no", "yes"),
    )
    _, task = init()
    found = task.columns.model_dump(exclude_none=True)
    assert found == {"slide": "Scan", "patient": "Patient No", "site": "Centre"}
    assert (task.split.column, [target.name for target in task.targets]) == ("use", ["label"])


@pytest.mark.parametrize(
    ("columns", "keys", "note"),
    [
        ({"y": cycle("Yes", "no", "yes ", "NO")}, {"kind": "binary", "positive": None}, ""),
        ({"y": cycle("LUAD", "LUSC")}, {"kind": "multiclass"}, "is positive"),
        ({"y": cycle(1, 2, 3)}, {"kind": "multiclass"}, "kind: regression"),
        ({"y": cycle(*(f"{i},5" for i in range(20)))}, {"kind": "regression"}, ""),
        ({"y": ["yse", *cycle("yes", "no")[1:]]}, {"kind": "binary", "map": {"yse": "NA"}}, "yse"),
        (
            {"OS.time": cycle(*range(1, 21)), "PFI": cycle(1, 0), "OS": cycle(1, 1, 0)},
            {"kind": "survival", "event": "OS"},
            "had the event",
        ),
        (
            {"survival_months": cycle(*range(1, 21)), "censorship": cycle(0, 0, 1)},
            {"kind": "survival", "censored": "censorship"},
            "was censored",
        ),
    ],
)
def test_a_targets_kind_is_found_and_doubts_are_told(columns, keys, note):
    cohort(**columns)
    report, task = init(target=next(iter(columns)).upper())
    assert task.targets[0].model_dump(include=set(keys)) == keys
    assert (task.unit, report.problems) == ("patient", [])
    assert note in report.notes[0] if note else not report.notes


def test_the_user_can_choose_the_positive_class():
    cohort(y=cycle("LUAD", "LUSC"))
    assert "LUAD is positive" in init(target="y", positive="luad")[0].targets["y"]


def test_labels_that_differ_within_a_patient_belong_to_the_slide():
    cohort(y=[0, 1] * 20)
    _, task = init(target="y")
    assert (task.unit, task.columns.patient) == ("slide", "Patient No")


def test_a_table_with_no_patients_gets_a_warning():
    cohort(**{"Patient No": None}, y=cycle(0, 1))
    assert "No patient column" in init(target="y")[0].notes[0]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"Scan": [f"x{i}" for i in range(40)]}, {}, "No column .* 'x0'.*'s00'"),
        ({"Other": [f"s{39 - i:02}" for i in range(40)]}, {}, "--column slide=NAME"),
        ({}, {"target": "lable"}, "Did you mean 'label'"),
        ({}, {"target": "Scan"}, "cannot be a target"),
        ({}, {"target": "label", "positive": "c"}, "no value 'c'"),
        ({}, {"columns": {"patinet": "label"}, "target": "label"}, "Did you mean 'patient'"),
        ({}, {"mpp": 0}, "greater than 0"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(columns, options, message):
    cohort(label=cycle("a", "b"), **columns)
    with pytest.raises(UserError, match=message):
        init(**options)
    assert not Path("task.yaml").exists()


def test_a_workbook_with_a_title_and_a_sheet_of_notes():
    cohort(label=cycle(0, 1))
    book = openpyxl.Workbook()
    book.active.append(["About", "this", "file", "and", "more"])
    sheet = book.create_sheet("Data #2")
    for row in [["Exported", "today"], [], *csv.reader(Path("t.csv").read_text().splitlines())]:
        sheet.append(row)
    book.save("t.xlsx")
    report, task = init("t.xlsx")
    assert (task.sheet, report.patients) == ("Data #2", 20)


def test_a_users_text_stays_text():
    column = 'a: "b" #c\nsynthetic: true'
    cohort(**{column: cycle("x\nmpp: 9", "*y"), f"{column}2": cycle("null_", "{")})
    _, task = init(target=column)
    assert (task.targets[0].column, task.synthetic, task.mpp) == (column, False, None)
    assert slidebench.dry_run("mean:f", "task.yaml").tasks[0].units == 20


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(min_size=1) | st.sampled_from(["null", "~", "-", "a\u2028b: c", "a\x85", "..."]))
def test_any_text_survives_in_values_and_comments(text):
    content = {"name": text, "targets": [{"map": {text[:50]: text}}]}
    written = task_text(content, [{"column": text}], [text])
    assert yaml.load(written, yaml.BaseLoader) == content
