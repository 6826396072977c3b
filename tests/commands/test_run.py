import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import bootstrap
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import slidebench
from made_up import (
    FIXED,
    feature_cohort,
    glass,
    run,
    slide_cohort,
    tissue,
    write_svs,
    write_table,
    write_task,
)


def test_scores_follow_from_the_predictions(cli):
    feature_cohort()
    scores = cli("run --encoder mean:f --task task.yaml --json").json["scores"]
    assert set(scores[0]) == {
        *("task", "encoder", "protocol", "target", "metric"),
        *("value", "ci_low", "ci_high", "n", "synthetic"),
    }
    predictions = pd.read_csv(next(Path("results").rglob("predictions.csv")))
    folds = [fold for _, fold in predictions.groupby("fold")]
    assert {score["metric"]: score["value"] for score in scores} == pytest.approx(
        {
            "auroc": np.mean([roc_auc_score(f.label, f.score) for f in folds]),
            "balanced_accuracy": np.mean(
                [balanced_accuracy_score(f.label, f.predicted) for f in folds]
            ),
        }
    )
    assert scores[0]["n"] == predictions.unit.nunique() == len(predictions) == 60
    assert scores[0]["value"] > 0.8


def test_changing_test_labels_changes_no_prediction(monkeypatch):
    rows = feature_cohort(split=FIXED)
    before = run().predictions
    monkeypatch.setenv("SLIDEBENCH_CACHE", "another-cache")
    write_table([r | {"label": 1 - r["label"]} if r["split"] == "test" else r for r in rows])
    after = run().predictions
    assert (before.label != after.label).all()
    assert before.score.tolist() == after.score.tolist()


def test_a_test_patients_features_change_no_other_prediction():
    feature_cohort(split=FIXED)
    before = run().predictions
    arrays = dict(np.load("feats.npz"))
    arrays["embedding"][arrays["slide_id"] == "slide-004a"] += 1000
    np.savez("feats.npz", **arrays)
    changed = ~np.isclose(before.score, run().predictions.score, rtol=0, atol=1e-12)
    assert before.unit[changed].tolist() == ["patient-004"]


@pytest.mark.parametrize("columns", [{"patient": "patient"}, {}], ids=["named", "found"])
def test_slides_that_give_away_their_patient_score_at_chance(columns):
    rows = feature_cohort(100, unit="slide", columns={"slide": "slide"} | columns)
    random = np.random.default_rng(1)
    embedding = random.normal(size=(100, 200)).repeat(2, 0) + random.normal(0, 0.01, (200, 200))
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=embedding)
    results = run(options={"c": 1})
    assert results.scores.n[0] == 200 and abs(results.scores.value[0] - 0.5) < 0.15
    assert (results.predictions.groupby("patient").fold.nunique() == 1).all()


def test_a_site_stays_in_one_fold():
    columns = {"slide": "slide", "patient": "patient", "site": "site"}
    rows = feature_cohort(columns=columns, split={"group": "site"})
    predictions = run().predictions
    sites = predictions.unit.map({row["patient"]: row["site"] for row in rows})
    assert (predictions.fold.groupby(sites).nunique() == 1).all()


def test_the_fixed_interval_resamples_patients():
    feature_cohort(300, signal=1, split=FIXED, unit="slide")
    results = run()
    labels, scores = (
        results.predictions[c].to_numpy(float).reshape(-1, 2) for c in ("label", "score")
    )
    expected = bootstrap(
        (np.arange(60),),
        lambda drawn: roc_auc_score(labels[drawn].ravel(), scores[drawn].ravel()),
        n_resamples=600,
        method="percentile",
        vectorized=False,
        rng=0,
    ).confidence_interval
    score = results.records[0].scores[0]
    assert (score.ci_low, score.ci_high) == pytest.approx(expected, abs=0.015)
    assert len(score.replicates) == 1000


def test_a_patient_in_two_partitions_stays_nearest_to_test():
    rows = feature_cohort(split=FIXED)
    rows[1]["split"] = "Testing"
    write_table(rows)
    results = run()
    assert results.excluded.slide.tolist() == ["slide-000a"]
    assert "patient-000" in results.predictions.unit.tolist()
    assert results.records[0].excluded == {"patient is also on a side nearer to test": 1}


def test_encoders_share_units_and_folds():
    feature_cohort(features={"f": "feats.npz", "fewer": "fewer.npz"})
    arrays = np.load("feats.npz")
    embedding = arrays["embedding"][4:].copy()
    embedding[:2] = np.nan
    np.savez("fewer.npz", slide_id=arrays["slide_id"][4:], embedding=embedding)
    first, second = run(["mean:f", "max:fewer"]).records
    assert first.targets == second.targets and first.counts["units"] == 57
    assert first.excluded == {"no 'fewer' features": 4, "features are not finite": 2}


def test_the_record_is_publishable(tiny, tmp_path):
    slide_cohort(table=str(tmp_path / "labels.csv"))
    write_svs("slides/s03.svs", glass(256, 256))
    weights = {"tiny": tmp_path / "tiny.safetensors"}
    results = slidebench.run(f"mean:{tmp_path / tiny}", tmp_path / "task.yaml", weights=weights)
    text = (results.folders[0] / "result.json").read_text()
    assert not any(private in text for private in ("s03", "p03", "p04", tmp_path.name))
    assert json.loads(text)["excluded"] == {"no tissue found": 1}
    assert json.loads(text)["encoder"].startswith("mean:tiny[weights=")


def test_names_stay_text():
    rows = feature_cohort(name="task.yaml")
    write_table([row | {"patient": f"={row['patient']}"} for row in rows])
    Path("task.yaml").write_text(Path("task.yaml").read_text() + "name: ../../up\n")
    results = run()
    assert results.folders[0].resolve().is_relative_to(Path("results").resolve())
    assert "\n'=patient-" in (results.folders[0] / "predictions.csv").read_text()


def test_a_rare_class_skips_its_target_only():
    targets = [{"column": column, "kind": "binary"} for column in ("label", "rare")]
    rows = feature_cohort(targets=targets)
    write_table([row | {"rare": int(i < 4)} for i, row in enumerate(rows)])
    (record,) = run().records
    assert {score.target for score in record.scores} == {"label"}
    assert "a class is in 2 patient(s), too few for 5 folds" in record.skipped_targets["rare"]
    assert "'1'" not in record.skipped_targets["rare"]


def test_one_file_under_two_ids_is_found(tiny):
    slide_cohort()
    shutil.copy("slides/s00.svs", "slides/s02.svs")
    excluded = run(f"mean:{tiny}").excluded
    assert excluded[["slide", "detail"]].values.tolist() == [["s00", "s02"], ["s02", "s00"]]


def test_a_second_run_needs_neither_torch_nor_the_slides(tiny):
    slide_cohort()
    Path("yaml-tiny.yaml").write_text(
        "build: torch.nn:Flatten\nversion: '1'\ninput_px: 4\n", encoding="utf-8"
    )
    first = run("mean:yaml-tiny.yaml").scores.value.tolist()
    shutil.rmtree("slides")
    script = (
        "import sys, slidebench\n"
        "scores = slidebench.run('mean:yaml-tiny.yaml', 'task.yaml').scores\n"
        "print([scores.value.tolist(), int('torch' in sys.modules)])"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == [first, 0]


def test_losing_many_slides_stops_the_run_before_any_work(tiny, cli):
    slide_cohort()
    for number in range(4):
        write_svs(f"slides/s0{number}.svs", tissue(256, 256, number), mpp=None)
    outcome = cli(f"run --encoder mean:{tiny} --task task.yaml")
    assert outcome.code == 2 and "4 x no resolution" in outcome.err and "mpp:" in outcome.err
    assert not list(Path("cache").rglob("*.h5"))
    write_task(slides="slides", split={"folds": 2}, mpp=0.5)
    assert run(f"mean:{tiny}").scores.n[0] == 12


def test_a_dry_run_counts_what_is_cached_and_missing(tiny, cli):
    slide_cohort()
    slidebench.extract(["slides/s00.svs", "slides/s01.svs"], tiny, "out")
    forecast = cli(f"run --encoder mean:{tiny} --task task.yaml --dry-run --json").json
    (work,) = forecast["tasks"][0]["extraction"]
    assert (work["cached_slides"], work["cached_tiles"]) == (2, 4)
    assert (work["missing_slides"], work["missing_tiles"], work["disk_bytes"]) == (10, 20, 640)
    assert work["seconds"] > 0
    assert not Path("results").exists() and len(list(Path("cache").rglob("*.h5"))) == 2


def test_options_and_tilings_show_in_names(tiny, cli):
    slide_cohort()
    line = f"run --encoder mean:{tiny}@128px --task task.yaml --set c=0.1 --json"
    score = cli(line).json["scores"][0]
    assert (score["encoder"], score["protocol"]) == ("mean:tiny@128px", "linear[c=0.1]")


def test_simulated_data_is_marked_everywhere(tiny, cli):
    outcome = cli(f"run --encoder mean:{tiny} --task simulated_subtyping")
    assert outcome.code == 0 and "SIMULATED" in outcome.out
    record = json.loads(next(Path("results").rglob("result.json")).read_text())
    assert record["synthetic"] and all(score["synthetic"] for score in record["scores"])
    assert pd.read_csv(next(Path("results").rglob("predictions.csv"))).synthetic.all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--encoder mean", "as in mean:f"),
        ("--encoder resnet50", "Put a slide encoder first"),
        ("--encoder maen:f", "Did you mean 'mean'"),
        ("--encoder mean:resnet5", "Did you mean 'resnet50'"),
        ("--encoder mean:f@10x", "tiling is fixed"),
        ("--encoder mean:resnet50@fast", "@10x"),
        ("--encoder mean:f --set balance=true", "Did you mean 'balanced'"),
        ("--encoder mean:f --set balanced=3", "a value like true"),
        ("--encoder mean:f --weights uni=labels.csv", "no model of this run"),
        ("--encoder mean:f --protocol lin", "Did you mean 'linear'"),
        ("--encoder mean:f --device tpu", "not available"),
        ("--encoder mean:f --out labels.csv", "Cannot write"),
        ("--encoder mean:f --task other.yaml", "other.yaml does not exist"),
    ],
)
def test_a_mistake_exits_2_with_the_fix(line, message, cli):
    feature_cohort()
    outcome = cli(f"run --task task.yaml {line}")
    assert (outcome.code, outcome.out) == (2, "") and message in outcome.err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": 1}, "unit: slide"),
        ({"slide": "slide-000b", "label": 1}, "line 2 and labels.csv, line 3"),
        ({"patient": "Patient-000"}, "may be one patient"),
        ({"split": "tset"}, "line 2: the split 'tset'"),
    ],
)
def test_a_table_that_contradicts_itself_is_refused(change, message):
    rows = feature_cohort(split=FIXED)
    write_table([rows[0] | change, *rows[1:]])
    with pytest.raises(slidebench.UserError, match=message):
        run()


@pytest.mark.parametrize(
    ("cohort", "features", "group", "units", "expected"),
    [
        ("rcc", "pt_files", "patient", 140, 0.95),
        ("nsclc", "slide_embeddings.npz", "patient", 854, 0.93),
        ("nsclc", "slide_embeddings.npz", "site", 854, 0.80),
    ],
)
def test_real_features_score_as_a_scikit_learn_reference_did(
    cohort, features, group, units, expected, shared
):
    folder = shared / f"features/hipt_tcga_{cohort}"
    write_task(
        table=str(folder / "labels.csv"),
        columns={"slide": "slide_id", "patient": "case_id", "site": "site"},
        features={"hipt": str(folder / features)},
        targets=[{"column": "oncotree_code", "kind": "multiclass"}],
        split={"group": group},
    )
    scores = run("mean:hipt").scores
    assert scores.n[0] == units and scores.value[0] == pytest.approx(expected, abs=0.025)


def test_tcga_barcodes_keep_their_patient_whole():
    rows = feature_cohort(columns={"slide": "slide"})
    ids = [f"TCGA-AA-{i // 2:04}-01Z-00-DX{i % 2 + 1}" for i in range(len(rows))]
    np.savez("feats.npz", slide_id=ids, embedding=np.load("feats.npz")["embedding"])
    write_table([{"slide": i, "label": row["label"]} for i, row in zip(ids, rows, strict=True)])
    predictions = run().predictions
    assert (predictions.fold.groupby(predictions.unit.str[:12]).nunique() == 1).all()


def test_a_placeholder_is_no_patient():
    rows = feature_cohort()
    write_table([rows[0] | {"patient": "[Not Available]"}, *rows[1:]])
    assert run().records[0].excluded == {"no patient ID": 1}


def test_embed_gets_the_cohort_that_run_scores():
    ids = [row["slide"] for row in feature_cohort()]
    embedding = np.load("feats.npz")["embedding"]
    embedding[[2, 3]] = embedding[[0, 1]]
    np.savez("feats.npz", slide_id=ids, embedding=embedding)
    embedded = slidebench.embed("mean:f", "task.yaml").ids
    assert embedded == sorted(set(run().predictions.unit)) and len(embedded) == 58


def test_equal_ages_are_not_copies():
    rows = feature_cohort()
    np.savez(
        "feats.npz", slide_id=[r["slide"] for r in rows], embedding=np.arange(120)[:, None] % 7
    )
    assert run().scores.n[0] == 60


def test_a_result_on_another_split_is_kept():
    feature_cohort()
    run()
    run()
    feature_cohort(split=FIXED)
    run()
    assert len(list(Path("results").rglob("result.json"))) == 2


def test_the_cache_stands_in_for_the_same_folder_only(tiny):
    slide_cohort()
    run(f"mean:{tiny}")
    write_task(slides="normalised", split={"folds": 2})
    with pytest.raises(slidebench.UserError, match="normalised does not exist"):
        run(f"mean:{tiny}")


def test_files_of_rows_that_where_drops_are_not_reported(cli):
    rows = feature_cohort(where={"split": "train"})
    write_table(rows[2:])
    outcome = cli("run --encoder mean:f --task task.yaml --dry-run")
    assert "2 in feats.npz have no row: slide-000a, slide-000b." in outcome.err


def test_one_bad_slide_is_left_out_for_every_encoder_and_the_summary_says_so(tiny, cli):
    rows = slide_cohort(features={"f": "feats.npz"})
    embedding = np.random.default_rng(0).normal(size=(12, 8))
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=embedding)
    write_svs("slides/s03.svs", tissue(256, 512) // 8)
    outcome = cli(f"run --encoder mean:f --encoder mean:{tiny} --task task.yaml")
    assert outcome.code == 0 and "Left out 1 (not a brightfield scan): s03" in outcome.err
    records = [json.loads(file.read_text()) for file in Path("results").rglob("result.json")]
    assert [record["excluded"] for record in records] == [{"not a brightfield scan": 1}] * 2
    assert {score["n"] for record in records for score in record["scores"]} == {11}
