"""How often the tests and intervals are wrong, on SIMULATED embeddings whose truth is known.

    python benchmarks/calibration.py [--replicates 2000] [--processes 2] [--tuned] [DESIGN ...]

Encoders A and B are equally good, and C is better. Each replicate draws new patients and goes
through the real splits, linear probe, scoring and tests. Labels and splits are drawn anew every
50 replicates. The probe's penalty is fixed unless --tuned. A rate that misses its bar exits 1.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context

import numpy as np
from scipy.special import logit, ndtr
from tabulate import tabulate
from threadpoolctl import threadpool_limits

from slidebench import TrainingData
from slidebench.cohort.answers import Answer, Fit
from slidebench.cohort.folds import Splitter
from slidebench.cohort.questions import Design, Question, Unit
from slidebench.cohort.records import Record, Side
from slidebench.grouping import grouped
from slidebench.report.board.comparing import evidence_of
from slidebench.runner.scoring import Scorer
from slidebench.specs.task import TaskSpec
from slidebench.stats.paired import LEVEL
from slidebench.stats.pooled import Term, pooled_estimate
from slidebench.stats.ranks import hodges_lehmann, wilcoxon_p
from slidebench_plugins.protocols.linear import fit

MOST_FALSE_POSITIVES, LEAST_COVERAGE = 0.07, 0.92
WIDTH, LOT, TASKS = 8, 50, 8
UNTUNED = 0.001
BETTER = 1.4
"""C's distance between the classes, as a multiple of A's."""
CLASSES = ("no", "yes")
CONTRASTS = np.array([[1.0, -1, 0], [-1, 0, 1], [1, 0, 0]])
"""A - B, C - A and A."""


@dataclass(frozen=True)
class Study:
    split: dict
    trained: int = 200
    tested: int = 0
    slides: int = 1
    targets: int = 1
    distance: float = 1.2
    """Between the classes in A's embedding, in standard deviations."""


FIXED = {"kind": "fixed", "column": "side"}
NO_SIGNAL = "k-fold, no signal"
STUDIES = {
    "fixed": Study(FIXED, tested=100),
    "fixed, 2 slides a patient": Study(FIXED, tested=100, slides=2),
    "fixed, small and easy": Study(FIXED, tested=50, distance=2.1),
    "k-fold": Study({"repeats": 3}, targets=3),
    NO_SIGNAL: Study({"repeats": 3}, targets=3, distance=0),
    "draws": Study({"kind": "few_shot", "column": "side", "k": [16], "draws": 5}, tested=100),
}


class Simulation:
    """One set of labels and splits."""

    def __init__(self, study: Study, seed: list[int], c: float | None) -> None:
        self.study, self.c, self.random = study, c, np.random.default_rng(seed)
        patients = study.trained + study.tested
        self.owners = np.repeat(np.arange(patients), study.slides)
        # Targets correlate at 0.8 on the latent scale, and 40% of patients are positive.
        latent = 2 * self._normal(patients, 1) + self._normal(patients, study.targets)
        self.labels = (latent > np.quantile(latent, 0.6, axis=0))[self.owners].astype(np.intp)
        spec = {"name": "t", "table": "t", "columns": {"slide": "s"}, "slides": "s"}
        task = TaskSpec.model_validate(spec | {"split": study.split})
        design = Design([self._unit(*each) for each in enumerate(self.owners)])
        for target, labels in enumerate(self.labels.T):
            own = task.split.model_copy(update={"repeats": 1} if target else {})
            splitter = Splitter(task.model_copy(update={"split": own}), design, seed[-1])
            folds = splitter.folds(labels, CLASSES, "")
            design.questions.append(Question(str(target), "binary", CLASSES, labels, folds))
        self.questions = design.questions
        about = {"task": "", "encoder": "", "protocol": "", "synthetic": True}
        self.scorer = Scorer(task, design, about)

    def _normal(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape)

    def _unit(self, row: int, patient: int) -> Unit:
        side = Side.TEST if patient >= self.study.trained else Side.TRAIN
        names = f"s{row}", f"p{patient}", f"s{row}"
        return Unit(
            f"s{row}", (Record(*names, None, None, side, None, (), None, {}, None, {}, ""),)
        )

    def embeddings(self) -> np.ndarray:
        """[A B C, units, width]. The noise has variance 1: half is the patient's in every encoder,
        a quarter the patient's in one encoder, and a quarter the slide's."""
        patients, units = self.owners[-1] + 1, len(self.owners)
        noise = np.sqrt(0.5) * self._normal(patients, WIDTH) + self._normal(3, patients, WIDTH) / 2
        found = noise[:, self.owners] + self._normal(3, units, WIDTH) / 2
        signal = (self.labels.mean(axis=1) - 0.5) * self.study.distance
        found[..., 0] += np.outer([1, 1, BETTER], signal)
        return found.astype(np.float32)

    def probe(self, question: Question, fold, embeddings: np.ndarray):
        rows = fold.train
        data = TrainingData(embeddings[rows], question.labels[rows], 2, fold.tuning, 0, fold.refit)
        return fit(data, self.c, True)

    def evidence(self, question: Question, fits: list[list[Fit]]) -> dict:
        """By metric: the scores of A, B and C."""
        scores = self.scorer.score(Answer(question, own) for own in fits).scores
        by_metric = grouped(scores, lambda score: score.metric)
        return {metric: [*own[:2], own[-1]] for metric, own in by_metric.items()}

    def given_the_models(self) -> tuple[dict, dict]:
        """Two fits are never exactly equal, so B is A's model on B's view of the test patients."""
        (question,), embeddings = self.questions, self.embeddings()
        (fold,) = question.folds
        a, c = (self.probe(question, fold, embeddings[e]) for e in (0, 2))
        fits = [
            [Fit(fold.test, model(own[fold.test]), len(fold.train))]
            for model, own in zip((a, a, c), embeddings, strict=True)
        ]
        truths = [_truth(a, self.study.distance)] * 2 + [_truth(c, BETTER * self.study.distance)]
        by_metric = dict(zip(("auroc", "balanced_accuracy"), np.transpose(truths), strict=True))
        return self.evidence(question, fits), by_metric

    def fits(self) -> Iterator[tuple[Question, list[list[Fit]]]]:
        embeddings = self.embeddings()[: 3 if self.study.distance else 2]  # Else C is no better.
        for question in self.questions:

            def fitted(own: np.ndarray, fold, question: Question = question) -> Fit:
                outputs = self.probe(question, fold, own)(own[fold.test])
                return Fit(fold.test, outputs, len(fold.fitted))

            yield question, [[fitted(own, fold) for fold in question.folds] for own in embeddings]


def _truth(model, distance: float) -> tuple[float, float]:
    """A linear model's AUROC and balanced accuracy on all possible patients."""
    logits = logit(model(np.eye(WIDTH + 1, WIDTH, -1, dtype=np.float32) / 10)[:, 1])
    bias, weights = logits[0], 10 * (logits[1:] - logits[0])
    shift, offset = np.array([weights[0] * distance, bias]) / np.linalg.norm(weights)
    return ndtr(shift / np.sqrt(2)), (ndtr(shift / 2 + offset) + ndtr(shift / 2 - offset)) / 2


def outcome(terms: list[Term], score=None, truths=None) -> np.ndarray:
    """[value, low, high, p, truth] for each contrast. An unknown truth is NaN."""
    found = pooled_estimate(terms, CONTRASTS)
    table = np.array([found.values, *found.interval, found.p, np.full(3, np.nan)])
    if score:
        table[1:3, 2] = score.ci_low, score.ci_high
    if truths is not None:
        table[4] = CONTRASTS @ truths
    return table


def lot(name: str, c: float | None, index: int, count: int) -> tuple[dict, list]:
    """Outcomes by (design, metric), and each replicate's AUROCs as a task for `across_tasks`."""
    study, outcomes, tasks = STUDIES[name], defaultdict(list), []

    def add(design: str, scores: dict, truths: dict | None = None) -> None:
        for metric, own in scores.items():
            terms = [Term(evidence_of(own), 1, "", 0)]
            outcomes[design, metric].append(outcome(terms, own[0], truths and truths[metric]))
        if design == name:
            tasks.append((evidence_of(scores["auroc"]), truths and truths["auroc"]))

    with threadpool_limits(1):
        simulation = Simulation(study, [list(STUDIES).index(name), index], c)
        for _ in range(count):
            if study.split == FIXED:
                add(name, *simulation.given_the_models())
                continue
            targets = list(simulation.fits())
            once = [simulation.evidence(q, [own[:5] for own in fits]) for q, fits in targets]
            add(name, once[0])
            if study.targets > 1:
                add(f"{name}, 3 repeats", simulation.evidence(*targets[0]))
                terms = [Term(evidence_of(s["auroc"]), 1 / len(once), "", 0) for s in once]
                outcomes[f"{name}, {len(once)} targets of one cohort", "auroc"].append(
                    outcome(terms)
                )
                apart = [replace(term, resamples=str(i), cohort=i) for i, term in enumerate(terms)]
                outcomes[f"{name}, as if independent (not used)", "auroc"].append(outcome(apart))
    return outcomes, tasks


def with_truths(tasks: list) -> list:
    mean = np.mean([evidence.values for evidence, _ in tasks], axis=0) if tasks else None
    return [(evidence, mean if truths is None else truths) for evidence, truths in tasks]


def across_tasks(title: str, tasks: list, replicates: int) -> dict:
    """Each suite is a random choice of the replicates above, which share no patient."""
    random, outcomes = np.random.default_rng(0), defaultdict(list)
    for _ in range(replicates):
        picks = random.choice(len(tasks), TASKS, replace=False)
        chosen, truths = zip(*(tasks[i] for i in picks), strict=True)
        for count in (2, TASKS):
            terms = [Term(each, 1 / count, str(i), i) for i, each in enumerate(chosen[:count])]
            outcomes[f"{count} {title}, mean", "auroc"].append(
                outcome(terms, None, np.mean(truths[:count], axis=0))
            )
        differences = CONTRASTS @ np.transpose([each.values for each in chosen])
        table = [*hodges_lehmann(differences), wilcoxon_p(differences), np.full(3, np.nan)]
        outcomes[f"{TASKS} {title}, Wilcoxon", "auroc"].append(np.array(table))
    return outcomes


def rates(outcomes: list[np.ndarray]) -> list[float | None]:
    """Where training is random too, the truth is the mean over all replicates."""
    value, low, high, p, truth = np.transpose(outcomes, (1, 0, 2))
    truth = np.where(np.isnan(truth), value.mean(axis=0), truth)
    covered, called = ((low <= truth) & (truth <= high)).mean(axis=0), (p < LEVEL).mean(axis=0)
    score, gain = truth[:, 2].mean(), truth[:, 1].mean()
    power = None if np.allclose(value[:, 1], -value[:, 0]) else called[1]
    return [score, gain, called[0], covered[2], covered[1], power]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", help=f"of: {'; '.join(STUDIES)}")
    parser.add_argument("--replicates", type=int, default=2000)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--tuned", action="store_true", help="let the probe choose its penalty")
    asked = parser.parse_args()
    if unknown := set(asked.designs) - set(STUDIES):
        parser.error(f"no such design: {unknown}")
    counts = [min(LOT, asked.replicates - start) for start in range(0, asked.replicates, LOT)]
    outcomes, tasks = defaultdict(list), defaultdict(list)
    with ProcessPoolExecutor(asked.processes, get_context("spawn")) as pool:
        for name in asked.designs or STUDIES:
            work = partial(lot, name, None if asked.tuned else UNTUNED)
            for found, own in pool.map(work, range(len(counts)), counts):
                tasks[name] += own
                for key, each in found.items():
                    outcomes[key] += each
            print(f"Done: {name}", file=sys.stderr)
    for title, names in {"tasks": ("fixed", "k-fold"), "tasks, no signal": [NO_SIGNAL]}.items():
        if len(own := [task for name in names for task in with_truths(tasks[name])]) >= TASKS:
            outcomes |= across_tasks(title, own, asked.replicates)
    rows = [[*key, *rates(each)] for key, each in outcomes.items()]
    header = ["Design", "Metric", "A", "C - A", "False positives"]
    header += ["Coverage of A", "Coverage of C - A", "Power"]
    print(f"SIMULATED embeddings, {asked.replicates} replicates")
    print(tabulate(rows, header, "github", floatfmt=["", "", ".2f", ".3f", *[".1%"] * 4]))
    used = [row for row in rows if "not used" not in row[0]]
    return any(row[4] > MOST_FALSE_POSITIVES or min(row[5:7]) < LEAST_COVERAGE for row in used)


if __name__ == "__main__":
    sys.exit(main())
