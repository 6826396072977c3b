"""SIMULATED cohorts for calibration.py, fitted through the real splits and protocols.

Encoders A and B are equally good, and C is better. Each is fitted on its own embeddings.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from slidebench import TrainingData
from slidebench.cohort.design import Design, TargetData, Unit
from slidebench.cohort.folds import Fold
from slidebench.cohort.records import Partition, Record
from slidebench.cohort.seeds import Seeds
from slidebench.cohort.splits import Splitter
from slidebench.cohort.training_variance import with_training_variance
from slidebench.evaluation.fitter import as_fit
from slidebench.plugin.interface import RETRIEVED
from slidebench.results.predictions import Predictions, group_predictions
from slidebench.specs.task import TaskSpec
from slidebench.targets.kinds import KINDS
from slidebench.targets.metrics import BUILT_IN
from slidebench_plugins.protocols import linear, neighbours

BETTER = 1.4
"""C's signal, as a multiple of A's."""
CLASS_SHARES = [0.4, 0.3, 0.2, 0.1]
PREVALENCES = np.geomspace(0.05, 0.4, 12)
SKEW = 1.5
"""The standard deviation of a skewed target's logarithm."""


@dataclass(frozen=True)
class Study:
    kind: str = "binary"
    """A kind of target, or "skewed"."""
    patients: int = 200
    """For training, or for cross-validation."""
    tested: int = 0
    """In the test partition. With `split` left as cross-validation, they are an external cohort."""
    split: dict = field(default_factory=dict)
    signal: float = 1.2
    """Between two classes in A's embedding, in standard deviations. With 0, C is no better."""
    width: int = 8
    slides: int = 1
    targets: int = 1
    sites: int = 0
    prevalence: float = 0.4
    hidden: float = 0
    """The share of positives that look like negatives. C shows half of those too."""
    npv: float | None = None
    is_fine_tuned: bool = False
    retrieves: bool = False
    metrics: tuple[str, ...] = ()
    """These are scored beside the usual ones."""
    seeds: int = 1
    instability: float = 0
    """A training sees the signal weakened by a random share of up to this, which is the same for
    all of a seed's folds: bad starting weights."""
    effort: float = 1
    """Its replicates, as a multiple of the usual number."""


class Simulation:
    """One cohort, with its labels, splits and embeddings."""

    def __init__(self, study: Study, seed: list[int]) -> None:
        self.study, self.random = study, np.random.default_rng(seed)
        self.count = study.patients + study.tested
        self.owners = np.repeat(np.arange(self.count), study.slides)
        columns = {"slide": "slide", "site": "site"}
        if study.kind == "biomarkers":
            columns["stratum"] = "stratum"
        spec = {"name": "t", "table": "t", "columns": columns, "slides": "s", "split": study.split}
        if study.kind == "multiclass":
            spec["metric"] = "weighted_kappa"  # The usual metrics are scored too.
        if study.npv:
            spec["clinical"] = {"npv": study.npv}
        self.task = TaskSpec.model_validate(spec)
        self.design = Design([self._unit(i, owner) for i, owner in enumerate(self.owners)])
        targets, seeds = [], tuple(range(seed[-1], seed[-1] + study.seeds))
        # Targets correlate at 0.8 on the latent scale.
        common, signals = 2 * self._normal(self.count), []
        for target in range(study.targets):
            labels, signal = self._labels((common + self._normal(self.count)) / np.sqrt(5))
            target_data = self._target_data(str(target), labels[self.owners], seeds)
            targets.append(with_training_variance(target_data, self.design))
            signals.append(signal)
        self.design = Design(self.design.units, targets, seeds=seeds)
        self.embeddings = self._embeddings(np.mean(signals, axis=0)[self.owners])

    def predict(self) -> list[list[Predictions]]:
        """For A, B and C."""
        return [
            [
                found
                for target in self.design.targets
                for found in self._target_predictions(target, own)
            ]
            for own in self.embeddings
        ]

    def _normal(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape)

    def _unit(self, row: int, patient: int) -> Unit:
        record = Record(
            slide=f"s{row}",
            patient=f"p{patient}",
            unit=f"s{row}",
            site=str(patient % self.study.sites) if self.study.sites else None,
            scanner=None,
            partition=Partition.TEST if patient >= self.study.patients else Partition.TRAIN,
            cohort=None,
            given_partitions=(),
            mpp=None,
            cells={},
            sample=None,
            traits={"stratum": str(patient % 2)},
            place="",
        )
        return Unit(record.unit, (record,))

    def _labels(self, latent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each patient's label, and the [patients, directions] in which it moves an embedding."""
        kind = self.study.kind
        if kind in ("binary", "multiclass"):
            cuts = [1 - self.study.prevalence] if kind == "binary" else np.cumsum(CLASS_SHARES)[:-1]
            partitions = np.split(latent, [self.study.patients])
            labels = np.concatenate(
                [np.searchsorted(np.quantile(s, cuts), s) for s in partitions if len(s)]
            )
            return labels, np.eye(len(cuts) + 1)[labels][:, 1:] - 0.5
        if kind == "biomarkers":
            own = latent[:, None] + self._normal(self.count, len(PREVALENCES))
            ranks = own.argsort(axis=0).argsort(axis=0)
            labels = (ranks < PREVALENCES * self.count).astype(np.int8)
            # Three biomarkers share each direction, as genes of one pathway might.
            return labels, labels.reshape(self.count, 3, -1).sum(axis=1) / np.sqrt(3)
        if kind == "survival":
            death = self.random.exponential(np.exp(-latent))
            censoring = self.random.exponential(1, self.count)
            labels = np.column_stack([np.minimum(death, censoring), death < censoring])
            return labels, latent[:, None] / 2
        return np.exp(SKEW * latent) if kind == "skewed" else latent, latent[:, None] / 2

    def _target_data(self, name: str, labels: np.ndarray, seeds: Seeds) -> TargetData:
        kind, splitter = self.study.kind, Splitter(self.task, self.design, seeds)
        strata, outputs = np.zeros(len(labels), np.intp), ("value",)
        if kind in ("binary", "multiclass"):
            strata, outputs = labels, tuple("abcd"[: labels.max() + 1])
        elif kind == "survival":
            strata = labels[:, 1].astype(np.intp)
        folds = splitter.folds(strata, tuple("abcd"[: strata.max() + 1]), name)
        if kind == "biomarkers" and folds[0].k:
            folds = [self._with_older_patients(fold) for fold in folds]
        cohorts = splitter.cohorts(np.ones(len(labels), bool))
        if kind != "biomarkers":
            usual = KINDS["regression" if kind == "skewed" else kind]
            scored = replace(
                usual, metrics=(*usual.metrics, *map(BUILT_IN.get, self.study.metrics))
            )
            return TargetData(name, scored, outputs, labels, folds, cohorts=cohorts)
        folds = [replace(fold, inner_folds=fold.inner_folds[:1], refit=False) for fold in folds]
        partitions = [rows for fold in folds for rows in (fold.validation, fold.test)]
        counts = np.all([labels[rows].any(axis=0) for rows in partitions], axis=0)
        outputs = tuple(map(str, range(labels.shape[1])))
        return TargetData(
            name, KINDS[kind], outputs, labels, folds, {"all": np.flatnonzero(counts)}
        )

    def _with_older_patients(self, draw: Fold) -> Fold:
        """As under a panel shift, every draw trains on one third and validates on another."""
        older, validation, _ = np.array_split(np.arange(self.study.patients), 3)
        fitted = np.union1d(older, np.setdiff1d(draw.train_val, validation))
        train = np.concatenate([fitted, validation])
        tuning = [(np.arange(len(fitted)), np.arange(len(fitted), len(train)))]
        return replace(draw, train_val=train, inner_folds=tuning)

    def _embeddings(self, signal: np.ndarray) -> np.ndarray:
        """[A B C, units, width]. The noise has variance 1: half is the patient's in every encoder,
        a quarter the patient's in one encoder, and a quarter the slide's."""
        study, width = self.study, self.study.width
        noise = np.sqrt(0.5) * self._normal(self.count, width)
        found = (noise + self._normal(3, self.count, width) / 2)[:, self.owners]
        found += self._normal(3, len(self.owners), width) / 2
        strengths = study.signal * np.array([1, 1, BETTER])[:, None]
        if study.sites:  # Each encoder sees the label more plainly at some sites than at others.
            strengths = strengths * (1 + self._normal(3, study.sites) / 3)
            strengths = strengths[:, self.owners % study.sites]
        is_hidden = self.random.random(self.count) < study.hidden * np.array([[1], [1], [0.5]])
        signal = np.where(is_hidden[:, self.owners, None], -0.5, signal)
        found[..., : signal.shape[2]] += strengths[..., None] * signal
        return found.astype(np.float32)

    def _target_predictions(self, target: TargetData, embeddings: np.ndarray) -> list[Predictions]:
        seed = int(self.random.integers(2**30))
        fits = []
        for fold in target.all_folds:
            own = seed + fold.training_seed - self.design.seeds[0]
            seen = self._as_trained(embeddings, own) if self.study.instability else embeddings
            fits.append(as_fit(target, fold, self._predict(target, fold, seen, own)))
        return list(group_predictions(target, fits))

    def _as_trained(self, embeddings: np.ndarray, seed: int) -> np.ndarray:
        """Blends the signal's direction with the last one, which is noise and is dropped."""
        kept = 1 - self.study.instability * np.random.default_rng(seed).random()
        mixed = kept * embeddings[:, 0] + np.sqrt(1 - kept**2) * embeddings[:, -1]
        return np.column_stack([mixed, embeddings[:, 1:-1]]).astype(np.float32)

    def _predict(self, target: TargetData, fold: Fold, embeddings: np.ndarray, seed: int):
        rows, wanted = fold.train_val, embeddings[target.predicted(fold)]
        data = TrainingData(
            embeddings[rows],
            target.labels[rows],
            target.classes,
            fold.inner_folds,
            seed,
            fold.refit,
            kind=target.kind.label_kind,
        )
        if self.study.is_fine_tuned:
            from small_network import fine_tune

            return fine_tune(data, wanted)
        if self.study.retrieves:
            vote = neighbours.fit_retrieval(data, centre=False)
            return np.hstack([vote(wanted), vote.neighbours(wanted, RETRIEVED)])
        return linear.fit_probe(data, None, True)(wanted)
