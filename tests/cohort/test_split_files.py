"""CLAM's files as a split. They are written here with pandas, whose quirks they have."""

from pathlib import Path

import pandas as pd
import pytest

import slidebench
from made_up import write_table, write_task
from slidebench import UserError

SETS = ["train", "val", "test"]
SLIDES = [f"{number:03}" for number in range(1, 41)]


def side(slide, fold):
    """A patient has two slides in a row."""
    return ["test", "val", "train", "train", "train"][((int(slide) - 1) // 4 + fold) % 5]


def write_clam(fold, moved=(), form="plain"):
    sides = {slide: "test" if slide in moved else side(slide, fold) for slide in SLIDES}
    Path("clam").mkdir(exist_ok=True)
    if form == "bool":
        table = pd.DataFrame({name: [s == name for s in sides.values()] for name in SETS}, SLIDES)
        table.to_csv(f"clam/splits_{fold}_bool.csv")
    else:
        lists = {name: pd.Series([int(s) for s in sides if sides[s] == name]) for name in SETS}
        pd.DataFrame(lists).to_csv(f"clam/splits_{fold}.csv")


def splits(**split):
    write_task(slides="absent", unit="slide", split=split or {"files": "clam"})
    return slidebench.splits("task.yaml")


@pytest.fixture(autouse=True)
def _table():
    rows = [
        {"slide": slide, "patient": f"p{i // 2}", "label": i // 2 % 2}
        | {f"fold_{fold}": side(slide, fold) for fold in (0, 2, 11)}
        for i, slide in enumerate(SLIDES)
    ]
    write_table(rows)


def test_both_forms_give_the_split_of_the_same_columns():
    write_clam(0)
    write_clam(0, form="bool")
    write_clam(2)
    write_clam(11, form="bool")
    Path("clam/splits_0_descriptor.csv").write_text(",train,val,test\nnormal,12,4,4\n")
    assert splits().equals(splits(kind="given", columns=["fold_0", "fold_2", "fold_11"]))


def test_a_patient_in_two_sets_stays_in_test():
    write_clam(0, moved=["039"])
    found = dict(splits()[["unit", "split"]].values)
    assert (found["039"], found.get("040"), found["038"]) == ("test", None, "train")


def test_patients_may_be_listed_in_place_of_slides():
    patients = {
        name: {f"p{(int(s) - 1) // 2}" for s in SLIDES if side(s, 0) == name} for name in SETS
    }
    pd.DataFrame({name: pd.Series(sorted(patients[name])) for name in SETS}).to_csv("cases.csv")
    assert splits(files="cases.csv").equals(splits(kind="given", columns="fold_0"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (",train,val\n0,001,002\n", "no column 'test'"),
        (",train,val,test\n0,a,b,c\n", "3 of the 3 IDs"),
        (",train,val,test\n001,True,maybe,False\n", "line 2: 'maybe' must be True or False"),
        ("train,val,test\nTrue,False,False\n", "no column of IDs"),
        ("slide,fold\n001,0\n", "needs the columns train, val and test"),
    ],
)
def test_a_faulty_file_is_refused(text, cause):
    Path("odd.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        splits(files="odd.csv")


def test_one_fold_in_both_forms_does_not_count_twice():
    write_clam(0)
    write_clam(0, form="bool")
    with pytest.raises(UserError, match="the same split"):
        splits(files=["clam/splits_0.csv", "clam/splits_0_bool.csv"])
