"""Pretraining, embedding and fitting as jobs. Each stage finds the one before in the cache."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from slidebench.cache.store import Cache, Namespace
from slidebench.cluster.dispatch import Cluster, Stage
from slidebench.cluster.payload import Requirements
from slidebench.cohort.design import Design
from slidebench.cohort.folds import Indices
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.fit import Fitter
from slidebench.evaluation.plan import Plan
from slidebench.evaluation.pretraining import Pretrained
from slidebench.evaluation.readiness import fetch_all
from slidebench.features.embeddings import embed_rows, unembedded
from slidebench.features.imported import Imported
from slidebench.models.model import Model
from slidebench.plugin.specs import SlideEncoderSpec
from slidebench.terminal import log

# @@ Finding out what the ordinary path would have to compute, without computing it.


Item = TypeVar("Item")


class _Absent(Exception):
    pass


class _StrictNamespace(Namespace):
    def arrays(self, key: str, *names: str) -> dict[str, Any]:
        if (found := super().arrays(key, *names)) is None:
            raise _Absent(self.path(key))
        return found


class _StrictCache(Cache):
    def namespace(self, kind: str, key: str, label: str) -> Namespace:
        namespace = super().namespace(kind, key, label)
        return (
            _StrictNamespace(namespace.folder, label)
            if kind in ("pretrained", "predictions")
            else namespace
        )


class Lookup(Fitter):
    """Stops where a `Fitter` would begin to pretrain or to fit."""

    def __init__(self, plan: Plan, encoder: Encoder, design: Design, seed: int) -> None:
        strict = copy(plan)
        strict.cache = _StrictCache(plan.cache.root)
        super().__init__(strict, encoder, design, seed, "cpu")
        self._known: dict[bytes, Pretrained] = {}

    def pretrained(self, rows: Indices) -> Pretrained:
        if rows.tobytes() not in self._known:
            self._known[rows.tobytes()] = super().pretrained(rows)
        return self._known[rows.tobytes()]


def absent(look_up: Callable[[Item], object], items: Iterable[Item]) -> list[Item]:
    """Those that the cache lacks. Of several that would give the same entry, only the first."""
    found: dict[Path, Item] = {}
    with _quiet():
        for item in items:
            try:
                look_up(item)
            except _Absent as entry:
                found.setdefault(entry.args[0], item)
    return list(found.values())


@contextmanager
def _quiet() -> Iterator[None]:
    """The ordinary path will say it all later."""
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


Pairs = Sequence[tuple[Encoder, Design]]
Timings = dict[str, dict[str, float]]

_UNITS_A_JOB = 256


class _Job(NamedTuple):
    pair: int
    target: int = 0
    fold: int = 0
    rows: tuple[int, ...] = ()
    """The units to embed."""


Step = Callable[[Fitter, _Job], Any]


def evaluate_on(cluster: Cluster, plan: Plan, pairs: Pairs, seed: int) -> Timings:
    """Fills the cache for each encoder and design; one without questions is only embedded.
    Returns the workers' seconds by encoder."""
    lookups = [Lookup(plan, *pair, seed) for pair in pairs]
    folds = [
        _Job(pair, q, f)
        for pair, lookup in enumerate(lookups)
        for q, target in enumerate(lookup.targets)
        for f in range(len(target.all_folds))
    ]
    # Training takes longest, so it goes first. Folds that share a pretrained state stay together.
    folds.sort(key=lambda job: (_is_frozen(lookups[job.pair]), _state(lookups[job.pair], job)))
    states = list({_state(lookups[job.pair], job): job for job in folds}.values())
    states += [_Job(pair) for pair, (_, design) in enumerate(pairs) if not design.targets]

    def lacking(step: Step, jobs: list[_Job]) -> Callable[[], list[_Job]]:
        return partial(absent, lambda job: step(lookups[job.pair], job), jobs)

    timings: Timings = defaultdict(lambda: defaultdict(float))
    to_embed = partial(_to_embed, lookups, states)
    for label, timing, step, find in (
        ("Pretraining", "pretrain_s", _model, lacking(_model, states)),
        ("Embedding", "embed_s", _embed, to_embed),
        # The workers' precision may not be that of the embeddings which were cached.
        ("Embedding again", "embed_s", _embed, partial(to_embed, in_one=True)),
        ("Fitting", "fit_s", _predict, lacking(_predict, folds)),
    ):
        if jobs := _with_weights(find, pairs, step):
            work = _Work(plan, pairs, seed, cluster.device, step)
            needs = _needs(plan, [pairs[job.pair][0] for job in jobs], step)
            stage = Stage(label, work, needs, kept=lambda _: _last_snapshot(lookups[0]))
            for (job,), reply in cluster.run(stage, [[job] for job in jobs]).replies:
                timings[pairs[job.pair][0].name][timing] += reply.seconds
            # Workers of several kinds never give one precision. The driver then completes it.
            cluster.wait_to_see(to_embed if step is _embed else find)
    return timings


@dataclass
class _Work:
    plan: Plan
    pairs: Pairs
    seed: int
    device: str
    step: Step
    _last: tuple[int, Fitter] | None = None

    def __call__(self, jobs: list[_Job]) -> None:
        for job in jobs:
            if self._last is None or self._last[0] != job.pair:
                fitter = Fitter(self.plan, *self.pairs[job.pair], self.seed, self.device)
                self._last = job.pair, fitter
            self.step(self._last[1], job)


def _last_snapshot(fitter: Fitter) -> int:
    """When any training was last saved. One that resumes may take many workers' time."""
    folder = fitter.snapshot("any").parent
    return folder.stat().st_mtime_ns if folder.exists() else 0


def _is_frozen(fitter: Fitter) -> bool:
    return not (fitter.targets and fitter.encoder.protocol.trains_encoder)


def _state(fitter: Fitter, job: _Job) -> tuple[int, bytes]:
    offered = fitter.targets[job.target].all_folds[job.fold].pretrain
    return job.pair, offered.tobytes() if fitter.encoder.pretrains else b""


def _model(fitter: Fitter, job: _Job) -> Model[SlideEncoderSpec]:
    if not (fitter.targets and fitter.encoder.pretrains):
        return fitter.encoder.model
    return fitter.pretrained(fitter.targets[job.target].all_folds[job.fold].pretrain)


def _embed(fitter: Fitter, job: _Job) -> None:
    plan = fitter.plan
    embed_rows(_model(fitter, job), fitter.inputs, job.rows, plan.cache, fitter.device, plan.exact)


def _predict(fitter: Fitter, job: _Job) -> None:
    target = fitter.targets[job.target]
    fitter.predict(target, target.all_folds[job.fold])


def _to_embed(
    lookups: Sequence[Lookup], states: Sequence[_Job], in_one: bool = False
) -> list[_Job]:
    jobs = []
    taken: dict[str, set[str]] = defaultdict(set)
    for job in (job for job in states if _is_frozen(lookups[job.pair])):
        lookup = lookups[job.pair]
        model, inputs = _model(lookup, job), lookup.inputs
        keys = taken[model.key(inputs.widths)]
        missing = unembedded(model, inputs, lookup.plan.cache, lookup.plan.exact, in_one)
        rows = [row for row in missing if inputs.keys[row] not in keys]
        keys.update(inputs.keys)
        count = math.ceil(len(rows) / _UNITS_A_JOB)
        jobs += [job._replace(rows=tuple(rows[start::count])) for start in range(count)]
    return jobs


def _loading(encoders: Sequence[Encoder], step: Step) -> list[Encoder]:
    """Those whose weights the step reads. A probe needs only the embeddings."""
    return [each for each in encoders if step is not _predict or each.protocol.trains_encoder]


def _with_weights(find: Callable[[], list[_Job]], pairs: Pairs, step: Step) -> list[_Job]:
    jobs = find()
    encoders = {pairs[job.pair][0].name: pairs[job.pair][0] for job in jobs}.values()
    checkpoints = [encoder.model.checkpoint for encoder in _loading(list(encoders), step)]
    if away := [each for each in checkpoints if each and not each.local()]:
        fetch_all(away)
        return find()  # A download may bring other weights than the cache remembered.
    return jobs


def _needs(plan: Plan, encoders: Sequence[Encoder], step: Step) -> Requirements:
    encoders = list({encoder.name: encoder for encoder in encoders}.values())
    loading = _loading(encoders, step)
    sources = [source for encoder in loading for source in plan.sources_of(encoder)]
    return Requirements(
        files=[source.path for source in sources if isinstance(source, Imported)],
        models=[encoder.model for encoder in loading],
        code=[spec for each in encoders for spec in (each.protocol, each.model.spec)],
    )
