import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import slidebench
from made_up import feature_cohort, write_table
from slidebench import TrainingData, UserError
from slidebench_plugins.protocols import cox, linear

TARGETS = [
    {"column": "amount", "kind": "regression"},
    {"name": "os", "kind": "survival", "time": "months", "event": "died"},
]
TREES = {"trees": 20, "depth": 2, "learning_rates": [0.3], "row_share": 0.8, "column_share": 0.8}


def training_data(kind, units, width, signal=1.0):
    """And embeddings to test on."""
    random = np.random.default_rng(0)
    plain = random.normal(size=(units + 20, width)) + random.normal(size=(units + 20, 1))
    embeddings = (5 + plain * random.uniform(0.1, 9, width)).astype("float32")
    truth = signal * plain[:units, 0]
    labels = 100 + truth + random.normal(size=units)
    if kind == "survival":
        times = np.ceil(4 * random.exponential(np.exp(-truth)))
        labels = np.column_stack([times, random.random(units) < 0.7])
    fold = np.arange(units) % 3
    tuning = [(np.flatnonzero(fold != f), np.flatnonzero(fold == f)) for f in range(3)]
    return TrainingData(embeddings[:units], labels, 0, tuning, 0, kind=kind), embeddings[units:]


def lifelines_risks(embeddings, labels, penalty, test):
    """Its penalty is for the mean likelihood, and for columns of unit sample variance."""
    units, frame = len(labels), pd.DataFrame(embeddings.astype(float))
    model = CoxPHFitter(penalizer=penalty * (units - 1) / units**2)
    model.fit(frame.assign(time=labels[:, 0], event=labels[:, 1]), "time", "event")
    return (test - frame.mean().to_numpy()) @ model.params_.to_numpy()


@pytest.mark.parametrize("shape", [(60, 6), (30, 80)])
def test_ridge_agrees_with_a_grid_search(shape, monkeypatch):
    monkeypatch.setattr(linear, "PATH", linear.PATH[8:24:3])
    data, test = training_data("regression", *shape)
    grid = {"ridge__alpha": shape[1] * linear.PATH}
    search = GridSearchCV(
        make_pipeline(StandardScaler(), Ridge()),
        grid,
        scoring="neg_mean_squared_error",
        cv=data.tuning,
    ).fit(data.embeddings.astype(float), data.labels)
    assert linear.fit_ridge(data, None)(test)[:, 0] == pytest.approx(
        search.predict(test.astype(float))
    )


@pytest.mark.parametrize(("shape", "c"), [((80, 5), 10.0), ((30, 40), 0.2)])
def test_cox_agrees_with_lifelines_on_tied_times(shape, c):
    data, test = training_data("survival", *shape)
    expected = lifelines_risks(data.embeddings, data.labels, 1 / c, test)
    model = cox.fit_cox(data, c)
    assert model(test)[:, 0] == pytest.approx(expected, abs=1e-3)
    assert model(data.embeddings).mean() == pytest.approx(0, abs=1e-9)


def test_cox_shrinks_noise_and_keeps_a_signal():
    spreads = []
    for signal in (0, 1):
        data, test = training_data("survival", 300, 20, signal)
        spreads.append(cox.fit_cox(data, None)(test).std())
    assert spreads[0] < 0.15 and spreads[1] > 0.7


@pytest.mark.parametrize(
    ("kind", "fit"), [("regression", linear.fit_ridge), ("survival", cox.fit_cox)]
)
def test_validation_units_may_be_barred_from_the_fit(kind, fit):
    data, test = training_data(kind, 60, 6)
    rows = data.tuning[0][0]
    barred = replace(data, tuning=data.tuning[:1], refit=False)
    alone = TrainingData(data.embeddings[rows], data.labels[rows], 0, [], 0, kind=data.kind)
    tuned = fit(barred, None)(test)
    path = 6 * sys.modules[fit.__module__].PATH
    assert any(np.allclose(tuned, fit(alone, float(1 / p))(test), atol=1e-5) for p in path)
    assert fit(alone, None)(test) == pytest.approx(fit(alone, 1 / 6)(test))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("kind", "fit"), [("regression", linear.fit_ridge), ("survival", cox.fit_cox)]
)
def test_flat_embeddings_and_a_lone_event(kind, fit):
    data, test = training_data(kind, 12, 20)
    assert np.ptp(fit(replace(data, embeddings=np.ones((12, 20), "float32")), None)(test)) == 0
    if kind == "survival":
        data.labels[:, 1] = np.arange(12) == data.labels[:, 0].argmin()
    assert np.isfinite([fit(data, None)(test), fit(data, 1e9)(test)]).all()


def test_boosting_matches_the_library_and_picks_its_rate_on_validation_units():
    from xgboost import XGBRegressor

    from slidebench_plugins.protocols.boosting import fit_boosting as fit

    data, test = training_data("regression", 90, 4)
    data = replace(data, labels=data.labels * 1e-6, seed=3)
    mean, spread = data.labels.mean(), data.labels.std()
    same = {"subsample": 0.8, "colsample_bytree": 0.8, "random_state": 3}
    oracle = XGBRegressor(n_estimators=20, max_depth=2, learning_rate=0.3, **same)
    expected = oracle.fit(data.embeddings, (data.labels - mean) / spread).predict(test)
    found = fit(data, **TREES | {"learning_rates": [1e-4, 0.3]})(test)[:, 0]
    assert (found - mean) / spread == pytest.approx(expected, abs=1e-5)
    for classes in (2, 3):
        labels = data.embeddings[:, 0].argsort().argsort() * classes // 90
        classified = replace(data, labels=labels, classes=classes, kind="classes")
        found = fit(classified, **TREES)(data.embeddings)
        assert found.sum(1) == pytest.approx(1) and (found.argmax(1) == labels).mean() > 0.95


@pytest.mark.parametrize(
    ("protocol", "options"),
    [
        ("linear", {"c": 0, "balanced": None}),
        ("linear", {"c": True}),
        ("cox", {"c": "1"}),
        ("cox", {"c": float("inf")}),
        ("xgboost", {"depth": 0, "trees": None, "row_share": 2, "learning_rates": [0.1, "x"]}),
        ("xgboost", {"learning_rates": []}),
    ],
)
def test_every_bad_option_is_refused_when_planning(protocol, options):
    rows = feature_cohort(targets=TARGETS)
    for i, row in enumerate(rows):
        row["amount"], row["months"], row["died"] = i // 2, 1 + i // 2, 1
    write_table(rows)
    with pytest.raises(UserError) as refused:
        slidebench.dry_run("mean:f", "task.yaml", protocol=protocol, options=options)
    assert all(f"--set {name}: " in str(refused.value) for name in options)


def test_boosting_says_how_to_install_it_when_planning(monkeypatch):
    feature_cohort()
    monkeypatch.setitem(sys.modules, "xgboost", None)
    monkeypatch.delitem(sys.modules, "slidebench_plugins.protocols.boosting", raising=False)
    with pytest.raises(UserError, match=r"pip install \"\.\[xgboost\]\""):
        slidebench.dry_run("mean:f", "task.yaml", protocol="xgboost")


@pytest.mark.parametrize(
    ("encoder", "options"),
    [("mean:f", {}), ("abmil:f", {"learning_rate": 3e-3, "epochs": 4, "min_batches": 6})],
)
def test_one_task_mixes_regression_and_survival(encoder, options):
    rows = feature_cohort(100, 4, 6, targets=TARGETS, split={"kind": "fixed", "column": "split"})
    for i, row in enumerate(rows):
        row["amount"] = 5000 + 300 * row["label"] + i // 2
        row["months"], row["died"] = 30 - 20 * row["label"] + i // 2 % 3, int(i // 2 % 7 > 0)
    write_table(rows)
    values = slidebench.run(encoder, "task.yaml", options=options).scores.set_index("metric").value
    assert values["r2"] > 0.7 and values["c_index"] > 0.7


def test_a_local_protocol_checks_its_options_in_a_file_beside_it(tmp_path):
    feature_cohort()
    (tmp_path / "rules.py").write_text(
        "import slidebench\ndef check(n):\n    raise slidebench.UserError(f'not {n}')\n"
    )
    (tmp_path / "own.py").write_text(
        "from slidebench import ProtocolSpec\ndef fit(data, n): ...\n"
        "SPEC = ProtocolSpec(name='own', build=fit, check='rules:check', options={'n': 1})\n"
    )
    with pytest.raises(UserError, match="not 2"):
        slidebench.run("mean:f", "task.yaml", protocol="own", plugins=["own.py"], options={"n": 2})
