import tracemalloc

import numpy as np
import pytest
from lifelines import KaplanMeierFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from scipy.stats import pearsonr, rankdata
from sklearn.metrics import cohen_kappa_score, mean_squared_error, r2_score
from statsmodels.discrete.discrete_model import Logit
from statsmodels.duration.hazard_regression import PHReg

from slidebench.stats import metrics, survival
from slidebench.stats.clinical import NotEstimable, Separated, effects, percentile_ranks
from slidebench.targets.kinds import BINARY, SURVIVAL

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
N = 60


@pytest.fixture(params=range(3))
def random(request):
    return np.random.default_rng(request.param)


def tied_follow_up(random, n=N):
    return np.column_stack([random.integers(0, 12, n), random.random(n) < 0.6]).astype(float)


def assert_agrees(metric, oracle, labels, outputs, random):
    """An integer weight must act as that many copies."""
    weights = np.vstack([np.ones(N, int), random.poisson(1, (4, N))])
    expected = [oracle(labels.repeat(w, 0), outputs.repeat(w, 0)) for w in weights]
    assert metric(labels, outputs, weights.astype(float)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metric", "oracle"),
    [
        (metrics.mse, mean_squared_error),
        (metrics.r2, r2_score),
        (metrics.pearson, lambda truth, found: pearsonr(truth, found[:, 0]).statistic),
    ],
)
def test_regression_metrics_far_from_zero(metric, oracle, random):
    labels = 1e7 + random.integers(0, 9, N)
    assert_agrees(metric, oracle, labels, (labels + random.integers(-4, 6, N))[:, None], random)


def test_what_does_not_vary_or_is_not_drawn():
    varied, flat = np.array([1.0, 2, 2]), np.full(3, 0.1)
    weights = np.array([[1.0, 1, 1], [0, 2, 1], [0, 0, 0]])
    np.testing.assert_equal(metrics.pearson(varied, flat[:, None], weights), [0, np.nan, np.nan])
    assert np.isnan(metrics.r2(flat, varied[:, None], weights)).all()
    assert np.isnan(metrics.mse(flat, varied[:, None], weights)[2])
    censored = np.column_stack([varied, np.zeros(3)])
    assert np.isnan(metrics.c_index(censored, varied[:, None], weights)).all()


@pytest.mark.parametrize("levels", [1, 5, 1000])
def test_c_index_with_tied_times_and_risks(levels, random):
    def oracle(truth, risks):
        return concordance_index(truth[:, 0], -risks[:, 0], truth[:, 1])

    risks = random.integers(0, levels, (N, 1)).astype(float)
    assert_agrees(metrics.c_index, oracle, tied_follow_up(random), risks, random)


def test_c_index_of_many_patients_holds_no_matrix_of_pairs():
    random = np.random.default_rng(0)
    labels, risks = tied_follow_up(random, 10_000), random.normal(size=(10_000, 1))
    weights = np.ones((25, 10_000))
    tracemalloc.start()
    found = metrics.c_index(labels, risks, weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == pytest.approx([concordance_index(labels[:, 0], -risks, labels[:, 1])] * 25)
    assert peak < 20e6


def test_weighted_kappa_with_a_class_that_is_absent(random):
    def oracle(truth, found):
        return cohen_kappa_score(truth, found.argmax(1), labels=range(5), weights="quadratic")

    labels = random.choice([0, 1, 3, 4], N)
    found = np.eye(5)[labels] + random.random((N, 5)) * [2, 2, 0, 2, 2]
    assert_agrees(metrics.weighted_kappa, oracle, labels, found, random)


@pytest.mark.parametrize("npv", [0.5, 0.75, 0.9, 0.999])
def test_ppv_at_npv_against_every_threshold(npv, random):
    def oracle(truth, found):
        best = truth.mean()
        for threshold in np.unique(found[:, 1])[1:]:
            is_called = found[:, 1] >= threshold
            if (truth[~is_called] == 0).mean() >= npv:
                best = truth[is_called].mean()
        return best

    labels = random.integers(0, 2, N)
    scores = (random.integers(0, 8, N) + labels * random.integers(0, 4, N)) / 10
    found = np.column_stack([1 - scores, scores])
    assert_agrees(lambda *given: metrics.ppv_at_npv(*given, npv), oracle, labels, found, random)


def test_curves_medians_and_the_log_rank_test(random):
    (times, events), high = tied_follow_up(random).T, random.random(N) < 0.5
    oracle = KaplanMeierFitter().fit(times, events)
    steps, surviving = survival.kaplan_meier(times, events)
    assert surviving == pytest.approx(oracle.survival_function_at_times(steps).tolist())
    assert survival.median_survival(times, events) == oracle.median_survival_time_
    test = logrank_test(times[high], times[~high], events[high], events[~high])
    assert survival.log_rank(times, events, high) == pytest.approx(test.p_value)
    assert survival.median_survival(times, 0 * events) is None
    assert survival.log_rank(times, 0 * events, high) is None


@pytest.mark.parametrize("ends_in_an_event", [0, 1])
def test_the_band_of_a_curve_is_that_of_lifelines(random, ends_in_an_event):
    times, events = np.vstack([[0.001, 0], tied_follow_up(random)]).T
    times, events = np.append(times, times.max() + 1), np.append(events, ends_in_an_event)
    oracle = KaplanMeierFitter().fit(times, events).confidence_interval_.loc[np.unique(times)]
    band = np.transpose(survival.kaplan_meier_band(times, events))
    assert band == pytest.approx(oracle.to_numpy())


def test_each_patient_gets_one_score_whatever_the_scale_of_each_fold():
    names, scores = survival.patient_scores(
        [*"aabcd", *"acbd"], [0, 0, 0, 1, 1, 2, 2, 3, 3], [0, 2, 5, 900, 700, 0.1, 0.2, 7, 7]
    )
    assert (names.tolist(), scores) == ([*"abcd"], pytest.approx([-1, 0.5, 1, -0.5]))
    assert survival.above_median(np.array([3.0, 1, 2])).tolist() == [True, False, False]
    assert survival.above_median(np.array([3.0, 1, 3])).tolist() == [True, False, True]


def test_percentile_ranks(random):
    values = random.integers(0, 9, N)
    assert percentile_ranks(values) == pytest.approx((rankdata(values) - 0.5) / N - 0.5)


def test_odds_and_hazard_ratios(random):
    columns = np.column_stack([random.normal(50, 1, (N, 2)), random.random(N) < 0.3])
    follow_up = tied_follow_up(random)
    times, events = follow_up.T
    for kind, outcome, oracle in [
        (BINARY, events, Logit(events, np.column_stack([columns, np.ones(N)])).fit(disp=0)),
        (SURVIVAL, follow_up, PHReg(times + 1, columns, events, ties="efron").fit()),
    ]:
        ratios = np.exp(np.column_stack([oracle.params, oracle.conf_int()]))
        found = [[e.ratio, e.ci_low, e.ci_high, e.p] for e in effects(kind, columns, outcome)]
        np.testing.assert_allclose(found, np.column_stack([ratios, oracle.pvalues])[:3], rtol=1e-4)


def test_cross_validation_doubles_the_variance_of_a_log_hazard_ratio(random):
    follow_up = tied_follow_up(random)
    times, events = follow_up.T
    is_early = (times + random.normal(0, times.std(), N) < np.median(times))[:, None] * 1.0
    oracle = PHReg(times + 1, is_early, events, ties="efron").fit()
    (effect,) = effects(SURVIVAL, is_early, follow_up, overlap=1)
    arm = np.log(effect.ci_high / effect.ratio)
    assert arm == pytest.approx(1.959964 * np.sqrt(2) * oracle.bse[0], rel=1e-4)


def test_separation_and_collinearity_are_told_apart_from_an_estimate(random):
    follow_up, noise = tied_follow_up(random), random.normal(size=N)
    spared = (follow_up[:, 1] == 0) & (np.arange(N) < N / 2)
    for kind, outcome, column in [
        (SURVIVAL, follow_up, spared),
        (BINARY, follow_up[:, 1], spared),
        (BINARY, follow_up[:, 1], follow_up[:, 1] + random.random(N)),
    ]:
        with pytest.raises(Separated) as caught:
            effects(kind, np.column_stack([noise, column]), outcome)
        assert caught.value.column == 1
    with pytest.raises(NotEstimable, match="follows from"):
        effects(SURVIVAL, np.column_stack([noise, 2 * noise + 1]), follow_up)
