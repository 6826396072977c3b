"""One encoder on a design: for each split, pretrain, fit and predict."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby, starmap
from threading import Lock
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from slidebench.cache.keys import digest_of, key_of, spec_key
from slidebench.cohort.design import Design, TargetData
from slidebench.cohort.folds import Fold
from slidebench.errors import SlideError, UserError
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.plan import Plan
from slidebench.evaluation.pretraining import Trainable
from slidebench.features.embeddings import embed_units
from slidebench.models.model import Model
from slidebench.parallel import core_count, map_ahead, sharers, thread_pool
from slidebench.plugin.code import load_code
from slidebench.plugin.interface import TrainingData
from slidebench.plugin.specs import SlideEncoderSpec
from slidebench.plugin.tracking import refuse_untracked
from slidebench.results.predictions import FoldPredictions, Outputs, Predictions, group_predictions
from slidebench.stats.biomarkers import youden_thresholds
from slidebench.stats.metrics import Floats, Labels
from slidebench.targets.kinds import TargetKind
from slidebench.terminal import log, progress

if TYPE_CHECKING:
    from torch import nn

# @@ What the stratum alone, such as the cancer type, predicts.


_PRIOR_UNITS = 5
"""A stratum's rates lean towards everyone's, as if it had this many more units."""


def predict_from_stratum(
    kind: TargetKind, labels: NDArray[Any], classes: int, strata: Labels, wanted: Labels
) -> Floats:
    """Outputs, as a protocol gives them, for units in the `wanted` strata."""
    if not classes:
        return _mean_or_hazard(kind, labels, strata, wanted)[:, None]
    table = labels if kind.is_panel else kind.members(labels, classes).astype(np.int8)
    overall = (table == 1).sum(0) / np.maximum((table >= 0).sum(0), 1)
    rates = np.empty((len(wanted), table.shape[1]))
    for stratum in np.unique(wanted):
        own = table[strata == stratum]
        rate = ((own == 1).sum(0) + _PRIOR_UNITS * overall) / ((own >= 0).sum(0) + _PRIOR_UNITS)
        rates[wanted == stratum] = rate
    if kind.is_panel:
        return rates
    balanced = rates / overall
    return np.asarray(balanced / balanced.sum(axis=1, keepdims=True))


def _mean_or_hazard(kind: TargetKind, labels: Floats, strata: Labels, wanted: Labels) -> Floats:
    """For survival, the logarithm of events over time at risk."""
    count = max(strata.max(), wanted.max()) + 1

    def totals(values: Floats) -> Floats:
        return np.asarray(np.bincount(strata, values, count) + _PRIOR_UNITS * values.mean())[wanted]

    if not kind.has_times:
        return totals(labels) / totals(np.ones(len(labels)))
    return np.log(totals(labels[:, 1]) / totals(labels[:, 0]))


# @@ From each fold's outputs to the answers that are scored.


def answers_from_strata(design: Design, strata: NDArray[np.intp]) -> list[Predictions]:
    def predict(target: TargetData, fold: Fold) -> Outputs:
        known, wanted = strata[fold.train], strata[target.predicted(fold)]
        labels = target.labels[fold.train]
        return predict_from_stratum(target.kind, labels, target.classes, known, wanted)

    return answers_from(design.targets, "a baseline", starmap(predict, fits_asked(design.targets)))


def fits_asked(targets: Iterable[TargetData]) -> list[tuple[TargetData, Fold]]:
    return [(target, fold) for target in targets for fold in target.all_folds]


def answers_from(
    targets: Sequence[TargetData], label: str, outputs: Iterator[Outputs]
) -> list[Predictions]:
    answers: list[Predictions] = []
    with progress(f"Fitting {label}", sum(len(q.all_folds) for q in targets)) as advance:
        for target in targets:
            fits = []
            for fold in target.all_folds:
                fits.append(as_fit(target, fold, next(outputs)))
                advance(1)
            answers += group_predictions(target, fits)
    return answers


def as_fit(target: TargetData, fold: Fold, outputs: Outputs) -> FoldPredictions:
    tested, counted, thresholds = target.tested(fold), target.counted, None
    checked = len(tested) + len(fold.cross_check)
    if target.groups:
        calls = target.labels[fold.validation][:, counted]
        thresholds = youden_thresholds(calls, outputs[checked:, counted])
    own, cross_check = outputs[: len(tested), counted], outputs[len(tested) : checked, counted]
    return FoldPredictions(tested, own, len(fold.train), thresholds, cross_check)


# More threads would only queue for the interpreter. A fit holds several copies of its embeddings.
_MAX_THREADS = 8
_EMBEDDING_BYTES_AT_ONCE = 500_000_000


@dataclass(frozen=True)
class Evaluation:
    plan: Plan
    design: Design
    seed: int
    name: str
    protocol_name: str
    answers: list[Predictions]
    encoder: Encoder | None = None
    embeddings: NDArray[np.float32] | None = None
    """A frozen encoder's. One that pretrains in each split gives its last split's."""
    embedding_precision: str | None = None
    notes: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    timings: dict[str, float] = field(default_factory=dict)


def stratum_baseline(plan: Plan, design: Design, seed: int) -> Evaluation:
    answers = answers_from_strata(design, design.strata())
    return Evaluation(plan, design, seed, "stratum-only", "prevalence", answers)


class Fitter(Trainable):
    def __init__(
        self, plan: Plan, encoder: Encoder, design: Design, seed: int, device: str
    ) -> None:
        super().__init__(plan, encoder, design, seed, device)
        protocol = encoder.protocol
        self.targets = [q for q in design.targets if q.kind.label_kind in protocol.fits]
        self._namespace = plan.cache.namespace("predictions", spec_key(protocol), protocol.name)
        self._timings: dict[str, float] = defaultdict(float)
        self._clock, self._running, self._since = Lock(), 0, 0.0
        self._notes: list[str] = []
        self.states: list[str] = []
        """A key for each state of the encoder that has been prepared."""
        self._offered: bytes | None = None
        self._embeddings = np.empty((len(design.units), 0), np.float32)
        self._precision: str | None = None

    def evaluate(self) -> Evaluation:
        encoder = self.encoder
        answers = []
        for is_shared, alike in groupby(self.targets, self._runs_side_by_side):
            targets = list(alike)
            if is_shared:
                answers += self._answer_in_threads(targets)
            else:
                outputs = starmap(self.predict, fits_asked(targets))
                answers += answers_from(targets, encoder.name, outputs)
        return Evaluation(
            *(self.plan, self.design, self.seed, encoder.name, encoder.protocol_name, answers),
            encoder=encoder,
            embeddings=self._embeddings if self._embeddings.size else None,
            embedding_precision=self._precision,
            notes=self._notes,
            digests={"features": key_of(self.inputs.keys), "encoder": key_of(self.states)},
            timings=self._timings,
        )

    def predict(self, target: TargetData, fold: Fold) -> Outputs:
        """For `question.predicted(fold)`, from the cache if it has them."""
        self.prepare(fold)
        with self._one_blas_thread() if self._runs_side_by_side(target) else nullcontext():
            return self._predict(target, fold)

    def _runs_side_by_side(self, target: TargetData) -> bool:
        """Biomarkers are one large fit already, which is better off with all the BLAS threads."""
        is_safe = self.encoder.protocol.thread_safe and self.encoder.is_frozen
        return is_safe and not target.kind.is_panel

    def _answer_in_threads(self, targets: Sequence[TargetData]) -> list[Predictions]:
        pairs = fits_asked(targets)
        self.prepare(pairs[0][1])
        fitting = _EMBEDDING_BYTES_AT_ONCE // (sharers() * self._embeddings.nbytes)
        threads = max(1, min(core_count(), _MAX_THREADS, fitting))
        with self._one_blas_thread(), thread_pool(threads) as pool:
            outputs = map_ahead(pool, lambda pair: self._predict(*pair), pairs, 4 * threads)
            return answers_from(targets, self.encoder.name, outputs)

    def _one_blas_thread(self) -> AbstractContextManager[Any]:
        """However many fits are under way, so that their number changes no digit."""
        limit: AbstractContextManager[Any] = self._thread_pools.limit(limits=1, user_api="blas")
        return limit

    @cached_property
    def _thread_pools(self) -> Any:
        _ = self._build  # Its imports may bring a BLAS of their own.
        return ThreadpoolController()

    @cached_property
    def _build(self) -> Callable[..., Any]:
        return load_code(self.encoder.protocol.build)

    def _predict(self, target: TargetData, fold: Fold) -> Outputs:
        key = self._key(target, fold)
        if (probabilities := self._kept(key)) is None:
            probabilities = self._fit_fold(
                target, fold, key, partial(self.new_encoder, fold.half_sample)
            )
            refuse_untracked(self.encoder.protocol, self.encoder.model.spec)
            self._namespace.put(key, {"probabilities": probabilities}, {})
            self.snapshot(key).unlink(missing_ok=True)
        return probabilities

    def refit(
        self, target: TargetData, fold: Fold, new_encoder: Callable[[], "nn.Module"]
    ) -> tuple[Outputs, Outputs | None]:
        """Fine-tunes what `new_encoder` gives, and keeps nothing. Returns its predictions, and
        those that the cache has."""
        self.prepare(fold)
        key = self._key(target, fold)
        found = self._fit_fold(target, fold, key, new_encoder)
        self.snapshot(key).unlink(missing_ok=True)
        return found, self._kept(key)

    def _key(self, target: TargetData, fold: Fold) -> str:
        labels, wanted = target.labels[fold.train_val], target.predicted(fold)
        arrays = [
            labels,
            fold.train_val,
            wanted,
            *(rows for pair in fold.inner_folds for rows in pair),
        ]
        precision = self.plan.exact and self.encoder.protocol.trains_encoder
        content = [digest_of(each.tobytes()) for each in arrays]
        seed = self.seed + fold.half_sample
        return key_of(
            self._namespace.folder.name, self.states[-1], seed, fold.refit, precision, content
        )

    def _kept(self, key: str) -> Outputs | None:
        kept = self._namespace.arrays(key, "probabilities")
        return np.asarray(kept["probabilities"]) if kept else None

    def _fit_fold(
        self, target: TargetData, fold: Fold, key: str, start: Callable[[], "nn.Module"]
    ) -> Outputs:
        labels, wanted = target.labels[fold.train_val], target.predicted(fold)
        embeddings = self._embeddings[fold.train_val]
        # Half-samples differ in their seed too, so that they show the luck of training itself.
        seed = self.seed + fold.half_sample
        data = TrainingData(
            embeddings,
            labels,
            target.classes,
            fold.inner_folds,
            seed,
            fold.refit,
            kind=target.kind.label_kind,
        )
        inputs: Any = self._embeddings[wanted]
        if self.encoder.protocol.trains_encoder:
            from slidebench.training.loop import Finetuner

            setting = replace(self.setting, seed=seed, snapshot=self.snapshot(key))
            data = replace(
                data, finetuning=Finetuner(self.cases.take(fold.train_val), start, setting)
            )
            inputs = self.cases.take(wanted)
        shape = len(wanted), len(target.outputs)
        try:
            with self._timed("fit_s"):
                return self._fit(data, inputs, shape)
        except (UserError, ValueError) as error:
            may_pass = isinstance(error, SlideError) or isinstance(error.__cause__, OSError)
            if may_pass or not fold.half_sample:
                raise
            # A protocol may need more patients than a half has, which must not cost the score.
            return np.full(shape, np.nan)

    def new_encoder(self, half_sample: int = 0) -> "nn.Module":
        """As the split that was last prepared starts from."""
        return self._model.start(self.inputs.widths, seed=self.seed + half_sample)

    def prepare(self, fold: Fold) -> None:
        """Pretrain and embed, unless the split before offered pretraining the same units."""
        offered = fold.pretrain.tobytes() if self.encoder.pretrains else b""
        if offered == self._offered:
            return
        self._offered = offered
        self._model: Model[SlideEncoderSpec] = self.encoder.model
        if self.encoder.pretrains:
            with self._timed("pretrain_s"):
                self._model = pretrained = self.pretrained(fold.pretrain)
            for note in (note for note in pretrained.notes if note not in self._notes):
                self._notes.append(note)
                log.info("%s: %s", self.encoder.model.spec.name, note)
        if self.encoder.protocol.trains_encoder:
            state = key_of(self._model.key(self.inputs.widths), self.inputs.keys)
        else:
            with self._timed("embed_s"):
                cache, exact = self.plan.cache, self.plan.exact
                found = embed_units(self._model, self.inputs, cache, self.device, exact)
            self._embeddings, state, self._precision = found.vectors, found.key, found.precision
        self.states.append(state)

    def _fit(self, data: TrainingData, inputs: Any, shape: tuple[int, int]) -> Outputs:
        protocol = self.encoder.protocol
        predictor = self._build(data, **protocol.options)
        dtype = np.float32 if data.kind == "biomarkers" else np.float64
        found: Outputs = np.asarray(predictor(inputs), dtype)
        if found.shape != shape or not np.isfinite(found).all():
            raise UserError(
                f"The protocol {protocol.name} must give finite outputs of shape "
                f"{list(shape)}; it gave {list(found.shape)}."
            )
        return found

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        """Fits that overlap count once."""
        with self._clock:
            self._since = self._since if self._running else perf_counter()
            self._running += 1
        try:
            yield
        finally:
            with self._clock:
                self._running -= 1
                self._timings[name] += 0 if self._running else perf_counter() - self._since
