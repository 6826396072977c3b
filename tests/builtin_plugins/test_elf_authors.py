"""The ELF authors' protocol, against the same steps taken with the libraries' own estimators."""

import numpy as np
import pytest
from scipy.stats import zscore
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.preprocessing import StandardScaler

from slidebench import TrainingData, UserError
from slidebench_plugins.protocols import elf_authors
from slidebench_plugins.protocols.options import ElfAuthors

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TRAIN, VAL, TEST = np.split(np.arange(150), [60, 100])


def cohort(classes):
    """Each slide has its own scale and offset, which z-scoring removes."""
    random = np.random.default_rng(0)
    labels = np.minimum(np.arange(150) % (classes + 1), classes - 1)
    signal = random.normal(size=(classes, 8))[labels] + 1.5 * random.normal(size=(150, 8))
    embeddings = signal * random.uniform(0.5, 3, (150, 1)) + random.normal(size=(150, 1))
    return embeddings.astype(np.float32), labels


def ours(script, embeddings, labels, classes):
    kind = "classes" if classes else "regression"
    data = TrainingData(embeddings[:100], labels[:100], classes, [(TRAIN, VAL)], 0, kind=kind)
    return elf_authors.fit_as_elf_authors(data, script)(embeddings[TEST])


@pytest.mark.parametrize(
    ("script", "classes", "strengths", "tolerance"),
    [
        ("bracs", 3, np.logspace(-100, 100, 50), 1e-4),
        ("ebrains_12", 3, np.logspace(-100, 100, 50), 1e-4),
        ("ebrains_30", 3, np.logspace(100, -100, 50), 1e-5),
        ("tcga_wgd", 2, np.logspace(-10, 10, 21), 1e-4),
    ],
)
def test_each_probe_is_the_best_on_validation_and_fitted_on_train(
    script, classes, strengths, tolerance
):
    embeddings, labels = cohort(classes)
    values, rows = embeddings.astype(float), TRAIN
    if script == "bracs":
        drawn = np.random.RandomState(42).randint(0, 15, 30)
        by_class = [TRAIN[labels[TRAIN] == label] for label in range(3)]
        rows = np.concatenate([by_class[0][drawn], by_class[1][drawn], by_class[2]])
    else:
        values = zscore(values, axis=1)
    values = StandardScaler().fit(values[rows]).transform(values)
    models = [
        LogisticRegression(C=c, class_weight="balanced", tol=tolerance, max_iter=2000)
        for c in strengths
    ]
    scores = [
        roc_auc_score(labels[VAL], model.predict_proba(values[VAL])[:, 1])
        if classes == 2
        else balanced_accuracy_score(labels[VAL], model.predict(values[VAL]))
        for model in (model.fit(values[rows], labels[rows]) for model in models)
    ]
    best, found = models[np.argmax(scores)], ours(script, embeddings, labels, classes)
    assert (found.argmax(1) == best.predict(values[TEST])).all()
    np.testing.assert_allclose(found, best.predict_proba(values[TEST]), atol=1e-3)


def test_logits_too_small_for_a_probability_still_choose_their_class():
    embeddings, labels = cohort(3)
    model = LogisticRegression().fit(embeddings, labels)
    expected = model.predict(embeddings)
    model.coef_, model.intercept_ = 1e-30 * model.coef_, 1e-30 * model.intercept_
    found = elf_authors._probabilities(model, embeddings, 4)(embeddings)
    assert (found.argmax(1) == expected).all() and not found[:, 3].any()


def test_aneuploidy_is_boosted_and_chosen_by_auroc():
    xgboost = pytest.importorskip("xgboost")
    embeddings, labels = cohort(3)
    arms = 9.0 * labels + np.arange(150) % 7
    values = zscore(embeddings.astype(float), axis=1)
    values = StandardScaler().fit(values[TRAIN]).transform(values)
    settings = {"max_depth": 10, "subsample": 0.8, "colsample_bytree": 0.8, "random_state": 42}
    models = [
        xgboost.XGBRegressor(n_estimators=1000, learning_rate=rate, **settings)
        for rate in (0.03, 0.05)
    ]
    for model in models:
        model.fit(values[TRAIN], arms[TRAIN])
    best = max(models, key=lambda model: roc_auc_score(arms[VAL] >= 16, model.predict(values[VAL])))
    found = ours("tcga_aneuploidy", embeddings, arms, 0)[:, 0]
    # Ours boosts the standardised score, so its last, smallest splits differ.
    np.testing.assert_allclose(found, best.predict(values[TEST]), atol=0.2)


def test_a_script_must_be_named_and_fit_the_target():
    with pytest.raises(UserError, match=r"--set script: .*'bracs'"):
        ElfAuthors(script=None)
    with pytest.raises(UserError, match="Choose from: bracs"):
        ours("tcga_aneuploidy", *cohort(3), 3)
    with pytest.raises(UserError, match="needs two classes"):
        ours("tcga_wgd", *cohort(3), 3)
