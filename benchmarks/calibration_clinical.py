"""How often the clinical analyses are wrong, on SIMULATED patients whose truth is known.

    python benchmarks/calibration_clinical.py [--replicates N] [--follow-up SHEET] [SCENARIO ...]

Each replicate draws new patients and goes through the real splits, the `linear` protocol with its
penalty tuned, and the analyses. A rate that misses its bar by two standard errors exits 1.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from tabulate import tabulate
from threadpoolctl import threadpool_limits

from slidebench import TrainingData
from slidebench.cohort.records import Cohort, Partition, Record
from slidebench.cohort.splits import design_or_reasons
from slidebench.evaluation.clinical import analyse
from slidebench.results.predictions import FoldPredictions, Predictions, group_predictions
from slidebench.results.record import Analysis, Estimate
from slidebench.specs.task import TaskSpec
from slidebench.stats.clinical import (
    NotEstimable,
    concordance,
    direction,
    effects,
    percentile_ranks,
)
from slidebench.stats.survival import above_median, log_rank, patient_scores
from slidebench.targets.kinds import KINDS, SURVIVAL
from slidebench_plugins.protocols import cox, linear

BARS = {"p < 0.05": 0.07, "p < 0.005": 0.01, "coverage": 0.92}
SIZES, WIDTH, FOLDS, REPEATS = (60, 200, 1000), 32, 5, 3
USUAL = "usual log-rank (not used)"
FOLLOW_UP = {"time": "months", "event": "died"}
TARGETS = (
    {"kind": "survival", **FOLLOW_UP},
    {"kind": "binary", "column": "response"},
    {"kind": "regression", "column": "burden"},
)
CLINICAL = {"survival": FOLLOW_UP, "markers": "marker", "covariates": ["age", "crp", "smoker"]}
PROTOCOLS = {
    "survival": lambda data: cox.fit_cox(data, None),
    "binary": lambda data: linear.fit_logistic(data, None, True),
    "regression": lambda data: linear.fit_ridge(data, None),
}


@dataclass(frozen=True)
class Scenario:
    replicates: int
    signal: tuple[float, float, float] = (0, 0, 0)
    """For each of `SIZES`, the log hazard ratio per SD of what only the embedding shows."""
    known: float = 0
    """That of age, which the embedding shows too, and of what the marker measures."""


SCENARIOS = {
    "noise": Scenario(500),
    "age only": Scenario(150, known=0.5),
    "weak": Scenario(250, signal=(0.9, 0.45, 0.2), known=0.2),
    "strong": Scenario(150, signal=(1.5, 1.5, 1.5), known=0.5),
}


def draw(random, count: int, signal: float, known: float, is_flat: bool, real=None) -> dict:
    """Returns the columns of new patients. `crp` is skewed, a fifth smoke, and neither matters.
    Unless the embedding `is_flat`, two axes dominate it, as a few do in real ones."""
    shown, age, measured = random.standard_normal((3, count))
    risk = signal * shown + known * (age + measured)
    times, ends = random.exponential(24 * np.exp(-risk)), random.uniform(6, 60, count)
    months, died = np.minimum(times, ends).round(1), times < ends
    if real is not None:
        months, died = real[random.integers(len(real), size=count)].T
    embedding = random.standard_normal((count, WIDTH), np.float32)
    loading = 0 if is_flat else 3
    embedding[:, :2] = np.column_stack([shown, age if known else embedding[:, 1]])
    embedding[:, 2::2] += loading * embedding[:, :1]
    embedding[:, 3::2] += loading * embedding[:, 1:2]
    # As in a trial, those who respond are mostly those who live long without an event.
    benefit = np.log1p(months) - died / 2 + random.normal(0, 0.4, count)
    return {
        "embedding": embedding,
        "months": months,
        "died": died.astype(int),
        "response": (benefit > np.quantile(benefit, 0.6)).astype(int),
        "burden": np.exp(-benefit / 2),
        "marker": measured + random.normal(0, 0.5, count),
        "age": age,
        "crp": random.lognormal(0, 0.7, count),
        "smoker": (random.random(count) < 0.2).astype(int),
    }


def design_of(columns: dict, count: int, is_fixed: bool, target: dict, seed: int):
    """The first `count` patients are cross-validated, and the rest are an external cohort. A fixed
    split is trained on the rest, and tested on the first."""
    others = "test" if is_fixed else "away"
    task = TaskSpec.model_validate(
        {
            "name": "simulated",
            "table": {"train": "train.csv", others: "others.csv"},
            "columns": {"slide": "slide"},
            "slides": "slides",
            "split": {"kind": "fixed"} if is_fixed else {"folds": FOLDS, "repeats": REPEATS},
            "targets": [target],
            "clinical": CLINICAL,
        }
    )
    texts = {name: columns[name].tolist() for name in columns if name != "embedding"}
    blank = Record("", "", "", None, None, Partition.TRAIN, None, (), None, {}, None, {}, "")
    away = replace(blank, partition=Partition.TEST, cohort=None if is_fixed else others)
    records = []
    for row in range(2 * count):
        name, cells = f"{row:05}", {key: f"{values[row]:f}" for key, values in texts.items()}
        cells |= {key: str(texts[key][row]) for key in ("died", "response")}
        like = blank if (row < count) != is_fixed else away
        records.append(replace(like, slide=name, patient=name, unit=name, cells=cells))
    return task, design_or_reasons(task, Cohort(records), None, (seed,))


def analysed(columns: dict, target: dict, seed: int) -> Iterator[tuple]:
    """Yields each design's name, analysis and predictions, and the models that made the scores."""
    embedding = columns["embedding"]
    for is_fixed in (False, True):
        task, design = design_of(columns, len(embedding) // 2, is_fixed, target, seed)
        for target_data in design.targets:
            models, fits = [], []
            for fold in target_data.folds:
                given = (
                    embedding[fold.train_val],
                    target_data.labels[fold.train_val],
                    target_data.classes,
                )
                data = TrainingData(
                    *given, fold.inner_folds, seed, kind=target_data.kind.label_kind
                )
                models.append(PROTOCOLS[target_data.kind.name](data))
                tested = target_data.tested(fold)
                fits.append(
                    FoldPredictions(tested, models[-1](embedding[tested]), len(fold.train_val))
                )
            first, *external = group_predictions(replace(target_data, half_samples=[]), fits)
            by_design = {"fixed": first}
            if not is_fixed:
                once = Predictions(
                    replace(target_data, folds=target_data.folds[:FOLDS]), first.fits[:FOLDS]
                )
                by_design = {"k-fold": once, "k-fold, repeated": first, "external": external[0]}
            found = analyse(task.clinical, design, list(by_design.values()))
            for (name, predictions), analysis in zip(by_design.items(), found, strict=True):
                yield name, analysis, predictions, models


def pooled(fits: list[FoldPredictions]) -> np.ndarray:
    folds = np.repeat(np.arange(len(fits)), [len(fit.units) for fit in fits])
    units = np.concatenate([fit.units for fit in fits])
    return patient_scores(units, folds, np.concatenate([fit.outputs[:, -1] for fit in fits]))[1]


def outcomes_of(columns: dict, kind: str) -> np.ndarray:
    if kind == "binary":
        return columns["response"].astype(float)
    return np.column_stack([columns["months"], columns["died"]]).astype(float)


def truths_of(
    predictions: Predictions, models: list, columns: dict, population: dict
) -> dict[str, float]:
    """Returns what these very models give on a large population. Each of its patients is scored
    by the same folds as one of the tested patients."""
    kind, trains = (
        predictions.target.kind.name,
        [fold.train_val for fold in predictions.target.folds],
    )
    twins = np.resize(predictions.tested, len(population["age"]))
    if len(predictions.fits) == 1:
        mean = np.mean([model(population["embedding"]) for model in models], axis=0)
        fits, trains = (
            [FoldPredictions(np.arange(len(twins)), mean, 0)],
            [np.unique(np.concatenate(trains))],
        )
    else:
        parts = [np.flatnonzero(np.isin(twins, fit.units)) for fit in predictions.fits]
        pairs = zip(parts, models, strict=False)
        fits = [
            FoldPredictions(rows, model(population["embedding"][rows]), 0) for rows, model in pairs
        ]
    scores, outcomes = pooled(fits), outcomes_of(population, kind)
    is_high = above_median(scores)[:, None].astype(float)
    truths = {
        "median split": effects(SURVIVAL, is_high, outcomes_of(population, "survival"))[0].ratio
    }
    if kind == "regression":
        return truths
    terms = [values / values.std() for values in (scores, population["age"], population["crp"])]
    ratios = effects(KINDS[kind], np.column_stack([*terms, population["smoker"]]), outcomes)
    names = ("adjusted score", "age", "crp", "smoker")
    truths |= {name: effect.ratio for name, effect in zip(names, ratios, strict=True)}
    signs = np.zeros(len(twins))
    for fit, train in zip(fits, trains, strict=True):
        signs[fit.units] += direction(
            KINDS[kind], outcomes_of(columns, kind)[train], columns["marker"][train]
        )
    signs *= len(twins) / sum(len(fit.units) for fit in fits)
    marker = signs * percentile_ranks(population["marker"])
    ranks = {"score alone": scores, "marker alone": marker}
    ranks["combined"] = percentile_ranks(scores) + marker
    truths |= {name: concordance(KINDS[kind], outcomes, values) for name, values in ranks.items()}
    return truths | {"gain": truths["combined"] - truths["marker alone"]}


def figures_of(analysis: Analysis) -> Iterator[tuple[str, Estimate | None, float | None, float]]:
    """Yields each figure's name, estimate and p, and the value that chance gives it."""
    yield "median split", analysis.median_split.hazard_ratio, analysis.median_split.log_rank_p, 1
    for term in analysis.adjustment.terms if analysis.adjustment else []:
        yield term.column or "adjusted score", term.ratio, term.p, 1
    for marker in analysis.markers:
        yield "score alone", marker.score_alone, None, 0.5
        yield "marker alone", marker.marker_alone, None, 0.5
        yield "combined", marker.combined, None, 0.5
        yield "gain", marker.gain, None, 0


def replicate(name: str, size: int, index: int, real=None) -> Iterator[tuple[str, str, str, bool]]:
    """Yields (design, figure, rate, whether it happened). Targets and embeddings take turns."""
    scenario, target = SCENARIOS[name], TARGETS[(0, 1, 0, 1, 2)[index % 5]]
    random = np.random.default_rng([list(SCENARIOS).index(name), size, index])
    signal = scenario.signal[SIZES.index(size)]
    world = signal, scenario.known, index % 2 == 0
    columns = draw(random, 2 * size, *world, real if name == "noise" else None)
    population = draw(random, min(30 * size, 15_000), *world) if signal else None
    nulls = {"crp", "smoker"}
    if not signal:
        nulls |= {"adjusted score"} if scenario.known else {"adjusted score", "median split", "age"}
    for design, analysis, predictions, models in analysed(columns, target, index):
        try:
            truths = truths_of(predictions, models, columns, population) if population else {}
        except NotEstimable:
            continue  # The score is constant, and the analyses say so.
        for figure, estimate, p, probability in figures_of(analysis):
            truth = probability if figure in nulls or name == "noise" else truths.get(figure)
            if estimate and truth is not None:
                yield design, figure, "coverage", estimate.ci_low <= truth <= estimate.ci_high
            if p is not None and figure in nulls:
                yield design, figure, "p < 0.05", p < 0.05
                yield design, figure, "p < 0.005", p < 0.005
            elif p is not None and name == "weak":
                yield design, figure, "power", p < 0.05
        if name in ("noise", "weak"):
            times, events = outcomes_of(columns, "survival")[predictions.tested].T
            p = log_rank(times, events, above_median(pooled(predictions.fits))) or 1
            for rate in ["power"] if signal else ["p < 0.05", "p < 0.005"]:
                yield design, USUAL, rate, p < (0.005 if rate == "p < 0.005" else 0.05)


def misses(rate: str, hits: pd.Series) -> bool:
    excess = BARS[rate] - hits.mean() if rate == "coverage" else hits.mean() - BARS[rate]
    return excess > 2 * np.sqrt(BARS[rate] * (1 - BARS[rate]) / len(hits))


def report(found: pd.DataFrame) -> bool:
    """Prints each rate by design and by size, and returns whether any cell missed its bar."""
    print("SIMULATED embeddings and patients, in percent")
    for rate, own in found.groupby("rate", sort=False):
        margins = [
            own.pivot_table("hit", "figure", by, sort=False) for by in ("design", "patients")
        ]
        print(f"\n{rate}\n{tabulate(100 * pd.concat(margins, axis=1), 'keys', floatfmt='.1f')}")
    judged = found[(found["figure"] != USUAL) & (found["rate"] != "power")]
    cells = judged.groupby(["scenario", "patients", "design", "figure", "rate"])["hit"]
    missed = [key for key, hits in cells if misses(key[-1], hits)]
    for key in missed:
        print("Missed:", *key)
    return bool(missed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", help=f"of: {'; '.join(SCENARIOS)}")
    parser.add_argument("--replicates", type=int, help="for each size; by default, 150 to 500")
    parser.add_argument("--sizes", type=int, nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument(
        "--follow-up",
        help="a sheet with case_id, survival_months and censorship, to draw from under `noise`",
    )
    asked = parser.parse_args()
    if unknown := set(asked.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {unknown}")
    real = None
    if asked.follow_up:
        sheet = pd.read_csv(asked.follow_up).groupby("case_id").first()
        real = np.column_stack([sheet["survival_months"], 1 - sheet["censorship"]])
    rows = []
    with threadpool_limits(1):
        for name in asked.scenarios or SCENARIOS:
            for size in asked.sizes:
                for index in range(asked.replicates or SCENARIOS[name].replicates):
                    rows += [(name, size, *row) for row in replicate(name, size, index, real)]
                print(f"Done: {name}, {size} patients", file=sys.stderr)
    columns = ["scenario", "patients", "design", "figure", "rate", "hit"]
    return report(pd.DataFrame(rows, columns=columns))


if __name__ == "__main__":
    sys.exit(main())
