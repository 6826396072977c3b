"""A `Fitter` takes one encoder through one design: for each split it pretrains, embeds, fits and
predicts, and it finds in the cache whatever was done before."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby, starmap
from threading import Lock
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from slidebench.cache.keys import digest_of, key_of, spec_key
from slidebench.cohort.design import Design, TargetData
from slidebench.cohort.folds import Fold, Indices
from slidebench.errors import ContractError, Diverged, SlideError, UserError
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.keeping import CachedModel, Keeper, Watched
from slidebench.evaluation.prepare import CohortData
from slidebench.evaluation.pretraining import Trainable
from slidebench.evaluation.small_fits import is_small
from slidebench.features.embeddings import Embedded, embed_units, warn_if_alike
from slidebench.models.model import Model
from slidebench.parallel import core_count, map_ahead, sharers, thread_pool
from slidebench.plugin.code import load_code
from slidebench.plugin.interface import (
    RETRIEVED,
    FitReport,
    Predictor,
    PredictorMembers,
    TrainingData,
)
from slidebench.plugin.specs import SlideEncoderSpec
from slidebench.plugin.tracking import refuse_untracked
from slidebench.results.predictions import (
    NO_NEIGHBOUR,
    FoldPredictions,
    Outputs,
    Predictions,
    group_predictions,
)
from slidebench.stats.biomarkers import youden_thresholds
from slidebench.terminal import log, progress

if TYPE_CHECKING:
    from torch import nn

# More threads would only queue for the interpreter. A fit holds several copies of its embeddings.
_MAX_THREADS = 8
_EMBEDDING_BYTES_AT_ONCE = 500_000_000


class FoldFit(NamedTuple):
    """These are one model's outputs for `target.predicted(fold)`, and its protocol's report."""

    outputs: Outputs
    report: FitReport | None = None
    model: CachedModel | None = None


@dataclass(frozen=True)
class Choice:
    """This says which candidate of the encoder's grid a split used, and why."""

    candidate: int
    scores: Sequence[float | None]
    """Each candidate has its validation score, if it got one. Higher is better."""
    metric: str | None = None
    validation_units: int = 0


@dataclass(frozen=True)
class SiteFit:
    """These predictions answer one question about the site or the scanner."""

    column: Any
    sites: int
    question: Any
    design: Design
    predictions: list[Predictions]
    embeddings: NDArray[np.float32] | None = None
    """A frozen encoder has one for each unit of the design."""


@dataclass(frozen=True)
class Fitted:
    """These are the predictions of one result. A baseline has no `encoder` and nothing after it."""

    name: str
    protocol_name: str
    design: Design
    predictions: list[Predictions]
    encoder: Encoder | None = None
    by_site: Sequence[SiteFit] = ()
    embeddings: NDArray[np.float32] | None = None
    """An encoder that pretrains in each split gives its last split's, and a fine-tuned one none."""
    embedding_precision: str | None = None
    notes: Sequence[str] = ()
    digests: Mapping[str, str] = field(default_factory=dict)
    timings: Mapping[str, float] = field(default_factory=dict)
    reports: Mapping[str, Sequence[FitReport | None]] = field(default_factory=dict)
    """Each fitted target's title has an item for each of its `folds`."""
    choices: Mapping[str, Sequence[Choice]] = field(default_factory=dict)
    """An encoder with a grid has them, laid out as the `reports` are."""
    models: Mapping[str, Sequence[CachedModel | None]] = field(default_factory=dict)
    """They are laid out as the reports are."""


class Fitter(Trainable):
    def __init__(self, data: CohortData, encoder: Encoder, design: Design, device: str) -> None:
        super().__init__(data, encoder, design, device)
        protocol = encoder.protocol
        self.targets = encoder.fitted_targets(design)
        self.finetunes = bool(self.targets) and protocol.trains_encoder
        self._namespace = self.plan.cache.namespace(
            "predictions", spec_key(protocol), protocol.name
        )
        self._timings: dict[str, float] = defaultdict(float)
        self._clock, self._running, self._since = Lock(), 0, 0.0
        self._notes: list[str] = []
        self._reports: dict[str, list[FitReport | None]] = {}
        self._models: dict[str, list[CachedModel | None]] = {}
        self._keeper = Keeper(encoder, design)
        self.states: list[str] = []
        """A key for each state of the encoder that has been prepared."""
        self._offered: tuple[bytes, int] | None = None
        self._embeddings = np.empty((len(design.units), 0), np.float32)
        self._precision: str | None = None

    def fit(self) -> Fitted:
        encoder, predictions = self.encoder, []
        for is_side_by_side, alike in groupby(self.targets, self._runs_side_by_side):
            targets = list(alike)
            if is_side_by_side:
                predictions += self._fit_in_threads(targets)
            else:
                predictions += self._collect(targets, starmap(self.predict, folds_of(targets)))
        return Fitted(
            name=encoder.name,
            protocol_name=encoder.protocol_name,
            design=self.design,
            predictions=predictions,
            encoder=encoder,
            embeddings=self._embeddings if self._embeddings.size else None,
            embedding_precision=self._precision,
            notes=self._notes,
            digests={"features": key_of(self.inputs.keys), "encoder": key_of(self.states)},
            timings=self._timings,
            reports=self._reports,
            models=self._models,
        )

    def predict(self, target: TargetData, fold: Fold, again: bool = False) -> FoldFit:
        """Fits one fold and predicts, or reads the cache unless it is asked to fit `again`."""
        self.prepare(fold)
        with self._one_blas_thread() if self._runs_side_by_side(target) else nullcontext():
            return self._predict(target, fold, again)

    def _collect(self, targets: Sequence[TargetData], fits: Iterator[FoldFit]) -> list[Predictions]:
        def outputs() -> Iterator[Outputs]:
            for (target, fold), fit in zip(folds_of(targets), fits, strict=True):
                if not fold.half_sample:
                    self._reports.setdefault(target.title, []).append(fit.report)
                    self._models.setdefault(target.title, []).append(fit.model)
                yield fit.outputs

        return collect(targets, self.encoder.name, outputs())

    def _runs_side_by_side(self, target: TargetData) -> bool:
        """Biomarkers are one large fit already, which is better off with all the BLAS threads."""
        is_safe = self.encoder.protocol.thread_safe and self.encoder.is_frozen
        return is_safe and not target.kind.is_panel

    def _fit_in_threads(self, targets: Sequence[TargetData]) -> list[Predictions]:
        pairs = folds_of(targets)
        self.prepare(pairs[0][1])
        fitting = _EMBEDDING_BYTES_AT_ONCE // (sharers() * self._embeddings.nbytes)
        threads = max(1, min(core_count(), _MAX_THREADS, fitting))
        with self._one_blas_thread(), thread_pool(threads) as pool:
            fits = map_ahead(pool, lambda pair: self._predict(*pair), pairs, 4 * threads)
            return self._collect(targets, fits)

    def _one_blas_thread(self) -> AbstractContextManager[Any]:
        """Each fit gets one thread however many are under way, so that no digit depends on that."""
        limit: AbstractContextManager[Any] = self._thread_pools.limit(limits=1, user_api="blas")
        return limit

    @cached_property
    def _thread_pools(self) -> Any:
        _ = self._build  # Its imports may bring a BLAS of their own.
        return ThreadpoolController()

    @cached_property
    def _build(self) -> Callable[..., Any]:
        return load_code(self.encoder.protocol.build)

    def _predict(self, target: TargetData, fold: Fold, again: bool = False) -> FoldFit:
        key = self.key(self.states[-1], target, fold)
        outputs, metadata = self.cached(key), self._namespace.metadata(key) or {}
        if again or outputs is None or self._keeper.must_refit(target, fold, metadata):
            outputs, metadata = self._fit_and_cache(key, target, fold)
        model = self._keeper.model(self._namespace.path(key), metadata, self._model, fold.seed)
        return FoldFit(outputs, _report_in(metadata), model)

    def _fit_and_cache(
        self, key: str, target: TargetData, fold: Fold
    ) -> tuple[Outputs, dict[str, Any]]:
        encoders = Watched(partial(self.new_encoder, target, fold))
        outputs, predictor = self._fit_fold(target, fold, key, encoders)
        refuse_untracked(self.encoder.protocol, self.encoder.model.spec)
        arrays, metadata = self._keeper.entry(target, fold, predictor, encoders)
        # A predictor may have a `report` of its own, for other ends.
        if isinstance(report := PredictorMembers(predictor).report, FitReport):
            metadata["report"] = report.model_dump(mode="json")
        self._namespace.put(key, {"probabilities": outputs, **arrays}, metadata)
        self.snapshot(key).unlink(missing_ok=True)
        return outputs, metadata

    def refit(
        self, target: TargetData, fold: Fold, new_encoder: Watched
    ) -> tuple[Outputs, Outputs | None]:
        """Fine-tunes what `new_encoder` gives, and keeps nothing. Returns its predictions, and
        those that the cache has."""
        self.prepare(fold)
        key = self.key(self.states[-1], target, fold)
        found, _ = self._fit_fold(target, fold, key, new_encoder)
        self.snapshot(key).unlink(missing_ok=True)
        self.bags.leave_device()
        return found, self.cached(key)

    def key(self, state: str, target: TargetData, fold: Fold) -> str:
        labels, wanted = target.labels[fold.train_val], target.predicted(fold)
        arrays = [
            labels,
            fold.train_val,
            wanted,
            *(rows for pair in fold.inner_folds for rows in pair),
        ]
        precision = self.plan.exact and self.encoder.protocol.trains_encoder
        content = [digest_of(array.tobytes()) for array in arrays]
        seed = fold.training_seed
        return key_of(self._namespace.folder.name, state, seed, fold.refit, precision, content)

    def cached(self, key: str) -> Outputs | None:
        kept = self._namespace.arrays(key, "probabilities")
        return np.asarray(kept["probabilities"]) if kept else None

    def cached_report(self, key: str) -> FitReport | None:
        return _report_in(self._namespace.metadata(key) or {})

    def lacks_model(self, key: str, target: TargetData, fold: Fold) -> bool:
        return self._keeper.must_refit(target, fold, self._namespace.metadata(key) or {})

    def note_failure(self, key: str) -> None:
        """A candidate that has failed is not tried again, unless a run asks for it alone."""
        self._namespace.put(key_of(key, "failed"), {}, {})
        self.snapshot(key).unlink(missing_ok=True)

    def has_failed(self, key: str) -> bool:
        return self._namespace.metadata(key_of(key, "failed")) is not None

    def _fit_fold(
        self, target: TargetData, fold: Fold, key: str, start: Watched
    ) -> tuple[Outputs, Predictor | None]:
        labels, wanted = target.labels[fold.train_val], target.predicted(fold)
        embeddings = self._embeddings[fold.train_val]
        seed = fold.training_seed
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

            context = replace(self.context, seed=seed, snapshot=self.snapshot(key))
            cases, has_head = self.cases.take(fold.train_val), self.encoder.model.spec.has_head
            data = replace(data, finetuning=Finetuner(cases, start, context, has_head))
            inputs = self.cases.take(wanted)
        shape = len(wanted), len(target.outputs)

        def fit() -> tuple[Outputs, Predictor]:
            start.made.clear()  # A try that ran out of memory must leave no module behind.
            return self._fit(data, inputs, shape)

        try:
            with self._timed("fit_s"):
                return self._train(fit) if data.finetuning else fit()
        except ContractError as error:
            raise ContractError(f"{self.encoder.model.spec.name}: {error}") from error
        except (UserError, ValueError) as error:
            if not (fold.half_sample and is_due_to_the_data(error)):
                raise
            # A protocol may need more patients than a half has, which must not cost the score.
            return np.full(shape, np.nan), None

    def _train(self, fit: Callable[[], tuple[Outputs, Predictor]]) -> tuple[Outputs, Predictor]:
        from slidebench.models.device import torch_threads

        if not self.is_small:
            return self.cases.store.yielding_memory(fit)
        with torch_threads(1), self._thread_pools.limit(limits=1):
            return self.cases.store.yielding_memory(fit)

    @cached_property
    def is_small(self) -> bool:
        """Says whether the encoder's trainings have one thread each, and may run side by side."""
        if self.encoder.pretrains:  # Each split then starts from an encoder of its own.
            return False
        arguments = self.encoder.model.spec.arguments(
            self.inputs.widths, len(self.targets[0].outputs)
        )
        start = partial(self.encoder.model.start, *arguments, seed=0)
        return is_small(self.inputs, start, self.context.device.type)

    def new_encoder(self, target: TargetData, fold: Fold) -> "nn.Module":
        """Returns the encoder that the last prepared split starts from."""
        arguments = self._model.spec.arguments(self.inputs.widths, len(target.outputs))
        return self._model.start(*arguments, seed=fold.training_seed)

    def prepare(self, fold: Fold) -> None:
        """Pretrains and embeds, unless the split before had the same pretraining units and seed."""
        offered = fold.pretraining if self.encoder.pretrains else (b"", 0)
        if offered == self._offered:
            return
        self._offered = offered
        self._model: Model[SlideEncoderSpec] = self.encoder.model
        if self.encoder.pretrains:
            with self._timed("pretrain_s"):
                self._model = pretrained = self.pretrained(fold.pretrain, fold.seed)
            for note in pretrained.notes:
                if note not in self._notes:
                    self._notes.append(note)
                    log.info("%s: %s", self.encoder.model.spec.name, note)
        state, embedded = self.state_of(self._model)
        self.states.append(state)
        if embedded:
            self._embeddings, self._precision = embedded.vectors, embedded.precision
            warn_if_alike(self._model, embedded)

    def state_of(self, model: Model[SlideEncoderSpec]) -> tuple[str, Embedded | None]:
        """Returns a key for all that a fit starts from, and the embeddings that a probe takes."""
        if self.finetunes:
            return key_of(model.key(self.inputs.widths), self.inputs.keys), None
        self.bags.leave_device()
        with self._timed("embed_s"):
            embedded = embed_units(
                model, self.inputs, self.plan.cache, self.device, self.plan.exact
            )
        return embedded.key, embedded

    def _fit(
        self, data: TrainingData, inputs: Any, shape: tuple[int, int]
    ) -> tuple[Outputs, Predictor]:
        protocol = self.encoder.protocol
        predictor = self._build(data, **protocol.options)
        dtype = np.float32 if data.kind == "biomarkers" else np.float64
        found: Outputs = np.asarray(predictor(inputs), dtype)
        if found.shape != shape or not np.isfinite(found).all():
            raise (Diverged if found.shape == shape else UserError)(
                f"The protocol {protocol.name} must give finite outputs of shape "
                f"{list(shape)}; it gave {list(found.shape)}."
            )
        if protocol.retrieves and data.kind == "classes":
            # They follow the probabilities as further columns, so that they are cached with them.
            found = np.hstack([found, _neighbours(protocol.name, predictor, inputs, data)])
        return found, predictor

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


def is_due_to_the_data(error: Exception) -> bool:
    """Tells a fit that would fail again on these patients from a fault in a file or a plugin."""
    is_passing = isinstance(error, SlideError) or isinstance(error.__cause__, OSError)
    return not (is_passing or isinstance(error, ContractError))


def _report_in(metadata: Mapping[str, Any]) -> FitReport | None:
    return FitReport(**metadata["report"]) if metadata.get("report") else None


def folds_of(targets: Iterable[TargetData]) -> list[tuple[TargetData, Fold]]:
    return [(target, fold) for target in targets for fold in target.all_folds]


def collect(
    targets: Sequence[TargetData], label: str, outputs: Iterator[Outputs]
) -> list[Predictions]:
    """Gathers the outputs of `folds_of(targets)` into the predictions that are scored."""
    predictions: list[Predictions] = []
    with progress(f"Fitting {label}", sum(len(t.all_folds) for t in targets)) as advance:
        for target in targets:
            fits = []
            for fold in target.all_folds:
                fits.append(as_fit(target, fold, next(outputs)))
                advance(1)
            predictions += group_predictions(target, fits)
    return predictions


def as_fit(target: TargetData, fold: Fold, outputs: Outputs) -> FoldPredictions:
    tested, counted, thresholds = target.tested(fold), target.counted, None
    checked = len(tested) + len(fold.cross_check)
    if target.groups:
        calls = target.labels[fold.validation][:, counted]
        thresholds = youden_thresholds(calls, outputs[checked:, counted])
    own, cross_check = outputs[: len(tested), counted], outputs[len(tested) : checked, counted]
    fit = FoldPredictions(tested, own, len(fold.train), thresholds, cross_check, seed=fold.seed)
    rows = outputs[: len(tested), None, len(target.outputs) :].astype(np.intp)
    if not rows.size:
        return fit
    return replace(fit, neighbours=np.where(rows < 0, NO_NEIGHBOUR, fold.train_val[rows]))


def _neighbours(name: str, predictor: object, inputs: Any, data: TrainingData) -> Indices:
    """A protocol names only rows of the training data, which never holds a tested patient."""
    find = PredictorMembers(predictor).neighbours
    rows = np.asarray(find(inputs, RETRIEVED) if find else ())
    is_table = rows.ndim == 2 and len(rows) == len(inputs) and rows.shape[1] <= RETRIEVED
    if not (
        is_table
        and np.isin(rows, np.arange(len(data.labels))).all()
        and np.diff(np.sort(rows, axis=1)).all()
    ):
        raise UserError(
            f"The protocol {name} `retrieves`, so its predictor needs `neighbours(inputs, count)`, "
            "which gives each input up to `count` different rows of the training data."
        )
    lacking = RETRIEVED - rows.shape[1]
    return np.pad(rows.astype(np.intp), ((0, 0), (0, lacking)), constant_values=NO_NEIGHBOUR)
