"""Several seeds give one result, whose parts are the results of each seed alone."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import slidebench
from made_up import (
    FIXED,
    external_cohort,
    feature_cohort,
    normal,
    outcome_cohort,
    panel_cohort,
    run,
)
from slidebench import UserError
from slidebench.evaluation.fitter import Fitter
from slidebench.results import predictions
from slidebench.stats.paired import Evidence, Term, pooled_estimate

SEEDS = [1, 4]
COLUMNS = {"slide": "slide", "patient": "patient", "site": "site"}
NOISY = """
import numpy as np
from slidebench import ProtocolSpec

def build(data, noise):
    direction = np.eye(8)[0] + noise * np.random.default_rng(data.seed).normal(size=8)

    def predict(inputs):
        chance = 1 / (1 + np.exp(-inputs @ direction))
        return np.column_stack([1 - chance, chance])

    return predict

SPEC = ProtocolSpec(name="noisy", build=build, options={"noise": 0.5})
"""
FEW_SHOT = {"kind": "few_shot", "k": [4], "draws": 2}
SURVIVAL = [{"name": "os", "kind": "survival", "time": "months", "event": "dead"}]
COHORTS = {
    "k-fold": lambda: feature_cohort(split={"folds": 3}),
    "repeats": lambda: feature_cohort(split={"folds": 2, "repeats": 2}),
    "fixed": lambda: feature_cohort(split=FIXED),
    "external": lambda: external_cohort(split={"folds": 2}),
    "few-shot": lambda: feature_cohort(split=FEW_SHOT | {"column": "split"}),
    "few-shot, own test sets": lambda: feature_cohort(split=FEW_SHOT),
    "panel shift": panel_cohort,
    "panel": lambda: panel_cohort(split={"folds": 2}),
}


def noisy(noise=0.5, encoders="mean:f", **options):
    Path("noisy.py").write_text(NOISY)
    options |= {"protocol": "noisy", "plugins": ["noisy.py"], "options": {"noise": noise}}
    return run(encoders, **options)


def width(results):
    score = results.records[0].scores[0]
    return score.ci_high - score.ci_low


@pytest.mark.parametrize(
    "design", [pytest.param(n, marks=[] if n == "k-fold" else pytest.mark.heavy) for n in COHORTS]
)
def test_a_pooled_score_is_the_mean_of_the_seeds_own_and_fits_nothing_again(design, monkeypatch):
    COHORTS[design]()
    fit = run if "panel" in design else noisy
    alone = [fit(seed=seed) for seed in SEEDS]
    monkeypatch.delattr(Fitter, "_fit_fold")
    pooled = fit(seed=SEEDS[::-1], out="pooled")
    (record,) = pooled.records
    assert record.seeds == SEEDS and record.command[-4:] == ["--seed", "1", "--seed", "4"]
    assert pooled.folders[0].name.endswith("-seeds1+4")
    for score, *own in zip(record.scores, *(r.records[0].scores for r in alone), strict=True):
        assert score.by_seed == pytest.approx([s.value for s in own])
        assert score.value == pytest.approx(np.mean(score.by_seed))
        assert score.n == own[0].n and score.half_samples == own[0].half_samples
    for (seed, rows), results in zip(pooled.predictions.groupby("seed"), alone, strict=True):
        assert seed == results.records[0].seed and "seed" not in results.predictions
        assert rows.score.tolist() == results.predictions.score.tolist()
    assert "2 seeds" in pooled.table()
    assert "2 seeds" in str(slidebench.leaderboard("pooled", check=True))


@pytest.mark.parametrize("split", [FIXED, {"group": "site", "folds": 10}])
def test_seeds_that_change_nothing_leave_the_interval_as_it_was(split):
    feature_cohort(100, signal=0.7, split=split, site_effects=False, columns=COLUMNS)
    assert width(noisy(0, seed=[0, 1, 2])) == pytest.approx(width(noisy(0)), rel=1e-6)


@pytest.mark.heavy
def test_seeds_that_hold_out_other_patients_keep_the_error_of_one_test_set():
    feature_cohort(200, signal=0.7, split=FEW_SHOT)
    alone = [np.var(noisy(0, seed=seed).records[0].scores[0].replicates) for seed in range(4)]
    pooled = np.var(noisy(0, seed=range(4)).records[0].scores[0].replicates)
    assert pooled == pytest.approx(np.mean(alone), rel=0.2)


def test_the_paired_test_adds_the_variance_of_the_seeds_mean():
    feature_cohort(300, split=FIXED)
    results = noisy(1.0, ["mean:f", "max:f"], seed=[0, 1, 2])
    a, b = (record.scores[0] for record in results.records)
    parts = [np.subtract(getattr(a, n), getattr(b, n)) for n in ("replicates", "half_samples")]
    variances = np.array([np.var(part, ddof=1) for part in parts])
    dof = variances.sum() ** 2 / (variances**2 / [a.n - 1, 7]).sum()
    weights = variances.sum(), stats.sem(np.subtract(a.by_seed, b.by_seed)) ** 2
    margin = np.average(stats.t.ppf(0.975, [dof, 2]), weights=weights) * np.sqrt(sum(weights))
    found = slidebench.leaderboard(results).comparisons.iloc[0]
    assert weights[1] > 0 and margin > a.least_margin
    assert found.ci_high - found.difference == pytest.approx(margin, rel=1e-5)
    assert found.test == "paired bootstrap over patients and half-samples, over 3 seeds"


@pytest.mark.parametrize("seeds", [2, 3])
def test_few_seeds_that_agree_by_chance_do_not_make_a_difference_significant(seeds):
    """Each row is a study of no true difference, where the seeds cause most of the error."""
    folds = normal(0, 2000, 1) + 5 * normal(1, 2000, seeds)
    replicates = np.tile([-1, 1.0], (2000, 50))
    evidence = Evidence(folds.mean(1), 100, folds, replicates=replicates, seeds=seeds)
    assert 0.03 < np.mean(evidence.estimate(np.eye(2000)).p < 0.05) < 0.07


def test_a_seed_that_is_bad_on_every_task_does_not_average_out_over_a_suite():
    by_seed = np.array([[0.8, 0.8, 0.6]])
    evidence = Evidence(by_seed.mean(1), 100, by_seed, replicates=np.ones((1, 9)), seeds=3)
    terms = [Term(evidence, 1 / 8, str(task), task) for task in range(8)]
    found = pooled_estimate(terms, np.ones((1, 1)))
    assert found.standard_errors[0] == pytest.approx(stats.sem(by_seed[0]))


def test_other_sets_of_seeds_are_ranked_apart(cli):
    feature_cohort(split=FIXED)
    run(seed=[0, 2])
    assert cli("run --encoder max:f --task task.yaml --seed 0 --seed 1").code == 0
    board = slidebench.leaderboard("results")
    assert board.comparisons.empty and set(board.scores.seeds) == {"0 1", "0 2"}
    assert "seeds 0-1" in str(board) and "seeds 0+2" in str(board)


@pytest.mark.heavy
def test_clinical_analyses_and_site_effects_are_the_first_seed_s():
    outcome_cohort(targets=SURVIVAL, columns=COLUMNS, split={"folds": 2})
    (first,), (pooled,) = run(seed=1).records, run(seed=SEEDS).records
    assert pooled.analyses == first.analyses != []
    assert pooled.site_effects == first.site_effects != []
    assert sum("seed 1 alone" in note for note in pooled.notes) == 2


@pytest.mark.heavy
def test_the_arrays_of_a_large_panel_have_the_seed(monkeypatch):
    panel_cohort()
    columns = ["seed", "fold", "unit", "target"]
    from_csv = run(seed=SEEDS).predictions[columns]
    monkeypatch.setattr(predictions, "MAX_CSV_ROWS", 0)
    from_arrays = run(seed=SEEDS, out="arrays").predictions[columns]
    pd.testing.assert_frame_equal(from_arrays, from_csv, check_dtype=False)


def test_a_record_whose_seeds_were_edited_is_refused():
    feature_cohort(split=FIXED)
    file = run(seed=SEEDS).folders[0] / "result.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps(record | {"seeds": [1, 4, 5]}))
    with pytest.raises(UserError, match="for each seed"):
        slidebench.leaderboard("results")
    record["scores"][0]["by_seed"][0] += 0.01
    file.write_text(json.dumps(record))
    with pytest.raises(UserError, match="not the means of their folds"):
        slidebench.leaderboard("results", check=True)


@pytest.mark.parametrize(
    ("seed", "why"),
    [([0, 1, 0], "0 is given twice"), (-1, "-1 is not"), ([], "at least"), ("01", "'01' is not")],
)
def test_bad_seeds_are_refused_before_the_task_is_read(seed, why):
    for command in (slidebench.run, slidebench.dry_run):
        with pytest.raises(UserError, match=why):
            command("mean:f", "absent.yaml", seed=seed)
