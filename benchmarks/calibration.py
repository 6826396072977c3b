"""How often the tests and intervals are wrong, on SIMULATED embeddings.

    python benchmarks/calibration.py [--replicates 500] [--processes 2] [--seed 0] [STUDY ...]

Each replicate draws a new cohort and goes through the real splits, protocols, scoring and tests.
The truth is the mean over all replicates, so the training set's variance counts as error. A rate
that misses its bar exits 1. calibration_clinical.py does the same for the clinical analyses.
"""

import argparse
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import numpy as np
from tabulate import tabulate
from threadpoolctl import threadpool_limits

from simulated_studies import SKEW, Simulation, Study
from slidebench.evaluation.score import Scorer, Scores
from slidebench.grouping import grouped
from slidebench.report.board.comparing import biomarker_evidence
from slidebench.results.evidence import evidence_of
from slidebench.stats.paired import LEVEL, Estimates, Term, pooled_estimate
from slidebench.stats.rank_tests import friedman, hodges_lehmann, wilcoxon_p
from slidebench.targets.metrics import BUILT_IN

MOST_FALSE_POSITIVES, LEAST_COVERAGE = 0.07, 0.92
TASKS = 8
CONTRASTS = np.array([[1.0, -1, 0], [-1, 0, 1], [1, 0, 0], [0, 1, 0]])
"""A - B, C - A, A and B."""
FOLD_TEST = "t-test over folds"

FIXED = {"kind": "fixed", "column": "side"}
DRAWS = {"kind": "few_shot", "column": "side", "draws": 5}
MORE = ("auprc", "f1", "brier")
HELD_OUT = {"kind": "few_shot", "k": [16], "draws": 3}
STUDIES = {
    "k-fold": Study(targets=3),
    "k-fold, 3 repeats": Study(split={"repeats": 3}, signal=0.8, effort=0.6),
    "k-fold, no signal": Study(signal=0, effort=2),
    "k-fold, no signal, 60": Study(patients=60, signal=0, effort=2),
    "k-fold, no signal, 3 targets": Study(signal=0, targets=3, effort=0.6),
    "k-fold, weak, 1000": Study(patients=1000, signal=0.2),
    "k-fold, easy, 120": Study(patients=120, signal=2.5, npv=0.9),
    "k-fold, 5 positives, some hidden": Study(prevalence=0.025, signal=4, hidden=0.3, effort=0.6),
    "k-fold, 15 positives, some hidden": Study(prevalence=0.075, signal=4, hidden=0.3, effort=0.6),
    "k-fold, 256 wide": Study(width=256, signal=1.8),
    "k-fold, 10 sites held out": Study(split={"group": "site"}, sites=10),
    "fixed, 60 + 400, 64 wide": Study(patients=60, tested=400, split=FIXED, width=64),
    "fixed, 200 + 1000, 64 wide": Study(tested=1000, split=FIXED, width=64, effort=0.6),
    "fixed, 200 + 100, 2 slides each": Study(tested=100, split=FIXED, slides=2, effort=0.6),
    "fixed, easy, 100 + 50": Study(patients=100, tested=50, split=FIXED, signal=2.1),
    "fixed, 200 + 20, 2 positives": Study(tested=20, split=FIXED, prevalence=0.1, effort=0.6),
    "external, 100 + 400": Study(patients=100, tested=400, split={"column": "side"}, effort=0.6),
    "draws of 32 from 100, + 400": Study(patients=100, tested=400, split=DRAWS | {"k": [16]}),
    "one draw of 4, + 200": Study(patients=100, tested=200, split=DRAWS | {"k": [2], "draws": 1}),
    "multiclass, 60": Study("multiclass", 60),
    "multiclass, 1000": Study("multiclass", 1000, signal=0.4, effort=0.6),
    "multiclass, 200 + 200": Study("multiclass", tested=200, split=FIXED, effort=0.6),
    "regression, 60": Study("regression", 60),
    "regression, no signal": Study("regression", signal=0, effort=2),
    "regression, 1000": Study("regression", 1000, signal=0.4),
    "regression, 60 + 400": Study("regression", 60, 400, FIXED),
    "skewed, 60": Study("skewed", 60, effort=2),
    "skewed, 200": Study("skewed", effort=2),
    "skewed, 1000": Study("skewed", 1000),
    "skewed, 200 + 100": Study("skewed", tested=100, split=FIXED, effort=2),
    "survival, 60": Study("survival", 60),
    "survival, no signal": Study("survival", signal=0),
    "survival, 1000": Study("survival", 1000, signal=0.6, effort=0.6),
    "survival, 100 + 200": Study("survival", 100, 200, FIXED, effort=0.6),
    "panel, 400": Study("biomarkers", 400, effort=0.6),
    "panel, no signal, 1000": Study("biomarkers", 1000, signal=0, effort=0.6),
    "panel, draws, 600 + 400": Study("biomarkers", 600, 400, DRAWS | {"k": [150]}, effort=0.6),
    "3 seeds, k-fold": Study(seeds=3, effort=0.4),
    "3 seeds, k-fold, no signal": Study(seeds=3, signal=0, effort=0.4),
    "3 seeds, k-fold, unstable, 600": Study(patients=600, seeds=3, instability=0.8, effort=0.4),
    "3 seeds, fixed, 200 + 400": Study(tested=400, split=FIXED, seeds=3, effort=0.4),
    "3 seeds, fixed, unstable, 200 + 400": Study(
        tested=400, split=FIXED, seeds=3, instability=0.8, effort=0.4
    ),
    "3 seeds, draws of 32, own test sets": Study(split=HELD_OUT, seeds=3, effort=0.4),
    "fine-tuned, 200": Study(is_fine_tuned=True, effort=0.6),
    "fine-tuned, 100 + 400": Study("binary", 100, 400, FIXED, is_fine_tuned=True, effort=0.6),
    "metrics": Study(metrics=MORE),
    "metrics, no signal": Study(signal=0, metrics=MORE),
    "metrics, 5 positives, some hidden": Study(
        prevalence=0.025, signal=4, hidden=0.3, metrics=MORE
    ),
    "metrics, 15 positives, some hidden": Study(
        prevalence=0.075, signal=4, hidden=0.3, metrics=MORE
    ),
    "metrics, 1000, 50 positives, some hidden": Study(
        patients=1000, prevalence=0.05, signal=4, hidden=0.3, metrics=MORE
    ),
    "metrics, 2000, 100 positives": Study(
        patients=2000, prevalence=0.05, signal=1.5, metrics=MORE, effort=0.6
    ),
    "metrics, easy, 600, 60 positives": Study(
        patients=600, prevalence=0.1, signal=3.5, metrics=MORE
    ),
    "metrics, 200 + 100, 10 positives": Study(
        tested=100, split=FIXED, prevalence=0.1, signal=2, metrics=MORE
    ),
    "metrics, multiclass, 60": Study("multiclass", 60, metrics=MORE),
    "retrieval": Study(retrieves=True),
    "retrieval, no signal": Study(signal=0, retrieves=True),
    "retrieval, multiclass, 200 + 200": Study("multiclass", 200, 200, FIXED, retrieves=True),
    "mae, 60": Study("regression", 60, metrics=("mae",)),
    "mae, skewed, 60": Study("skewed", 60, metrics=("mae",), effort=2),
    "mae, skewed, 200": Study("skewed", metrics=("mae",), effort=2),
    "mae, skewed, 200 + 100": Study("skewed", 200, 100, FIXED, metrics=("mae",), effort=2),
}
SUITES = {
    "tasks": ["k-fold", "fixed, 200 + 100, 2 slides each"],
    "tasks, no signal": ["k-fold, no signal"],
}


def outcome(found: Estimates, scores=()) -> np.ndarray:
    """[value, low, high, p] for each contrast. A score has an interval of its own."""
    table = np.array([found.values, *found.interval, found.p])
    for place, score in enumerate(scores[:2]):
        table[1:3, 2 + place] = score.ci_low, score.ci_high
    return table


def of_differences(found: Estimates) -> np.ndarray:
    """For a test that is shown only for differences."""
    table = outcome(found)
    table[1:3, 2:] = np.nan
    return table


def replicate(name: str, seed: int, number: int) -> tuple[list, object]:
    """Outcomes as (row, quantity, table), and the ranked score's evidence for `across_tasks`."""
    study = STUDIES[name]
    with threadpool_limits(1):
        simulation = Simulation(study, [seed, zlib.crc32(name.encode()), number])
        chosen = BUILT_IN.get(simulation.task.metric)
        scorer = Scorer(simulation.task, simulation.design, chosen, is_published=False)
        # Of a design with an external cohort, the last predictions are that cohort's.
        by_encoder = [own[-study.targets :] for own in simulation.predict()]
        scored = [scorer.score(own) for own in by_encoder]
    by_score = grouped((s for own in scored for s in own.scores), lambda s: (s.target, s.metric))
    found, ranked = [], []
    for (target, metric), scores in by_score.items():
        evidence = evidence_of(scores)
        ranked += [evidence] * scores[0].ranked
        if target == "0":
            found.append(((name, metric, ""), "", outcome(evidence.estimate(CONTRASTS), scores)))
        if target == "0" and evidence.training_shares is not None:
            over_folds = replace(evidence, training_shares=None).estimate(CONTRASTS)
            found.append(((name, metric, FOLD_TEST), "", of_differences(over_folds)))
    if study.targets > 1:
        terms = [Term(evidence, 1 / len(ranked), "", 0) for evidence in ranked]
        row = name, "auroc", "mean of the targets"
        found.append((row, "", outcome(pooled_estimate(terms, CONTRASTS))))
    if study.kind == "biomarkers":
        found += single_biomarkers(name, simulation, scored)
    if study.kind == "skewed":
        found = [*without_label_variance(found, by_encoder[0][0])]
    return found, ranked[0]


def single_biomarkers(name: str, simulation: Simulation, scored: list[Scores]) -> Iterator:
    counted = simulation.design.targets[0].counted
    for tables in zip(*(own.by_biomarker for own in scored), strict=True):
        metric = tables[0].metric
        whole = evidence_of([s for own in scored for s in own.scores if s.metric == metric])
        for place, evidence in biomarker_evidence(whole, tables, range(len(counted))).items():
            row = name, metric, "each biomarker"
            yield row, counted[place], of_differences(evidence.estimate(CONTRASTS))


def without_label_variance(found: list, predictions) -> Iterator:
    """A mean of skewed errors is itself too often too low to serve as the truth. The labels' true
    mean square is known, so the truth is corrected by how far the tested ones fall short of it."""
    shortfall = np.exp(2 * SKEW**2) - np.mean(predictions.target.labels[predictions.tested] ** 2)
    for row, quantity, table in found:
        if row[1] == "mse":
            table[0, 2:] += shortfall
        yield row, quantity, table


def across_tasks(title: str, studies: list[list], replicates: int) -> Iterator:
    """Each suite is a random choice of the replicates above, which share no patient."""
    random = np.random.default_rng(0)
    for _ in range(replicates):
        picks = [
            random.choice(len(study), TASKS // len(studies), replace=False) for study in studies
        ]
        chosen = [
            study[i]
            for own in zip(*picks, strict=True)
            for study, i in zip(studies, own, strict=True)
        ]
        for count in (2, TASKS):
            terms = [Term(task, 1 / count, str(i), i) for i, task in enumerate(chosen[:count])]
            found = outcome(pooled_estimate(terms, CONTRASTS))
            yield (f"{count} {title}", "auroc", ""), "", found
        scores = np.transpose([task.values for task in chosen])
        table = np.array([*hodges_lehmann(CONTRASTS @ scores), wilcoxon_p(CONTRASTS @ scores)])
        table[1:3, 2:] = np.nan
        yield (f"{TASKS} {title}", "auroc", "Wilcoxon"), "", table
        if "no signal" in title:
            table = np.full((4, 4), np.nan)
            table[3] = friedman(scores)[1]
            yield (f"{TASKS} {title}", "auroc", "Friedman"), "", table


def rates(name: str, by_quantity: dict) -> list[float | None]:
    """A, C - A, false positives, the coverage of a score and of C - A, and power."""
    is_null, tables, truths = "no signal" in name, [], []
    for own in by_quantity.values():
        means = np.mean(own, axis=0)[0]
        score = means[2:].mean()
        truths += [[0, 0 if is_null else means[1] + means[2] - score, score, score]] * len(own)
        tables += own
    (_, low, high, p), truths = np.transpose(tables, (1, 0, 2)), np.array(truths)
    covered = np.where(np.isnan(low), np.nan, (low <= truths) & (truths <= high)).mean(axis=0)
    called = (p < LEVEL).mean(axis=0)
    found = [*truths.mean(axis=0)[[2, 1]], called[: 1 + is_null].mean(), covered[2:].mean()]
    found += [np.nan, np.nan] if is_null else [covered[1], called[1]]
    return [None if np.isnan(rate) else rate for rate in found]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", help=f"of: {'; '.join(STUDIES)}")
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    if unknown := set(asked.studies) - set(STUDIES):
        parser.error(f"no such study: {unknown}")
    outcomes, tasks = [], defaultdict(list)
    with ProcessPoolExecutor(asked.processes, get_context("spawn")) as pool:
        for name in asked.studies or STUDIES:
            numbers = range(round(asked.replicates * STUDIES[name].effort))
            for found, ranked in pool.map(
                partial(replicate, name, asked.seed), numbers, chunksize=10
            ):
                outcomes += found
                tasks[name].append(ranked)
            print(f"Done: {name}", file=sys.stderr)
    for title, names in SUITES.items():
        if all(len(tasks[name]) >= TASKS for name in names):
            outcomes += across_tasks(title, [tasks[name] for name in names], 4 * asked.replicates)
    tables = defaultdict(lambda: defaultdict(list))
    for row, quantity, table in outcomes:
        tables[row][quantity].append(table)
    rows = [[*row, *rates(row[0], by_quantity)] for row, by_quantity in tables.items()]
    header = ["Study", "Metric", "Other test", "A", "C - A", "False positives"]
    header += ["Coverage of A", "Coverage of C - A", "Power"]
    print(f"SIMULATED embeddings, {asked.replicates} replicates")
    print(tabulate(rows, header, "github", floatfmt=["", "", "", ".2f", ".3f", *[".1%"] * 4]))
    coverages = [rate for row in rows for rate in row[6:8] if rate is not None]
    is_missed = max(row[5] for row in rows) > MOST_FALSE_POSITIVES
    return int(is_missed or min(coverages) < LEAST_COVERAGE)


if __name__ == "__main__":
    sys.exit(main())
