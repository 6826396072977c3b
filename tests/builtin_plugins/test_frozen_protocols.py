"""The protocols knn, prototype, retrieval and mlp. The cohorts are simulated."""

import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from lifelines.utils import concordance_index
from scipy.spatial.distance import cdist
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier, NearestCentroid
from sklearn.preprocessing import normalize

from made_up import FIXED, external_cohort, feature_cohort, normal, outcome_cohort, run, write_table
from slidebench import TrainingData, UserError
from slidebench.plugin.code import load_code
from slidebench.plugin.registry import Registry
from slidebench.plugin.specs import ProtocolSpec
from slidebench.results.reading import read_record

NEIGHBOURS = [f"neighbour_{rank}" for rank in range(1, 6)]
OPTIONS = {"knn": {}, "prototype": {}, "retrieval": {}, "mlp": {"epochs": 4, "hidden": 8}}


@pytest.fixture(scope="module")
def fit():
    registry = Registry.installed()

    def fit(name, data, **options):
        spec = registry.get(ProtocolSpec, name)
        return load_code(spec.build)(data, **spec.options | options)

    return fit


def classes(count, seed=0, width=6):
    labels = np.arange(count) % 3
    embeddings = 5 + normal(seed, count, width) + 2 * np.eye(3, width)[labels]
    return TrainingData(embeddings.astype("float32"), labels, 3, [], 0, kind="classes")


def test_knn_and_prototypes_match_scikit_learn(fit):
    data, queries = classes(100), classes(50, 1).embeddings
    train, test = (normalize(x - data.embeddings.mean(0)) for x in (data.embeddings, queries))
    votes = KNeighborsClassifier(20).fit(train, data.labels).predict_proba(test)
    assert fit("knn", data)(queries) == pytest.approx(votes)
    centroids, found = NearestCentroid().fit(train, data.labels), fit("prototype", data)(queries)
    assert (found.argmax(1) == centroids.predict(test)).all()
    odds = np.exp(-cdist(test, centroids.centroids_, "sqeuclidean"))
    assert found == pytest.approx(normalize(odds, "l1"), abs=1e-5)


@pytest.mark.parametrize("centre", [False, True])
def test_retrieval_ranks_the_fitted_rows_by_distance(fit, centre):
    rows, queries = np.arange(20, 60), classes(9, 1).embeddings
    data = replace(classes(60), tuning=[(rows, np.arange(20))], refit=False)
    offset = data.embeddings[rows].mean(0)
    distances = cdist(
        queries - offset, data.embeddings[rows] - offset, "cosine" if centre else "eu"
    )
    found = fit("retrieval", data, centre=centre).neighbours(queries, 5)
    assert (found == rows[distances.argsort(1)[:, :5]]).all()


@pytest.mark.parametrize("name", OPTIONS)
def test_one_shot_of_each_class_is_enough(fit, name):
    data = classes(3)
    assert fit(name, data, **OPTIONS[name])(data.embeddings).argmax(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", OPTIONS)
def test_changing_test_labels_changes_no_prediction(name):
    rows = outcome_cohort(40, split=FIXED)
    before = run(protocol=name, options=OPTIONS[name])
    predicted = before.predictions
    write_table([r | {"label": 1 - r["label"]} if r["split"] == "test" else r for r in rows])
    Path("cache").rename("earlier cache")
    after = run(protocol=name, options=OPTIONS[name])
    assert (after.predictions.label != predicted.label).all()
    assert after.predictions.drop(columns="label").equals(predicted.drop(columns="label"))
    assert all(score.half_samples for score in after.records[0].scores)


def test_retrieval_never_returns_the_own_patient_and_is_scored_on_what_it_returns():
    columns = {"slide": "slide", "patient": "patient", "stratum": "site"}
    rows = feature_cohort(30, unit="slide", metric="map_at_5", columns=columns, split={"folds": 3})
    twins = normal(0, 30, 8).repeat(2, axis=0) + normal(1, 60, 8) / 20
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=twins)
    results, by_slide = run(protocol="retrieval"), {row["slide"]: row for row in rows}
    frame, precisions = results.predictions, []
    for query, *found in frame[["unit", *NEIGHBOURS]].map(by_slide.get).to_numpy():
        assert query["patient"] not in {row["patient"] for row in found}
        hits = [rank for rank, row in enumerate(found, 1) if row["label"] == query["label"]]
        precisions.append(sum(count / rank for count, rank in enumerate(hits, 1)) / 5)
    (folder,) = results.folders
    (score,) = [s for s in read_record(folder / "result.json", check=True).scores if s.ranked]
    assert score.metric == "map_at_5" and score.n == 60
    assert score.folds == pytest.approx(list(frame.assign(ap=precisions).groupby("fold").ap.mean()))


def test_ranks_that_a_small_draw_cannot_fill_are_misses():
    feature_cohort(20, signal=30, split={"kind": "few_shot", "k": [2], "draws": 2})
    results = run(protocol="retrieval")
    assert results.scores.set_index("metric").value["map_at_5"] == pytest.approx(2 / 5)
    assert results.predictions[NEIGHBOURS].notna().sum(axis=1).eq(4).all()


def test_an_external_cohort_is_retrieved_by_every_fold():
    rows = external_cohort(split={"kind": "kfold", "folds": 2})
    apart = normal(0, 80, 8) + 30 * np.eye(2, 8)[[row["label"] for row in rows]]
    np.savez("feats.npz", slide_id=[row["slide"] for row in rows], embedding=apart)
    scores = run(protocol="retrieval").scores.query("metric == 'map_at_5'")
    assert dict(zip(scores.cohort, scores.value, strict=True))["far"] == 1


def test_map_at_5_is_refused_before_anything_is_fitted():
    outcome_cohort(metric="map_at_5")
    with pytest.raises(UserError, match=r"linear retrieves none\. Use --protocol retrieval"):
        run()
    assert not list(Path("cache").rglob("*.h5"))


@pytest.mark.parametrize("rows", ["[[0, 0]]", "[[0, 999]]", "[0]"])
def test_a_plugin_must_retrieve_different_training_rows(rows):
    outcome_cohort(20)
    Path("mine.py").write_text(
        "from slidebench import ProtocolSpec\n"
        "class Fit:\n"
        "    def __init__(self, data): pass\n"
        "    def __call__(self, inputs): return [[0.5, 0.5]] * len(inputs)\n"
        f"    def neighbours(self, inputs, count): return {rows} * len(inputs)\n"
        "SPEC = ProtocolSpec(name='mine', build=Fit, retrieves=True)\n"
    )
    with pytest.raises(UserError, match="different rows of the training data"):
        run(plugins=["mine.py"], protocol="mine")


@pytest.mark.parametrize("kind", ["classes", "biomarkers", "regression", "survival"])
def test_mlp_learns_what_no_linear_model_can(fit, kind):
    embeddings = normal(0, 400, 2).astype("float32")
    product, pair = embeddings.prod(axis=1), (np.arange(250), np.arange(250, 300))
    calls = (product > 0).astype(np.int8)
    labels = {
        "classes": calls.astype(np.intp),
        "biomarkers": np.column_stack([1 - calls, np.where(np.arange(400) % 3, calls, -1)]),
        "regression": 1e6 + 100 * product.astype(float),
        "survival": np.column_stack([np.exp(-product), np.arange(400) % 4 > 0]),
    }[kind]
    count = 2 if kind in ("classes", "biomarkers") else 0
    data = TrainingData(embeddings[:300], labels[:300], count, [pair], 0, kind=kind)
    found = fit("mlp", data, hidden=32, epochs=12, learning_rate=0.02)(embeddings[300:])[:, -1]
    if kind == "regression":
        assert r2_score(labels[300:], found) > 0.8
    elif kind == "survival":
        assert concordance_index(labels[300:, 0], -found) > 0.85
    else:
        assert roc_auc_score(calls[300:], found) > 0.95


def test_mlp_chooses_its_epochs_on_validation_rows_and_need_not_fit_them(fit):
    data = replace(classes(60), tuning=[(np.arange(45), np.arange(45, 60))], refit=False)
    misled = replace(data, labels=np.concatenate([data.labels[:45], (data.labels[45:] + 1) % 3]))

    def predicted(data, epochs):
        return fit("mlp", data, epochs=epochs, hidden=8)(data.embeddings)

    # Learning only worsens these validation labels, so the first epoch is kept.
    assert (predicted(misled, 8) == predicted(data, 1)).all()
    assert (predicted(data, 8) != predicted(data, 1)).any()


@pytest.mark.heavy
@pytest.mark.parametrize("name", OPTIONS)
def test_memory_is_bounded_for_many_units(fit, name):
    data, queries = classes(100_000, width=64), classes(10_000, 1, 64)
    options = {"epochs": 1} if name == "mlp" else {}
    fit(name, classes(6), **options)  # Imports are not counted.
    tracemalloc.start()
    found = fit(name, data, **options)(queries.embeddings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * data.embeddings.nbytes and np.mean(found.argmax(1) == queries.labels) > 0.7
