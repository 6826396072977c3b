"""Coverage of cross-validated intervals with few positives, on SIMULATED scores. Nothing is fitted.

    python benchmarks/rare_classes.py [--replicates 1000]

Each rate is the worst over the true AUROCs and the two shapes of the positives' scores, with the
least margin and (in brackets) without. A rate that misses its bar exits 1.
"""

import argparse
import sys
from itertools import product

import numpy as np
from scipy.special import ndtr, ndtri
from tabulate import tabulate

from calibration import LEAST_COVERAGE, MOST_FALSE_POSITIVES
from slidebench.stats.intervals import least_margin, score_interval
from slidebench.stats.paired import LEVEL, Evidence

PATIENTS, FOLDS = 200, 5
POSITIVES, AUROCS = (5, 8, 15, 30), (0.6, 0.8, 0.95)
BETTER, PLAIN = 0.04, 4
"""C's gain in AUROC, and how many standard deviations a plain positive stands out."""
CONTRASTS = np.array([[1.0, -1, 0], [-1, 0, 1]])
"""A - B and C - A."""


def simulate(positives: int, auroc: float, is_mixed: bool, replicates: int) -> dict:
    """By metric: [replicates, A B C, folds], and the three true scores. The positives are all
    shifted alike, or else some are plain and the others look like negatives."""
    random, aurocs = np.random.default_rng([positives, is_mixed]), auroc + np.array([0, 0, BETTER])
    if is_mixed:
        shifts, shares = np.full(3, PLAIN), (aurocs - 0.5) / (ndtr(PLAIN / np.sqrt(2)) - 0.5)
    else:
        shifts, shares = np.sqrt(2) * ndtri(aurocs), np.ones(3)
    common, own = (random.standard_normal((replicates, each, PATIENTS)) for each in (1, 3))
    scores = np.sqrt(0.6) * common + np.sqrt(0.4) * own
    is_shifted = random.random((replicates, 1, positives)) < shares[:, None]
    scores[..., :positives] += shifts[:, None] * is_shifted
    cuts, areas, accuracies = shifts / 2, [], []
    for fold in range(FOLDS):
        yes, no = scores[..., fold:positives:FOLDS], scores[..., positives + fold :: FOLDS]
        areas.append((yes[..., None] > no[..., None, :]).mean(axis=(2, 3)))
        accuracies.append(((yes > cuts[:, None]).mean(2) + (no <= cuts[:, None]).mean(2)) / 2)
    accuracy = (ndtr(cuts) + shares * ndtr(cuts) + (1 - shares) * ndtr(-cuts)) / 2
    return {
        "auroc": (np.stack(areas, 2), aurocs),
        "balanced_accuracy": (np.stack(accuracies, 2), accuracy),
    }


def errors(metric: str, folds: np.ndarray, truths: np.ndarray, margin: float) -> list[bool]:
    """Whether A and B are told apart, and whether the intervals of A and C - A miss."""
    ratio, values = 1 / (FOLDS - 1), folds.mean(axis=1)
    ends = np.array([score_interval(metric, own, ratio, None, PATIENTS, margin) for own in folds])
    arms = np.abs(ends - values[:, None]).max(axis=1)
    found = Evidence(values, PATIENTS, folds, ratio, None, arms, margin).estimate(CONTRASTS)
    (_, low), (_, high) = found.interval
    is_covered = ends[0, 0] <= truths[0] <= ends[0, 1], low <= truths[2] - truths[0] <= high
    return [found.p[0] < LEVEL, *np.logical_not(is_covered)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicates", type=int, default=1000)
    replicates, rows, is_missed = parser.parse_args().replicates, [], False
    for positives in POSITIVES:
        cases = [simulate(positives, *each, replicates) for each in product(AUROCS, (False, True))]
        for metric in cases[0]:
            margin, worst = least_margin(metric, [positives, PATIENTS - positives]), []
            for used in (margin, 0):
                found = [
                    [errors(metric, f, c[metric][1], used) for f in c[metric][0]] for c in cases
                ]
                called, *missed = np.mean(found, axis=1).max(axis=0)
                worst.append([called, *(1 - each for each in missed)])
            is_missed |= worst[0][0] > MOST_FALSE_POSITIVES or min(worst[0][1:]) < LEAST_COVERAGE
            rates = [f"{a:.1%} ({b:.1%})" for a, b in zip(*worst, strict=True)]
            rows.append([positives, metric, margin, *rates])
    header = ["Positives", "Metric", "Least margin", "False positives"]
    print(f"SIMULATED scores, {replicates} replicates")
    print(tabulate(rows, [*header, "Coverage of A", "Coverage of C - A"], "github", floatfmt=".3f"))
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
