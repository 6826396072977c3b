"""A metric from a plugin is scored, ranked and published. The cohorts are simulated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

import slidebench
from made_up import feature_cohort, write_task
from slidebench import Metric, UserError
from slidebench.evaluation.score import measure, refuse_single_patients
from slidebench.plugin.registry import Registry
from slidebench.results.reading import read_record
from slidebench.stats.intervals import interval_around
from slidebench.targets.kinds import BINARY, MULTICLASS, REGRESSION
from slidebench.targets.metrics import MSE

STORED = Path(__file__).parents[1] / "stored" / "v4"
PLUGIN = """
import numpy as np
import slidebench


def log_loss(labels, predictions):
    return -np.log(np.where(labels == 1, predictions, 1 - predictions)).mean()


METRIC = slidebench.Metric(
    name="log_loss",
    label="Log loss",
    function=log_loss,
    fits=["binary"],
    range=(0, None),
    lower_is_better=True,
)
"""


def metric_of(function, **fields):
    usual = {"range": (None, None), "lower_is_better": True, "fits": ["regression"]}
    return Metric(name="mine", label="Mine", function=function, **usual | fields)


def draws(count, resamples=5):
    return np.random.default_rng(0).poisson(size=(resamples, count)).astype(float)


def run_with_plugin():
    features = {"f": "feats.npz", "noise": "noise.npz"}
    rows = feature_cohort(metric="log_loss", features=features, split={"folds": 3}, synthetic=True)
    noise = np.random.default_rng(1).normal(size=(len(rows), 8))
    np.savez("noise.npz", slide_id=[row["slide"] for row in rows], embedding=noise)
    Path("loss.py").write_text(PLUGIN)
    return slidebench.run(["mean:noise", "mean:f"], "task.yaml", plugins=["loss.py"])


def test_a_metric_in_one_file_is_scored_ranked_and_published_without_that_file(cli):
    results = run_with_plugin()
    scores = results.scores.query("metric == 'log_loss'").set_index("encoder")
    for encoder, own in results.predictions.groupby("encoder"):
        by_fold = [sklearn_metrics.log_loss(f.label, f.score) for _, f in own.groupby("fold")]
        score = scores.loc[encoder]
        assert score.value == pytest.approx(np.mean(by_fold), rel=1e-5)
        assert 0 < score.ci_low < score.value < score.ci_high
    assert scores.value["mean:f"] < scores.value["mean:noise"]
    assert results.table().index("mean:f") < results.table().index("mean:noise")

    Path("loss.py").unlink()
    assert cli("leaderboard results --check").code == 0
    ranking = cli("leaderboard results --json").json["ranking"]
    assert [(line["metric"], line["encoder"], line["rank"]) for line in ranking] == [
        ("log_loss", "mean:f", 1),
        ("log_loss", "mean:noise", 2),
    ]
    assert cli("leaderboard results --out site").code == 0
    assert "Log loss" in Path("site/index.html").read_text()
    assert "Lower is better" in Path("site/leaderboard.md").read_text()
    assert "no metric 'log_loss'" in cli("run --encoder mean:f --task task.yaml").err


def test_a_plugin_changes_no_task_that_does_not_name_its_metric():
    feature_cohort(split={"folds": 3})
    Path("loss.py").write_text(PLUGIN)
    (folder,) = slidebench.run("mean:f", "task.yaml", plugins=["loss.py"]).folders
    record = json.loads((folder / "result.json").read_text())
    assert "plugin_metrics" not in record
    assert [score["metric"] for score in record["scores"]] == ["auroc", "balanced_accuracy"]
    targets = [{"column": "label", "kind": "regression"}]
    write_task(features={"f": "feats.npz"}, metric="log_loss", targets=targets)
    with pytest.raises(UserError, match=r"No target .* is scored by its `metric`"):
        slidebench.run("mean:f", "task.yaml", plugins=["loss.py"])


def test_a_metric_that_is_never_defined_stops_the_run():
    feature_cohort(metric="log_loss", split={"folds": 3})
    Path("loss.py").write_text(PLUGIN.replace("return -np.log", "return np.nan # "))
    with pytest.raises(UserError, match="log_loss is NaN or infinite for mean:f"):
        slidebench.run("mean:f", "task.yaml", plugins=["loss.py"])


def test_a_misspelt_metric_is_named_with_its_line():
    feature_cohort()
    text = Path("task.yaml").read_text().rstrip() + "\nmetric: auc"
    Path("task.yaml").write_text(text)
    with pytest.raises(UserError, match=f"line {len(text.splitlines())}: .*Did you mean 'auroc'"):
        slidebench.run("mean:f", "task.yaml")


def test_an_installed_package_adds_a_metric_through_its_hook():
    class Package:
        @slidebench.hookimpl
        def slidebench_metrics(self):
            return [metric_of(mean_error)]

    registry = Registry.installed()
    registry.add(Package, "package")
    assert registry.get(Metric, "mine") == metric_of(mean_error)
    assert registry.get(Metric, "mse") == MSE


def test_stored_results_of_version_4_open_whole_and_rank():
    for file in (STORED / "signal.json", STORED / "noise.json"):
        assert read_record(file, check=True).model_dump(mode="json") == json.loads(file.read_text())
    ranking = slidebench.leaderboard([STORED / "noise.json", STORED / "signal.json"]).ranking
    assert list(ranking.encoder) == ["mean:f", "mean:noise"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lower_is_better": False}, "different metrics called 'log_loss'"),
        ({"version": "other"}, "different metrics called 'log_loss'"),
        ({"name": "other"}, "does not define its metric 'log_loss'"),
    ],
)
def test_a_name_must_stand_for_one_metric(change, message):
    shutil.copy(STORED / "signal.json", "signal.json")
    record = json.loads((STORED / "noise.json").read_text())
    record["plugin_metrics"][0] |= change
    Path("noise.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=message):
        slidebench.leaderboard(["signal.json", "noise.json"])


def test_a_plain_function_gives_the_replicates_of_the_vectorised_one():
    labels, outputs = np.random.default_rng(0).normal(size=(2, 30))
    given = REGRESSION, labels, outputs[:, None], draws(30)
    plain = metric_of(sklearn_metrics.mean_squared_error)
    assert measure(plain, *given) == pytest.approx(measure(MSE, *given))


def test_a_resample_without_a_class_that_the_function_needs_has_no_score():
    outputs, weights = np.full((3, 3), 1 / 3), np.array([[1.0, 1, 1], [2, 1, 0], [0, 0, 0]])
    found = measure(metric_of(sklearn_metrics.log_loss), MULTICLASS, np.arange(3), outputs, weights)
    assert found == pytest.approx([np.log(3), np.nan, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (metric_of(sklearn_metrics.log_loss, range=(0, 1)), "gave 2.303, which is outside"),
        (metric_of(sklearn_metrics.f1_score), r"no number for a binary target \(ValueError"),
        (metric_of("numpy:subtract"), "no number"),
    ],
)
def test_a_faulty_metric_is_named(metric, message):
    with pytest.raises(UserError, match=message):
        measure(metric, BINARY, np.arange(2), np.array([[0.1, 0.9], [0.9, 0.1]]), np.ones((1, 2)))


def largest_error(labels, predictions):
    return abs(labels - predictions).max()


def median_error(labels, predictions):
    return np.median(abs(labels - predictions))


def mean_error(labels, predictions):
    return abs(labels - predictions).mean()


def test_a_metric_that_would_publish_one_patients_value_is_refused():
    labels, outputs = np.random.default_rng(0).normal(size=(2, 40))
    given = REGRESSION, labels, outputs[:, None], draws(40, 100)
    refuse_single_patients(metric_of(mean_error), *given)
    for function in (largest_error, median_error):
        with pytest.raises(UserError, match="value of a single patient"):
            refuse_single_patients(metric_of(function), *given)


def test_a_metric_without_bounds_has_students_interval():
    metric = metric_of(mean_error, range=(-np.inf, np.inf))
    assert interval_around(metric, 3, 1, 10, 50, None) == pytest.approx((0.772, 5.228), abs=1e-3)
