import csv
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import slidebench
from made_up import (
    FIXED,
    external_cohort,
    feature_cohort,
    glass,
    outcome_cohort,
    panel_cohort,
    run,
    slide_cohort,
    write_svs,
    write_table,
    write_task,
)
from slidebench import UserError
from slidebench.evaluation import keeping
from slidebench.evaluation.fitter import Fitter

TARGETS = [
    {"column": "label", "kind": "binary"},
    {"column": "organ", "kind": "multiclass"},
    {"column": "value", "kind": "regression"},
    {"name": "life", "kind": "survival", "time": "months", "event": "dead"},
]
KFOLD = {"kind": "kfold", "folds": 2}
BRIEFLY = {"epochs": 1, "min_batches": 2}
OWN_HEAD = """
import torch, slidebench

class Own(torch.nn.Linear):
    def __init__(self, widths, outputs):
        super().__init__(widths[0], outputs)
    def forward(self, bags):
        return super().forward(bags[0].features.mean(0) / 50)

SPEC = slidebench.SlideEncoderSpec(name="own", build=Own, has_head=True)
"""
CONSTANT = """
import numpy as np, slidebench

def fit(data):
    return lambda inputs: np.full((len(inputs), 2), 0.5)

PLAIN = slidebench.ProtocolSpec(name="plain", build=fit)
FAULTY = slidebench.ProtocolSpec(name="faulty", build=fit, restore=fit)
"""


def read(file):
    with Path(file).open(encoding="utf-8", newline="") as text:
        return list(csv.DictReader(text))


def assert_same(found, expected, tolerance=1e-5):
    """Compares `predict`'s rows with those of a result's predictions.csv."""
    rows = {(row["unit"], row["target"]): row for row in found}
    assert expected
    for row in expected:
        own = rows[row["unit"], row["target"]]
        numbers = [name for name in row if name.startswith(("p_", "score")) and row[name]]
        wanted = pytest.approx([float(row[name]) for name in numbers], abs=tolerance)
        assert numbers and [float(own[name]) for name in numbers] == wanted
        assert own["trained_on"] == ""
        if row["predicted"] != row["score"]:
            assert own["predicted"] == row["predicted"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


@pytest.mark.parametrize(
    ("encoder", "protocol", "options"),
    [
        ("mean:f", "linear", {"c": 1.0}),
        slow("mean:f", "prototype", {}),
        slow("mean:f", "knn", {"neighbours": 3}),
        ("abmil:f", "finetune", BRIEFLY | {"learning_rate": 0.01, "width": 8, "gate_width": 4}),
        slow("own.py:f", "finetune", BRIEFLY),
        slow("mean:f", "cox", {}),
        slow("mean:f", "retrieval", {}),
        slow("mean:f", "mlp", {"epochs": 2}),
        slow("mean:f", "xgboost", {"trees": 5}),
        slow("elf-scratch:f", "linear", BRIEFLY),
        slow("elf-scratch:f", "finetune", BRIEFLY),
    ],
)
def test_an_external_cohort_gets_the_runs_own_predictions(encoder, protocol, options):
    if protocol == "xgboost":
        pytest.importorskip("xgboost")
    Path("own.py").write_text(OWN_HEAD)
    rows = external_cohort(targets=TARGETS, split=KFOLD)
    write_table(rows, "patients.csv")
    (folder,) = run(encoder, protocol=protocol, options=options, exact=True).folders
    expected = [row for row in read(folder / "predictions.csv") if row["cohort"] == "far"]
    shutil.rmtree("cache")
    for file in ("task.yaml", "dev.csv", "far.csv"):
        Path(file).unlink()
    slidebench.predict(folder, "new.csv", features="feats.npz", patients="patients.csv")
    assert_same(read("new.csv"), expected)
    assert {row["models"] for row in read("new.csv")} == {"2"}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("encoder", "tune"),
    [("mean:f", {"c": [1e-4, 1.0]}), ("abmil:f", {"width": [4, 8], "learning_rate": [1e-3, 0.1]})],
)
def test_each_seeds_chosen_models_are_kept(encoder, tune):
    write_table(external_cohort(split=KFOLD), "patients.csv")
    options = BRIEFLY if "width" in tune else {}
    (folder,) = run(encoder, options=options, tune=tune, seed=[0, 1], exact=True).folders
    assert len(list(folder.glob("fold-models/*.h5"))) == 4
    rows = slidebench.predict(folder, features="feats.npz", patients="patients.csv").rows
    found, seeds = {row["unit"]: row["score"] for row in rows}, {}
    for row in read(folder / "predictions.csv"):
        if row["cohort"] == "far":
            seeds.setdefault(row["unit"], []).append(float(row["score"]))
    means = [np.mean(scores) for scores in seeds.values()]
    assert seeds and [found[unit] for unit in seeds] == pytest.approx(means, abs=1e-5)


def test_a_kept_probe_is_scikit_learns_and_marks_what_it_was_trained_on(cli):
    rows = feature_cohort(20, split=FIXED, synthetic=True)
    (folder,) = run(options={"c": 1.0}).folders
    features = np.load("feats.npz")["embedding"]
    is_trained = np.array([row["split"] != "test" for row in rows[::2]])
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-8))
    model.fit(features.reshape(20, 2, -1).mean(1)[is_trained], (np.arange(20) % 2)[is_trained])
    new = np.vstack([features[[0, 8]], features[:2] + 1, np.full(8, np.nan)]).astype("float32")
    np.savez("new.npz", slide_id=["copy", "tested", "slide-000a", "=1+1", "nan"], embedding=new)
    outcome = cli(f"predict {folder} --features new.npz --out new.csv")
    assert "4 predicted, of which 2 were trained on; 1 could not" in outcome.out
    assert "SIMULATED" in outcome.out and "give --patients" in outcome.err
    found = {row["unit"]: row for row in read("new.csv")}
    scores = [float(found[name]["score"]) for name in ("copy", "tested", "slide-000a", "'=1+1")]
    assert scores == pytest.approx(model.predict_proba(new[:4])[:, 1], abs=1e-3)
    marks = {name: row["trained_on"] for name, row in found.items() if row["trained_on"]}
    assert marks == {"copy": "same slide", "slide-000a": "same slide ID"}
    assert found["nan"]["reason"] == "features are not finite" and not found["nan"]["score"]
    assert {row["synthetic"] for row in found.values()} == {"True"}

    pairs = [("copy", "x"), ("tested", "x"), ("=1+1", "patient-001"), ("absent", "y")]
    write_table([{"slide": slide, "patient": patient} for slide, patient in pairs], "who.csv")
    grouped = slidebench.predict(folder, features="new.npz", patients="who.csv").rows
    found = {row["unit"]: row for row in grouped}
    pooled = model.predict_proba(new[:2].mean(0)[None])[0, 1]
    assert found["x"]["slides"] == "copy;tested"
    assert found["x"]["score"] == pytest.approx(pooled, abs=1e-3)
    assert found["patient-001"]["trained_on"] == "same patient ID"
    assert "no slide" in found["absent"]["reason"] and "no patient" in found["nan"]["reason"]


@pytest.mark.heavy
def test_a_panel_keeps_only_its_largest_draws_and_gives_their_mean():
    panel_cohort()
    (folder,) = run().folders
    assert len(list(folder.glob("fold-models/*.h5"))) == 2
    rows = slidebench.predict(folder, features="feats.npz").rows
    found = {(row["unit"].replace("slide", "p"), row["target"]): row["score"] for row in rows}
    draws = {}
    for row in read(folder / "predictions.csv"):
        if row["k"] == "40":
            draws.setdefault((row["unit"], row["target"]), []).append(float(row["score"]))
    means = [np.mean(scores) for scores in draws.values()]
    assert draws and [found[key] for key in draws] == pytest.approx(means, abs=1e-5)
    assert {row["predicted"] for row in rows} == {0, 1}


@pytest.mark.heavy
def test_new_slides_are_read_as_the_runs_were_and_other_features_are_refused(tiny, cli):
    rows = slide_cohort(8)
    write_table(rows[:6], "dev.csv")
    write_table(rows[6:], "far.csv")
    write_task(
        slides="slides", table={"train": "dev.csv", "far": "far.csv"}, split=KFOLD, unit="slide"
    )
    (folder,) = run(f"mean:{tiny}@128px").folders
    expected = [row for row in read(folder / "predictions.csv") if row["cohort"] == "far"]
    write_svs("new/blank.svs", glass(256, 256))
    Path("new/broken.svs").write_text("no slide")
    for name, new in {"s06": "s06", "s07": "s07", "s00": "renamed"}.items():
        Path(f"slides/{name}.svs").rename(f"new/{new}.svs")
    for gone in ("slides", "cache"):
        shutil.rmtree(gone)
    assert cli(f"predict {folder} --slides new --out new.csv").code == 0
    assert_same(read("new.csv"), expected)
    found = {row["unit"]: row for row in read("new.csv")}
    assert found["renamed"]["trained_on"] == "same slide"
    assert "no tissue" in found["blank"]["reason"] and found["broken"]["reason"]

    file = slidebench.extract(["new/s06.svs", "new/s07.svs"], f"{tiny}@128px", "made")[0].file
    slidebench.predict(folder, "new.csv", features=file.parent)
    assert_same(read("new.csv"), expected)
    for array, name, value, message in [
        ("coords", "patch_size", 256, "tile size 256"),
        ("features", "encoder", "uni", "encoder uni"),
        ("features", "encoder", 0, "do not say"),
    ]:
        shutil.copytree(file.parent, "other", dirs_exist_ok=True)
        with h5py.File(f"other/{file.name}", "r+") as changed:
            changed[array].attrs[name] = value
        with pytest.raises(UserError, match=message):
            slidebench.predict(folder, features="other")
    weights = Path("tiny.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes([1, 2, 3, 4]))
    with pytest.raises(UserError, match=r"weights.* have changed"):
        slidebench.predict(folder, slides="new")


@pytest.mark.heavy
def test_a_moved_result_applies_its_tasks_masks(tiny, tmp_path):
    rows = slide_cohort(8)
    write_table(rows[:6], "dev.csv")
    write_table(rows[6:], "far.csv")
    Path("masks").mkdir()
    for row in rows:
        left_half = np.kron([[255, 0]], np.ones((32, 32))).astype("uint8")
        Image.fromarray(left_half).save(f"masks/{row['slide']}.png")
    tables = {"train": "dev.csv", "far": "far.csv"}
    write_task(slides="slides", masks="masks", table=tables, split=KFOLD, unit="slide")
    (folder,) = run(f"mean:{tiny}").folders
    expected = [row for row in read(folder / "predictions.csv") if row["cohort"] == "far"]
    moved = Path(shutil.copytree(folder, "moved"))
    request = json.loads((moved / "request.json").read_text())
    (moved / "request.json").write_text(json.dumps(request | {"folder": str(tmp_path / "gone")}))
    with pytest.raises(UserError, match="Give --masks"):
        slidebench.predict(moved, slides="slides")
    slidebench.predict(moved, "new.csv", slides="slides", masks="masks")
    assert_same(read("new.csv"), expected)


def test_models_over_the_limit_are_fitted_again_only_on_request(monkeypatch):
    columns = {"slide": "slide", "patient": "patient", "site": "site"}
    outcome_cohort(40, split=FIXED, columns=columns)
    fits, fit = [], Fitter._fit
    monkeypatch.setattr(Fitter, "_fit", lambda *a: fits.append(1) or fit(*a))
    monkeypatch.setattr(keeping, "MAX_BYTES", 10)
    (folder,) = run(options={"c": 1.0}).folders
    with pytest.raises(UserError, match="--keep-models all"):
        slidebench.predict(folder, features="feats.npz")
    fits.clear()
    for keep, total in [("auto", 0), ("all", 1), ("all", 1), ("none", 1)]:
        run(options={"c": 1.0}, keep_models=keep)
        assert len(fits) == total
    assert len(slidebench.predict(folder, features="feats.npz").rows) == 40
    sizes = []
    for entry in Path("cache/v1/predictions").rglob("*.h5"):
        with h5py.File(entry) as file:
            sizes.append(len(file))
    # Half-samples and site effects have only their probabilities.
    assert len(sizes) > 10 and sum(size > 1 for size in sizes) == 1


@pytest.mark.heavy
def test_workers_give_cached_predictions_their_models(monkeypatch):
    outcome_cohort(20, split={"folds": 2})
    run(keep_models="none")
    monkeypatch.delattr(Fitter, "_fit")
    (folder,) = run(keep_models="all", cluster="local:1").folders
    assert {row["models"] for row in slidebench.predict(folder, features="feats.npz").rows} == {2}


def test_a_changed_result_takes_its_models_aside_and_leaves_the_users_files():
    rows = outcome_cohort(20, split={"folds": 2})
    (folder,) = run().folders
    before = slidebench.predict(folder, features="feats.npz").rows
    (folder / "fold-models/notes.h5").write_text("mine")
    write_table([row | {"label": 1 - row["label"]} for row in rows])
    run(keep_models="none")
    assert [file.name for file in folder.glob("fold-models/*")] == ["notes.h5"]
    (earlier,) = folder.parent.glob(".earlier-*")
    assert slidebench.predict(earlier, features="feats.npz").rows == before


def test_mistakes_name_the_cause_and_overwrite_nothing(cli):
    outcome_cohort(20, split={"folds": 2})
    Path("constant.py").write_text(CONSTANT)
    (folder,) = run().folders
    with pytest.raises(UserError, match=r"needs `state\(\)`"):
        run(protocol="faulty", plugins=["constant.py"])
    (plain,) = run(protocol="plain", plugins=["constant.py"]).folders
    np.savez("narrow.npz", slide_id=["a"], embedding=np.ones((1, 3)))
    np.savez("twice.npz", slide_id=["a", "a"], embedding=np.eye(2, 8))
    write_table([{"slide": "s000", "patient": name} for name in "ab"], "who.csv")
    labels = Path("labels.csv").read_bytes()
    for line, message in {
        f"{folder} --features narrow.npz": "width 8, and those of 'a' have 3",
        f"{folder} --features twice.npz": "more than once",
        f"{folder} --features g=feats.npz": "has no 'g'",
        f"{folder} --slides .": "cannot make from slides",
        f"{folder} --features feats.npz --patients who.csv": "two patients",
        f"{plain} --features feats.npz": "has no `restore`",
    }.items():
        outcome = cli(f"predict {line} --out new.csv")
        assert outcome.code == 2 and message in outcome.err, outcome.err
    assert (
        "not from `predict`" in cli(f"predict {folder} --features feats.npz --out labels.csv").err
    )
    assert Path("labels.csv").read_bytes() == labels and not Path("new.csv").exists()
    index = json.loads((folder / "fold-models/index.json").read_text())
    (folder / "fold-models" / index["targets"][0]["models"][0]["file"]).unlink()
    with pytest.raises(UserError, match="missing or damaged"):
        slidebench.predict(folder, features="feats.npz")


def test_models_whose_result_is_gone_do_not_pass_for_the_next_ones():
    feature_cohort(20, split={"folds": 2})
    (folder,) = run(protocol="prototype").folders
    (folder / "result.json").unlink()
    feature_cohort(24, split={"folds": 2})
    assert run(protocol="prototype", keep_models="none").folders == [folder]
    with pytest.raises(slidebench.UserError, match="kept no models"):
        slidebench.predict(folder, features="feats.npz")
