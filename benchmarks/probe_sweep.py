"""Time a sweep of linear probes on SIMULATED embeddings, beside the scikit-learn loop.

    python benchmarks/probe_sweep.py [--units 400] [--width 6144] [--targets 74] [--classes 2]

For each target and each of 5 folds, both sides standardise the training rows, choose among 17
strengths by balanced log loss on the same 5 inner folds, refit, predict, and take the AUROC of 200
bootstrap samples of the fold: 1,000 a target.

Our time is that of `slidebench.run` on an .npz with an empty cache, so it includes reading,
splitting, importing torch and writing the result. scikit-learn is handed its arrays and folds. It
runs L-BFGS on float32 at its default tolerance, with the best of three thread settings, on a sample
of folds that spans the prevalences, and its time is scaled up. Its `plain` loop starts each fit
afresh, `warm` starts from the last strength's, and `warm-early` also ends the path where we do.
Each is one process, while we fit folds side by side: `--cpu-time` compares core for core.
"""

import argparse
import os
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import numpy as np
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from tabulate import tabulate
from threadpoolctl import ThreadpoolController

import slidebench
from multilabel_probe import timed
from slidebench.cohort.folds import stratified_folds, tuning_folds
from slidebench.files import write_csv
from slidebench.parallel import CORES, core_count
from slidebench_plugins.protocols.linear import CLEAR_LOSS_RISE, STRENGTHS

FOLDS, RESAMPLES_A_FOLD = 5, 200
LOOPS = {
    "plain": (False, np.inf),
    "warm": (True, np.inf),
    "warm-early": (True, CLEAR_LOSS_RISE),
}
Model = partial(LogisticRegression, class_weight="balanced", max_iter=1000)


def simulate(units, width, targets, classes):
    """Variance falls as 1 / rank, to a floor of noise. Prevalence rises from 2.5% to 50%."""
    random = np.random.default_rng(0)
    factors = random.standard_normal((units, min(width, 1024)), np.float32)
    spectrum = np.arange(1, factors.shape[1] + 1, dtype=np.float32) ** -0.5
    embeddings = (factors * spectrum) @ random.standard_normal((len(spectrum), width), np.float32)
    embeddings += 1 + 0.5 * random.standard_normal((units, width), np.float32)
    labels = []
    for prevalence in np.geomspace(max(0.025, 10 / units), 0.5, targets):
        effects = random.standard_normal((len(spectrum), classes)) * spectrum[:, None]
        effects *= random.uniform(1, 4) / np.linalg.norm(effects, axis=0)
        risks = factors @ effects + random.gumbel(size=(units, classes))
        margin = risks[:, 1] - risks[:, 0]
        is_positive = margin > np.quantile(margin, 1 - prevalence)
        labels.append(is_positive.astype(np.intp) if classes == 2 else risks.argmax(axis=1))
    return embeddings, labels


def write_task(folder, ids, embeddings, labels):
    names = [f"t{target}" for target in range(len(labels))]
    np.savez(folder / "embeddings.npz", slide_id=ids, embedding=embeddings)
    write_csv(folder / "labels.csv", ["slide", *names], zip(ids, *labels, strict=True))
    kind = "binary" if labels[0].max() == 1 else "multiclass"
    task = {
        "table": "labels.csv",
        "columns": {"slide": "slide", "patient": "slide"},
        "features": {"simulated": "embeddings.npz"},
        "targets": [{"column": name, "kind": kind} for name in names],
        "split": {"kind": "kfold", "folds": FOLDS},
        "synthetic": True,
    }
    (folder / "sweep.yaml").write_text(yaml.safe_dump(task))
    return folder / "sweep.yaml"


@dataclass
class Fold:
    """One fold as a scikit-learn user would work it."""

    embeddings: np.ndarray
    labels: np.ndarray
    is_test: np.ndarray
    inner: list

    @classmethod
    def of(cls, ids, embeddings, labels, number):
        is_test = stratified_folds(labels, ids.tolist(), FOLDS, 0) == number
        inner = tuning_folds(labels[~is_test], [ids[~is_test].tolist()], 0)
        return cls(embeddings, labels, is_test, inner)

    def predict(self, warm, rise, strengths=STRENGTHS):
        scaler = StandardScaler()
        x, y = scaler.fit_transform(self.embeddings[~self.is_test]), self.labels[~self.is_test]
        parts = [(Model(warm_start=warm), x[a], y[a], x[b], y[b]) for a, b in self.inner]
        losses = []
        for c in strengths:
            losses.append(sum(_validation_loss(c, *part) for part in parts))
            if losses[-1] > rise * min(losses):
                break
        model = Model(C=strengths[np.argmin(losses)]).fit(x, y)
        return model.predict_proba(scaler.transform(self.embeddings[self.is_test]))

    def auroc(self, probabilities, rows=slice(None)):
        truth, scores = self.labels[self.is_test][rows], probabilities[rows]
        scores = scores[:, 1] if scores.shape[1] == 2 else scores
        is_scorable = len(np.unique(truth)) == probabilities.shape[1]
        return roc_auc_score(truth, scores, multi_class="ovr") if is_scorable else np.nan

    def bootstrap(self, probabilities):
        draws = np.random.default_rng(0).choice(
            len(probabilities), (RESAMPLES_A_FOLD, len(probabilities))
        )
        return [self.auroc(probabilities, rows) for rows in draws]


def _validation_loss(c, model, x, y, held_x, held_y):
    probabilities = model.set_params(C=c).fit(x, y).predict_proba(held_x)
    return len(held_y) * log_loss(
        held_y, probabilities, sample_weight=compute_sample_weight("balanced", held_y)
    )


def use_best_threads(fold, clock):
    """numpy and scipy each bring a BLAS pool, and the two can fight over the cores."""
    pools, cores = ThreadpoolController(), core_count()
    of_numpy = pools.select(filepath=[p["filepath"] for p in pools.info() if "numpy" in str(p)])
    settings = {"one thread": pools.select(filepath=[])}
    if cores > 1:
        settings |= {f"{cores} threads": pools, f"{cores} threads in numpy's BLAS": of_numpy}
    pools.limit(limits=1)
    seconds = {}
    for name, chosen in settings.items():
        with chosen.limit(limits=cores):
            seconds[name] = timed(clock, partial(fold.predict, False, np.inf, [1e-3]))[0]
    best = min(seconds, key=seconds.get)
    settings[best].limit(limits=cores)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--units", type=int, default=400)
    parser.add_argument("--width", type=int, default=6144)
    parser.add_argument("--targets", type=int, default=74)
    parser.add_argument("--classes", type=int, default=2)
    parser.add_argument("--sample", type=int, help="folds for scikit-learn (default: by size)")
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, on one core")
    arguments = parser.parse_args()
    units, width, targets = arguments.units, arguments.width, arguments.targets
    clock = process_time if arguments.cpu_time else perf_counter
    os.environ.update({CORES: "1"} if arguments.cpu_time else {})
    warnings.simplefilter("ignore")

    ids = np.array([f"s{unit:07}" for unit in range(units)])
    embeddings, labels = simulate(units, width, targets, arguments.classes)
    with TemporaryDirectory() as name:
        os.environ["SLIDEBENCH_CACHE"] = str(Path(name, "cache"))
        task = write_task(Path(name), ids, embeddings, labels)
        ours, results = timed(
            clock, lambda: slidebench.run("mean:simulated", task, out=Path(name, "results"))
        )
    by_target = {s.target: s.folds for s in results.records[0].scores if s.metric == "auroc"}

    count = arguments.sample or max(1, 50_000_000 // (embeddings.size * arguments.classes))
    count = min(count, targets * FOLDS)
    sample = [((2 * i + 1) * targets // (2 * count), i % FOLDS) for i in range(count)]
    folds = [Fold.of(ids, embeddings, labels[target], number) for target, number in sample]
    threads, scale = use_best_threads(folds[count // 2], clock), targets * FOLDS / count
    rows = [("slidebench.run", ours, 1, np.mean([by_target[f"t{t}"][f] for t, f in sample]))]
    resampling = None
    for name in arguments.loops:
        times, probabilities = zip(
            *(timed(clock, partial(fold.predict, *LOOPS[name])) for fold in folds), strict=True
        )
        resampling = resampling or timed(
            clock, partial(list, map(Fold.bootstrap, folds, probabilities))
        )
        seconds = scale * (sum(times) + resampling[0])
        auroc = np.mean(list(map(Fold.auroc, folds, probabilities)))
        rows.append((f"scikit-learn, {name} loop", seconds, seconds / ours, auroc))
    print(
        f"SIMULATED: {targets} target(s) of {arguments.classes} classes on {units:,} x {width:,}, "
        f"{core_count()} core(s), {'CPU' if arguments.cpu_time else 'wall'} time.\n"
        f"scikit-learn ran {count} of {targets * FOLDS} folds with {threads}, and is scaled up; "
        f"{scale * resampling[0]:.0f} s of it is the bootstrap.\nThe AUROC is over those folds.\n"
    )
    headers = ("sweep", "seconds", "ratio", "mean AUROC")
    print(tabulate(rows, headers, "github", floatfmt=("", ".1f", ".1f", ".4f")))


if __name__ == "__main__":
    main()
