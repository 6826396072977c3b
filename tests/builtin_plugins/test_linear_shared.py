from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import mannwhitneyu, sem
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import slidebench
from made_up import panel_cohort
from slidebench import TrainingData
from slidebench.plugin.interface import UNKNOWN
from slidebench_plugins.protocols.linear import fit_probe
from slidebench_plugins.protocols.shared import PRIOR_CASES, fit_shared

FITTED, HELD_OUT, TESTED = np.split(np.arange(900), [300, 600])
OLD, NEW = np.arange(5), np.arange(5, 10)


def panel(common=1.5, own=0):
    """The `NEW` biomarkers are known for 40 fitted rows, and the last has no positive there."""
    random = np.random.default_rng(0)
    embeddings = random.normal(size=(900, 12)).astype(np.float32)
    risks = common * embeddings[:, [-1]] + own * embeddings[:, :10]
    labels = (risks + random.logistic(size=(900, 10)) > 2).astype(np.int8)
    labels[:40, -1] = 0
    labels[40:300, NEW] = UNKNOWN
    data = TrainingData(
        embeddings[:600], labels[:600], 2, [(FITTED, HELD_OUT)], 0, False, kind="biomarkers"
    )
    return data, embeddings[TESTED], labels[TESTED]


def by_scikit_learn(data, test, c, balanced):
    """Follows the manual, one biomarker at a time, and mixes logits instead of coefficients."""
    scale = StandardScaler().fit(data.embeddings[FITTED]).transform
    train, others = scale(data.embeddings[FITTED]), scale([*data.embeddings[HELD_OUT], *test])
    cases, own, slopes, plain = [], [], [], []
    for calls in data.labels[FITTED].T:
        positives, negatives = (calls == 1).sum(), (calls == 0).sum()
        prevalence = logit((positives + 0.5) / (positives + negatives + 1))
        slope, intercept = np.zeros(len(others)), prevalence
        if positives:
            model = LogisticRegression(C=c, class_weight="balanced" if balanced else None, tol=1e-8)
            model.fit(train[calls != UNKNOWN], calls[calls != UNKNOWN])
            slope, intercept = others @ model.coef_[0], model.intercept_[0]
        cases.append(min(positives, negatives))
        own.append(slope + intercept)
        slopes.append(slope)
        plain.append(0 if balanced and positives else prevalence)
    common = np.average(slopes, axis=0, weights=cases)

    def mixed(marker, prior):
        if not prior:
            return own[marker]
        parts = [own[marker], common + plain[marker]]
        return np.average(parts, axis=0, weights=[cases[marker], prior])

    def auroc(marker, prior):
        logits, truth = mixed(marker, prior)[:300], data.labels[HELD_OUT, marker] == 1
        wins = mannwhitneyu(logits[truth], logits[~truth], method="asymptotic").statistic
        return wins / truth.sum() / (~truth).sum()

    columns = []
    for group in (OLD, NEW):
        aurocs = np.array([[auroc(marker, prior) for marker in group] for prior in PRIOR_CASES])
        gains = aurocs - aurocs[0]
        best = PRIOR_CASES[np.argmax(gains.mean(axis=1) - sem(gains, axis=1))]
        columns += [expit(mixed(marker, best)[300:]) for marker in group]
    return np.column_stack(columns)


@pytest.mark.parametrize("balanced", [True, False])
def test_it_agrees_with_scikit_learn(balanced):
    data, test, _ = panel(own=0.7)  # With no signal of their own, the largest priors all but tie.
    ours = fit_shared(data, 0.1, balanced)(test)
    assert np.abs(ours - by_scikit_learn(data, test, 0.1, balanced)).max() < 1e-3
    assert np.abs(ours - fit_probe(data, 0.1, balanced)(test)).max() > 0.1


@pytest.mark.parametrize("refit", [False, True])
def test_new_biomarkers_learn_from_related_older_ones(refit):
    data, test, truth = panel()
    shared = fit_shared(replace(data, refit=refit), None, True)(test)
    alone = fit_probe(data, None, True)(test)
    shared, alone = (roc_auc_score(truth, found, average=None) for found in (shared, alone))
    assert alone[-1] == 0.5 and shared[-1] > roc_auc_score(truth[:, -1], test[:, -1]) - 0.03
    assert shared[NEW].mean() > alone[NEW].mean() + 0.1


def test_unrelated_biomarkers_keep_their_own_probes():
    data, test, _ = panel(common=0, own=4)
    shared, alone = (fit(data, None, True)(test) for fit in (fit_shared, fit_probe))
    assert np.abs(shared - alone)[:, OLD].max() < 0.05


@pytest.mark.parametrize(
    ("rows", "columns", "call"),
    [(HELD_OUT, slice(None), 0), (HELD_OUT, slice(1, None), UNKNOWN), (FITTED, slice(None), 0)],
)
def test_without_evidence_nothing_is_shared(rows, columns, call):
    data, test, _ = panel()
    data.labels[rows, columns] = call
    data.labels[FITTED, 1] = UNKNOWN
    assert np.array_equal(fit_shared(data, None, True)(test), fit_probe(data, None, True)(test))


def test_other_targets_are_fitted_as_by_linear():
    data, test, _ = panel()
    data = replace(data, labels=data.labels[:, 0], kind="classes")
    assert np.array_equal(fit_shared(data, None, True)(test), fit_probe(data, None, True)(test))


def test_it_is_the_default_on_a_panel_and_has_its_own_row():
    panel_cohort(120, split={"folds": 2})
    (record,) = slidebench.run("mean:f", "task.yaml").records
    assert record.protocol == "linear-shared"
    slidebench.run("mean:f", "task.yaml", protocol="linear")
    rows = set(slidebench.leaderboard("results").scores["row"])
    assert rows == {"mean:f (linear)", "mean:f (linear-shared)"}
