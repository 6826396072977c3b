import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import slidebench
from made_up import FIXED, SPLIT, feature_cohort, outcome_cohort, panel_cohort, run, write_table
from slidebench.cache.store import Cache
from slidebench.evaluation.encoders import Resolver
from slidebench.evaluation.fitter import Fitter
from slidebench.plugin.registry import Registry
from slidebench.plugin.specs import ProtocolSpec
from slidebench.tasks.loading import load_task

SMALL = {"width": 4, "gate_width": 4, "epochs": 2, "min_batches": 2}
TWO_FOLDS = {"folds": 2}

# It scores one feature. `feature` 0 shows the label, 8 is 0 again, and 9 diverges.
PICK = """
import numpy as np
from slidebench import FitReport, ProtocolSpec

def fit(data, feature):
    def predict(inputs):
        positive = 1 / (1 + np.exp(-inputs[:, feature % 8])) * (np.nan if feature == 9 else 1)
        return np.column_stack([1 - positive, positive])

    predict.report = FitReport(validation_score=-(feature % 8), validation_units=50)
    return predict

PICK = ProtocolSpec(name="pick", build=fit, options={"feature": 1})
TOLD = ProtocolSpec(name="told", build=fit, options={"feature": 1}, reports_validation=True)
"""


@pytest.fixture
def fits(monkeypatch):
    """The options and the fold of every fit that the cache did not have."""
    seen, fit_fold = [], Fitter._fit_fold

    def noting(fitter, target, fold, *arguments):
        seen.append((fitter.encoder.protocol.options, fold))
        return fit_fold(fitter, target, fold, *arguments)

    monkeypatch.setattr(Fitter, "_fit_fold", noting)
    return seen


def picking(protocol, *features):
    Path("pick.py").write_text(PICK)
    return {"protocol": protocol, "plugins": ["pick.py"], "tune": {"feature": features}}


def test_inner_folds_choose_as_scikit_learn_does():
    targets = [{"column": "value", "kind": "regression"}]
    rows, grid = outcome_cohort(split=FIXED, targets=targets, metric="mse"), [1e-4, 1, 0.01]
    x, y = np.load("feats.npz")["embedding"], np.array([row["value"] for row in rows])
    train, val = (np.array([row["split"] == part for row in rows]) for part in ("train", "val"))
    x = (x - x[train].mean(0)) / x[train].std(0)
    models = [Ridge(alpha=1 / c).fit(x[train], y[train]) for c in grid]
    expected = [-np.mean((model.predict(x[val]) - y[val]) ** 2) for model in models]
    tuned = run(tune={"c": np.array(grid)})
    (choice,) = tuned.records[0].tuning.choices
    assert choice.validation_scores == pytest.approx(expected, rel=2e-3)
    assert (choice.chosen, choice.validation_metric) == (np.argmax(expected), "negative mse")
    assert list(tuned.predictions.score) == list(run(options={"c": 1}).predictions.score)


@pytest.mark.parametrize(("protocol", "each", "more"), [("told", 1, 0), ("pick", 5, 1)])
def test_a_diverging_point_loses_a_tie_goes_to_the_first_and_fits_are_reused(
    protocol, each, more, fits, cli
):
    feature_cohort(signal=4, split=TWO_FOLDS)
    asked = picking(protocol, 9, 2, 8, 0)
    (counted,) = slidebench.dry_run("mean:f", "task.yaml", **asked).tasks[0].training
    (record,) = run(**asked).records
    assert len(fits) == counted.fits == 2 * (4 * each + more)
    assert record.protocol == f"{protocol}[feature=9|2|8|0]"
    assert [choice.chosen for choice in record.tuning.choices] == [2, 2]
    assert all(choice.validation_scores[0] is None for choice in record.tuning.choices)
    fits.clear()
    again = cli("", *record.command, "--json")
    assert again.json["scores"][0]["value"] == record.scores[0].value and not fits
    assert "used in its 2 fold(s): feature=8 (2)." in again.err
    run(**picking(protocol, 9, 2, 8, 0, 3))
    assert [options["feature"] for options, _ in fits] == [3] * 2 * each


@pytest.mark.heavy
def test_a_grid_that_only_diverges_stops_the_run():
    feature_cohort(20, split=TWO_FOLDS)
    with pytest.raises(slidebench.UserError, match="not finite"):
        run("abmil:f", options=SMALL, tune={"learning_rate": [1e30, 1e31]})


def test_a_rate_at_which_mlp_diverges_loses():
    feature_cohort(20, split=TWO_FOLDS)
    tune = {"learning_rate": [1e30, 1e-3]}
    (record,) = run(protocol="mlp", options={"epochs": 3, "hidden": 4}, tune=tune).records
    assert [choice.chosen for choice in record.tuning.choices] == [1, 1]


def test_paths_in_a_list_stay_out_of_a_name():
    spec = ProtocolSpec(name="mine", build="json:loads", options={"files": []})
    resolver = Resolver(Cache(), [spec], options={"files": ["/home/me/a.pt"]})
    (encoder,) = resolver.encoders(["mean:uni"], protocol="mine")
    assert encoder.protocol_name == 'mine[files=["a.pt"]]'


def test_half_samples_take_their_folds_choice_and_site_effects_the_first_point(fits):
    feature_cohort(split=FIXED, columns={"slide": "slide", "patient": "patient", "site": "site"})
    asked = picking("told", 1, 0)
    (counted,) = slidebench.dry_run("mean:f", "task.yaml", **asked).tasks[0].training
    (record,) = run(**asked).records
    assert [options["feature"] for options, _ in fits] == [1, 0] + [0] * 8 + [1] * 10
    assert (counted.fits, counted.half_samples, counted.site_fits) == (2, 8, 10)
    assert "Site effects are not tuned: they use feature=1." in record.notes


def test_a_split_without_validation_patients_is_not_tuned_and_says_so(fits):
    feature_cohort(split={"kind": "few_shot", "k": [1], "draws": 2})
    (record,) = run(**picking("pick", 1, 0)).records
    assert {options["feature"] for options, _ in fits} == {1}
    assert {(c.chosen, c.validation_metric) for c in record.tuning.choices} == {(0, None)}
    assert any("nothing was tuned" in note for note in record.notes)


def test_the_scores_of_a_few_patients_stay_out_of_the_result():
    feature_cohort(20, split=FIXED)
    (choice,) = run(**picking("pick", 1, 0)).records[0].tuning.choices
    assert (choice.validation_metric, choice.validation_scores) == ("auroc", [])


@pytest.mark.heavy
def test_a_trained_encoder_is_the_fit_of_its_chosen_point(fits):
    feature_cohort(split=TWO_FOLDS)
    options, grid = SMALL | {"learning_rate": 0.05}, [0, 0.9]
    tuned, frozen = run(["abmil:f", "mean:f"], options=options, tune={"dropout": grid}).records
    assert (tuned.encoder, frozen.encoder, frozen.tuning) == (
        "abmil[gate_width=4,width=4,dropout=0.0|0.9]:f",
        "mean:f",
        None,
    )
    fits.clear()
    alone = [run("abmil:f", options=options | {"dropout": p}).records[0] for p in (0.0, 0.9)]
    assert not fits
    for fold, choice in enumerate(tuned.tuning.choices):
        scores = [record.fits[fold].validation_score for record in alone]
        assert (choice.validation_scores, choice.chosen) == (scores, np.argmax(scores))
        assert tuned.fits[fold] == alone[choice.chosen].fits[fold]


def test_the_default_grid_lies_around_each_encoders_own_rate_until_one_is_given():
    feature_cohort(20)

    def rates(encoder, **asked):
        resolver = Resolver(Cache(), **asked)
        task = load_task("task.yaml", resolver.registry, None, Cache())
        (found,) = resolver.encoders([encoder], task)
        return found.protocol_name, [c.protocol.options["learning_rate"] for c in found.candidates]

    assert rates("abmil:f") == ("finetune", [1e-4, 3e-4, 3e-5])
    assert rates("clam-sb:f") == ("finetune", [2e-4, 6e-4, 6e-5])
    assert rates("marble:f", options={"pretrain.learning_rate": 0.1})[1] == [1e-4, 3e-4, 3e-5]
    assert rates("abmil:f", tune={"dropout": [0, 0.5]})[1] == [1e-4, 3e-4, 3e-5] * 2
    assert rates("abmil:f", tune={"learning_rate": [0.1, 0.2]})[1] == [0.1, 0.2]
    fixed = "finetune[learning_rate=0.0001]", [1e-4]
    assert rates("abmil:f", options={"learning_rate": 1e-4}) == fixed
    assert rates("abmil[learning_rate=1e-4]:f", tune={"learning_rate": [0.1, 0.2]}) == fixed


def test_a_fit_cached_without_its_score_is_made_once_more(fits):
    feature_cohort(split=TWO_FOLDS)
    asked = picking("told", 1, 0)
    run(**asked | {"tune": None, "options": {"feature": 0}})
    (folder,) = (Cache().folder / "predictions").iterdir()
    namespace = Cache().namespace("predictions", folder.name, "told")
    for key in namespace.entries():
        namespace.put(key, namespace.arrays(key), {})
    for expected in (4, 0):
        fits.clear()
        assert [choice.chosen for choice in run(**asked).records[0].tuning.choices] == [1, 1]
        assert len(fits) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mean:f --tune cc=1,2", "Did you mean 'c'"),
        ("mean:f --tune c=1,-1", "--tune c: Input should be greater than 0"),
        ("mean:f --tune balanced=true,maybe", "expected a value like true"),
        ("mean:f --tune c=1", "at least two"),
        ("mean:f --tune c=1,,2", "needs a list"),
        ("mean:f --tune c=1,1.0", "twice"),
        ("mean:f --tune c=1,2 --set linear.c=3", "are one option"),
        ("mean:f --tune c=" + ",".join(map(str, range(1, 102))), "101 candidates"),
        ("mean:tiny.py --tune width=8,16", "would change the features"),
        ("marble:f --tune pretrain.epochs=1,2", "pretraining's options"),
        ("gigapath:f --tune readout=a,b", "not trained"),
        ("abmil:f --tune learning_rate=0.1,0", "--tune learning_rate"),
    ],
)
def test_a_bad_grid_is_refused_at_once(words, message, cli, tiny):
    feature_cohort(20)
    outcome = cli(f"run --task task.yaml --dry-run --encoder {words}")
    assert outcome.code == 2 and message in " ".join(outcome.err.split())


def twice(change_labels, encoder="mean:f", **asked):
    """Returns what two runs with empty caches give, between which the test labels change."""
    found = []
    for change in (change_labels, None):
        results = run(encoder, **asked)
        outputs = results.predictions.drop(columns=["label", "time", "event"], errors="ignore")
        found.append((outputs, results.records[0]))
        shutil.rmtree(Cache().root)
        if change:
            change()
    (outputs, record), (later_outputs, later) = found
    assert outputs.equals(later_outputs) and record.tuning == later.tuning
    assert record.fits == later.fits
    assert [s.value for s in record.scores] != [s.value for s in later.scores]
    return record


# Every protocol that has options needs an entry: what to set, and what to tune.
SETTINGS = {
    "linear": ({}, {"balanced": [True, False]}),
    "linear-shared": ({}, {"balanced": [True, False]}),
    "cox": ({}, {"c": [0.01, None]}),
    "xgboost": ({"trees": 3}, {"depth": [1, 2]}),
    "knn": ({}, {"neighbours": [3, 9]}),
    "retrieval": ({}, {"centre": [False, True]}),
    "mlp": ({"epochs": 2}, {"hidden": [2, 4]}),
    "elf-authors": ({"script": "ebrains_30"}, {}),
    "finetune": (SMALL, {"learning_rate": [0.1, 0.001]}),
}
TARGETS = {
    "classes": {"column": "label", "kind": "binary"},
    "regression": {"column": "value", "kind": "regression"},
    "survival": {"name": "life", "time": "months", "event": "dead", "kind": "survival"},
}


def protocols_and_kinds():
    for spec in Registry.installed().all(ProtocolSpec):
        for number, kind in enumerate(kind for kind in spec.fits if kind in TARGETS):
            is_slow = number or spec.name in ("cox", "xgboost", "mlp", "elf-authors")
            marks = [pytest.mark.heavy] if is_slow else []
            yield pytest.param(spec, kind, id=f"{spec.name}-{kind}", marks=marks)


@pytest.mark.parametrize(("spec", "kind"), list(protocols_and_kinds()))
def test_test_labels_change_no_prediction_and_no_choice(spec, kind):
    options, tune = SETTINGS[spec.name] if spec.options else ({}, {})
    if spec.name == "elf-authors" and kind == "regression":
        options = {"script": "tcga_aneuploidy"}
    # Two given folds need no half-samples. Each has its own validation patients.
    split = {"kind": "given", "columns": ["first", "second"]}
    rows = outcome_cohort(split=split, targets=[TARGETS[kind]])
    for i, row in enumerate(rows):
        row["value"] += 16  # One of the ELF authors' scripts cuts the values there.
        row["first"] = ["train", "train", "train", "val", "test", ""][i // 2 % 6]
        row["second"] = ["train", "train", "train", "train", "", "test"][i // 2 % 6]
    write_table(rows)

    def change_labels():
        for row in (row for row in rows if "test" in (row["first"], row["second"])):
            row.update(label=1 - row["label"], value=32 - row["value"], months=100 - row["months"])
        write_table(rows)

    encoder = "abmil:f" if spec.trains_encoder else "mean:f"
    record = twice(change_labels, encoder, protocol=spec.name, options=options, tune=tune)
    assert not tune or all(choice.validation_metric for choice in record.tuning.choices)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "spec",
    [s for s in Registry.installed().all(ProtocolSpec) if "biomarkers" in s.fits],
    ids=lambda s: s.name,
)
def test_tested_patients_mutations_change_no_prediction_and_no_choice(spec):
    split = SPLIT | {"k": [40], "draws": 1}
    panel_cohort(split=split)
    tested = [int(patient[1:]) for patient in run().predictions.patient.unique()]

    def flipped(truth):
        truth[tested] = ~truth[tested]
        return truth

    options, tune = SETTINGS[spec.name] if spec.options else ({}, {})
    encoder = "abmil:f" if spec.trains_encoder else "mean:f"
    asked = {"protocol": spec.name, "options": options, "tune": tune}
    record = twice(lambda: panel_cohort(split=split, mutated=flipped), encoder, **asked)
    assert not tune or all(choice.validation_metric for choice in record.tuning.choices)
