import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score

import slidebench
from slidebench import UserError
from slidebench.cohort.records import read_cohort
from slidebench.cohort.splits import make_design
from slidebench.tasks.patho_bench import read_patho_bench

FOLDER = Path("panda/grade")
GRADES = ["none", "low", "high", "extreme"]
CONFIG = f"""task_col: isup
sample_col: slide_id
label_dict: {dict(enumerate(GRADES))}
metrics: [weighted_kappa]
num_samples: 48
"""


def write_folder(config=CONFIG, features="panda", classes=4):
    FOLDER.mkdir(parents=True)
    rows = [["case_id", "slide_id", "isup", "fold_10", "fold_2"]]
    for i in range(48):
        partitions = ["test" if i // 8 == fold else "train" for fold in (1, 0)]
        rows.append([f"{i // 2:03}", f"s{i}", i // 2 % classes, *partitions])
    (FOLDER / "k=all.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    if config:
        (FOLDER / "config.yaml").write_text(config)
    embedding = np.random.default_rng(0).normal(size=(48, 3)) + [[row[2]] for row in rows[1:]]
    Path(features, "features").mkdir(parents=True)
    np.savez(f"{features}/features/f.npz", slide_id=[r[1] for r in rows[1:]], embedding=embedding)


def design_of(folder):
    spec, folder = read_patho_bench(folder, None)
    return make_design(spec, read_cohort(spec, folder.joinpath), None, (0,))


def test_a_folder_runs_on_its_own_folds_with_grades_in_order(cli):
    write_folder()
    first = cli(f"run --encoder mean:f --task {FOLDER} --json").json["scores"][0]
    assert (first["task"], first["metric"], first["n"]) == ("panda_grade", "weighted_kappa", 16)
    design = design_of(FOLDER)
    (target,) = design.targets
    assert list(target.outputs) == GRADES
    tested = [{design.units[row].id for row in fold.test} for fold in target.folds]
    assert tested == [{f"s{i}" for i in range(start, start + 8)} for start in (0, 8)]
    (file,) = Path("results").rglob("predictions.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    kappas = [
        cohen_kappa_score(
            *([r[c] for r in rows if r["fold"] == fold] for c in ("label", "predicted")),
            labels=GRADES,
            weights="quadratic",
        )
        for fold in {row["fold"] for row in rows}
    ]
    assert first["value"] == pytest.approx(np.mean(kappas), abs=1e-4)


@pytest.mark.parametrize(
    ("task", "features"),
    [("k=all.tsv", FOLDER), ("config.yaml", "panda"), ("", "data/panda")],
)
def test_either_file_names_the_task_and_features_are_found(task, features):
    write_folder(features=features)
    (found,) = slidebench.dry_run("mean:f", FOLDER / task, data="data").tasks
    assert (found.task, found.units) == ("panda_grade", 48)


def test_without_a_config_the_only_label_column_is_scored_by_patient():
    write_folder(config=None)
    design = design_of(FOLDER)
    assert (len(design.units), design.targets[0].outputs) == (24, ("0", "1", "2", "3"))


def test_a_class_called_unknown_is_not_lost_and_1_is_positive():
    write_folder("label_dict: {0: unknown, 1: absent}", classes=2)
    (target,) = design_of(FOLDER).targets
    assert (target.kind.name, target.outputs) == ("binary", ("0: unknown", "1: absent"))


def test_a_wrong_config_names_the_cause():
    write_folder("task_col: isupp")
    with pytest.raises(UserError, match=r"no column 'isupp'. Did you mean 'isup'"):
        design_of(FOLDER)


def test_survival_comes_from_days_and_events_not_the_bins(shared):
    shutil.copytree(shared / "labels/patho_bench/cptac_pda", "cptac_pda")
    lines = Path("cptac_pda/OS/k=all.tsv").read_text().splitlines()
    cases = {row["case_id"]: row for row in csv.DictReader(lines, delimiter="\t")}
    design = design_of(Path("cptac_pda/OS"))
    (target,) = design.targets
    rows = [cases[unit.id] for unit in design.units]
    assert target.labels.tolist() == [[float(r["OS_days"]), float(r["OS_event"])] for r in rows]
    for number, fold in enumerate(target.folds):
        assert fold.test.tolist() == [
            i for i, r in enumerate(rows) if r[f"fold_{number}"] == "test"
        ]
    assert (len(rows), len(target.folds)) == (96, 5)


def test_a_real_config(shared):
    spec, _ = read_patho_bench(shared / "labels/patho_bench/tcga_brca/OS", None)
    assert (spec.metric, spec.source, spec.targets[0].time) == ("c_index", ("TCGA",), "OS_days")
