import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from scipy import stats
from sklearn.metrics import roc_auc_score
from statsmodels.discrete.discrete_model import Logit

import slidebench
from made_up import feature_cohort, write_table, write_task
from slidebench.evaluation.clinical import Covariate, adjustment, median_split, with_marker
from slidebench.report.score_tables import analysis_tables
from slidebench.results.record import Analysis
from slidebench.stats.clinical import influences
from slidebench.stats.survival import correlation_with_hazard, patient_scores
from slidebench.targets.kinds import BINARY, SURVIVAL

FOLLOW_UP = {"time": "months", "event": "died"}
CLINICAL = {"survival": FOLLOW_UP, "markers": ["cd8"], "covariates": ["age", "ward"]}
FEATURES = {"features": {"f": "feats.npz"}}


def clinical_cohort(**keys):
    """Low CD8 goes with the label. Six patients are each alone on a ward."""
    rows = feature_cohort(80, signal=1, **{"clinical": CLINICAL} | keys)
    for i, row in enumerate(rows):
        random, patient = np.random.default_rng(i // 2), i // 2
        row["months"] = round(random.exponential(5 + 10 * row["label"]))
        row["died"] = int(random.random() < 0.7)
        row["cd8"] = round(random.normal(9 - 3 * row["label"], 2)) if patient % 9 else "NA"
        row["age"] = random.integers(40, 80) if patient % 11 else ""
        row["ward"] = f"MRN{patient}" if patient < 6 else "east" if patient % 3 else "west"
    write_table(rows)
    return rows


def analyses():
    results = slidebench.run("mean:f", "task.yaml")
    (file,) = Path("results").glob("*/*/[!.]*/result.json")
    return json.loads(file.read_text())["analyses"], results.predictions


def test_repeats_and_slides_count_each_patient_once_and_agree_with_the_libraries():
    rows = clinical_cohort(unit="slide", split={"folds": 3, "repeats": 2})
    (found,), predictions = analyses()
    by_fold = predictions.groupby(["fold", "patient"]).score.mean()
    scaled = by_fold.groupby("fold").transform(lambda s: (s - s.median()) / s.std(ddof=0))
    table = pd.read_csv("labels.csv").groupby("patient").first()
    table["score"] = scaled.groupby("patient").mean()
    assert found["n"] == len(rows) / 2 and "MRN" not in json.dumps(found)

    split, high = found["median_split"], table.score > table.score.median()
    cox = CoxPHFitter().fit(table[["months", "died"]].assign(high=high), "months", "died")
    test = logrank_test(
        table.months[high], table.months[~high], table.died[high], table.died[~high]
    )
    null = CoxPHFitter().fit(table[["months", "died"]], "months", "died")
    hazards = null.baseline_cumulative_hazard_.iloc[:, 0]
    overlap = np.corrcoef(table.label, table.died - hazards[table.months].to_numpy())[0, 1]
    widening = np.sqrt(1 + 2 / np.pi * overlap**2)
    margin = stats.t.ppf(0.975, 79) * widening * cox.standard_errors_.iloc[0]
    ratio = np.exp(cox.params_.iloc[0] + np.array([0, -margin, margin]))
    assert found["errors"] == "cross-validated" and overlap < -0.2 and ratio[0] < 1
    assert [*split["hazard_ratio"].values()] == pytest.approx(ratio, rel=1e-2)
    p = 2 * stats.t.sf(np.sqrt(test.test_statistic) / widening, 79)
    assert split["log_rank_p"] == pytest.approx(p, rel=2e-2)

    (marker,), own = found["markers"], table.dropna(subset="cd8")
    assert (marker["n"], marker["direction"]) == (len(own), "lower")
    combined = own.score.rank() - own.cd8.rank()
    for key, values in {
        "score_alone": own.score,
        "marker_alone": -own.cd8,
        "combined": combined,
    }.items():
        assert marker[key]["value"] == pytest.approx(roc_auc_score(own.label, values), abs=5e-4)
        assert marker[key]["ci_low"] < marker[key]["value"] < marker[key]["ci_high"]

    adjusted, own = found["adjustment"], table.dropna(subset="age")
    columns = [own.score / own.score.std(), own.age / own.age.std(), own.ward == "west"]
    columns += [own.ward.str.startswith("MRN"), np.ones(len(own))]
    oracle, terms = Logit(own.label, np.column_stack(columns)).fit(disp=0), adjusted["terms"]
    assert adjusted["n"] == len(own)
    assert [t["contrast"] for t in terms[2:]] == ["west to east", "rare categories to east"]
    assert [t["ratio"]["value"] for t in terms] == pytest.approx(np.exp(oracle.params[:4]), 5e-3)
    covariance, dof = oracle.cov_params().to_numpy(), len(own) - 4
    variances = (covariance.diagonal() + covariance[0] ** 2 / covariance[0, 0]) * (1 + 3 / dof)
    p = 2 * stats.t.sf(np.abs(oracle.params) / np.sqrt(variances), dof)
    assert [t["p"] for t in terms] == pytest.approx(p[:4], 5e-3)


@pytest.mark.parametrize(("lacks", "direction"), [([], "lower"), (["cd8"], "higher (assumed)")])
def test_a_markers_direction_never_comes_from_the_patients_tested(lacks, direction):
    rows = clinical_cohort()
    write_table(rows[:100])
    write_table([row | {"cd8": ["neg", "pos"][row["label"]]} for row in rows[100:]], "away.csv")
    if not lacks:
        write_table([row | {"cd8": row["label"]} for row in rows[100:]], "away.csv")
    table = {"train": {"file": "labels.csv", "lacks": lacks}, "away": "away.csv"}
    write_task(table=table, clinical={"markers": "cd8"}, split={"folds": 2}, **FEATURES)
    home, away = analyses()[0]
    assert (home["cohort"], away["cohort"], away["n"]) == ("development", "away", 30)
    assert (home["errors"], away["errors"]) == ("cross-validated", "held out")
    assert bool(home["markers"][0]["reason"]) == bool(lacks)
    assert away["markers"][0]["direction"] == direction
    assert away["markers"][0]["marker_alone"]["value"] == bool(lacks)


def test_a_survival_target_is_split_unasked_and_few_shot_draws_are_not(cli):
    clinical_cohort(clinical=None, targets=[{"kind": "survival", **FOLLOW_UP}], split={"folds": 2})
    assert "log-rank p" in cli("run --encoder mean:f --task task.yaml").out
    clinical_cohort(split={"kind": "few_shot", "k": [2], "draws": 1})
    outcome = cli("run --encoder mean:f --task task.yaml")
    assert outcome.code == 0 and "log-rank" not in outcome.out
    assert "gives no analysis" in outcome.err


def test_bad_cells_are_named_in_a_dry_run(cli):
    rows = clinical_cohort()
    rows[3] |= {"cd8": "<1", "age": ">89", "died": "maybe"}
    write_table(rows)
    outcome = cli("run --encoder mean:f --task task.yaml --dry-run")
    assert outcome.code == 2 and "line 5: 'maybe'" in outcome.err
    rows[3]["died"] = 1
    write_table(rows)
    outcome = cli("run --encoder mean:f --task task.yaml --dry-run")
    assert all(f"line 5: '{cell}'" in outcome.err for cell in ("<1", ">89"))


def test_what_cannot_be_estimated_says_why():
    scores, labels = np.random.default_rng(0).normal(size=40), np.arange(40.0) % 2
    smoker = Covariate("smoker", labels * (np.arange(40) < 20), ("no", "yes"))
    assert "'smoker' separates" in adjustment(BINARY, scores, [smoker], labels, 0).reason
    few = Covariate("age", np.where(np.arange(40) < 6, scores, np.nan))
    assert "too few" in adjustment(BINARY, scores, [few], labels, 0).reason
    assert (
        "no covariate"
        in adjustment(BINARY, scores, [Covariate("a", np.ones(40))], labels, 0).reason
    )
    follow_up = np.column_stack([np.arange(40.0), scores > np.median(scores)])
    split = median_split(scores, follow_up, 0)
    assert split.hazard_ratio is None and not split.low.median_reached
    assert "fewer than 5 events" in split.reason and split.log_rank_p < 0.01
    assert "equal" in median_split(np.zeros(40), follow_up, 0).reason
    assert median_split(scores[:9], follow_up[:9], 0).low is None


@pytest.mark.parametrize(("width", "folds", "repeats"), [(32, 5, 1), (1, 20, 3)])
def test_cross_validated_noise_is_seldom_significant(width, folds, repeats):
    """The model is the first step of a Cox fit. One feature gives the most contrary scores."""
    random, calibrated, usual = np.random.default_rng(0), [], []
    for _ in range(200):
        times, ends = random.exponential(size=(2, 100))
        follow_up = np.column_stack([np.minimum(times, ends), times < ends])
        residuals, noise = follow_up[:, 1] - follow_up[:, 0], random.normal(size=(100, width))
        tests = [rows for _ in range(repeats) for rows in np.split(random.permutation(100), folds)]
        weights = [residuals @ noise - residuals[rows] @ noise[rows] for rows in tests]
        outputs = [noise[rows] @ own for rows, own in zip(tests, weights, strict=True)]
        numbers = np.arange(100 * repeats) // (100 // folds)
        _, scores = patient_scores(np.concatenate(tests), numbers, np.concatenate(outputs))
        split = median_split(scores, follow_up, 1)
        (term, _) = adjustment(
            SURVIVAL, scores, [Covariate("age", random.random(100))], follow_up, 1
        ).terms
        marker = with_marker(SURVIVAL, "m", scores, random.random(100), np.ones(100), follow_up, 1)
        missed = [
            not ratio.ci_low <= 1 <= ratio.ci_high for ratio in (split.hazard_ratio, term.ratio)
        ]
        missed += [not marker.score_alone.ci_low <= 0.5 <= marker.score_alone.ci_high]
        calibrated.append([split.log_rank_p < 0.05, term.p < 0.05, *missed])
        usual.append(median_split(scores, follow_up, 0).log_rank_p < 0.05)
    assert np.mean(calibrated, axis=0).max() <= 0.07 and np.mean(usual) > 0.09


def test_the_interval_of_a_large_ratio_per_sd_allows_for_the_error_of_the_sd():
    """Two patients in a hundred have a wide spread, so the SD is uncertain."""
    random, covered = np.random.default_rng(0), []
    for _ in range(150):
        scores = random.normal(size=500) * np.where(random.random(500) < 0.02, 3, 1)
        follow_up = np.column_stack([random.exponential(np.exp(-2 * scores)), np.ones(500)])
        age = Covariate("age", random.random(500))
        ratio = adjustment(SURVIVAL, scores, [age], follow_up, 0).terms[0].ratio
        covered.append(ratio.ci_low <= np.exp(2 * np.sqrt(0.98 + 0.02 * 9)) <= ratio.ci_high)
    assert np.mean(covered) >= 0.92


def test_a_label_is_as_like_the_follow_up_as_it_is_correlated_with_it():
    follow_up = np.column_stack([np.arange(1.0, 41), np.ones(40)])
    assert correlation_with_hazard(np.arange(40.0), follow_up) < -0.8
    assert correlation_with_hazard(np.ones(40), follow_up) == 0
    assert correlation_with_hazard(np.arange(40.0), follow_up * [1, 0]) == 0


@pytest.mark.parametrize("is_survival", [False, True])
def test_the_error_of_a_concordance_is_the_jackknifes(is_survival):
    random = np.random.default_rng(0)
    values, events = random.integers(0, 12, 120), random.integers(0, 2, 120)
    times = random.integers(1, 9, 120) - values // 4 if is_survival else 1 - events
    outcomes = np.column_stack([times, events]) if is_survival else events
    rest = ~np.eye(120, dtype=bool)
    without = np.array([concordance_index(times[r], -values[r], events[r]) for r in rest])
    moves = concordance_index(times, -values, events) - without
    found = influences(SURVIVAL if is_survival else BINARY, outcomes.astype(float), values)
    assert found == pytest.approx(moves, rel=0.04, abs=1e-9)


def test_a_published_median_is_nobodys_time_and_counts_are_coarse():
    random = np.random.default_rng(0)
    scores, times, events = np.arange(200.0), random.exponential(400, 200), random.random(200) < 0.8
    low = median_split(scores, np.column_stack([times, events]), 0).low
    exact = KaplanMeierFitter().fit(times[:100], events[:100]).median_survival_time_
    failures = sorted(times[:100][events[:100]])
    around = failures[failures.index(exact) - 2 :][:5]
    assert low.smoothed_median == round(np.mean(around)) != round(exact)
    assert (low.events, low.median_survival) == (None, None)
    assert low.events_at_least % 5 == 0 and 0 <= len(failures) - low.events_at_least < 5
    # The curve reaches one half at its last event, which has none after it to be averaged with.
    late = median_split(scores[:20], np.column_stack([scores[:20], scores[:20] % 10 < 5]), 0).low
    assert late.median_reached and late.smoothed_median is None
    few = median_split(scores, np.column_stack([times, scores < 4]), 0)
    assert (few.low, few.log_rank_p) == (None, None)


def test_values_that_a_few_patients_have_get_no_figure():
    random = np.random.default_rng(0)
    (scores, age), labels = random.normal(size=(2, 60)), np.arange(60.0) % 2
    rare = np.pad([1.0, 2, 3, 4], (0, 56))
    marker = with_marker(BINARY, "fusion", scores, rare, np.ones(60), labels, 0)
    assert marker.marker_alone is marker.combined is marker.direction is None
    covariates = [Covariate("age", age), Covariate("lines", rare)]
    covariates += [Covariate("outlier", np.where(rare == 1, 999, age))]
    covariates += [Covariate("male", np.sign(rare), ("no", "yes"))]
    adjusted = adjustment(BINARY, scores, covariates, labels, 0)
    assert [term.column for term in adjusted.terms] == [None, "age"]
    assert all(f"'{name}' is left out" in adjusted.reason for name in ("lines", "outlier", "male"))


def test_one_patient_who_lacks_a_value_cannot_be_told_by_subtraction():
    rows = clinical_cohort(split={"folds": 2})
    for i, row in enumerate(rows):
        row |= (
            dict.fromkeys(("cd8", "age", "months"), "") if i < 2 else {"cd8": i // 2, "age": i // 4}
        )
    write_table(rows)
    (found,), _ = analyses()
    split, (marker,) = found["median_split"], found["markers"]
    assert {split["n"], marker["n"], found["adjustment"]["n"]} == {"all but a few"}
    assert split["low"]["n"] is marker["score_alone"] is None and marker["combined"]
    tables = "\n".join(analysis_tables({"mean:f": [Analysis(**found)]}))
    assert tables.count("all but a few of 80") >= 3 and "the score alone is withheld" in tables


def test_an_analysis_of_an_earlier_release_opens_whole_and_is_not_shown():
    stored = json.loads((Path(__file__).parents[1] / "stored" / "v2" / "analysis.json").read_text())
    analysis = Analysis(**stored)
    assert analysis.model_dump(exclude_unset=True) == stored
    (text,) = analysis_tables({"mean:f": [analysis]})
    assert "Run the task again" in text and not any(character.isdigit() for character in text)


def test_the_stored_analysis_of_version_3_opens_whole_and_is_shown():
    stored = json.loads((Path(__file__).parents[1] / "stored" / "v3" / "analysis.json").read_text())
    analysis = Analysis(**stored)
    assert analysis.model_dump(exclude_unset=True) == stored
    tables = "\n".join(analysis_tables({"mean:f": [analysis]}))
    assert f"about {stored['median_split']['low']['smoothed_median']:g}" in tables


def test_lung_survival(shared):
    folder = shared / "features" / "hipt_tcga_nsclc"
    write_task(
        table=str(folder / "labels.csv"),
        columns={"slide": "slide_id", "patient": "case_id"},
        features={"f": str(folder / "slide_embeddings.npz")},
        targets=[{"kind": "survival", "time": "survival_months", "censored": "censorship"}],
        clinical={"covariates": ["age", "is_female"]},
    )
    (found,), _ = analyses()
    split, adjusted = found["median_split"], found["adjustment"]
    events = split["low"]["events_at_least"] + split["high"]["events_at_least"]
    assert 337 - 8 <= events <= 337 and adjusted["n"] == 839
    assert split["hazard_ratio"]["ci_low"] > 1 and adjusted["terms"][0]["ratio"]["ci_low"] > 1
