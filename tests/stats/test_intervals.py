import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from slidebench.stats.intervals import corrected_interval, patient_resamples
from slidebench.stats.metrics import auroc, balanced_accuracy


@given(st.integers(0, 10**6), st.integers(2, 5), st.integers(0, 60))
def test_metrics_match_scikit_learn_with_ties_and_weights(seed, classes, extra):
    random = np.random.default_rng(seed)
    labels = np.r_[np.arange(classes), random.integers(classes, size=extra)]
    probabilities = random.integers(1, 4, (len(labels), classes)).astype(float)
    probabilities /= probabilities.sum(1, keepdims=True)
    weights = random.integers(1, 4, (2, len(labels))).astype(float)
    scores = probabilities[:, 1] if classes == 2 else probabilities
    assert auroc(labels, probabilities, weights) == pytest.approx(
        [roc_auc_score(labels, scores, multi_class="ovr", sample_weight=w) for w in weights]
    )
    assert balanced_accuracy(labels, probabilities, weights) == pytest.approx(
        [balanced_accuracy_score(labels, probabilities.argmax(1), sample_weight=w) for w in weights]
    )


@pytest.mark.parametrize("metric", [auroc, balanced_accuracy])
def test_a_resample_with_one_class_has_no_score(metric):
    probabilities = np.array([[0.9, 0.1], [0.2, 0.8]])
    found = metric(np.array([0, 1]), probabilities, np.array([[2.0, 0], [1, 1]]))
    assert np.isnan(found[0]) and found[1] == 1


def test_corrected_interval_worked_by_hand():
    # The variance is 0.00625, and (1/5 + 1/4) of it is 0.0028125.
    expected = stats.t.interval(0.95, 4, 0.8, 0.0028125**0.5)
    assert corrected_interval([0.7, 0.75, 0.8, 0.85, 0.9], 0.25) == pytest.approx(expected)


def test_resamples_draw_as_many_patients_as_there_are():
    draws = np.concatenate(list(patient_resamples(50, seed=1)))
    assert draws.shape == (1000, 50) and (draws.sum(1) == 50).all()
    assert (draws == 0).mean() == pytest.approx((1 - 1 / 50) ** 50, abs=0.01)
