"""Time the multi-label probe on SIMULATED embeddings, beside one scikit-learn fit a label.

    python benchmarks/multilabel_probe.py [--units 34000] [--width 1280] [--labels 1611]

Both fit the same objective at the same C. scikit-learn runs L-BFGS on float32 columns, standardised
once and outside its time, on a sample of labels that spans the prevalences. It gets the best of its
thread settings, and is also run at a tolerance ten times as loose as its default. Our time includes
standardising. If OPENBLAS_CORETYPE is set, unset it: it can slow either side.
"""

import argparse
import os
import resource
import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter, process_time
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from tabulate import tabulate
from threadpoolctl import threadpool_limits

from slidebench import TrainingData
from slidebench_plugins.protocols.linear import fit_logistic

T = TypeVar("T")
Embeddings, Labels = NDArray[np.float32], NDArray[np.int8]


def simulate(units: int, width: int, labels: int) -> tuple[Embeddings, Labels]:
    """Variance falls as 1 / rank across mixed axes. Prevalence rises from 0.3% to 30%."""
    random = np.random.default_rng(0)
    factors = random.standard_normal((units, width), np.float32)
    spectrum = np.arange(1, width + 1, dtype=np.float32) ** -0.5
    mixing = np.linalg.qr(random.standard_normal((width, width), np.float32))[0]
    effects = random.standard_normal((labels, width), np.float32) * spectrum
    effects *= random.uniform(0.5, 2, (labels, 1)) / np.linalg.norm(effects, axis=1, keepdims=True)
    risks = effects @ factors.T
    truth = np.empty((units, labels), np.int8)
    for label, prevalence in enumerate(np.geomspace(0.003, 0.3, labels)):
        risk = risks[label] + random.logistic(size=units)
        truth[:, label] = risk > np.quantile(risk, 1 - prevalence)
    return factors @ (spectrum[:, None] * mixing) + 1, truth


def one_fit_a_label(
    scaled: Embeddings, labels: Labels, c: float, tolerance: float, threads: int
) -> list[LogisticRegression]:
    with threadpool_limits(threads):
        model = partial(LogisticRegression, C=c, class_weight="balanced", tol=tolerance)
        return [model(max_iter=1000).fit(scaled, label) for label in labels.T]


def timed(clock: Callable[[], float], work: Callable[[], T]) -> tuple[float, T]:
    start = clock()
    result = work()
    return clock() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--units", type=int, default=34_000)
    parser.add_argument("--width", type=int, default=1280)
    parser.add_argument("--labels", type=int, default=1611)
    parser.add_argument("--test-units", type=int, default=6000)
    parser.add_argument("--sample", type=int, default=12, help="labels that scikit-learn fits")
    parser.add_argument("--c", type=float, default=3e-4)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, on one thread")
    parser.add_argument("--tuned", action="store_true", help="also time a fit that chooses C")
    arguments = parser.parse_args()
    units, c, count = arguments.units, arguments.c, arguments.labels
    clock = process_time if arguments.cpu_time else perf_counter

    embeddings, labels = simulate(units + arguments.test_units, arguments.width, count)
    train, test = embeddings[:units], embeddings[units:]
    sample = ((np.arange(arguments.sample) + 0.5) * count / arguments.sample).astype(int)
    sample = sample[labels[units:, sample].any(axis=0)]
    auroc = partial(roc_auc_score, labels[units:, sample])

    runs = {"slidebench": (TrainingData(train, labels[:units], 2, [], 0, kind="biomarkers"), c)}
    if arguments.tuned:
        pair = np.arange(units // 10, units), np.arange(units // 10)
        data = TrainingData(train, labels[:units], 2, [pair], 0, refit=False, kind="biomarkers")
        runs["slidebench, choosing C on a tenth of the rows"] = data, None
    results = {}
    with threadpool_limits(arguments.threads):
        for name, (data, strength) in runs.items():
            seconds, predict = timed(clock, partial(fit_logistic, data, strength, True))
            results[name] = seconds, predict(test)[:, sample]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gigabytes = peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)

    scaler = StandardScaler().fit(train)
    baseline = partial(one_fit_a_label, scaler.transform(train), labels[:units, sample], c)
    for tolerance in (1e-4, 1e-3):
        tries = {n: timed(clock, partial(baseline, tolerance, n)) for n in {1, arguments.threads}}
        threads, (seconds, models) = min(tries.items(), key=lambda item: item[1][0])
        scaled = scaler.transform(test)
        probabilities = np.column_stack(
            [expit(model.decision_function(scaled)) for model in models]
        )
        name = f"scikit-learn, tolerance {tolerance:g}, {threads} thread(s), extrapolated"
        results[name] = seconds * count / len(sample), probabilities

    our_seconds, ours = results["slidebench"]
    rows = [
        (
            name,
            seconds,
            seconds / our_seconds,
            auroc(probabilities),
            np.abs(probabilities - ours).max(),
        )
        for name, (seconds, probabilities) in results.items()
    ]
    print(
        f"SIMULATED: {count:,} labels on {units:,} x {arguments.width:,}, C = {c:g}, "
        f"{arguments.threads} thread(s), {'CPU' if arguments.cpu_time else 'wall'} time\n"
        f"Peak memory {gigabytes:.1f} GB, data included. Mean AUROC of {len(sample)} labels.\n"
    )
    headers = ("fit", "seconds", "ratio", "test AUROC", "largest gap in probability")
    print(tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", ".4f", ".1e")))


if __name__ == "__main__":
    main()
