import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, roc_auc_score, roc_curve

from slidebench.evaluation.fit import predict_from_stratum
from slidebench.stats.biomarkers import score_biomarkers, youden_thresholds
from slidebench.stats.metrics import auroc, row_aurocs
from slidebench.targets.kinds import BIOMARKERS

seeds = st.integers(0, 10**6)


def made_up(seed, fits=1):
    """With ties and unknown calls. The first four units give each stratum both classes."""
    random = np.random.default_rng(seed)
    labels = random.choice([-1, 0, 0, 1], (30, 3)).astype("int8")
    labels[:4] = [[0], [0], [1], [1]]
    return labels, random.integers(0, 8, (fits, 30, 3)) / 8, random


@given(seeds)
def test_row_aurocs_and_youden_match_scikit_learn(seed):
    labels, (scores,), _ = made_up(seed)
    areas, thresholds = row_aurocs(labels.T, scores.T), youden_thresholds(labels, scores)
    for column, known in enumerate((labels >= 0).T):
        truth, own = labels[known, column], scores[known, column]
        assert areas[column] == pytest.approx(roc_auc_score(truth, own))
        false_alarms, hits, _ = roc_curve(truth, own)
        reached = balanced_accuracy_score(truth, own >= thresholds[column])
        assert reached == pytest.approx((1 + (hits - false_alarms).max()) / 2)


@given(seeds)
def test_scores_and_their_resamples_match_scikit_learn(seed):
    labels, scores, random = made_up(seed, fits=2)
    weights, strata = random.integers(1, 4, (1, 30)).astype(float), np.arange(30) % 2

    def within(truth, own, sample_weight, groups):
        pairs = [
            (sample_weight[m & (truth == 1)].sum() * sample_weight[m & (truth == 0)].sum(), m)
            for m in (groups == 0, groups == 1)
        ]
        areas = [roc_auc_score(truth[m], own[m], sample_weight=sample_weight[m]) for _, m in pairs]
        return np.average(areas, weights=[count for count, _ in pairs])

    oracles = {
        "balanced_accuracy": lambda y, s, w, _: balanced_accuracy_score(
            y, s >= 0.5, sample_weight=w
        ),
        "auroc": lambda y, s, w, _: roc_auc_score(y, s, sample_weight=w),
        "auroc_within_stratum": within,
    }
    known = labels[:, 1] >= 0
    for found in score_biomarkers(labels, scores, np.full((2, 3), 0.5), weights, strata):
        plain, weighted = (
            [
                oracles[found.metric.name](labels[known, 1], s[known, 1], w[known], strata[known])
                for s in scores
            ]
            for w in (np.ones(30), weights[0])
        )
        assert found.by_fit[:, 1] == pytest.approx(plain)
        assert found.resampled[0, 1] == pytest.approx(np.mean(weighted), abs=1e-6)
    probabilities = np.column_stack([1 - scores[1, known, 1], scores[1, known, 1]])
    single = auroc(labels[known, 1], probabilities, weights[:, known], strata[known])
    assert single[0] == pytest.approx(weighted[1])


def test_constant_scores_are_chance():
    labels, _, _ = made_up(0)
    scores = np.full((1, 30, 3), 0.3)
    thresholds = youden_thresholds(labels, scores[0])[None]
    for found in score_biomarkers(labels, scores, thresholds, np.ones((1, 30)), None):
        assert (found.by_fit == 0.5).all()


def test_the_stratum_baseline_worked_by_hand():
    """The second biomarker has no positive, and is ranked by the burden of the first."""
    labels = np.array([[1, 0], [1, 0], [0, 0], [0, 0], [0, 0], [-1, 0]])
    found = predict_from_stratum(
        BIOMARKERS, labels, 2, np.array([0, 0, 0, 1, 1, 1]), np.array([0, 1, 2])
    )
    common, rare = 2.5 / 6, 0.5 / 7
    high, low = 3 / (3 * common + 3 * rare + 1), 1 / (2 * common + 3 * rare + 1)
    expected = [
        [3 / (3 + 1 / (common * high)), 1 / (3 + 1 / (rare * high))],
        [1 / (2 + 1 / (common * low)), 1 / (3 + 1 / (rare * low))],
        [common, rare],
    ]
    assert found == pytest.approx(np.array(expected))
    assert found[0, 1] > found[1, 1]
