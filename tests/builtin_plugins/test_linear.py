import subprocess
import sys
import threading

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

import slidebench
from made_up import feature_cohort
from slidebench import TrainingData
from slidebench.parallel import CORES
from slidebench.plugin.interface import UNKNOWN
from slidebench.stats.metrics import row_aurocs
from slidebench_plugins.protocols import linear, logistic
from slidebench_plugins.protocols.linear import fit_logistic


def problem(rows, columns, classes, signal=1.0):
    random = np.random.default_rng(0)
    labels = np.r_[np.arange(classes), random.binomial(classes - 1, 0.3, 2 * rows - classes)]
    embeddings = random.normal(size=(2 * rows, columns)) * random.lognormal(size=columns) + 5
    embeddings[:, 1] += signal * labels * embeddings[:, 1].std()
    embeddings[:, 0] = 3
    return embeddings[:rows], labels[:rows], embeddings[rows:], labels[rows:]


@pytest.mark.parametrize("shape", [(200, 10, 2), (40, 300, 2), (200, 20, 4), (60, 200, 3)])
@pytest.mark.parametrize(("c", "balanced"), [(0.001, True), (1, False), (100, True)])
@pytest.mark.filterwarnings("ignore:.*[Ll]ine [Ss]earch")
def test_agrees_with_a_converged_scikit_learn_fit(shape, c, balanced):
    train, labels, test, _ = problem(*shape)
    model = LogisticRegression(
        C=c, class_weight="balanced" if balanced else None, solver="newton-cg", tol=1e-12
    )
    expected = make_pipeline(StandardScaler(), model).fit(train, labels).predict_proba(test)
    ours = fit_logistic(TrainingData(train, labels, shape[2], [], 0, kind="classes"), c, balanced)(
        test
    )
    assert np.abs(ours - expected).max() < 1e-4


@pytest.mark.parametrize("as_biomarker", [False, True])
@pytest.mark.filterwarnings("ignore:.*[Ll]ine [Ss]earch")
def test_like_rows_with_unlike_labels_agree_under_the_weakest_penalty(as_biomarker):
    train, labels, test, _ = biomarkers(60, 3000, known=[60])
    train[:12] = train[12:24]
    scale = StandardScaler().fit(train.astype(float)).transform
    rows = scale(train.astype(float))
    basis = np.linalg.qr(rows.T)[0]  # Small enough for exact Newton steps.
    model = LogisticRegression(C=1000, solver="newton-cholesky", tol=1e-14)
    expected = model.fit(rows @ basis, labels[:, 0]).predict_proba(
        scale(test.astype(float)) @ basis
    )
    data = TrainingData(
        train,
        labels if as_biomarker else labels[:, 0],
        2,
        [],
        0,
        kind="biomarkers" if as_biomarker else "classes",
    )
    assert np.abs(fit_logistic(data, 1000, False)(test)[:, -1] - expected[:, 1]).max() < 1e-3


@pytest.mark.parametrize("shape", [(60, 100, 2), (90, 12, 3)])
def test_the_strength_is_the_one_that_scikit_learn_finds_on_the_whole_path(shape):
    train, labels, test, _ = problem(*shape, signal=3)
    tuning = list(StratifiedKFold(2).split(train, labels))
    scaled = StandardScaler().fit_transform(train)

    def loss(c, rows, held_out):
        model = LogisticRegression(C=c, class_weight="balanced", solver="newton-cg", tol=1e-6)
        probabilities = model.fit(scaled[rows], labels[rows]).predict_proba(scaled[held_out])
        weights = compute_sample_weight("balanced", labels[held_out])
        return log_loss(labels[held_out], probabilities, sample_weight=weights, normalize=False)

    best = min(linear.STRENGTHS, key=lambda c: sum(loss(c, *pair) for pair in tuning))
    data = TrainingData(train, labels, shape[2], tuning, 0, kind="classes")
    assert linear.STRENGTHS[0] < best < linear.STRENGTHS[-1]
    assert (
        np.abs(fit_logistic(data, None, True)(test) - fit_logistic(data, best, True)(test)).max()
        < 1e-4
    )


def test_a_class_that_training_lacks_gets_no_probability():
    train, labels, test, _ = problem(80, 6, 3)
    with_absent, without = (
        fit_logistic(TrainingData(train, labels, classes, [], 0, kind="classes"), 1, True)(test)
        for classes in (4, 3)
    )
    assert np.abs(with_absent[:, :3] - without).max() < 1e-4


def test_tuning_is_unsure_on_noise_and_sure_on_signal():
    def confidence(signal):
        train, labels, test, _ = problem(200, 20, 2, signal)
        tuning = [(np.arange(100), np.arange(100, 200)), (np.arange(100, 200), np.arange(100))]
        return (
            fit_logistic(TrainingData(train, labels, 2, tuning, 0, kind="classes"), None, True)(
                test
            )
            .max(1)
            .mean()
        )

    assert confidence(0) < 0.6 < 0.9 < confidence(5)


def test_constant_embeddings_give_the_prior():
    data = TrainingData(np.ones((8, 3)), np.array([0, 0, 0, 1] * 2), 2, [], 0, kind="classes")
    assert fit_logistic(data, None, False)(np.ones((1, 3)))[0] == pytest.approx([0.75, 0.25])


def biomarkers(rows, columns, known, signal=2.0):
    """One label for each count of known rows, and as many units again to test on."""
    random = np.random.default_rng(0)
    embeddings = random.normal(size=(2 * rows, columns)) * random.lognormal(size=columns) + 5
    embeddings[:, 0] = 3
    scores = signal * (embeddings[:, 1:2] - 5) / embeddings[:, 1].std() - 1.5
    labels = (scores > random.logistic(size=(2 * rows, len(known)))).astype(np.int8)
    for label, count in enumerate(known):
        labels[random.permutation(rows)[count:], label] = UNKNOWN
    embeddings = embeddings.astype(np.float32)
    return embeddings[:rows], labels[:rows], embeddings[rows:], labels[rows:]


def one_fit_a_label(train, labels, test, c, balanced):
    scale = StandardScaler().fit(train.astype(float)).transform
    train, test = scale(train.astype(float)), scale(test.astype(float))
    model = LogisticRegression(
        C=c, class_weight="balanced" if balanced else None, solver="newton-cg", tol=1e-8
    )
    return np.column_stack(
        [
            model.fit(train[label != UNKNOWN], label[label != UNKNOWN]).predict_proba(test)[:, 1]
            for label in labels.T
        ]
    )


@pytest.mark.parametrize("shape", [(200, 10), (120, 300)])
@pytest.mark.parametrize(("c", "balanced"), [(0.001, True), (1, False), (100, True)])
def test_each_biomarker_agrees_with_scikit_learn_on_its_known_rows(shape, c, balanced):
    train, labels, test, _ = biomarkers(*shape, known=[200, 30, 110, 200, 40, 90])
    ours = fit_logistic(TrainingData(train, labels, 2, [], 0, kind="biomarkers"), c, balanced)(test)
    assert ours.dtype == np.float64
    assert np.abs(ours - one_fit_a_label(train, labels, test, c, balanced)).max() < 1e-3


def test_blocks_of_biomarkers_agree_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(logistic, "_BLOCK_VALUES", 800)
    train, labels, test, _ = biomarkers(400, 30, known=[400, 300, 400, 250, 400])
    ours = fit_logistic(TrainingData(train, labels, 2, [], 0, kind="biomarkers"), 0.1, True)(test)
    assert np.abs(ours - one_fit_a_label(train, labels, test, 0.1, True)).max() < 1e-3


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("value", [0, 1, UNKNOWN])
@pytest.mark.parametrize("constant", [1, 3])
def test_a_biomarker_without_both_classes_ranks_nobody(refit, value, constant):
    train, labels, test, _ = biomarkers(100, 5, known=[100] * 3)
    labels[: 100 if refit else 70, :constant] = value
    data = TrainingData(
        train, labels, 2, [(np.arange(70), np.arange(70, 100))], 0, refit, kind="biomarkers"
    )
    probabilities = fit_logistic(data, None, True)(test)
    assert ((probabilities > 0) & (probabilities < 1)).all()
    assert (np.ptp(probabilities, axis=0) == 0).tolist() == [label < constant for label in range(3)]


def test_constant_embeddings_give_each_biomarker_its_prevalence():
    labels = np.array([[0, 1], [0, 0], [0, UNKNOWN], [1, UNKNOWN]] * 2, np.int8)
    predict = fit_logistic(
        TrainingData(np.ones((8, 3), np.float32), labels, 2, [], 0, kind="biomarkers"), None, False
    )
    assert predict(np.ones((1, 3)))[0] == pytest.approx([0.25, 0.5], abs=1e-3)


@pytest.mark.parametrize(
    "make", [lambda: problem(150, 8, 3), lambda: biomarkers(150, 8, [150] * 4)]
)
def test_without_a_refit_validation_rows_only_choose_the_strength(make):
    train, labels, test, _ = make()
    train[100:] *= 1.5
    kind = "classes" if labels.ndim == 1 else "biomarkers"
    data = TrainingData(
        train, labels, 3, [(np.arange(100), np.arange(100, 150))], 0, refit=False, kind=kind
    )
    alone = TrainingData(train[:100], labels[:100], 3, [], 0, kind=kind)
    assert np.array_equal(fit_logistic(data, 0.1, True)(test), fit_logistic(alone, 0.1, True)(test))
    tuned = fit_logistic(data, None, True)(test)
    path = linear.STRENGTHS if kind == "classes" else linear.BIOMARKER_PATH / 100
    assert min(np.abs(tuned - fit_logistic(alone, c, True)(test)).max() for c in path) < 1e-3


@pytest.mark.parametrize("refit", [True, False])
def test_tuning_weakens_the_penalty_when_the_signal_is_on_a_minor_axis(refit):
    train, labels, test, truth = biomarkers(400, 12, known=[400] * 4 + [120] * 4, signal=4)
    random = np.random.default_rng(1)
    train, test = (x / train[:, 1:].std() + random.normal(0, 9, (400, 1)) for x in (train, test))
    data = TrainingData(
        train, labels, 2, [(np.arange(300), np.arange(300, 400))], 0, refit, kind="biomarkers"
    )
    tuned, stiff = (
        roc_auc_score(truth, fit_logistic(data, c, True)(test), average=None) for c in (None, 1e-3)
    )
    assert (stiff < 0.65).all() and (tuned > 0.75).all()


def test_a_biomarker_that_an_inner_fold_cannot_fit_is_fitted_at_the_others_strength():
    train, labels, test, _ = biomarkers(120, 8, known=[120] * 3)
    labels[:80, 0] = 0
    tuning = [(np.arange(80), np.arange(80, 120)), (np.arange(40, 120), np.arange(40))]
    tuned = fit_logistic(TrainingData(train, labels, 2, tuning, 0, kind="biomarkers"), None, True)(
        test
    )
    fits = (one_fit_a_label(train, labels, test, c / 120, True) for c in linear.BIOMARKER_PATH)
    assert any(np.abs(tuned - fit).max() < 1e-3 for fit in fits)


def test_validation_without_a_positive_leaves_the_default_strength():
    train, labels, test, _ = biomarkers(100, 5, known=[100] * 3)
    labels[70:] = 0
    data = TrainingData(
        train, labels, 2, [(np.arange(70), np.arange(70, 100))], 0, refit=False, kind="biomarkers"
    )
    assert np.array_equal(fit_logistic(data, None, True)(test), fit_logistic(data, 1, True)(test))


def test_the_tuning_auroc_agrees_with_scikit_learn():
    train, labels, _, _ = biomarkers(80, 4, known=[80, 40, 0])
    found = row_aurocs(labels.T, np.tile(train[:, 1], (3, 1)))
    expected = [roc_auc_score(y[y != UNKNOWN], train[y != UNKNOWN, 1]) for y in labels.T[:2]]
    assert found == pytest.approx([*expected, np.nan], nan_ok=True)


def test_fits_do_not_import_torch():
    code = f"""
import sys, numpy as np, slidebench, {linear.__name__} as linear
for kind, labels in ("classes", np.arange(8) % 2), ("biomarkers", np.eye(8, dtype=np.int8)):
    linear.fit_logistic(slidebench.TrainingData(np.eye(8), labels, 2, [], 0, kind=kind), None, True)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_number_of_threads_changes_no_digit(monkeypatch):
    def watched(*arguments):
        threads.add(threading.current_thread())
        return fit_logistic(*arguments)

    monkeypatch.setattr(linear, "fit_logistic", watched)
    feature_cohort(width=200)
    found = {}
    for cores in (1, 3):
        monkeypatch.setenv(CORES, str(cores))
        monkeypatch.setenv("SLIDEBENCH_CACHE", f"cache-{cores}")
        threads = set()
        found[cores] = slidebench.run("mean:f", "task.yaml").predictions
        assert min(cores, 2) <= len(threads) <= cores
    assert found[1].equals(found[3])
