"""A `Tuner` chooses among an encoder's candidates inside each split, on validation patients.

A protocol that `reports_validation` is fitted once for each candidate, and the best of these fits
is the split's model. Any other is scored on the split's inner folds, and only the winner is then
fitted on the whole. No label outside a split's `train_val` is read here.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import starmap
from threading import Lock
from typing import Any, NamedTuple
from weakref import proxy

import numpy as np

from slidebench.cache.keys import key_of
from slidebench.cohort.design import Design, TargetData
from slidebench.cohort.folds import Fold, tuning_folds
from slidebench.errors import Diverged, UserError, abbreviate
from slidebench.evaluation.encoders import Encoder
from slidebench.evaluation.fitter import (
    Choice,
    Fitted,
    Fitter,
    FoldFit,
    folds_of,
    is_due_to_the_data,
)
from slidebench.evaluation.keeping import Keeper
from slidebench.evaluation.prepare import CohortData
from slidebench.evaluation.score import measure, metrics_of
from slidebench.evaluation.small_fits import train_side_by_side
from slidebench.results.record import publishable
from slidebench.specs.option_text import value_text
from slidebench.stats.metrics import row_aurocs
from slidebench.targets.metrics import MAP_AT_5, Metric
from slidebench.terminal import log


class Trial(NamedTuple):
    """A trial is one fit of one candidate. It is one entry of the cache, and one cluster job."""

    candidate: int
    target: int
    """This is a position among the tuner's `targets`."""
    fold: Fold
    is_inner: bool = False
    """The fold is an inner one, whose `test` units are validation units of the split."""


class Tuner(Fitter):
    """A tuner fits as a `Fitter` does, but each split with the candidate that it chooses."""

    def __init__(self, data: CohortData, encoder: Encoder, design: Design, device: str) -> None:
        super().__init__(data, encoder, design, device)
        owners: dict[int, Fitter] = {id(encoder.model): self}
        self.candidates: list[Fitter] = []
        for candidate in encoder.candidates:
            fitter = _Candidate(data, candidate, self, owners.get(id(candidate.model)))
            owners.setdefault(id(candidate.model), fitter)
            self.candidates.append(fitter)
        self._variants = list(owners.values())[1:]
        self._positions = {target.title: i for i, target in enumerate(self.targets)}
        self._scores: dict[tuple[str, int], Choice] = {}
        self._choices: dict[tuple[str, int], Choice] = {}
        self._choosing: dict[tuple[str, int], Lock] = {}

    @property
    def all_states(self) -> list[str]:
        return [state for fitter in (self, *self._variants) for state in fitter.states]

    def fit(self) -> Fitted:
        if self.finetunes and not self.encoder.pretrains:
            pairs = folds_of(self.targets)
            self.prepare(pairs[0][1])
            if self._train_ahead(trial for pair in pairs for trial in self.trials(*pair)):
                self._train_ahead(starmap(self.final_trial, pairs))
        fitted = super().fit()
        if not self.encoder.grid:
            return fitted
        choices = {t.title: [self._choice(t, fold) for fold in t.folds] for t in self.targets}
        flat = [choice for own in choices.values() for choice in own]
        notes = list(_notes(self.encoder, flat))
        log.info("%s %s", self.encoder.name, " ".join([_summary(self.encoder, flat), *notes]))
        return replace(
            fitted,
            choices=choices,
            embeddings=None if self._variants else fitted.embeddings,
            notes=[*fitted.notes, *notes],
            digests={**fitted.digests, "encoder": key_of(self.all_states)},
        )

    def _train_ahead(self, trials: Iterable[Trial]) -> bool:
        """Has the small ones that the cache lacks made side by side. Says that none has failed."""
        jobs: dict[str, Callable[[], object]] = {}
        for trial in trials:
            fitter = self.candidates[trial.candidate]
            fitter.prepare(trial.fold)
            key, is_done = self.is_done(trial, fitter.states[-1])
            if not is_done and fitter.is_small:
                jobs[key] = partial(self.attempt, trial)
        if not jobs:
            return True
        with self._timed("fit_s"):
            return train_side_by_side(self.encoder.name, list(jobs.values()), self.cases)

    def prepare(self, fold: Fold) -> None:
        super().prepare(fold)
        for variant in self._variants:
            variant.prepare(fold)

    def trials(self, target: TargetData, fold: Fold) -> list[Trial]:
        """Returns the fits that score the candidates of a split. Without validation units, and in
        a half-sample, there are none."""
        if not is_tuned(self.encoder, fold):
            return []
        is_inner = not self.encoder.protocol.reports_validation
        folds = list(_inner_splits(target, fold, self.design)) if is_inner else [fold]
        position, numbers = self._positions[target.title], range(len(self.candidates))
        return [Trial(number, position, own, is_inner) for number in numbers for own in folds]

    def final_trial(self, target: TargetData, fold: Fold) -> Trial:
        """Returns the fit of the best candidate. It first makes any trials that the cache lacks."""
        best = self._scored(target, _origin(target, fold)).candidate if self.encoder.grid else 0
        return Trial(best, self._positions[target.title], fold)

    def is_done(self, trial: Trial, state: str) -> tuple[str, bool]:
        """Returns the trial's key, and whether the cache has its outcome."""
        fitter = self.candidates[trial.candidate]
        key = fitter.key(state, self._target_of(trial), trial.fold)
        if fitter.cached(key) is None:
            return key, bool(self.encoder.grid) and fitter.has_failed(key)
        if fitter.lacks_model(key, self._target_of(trial), trial.fold):
            return key, False
        return key, not self._needs_report(trial) or fitter.cached_report(key) is not None

    def attempt(self, trial: Trial) -> FoldFit | None:
        """Fits, or reads the cache. Where there are other candidates, one that fails gives None."""
        fitter, target, fold = self.candidates[trial.candidate], self._target_of(trial), trial.fold
        fitter.prepare(fold)
        key, is_done = self.is_done(trial, fitter.states[-1])
        if is_done and fitter.cached(key) is None:
            return None
        try:
            fit = fitter.predict(target, fold, again=not is_done)
        except (UserError, ValueError) as error:
            # An inner fold may have fewer patients than a candidate needs.
            loses = isinstance(error, Diverged) or (trial.is_inner and is_due_to_the_data(error))
            if not (loses and self.encoder.grid):
                raise
            fitter.note_failure(key)
            return None
        if self._needs_report(trial) and fit.report is None:
            raise UserError(
                f"The protocol {self.encoder.protocol.name} has `reports_validation`, so its "
                "predictor needs a `report` that is a `FitReport`."
            )
        return fit

    def _predict(self, target: TargetData, fold: Fold, again: bool = False) -> FoldFit:
        if not self.encoder.grid:
            return super()._predict(target, fold, again)
        chosen = self._choice(target, _origin(target, fold)).candidate
        return self.candidates[chosen].predict(target, fold, again)

    def _choice(self, target: TargetData, fold: Fold) -> Choice:
        """Returns the best candidate that can be fitted. If none can, the best one's error will
        stop the run."""
        split = target.title, id(fold)
        with self._choosing.setdefault(split, Lock()):
            if split not in self._choices:
                choice, position = self._scored(target, fold), self._positions[target.title]
                ranking = _ranking(choice.scores)
                fitted = (n for n in ranking if self.attempt(Trial(n, position, fold)))
                self._choices[split] = replace(choice, candidate=next(fitted, ranking[0]))
            return self._choices[split]

    def _scored(self, target: TargetData, fold: Fold) -> Choice:
        if (split := (target.title, id(fold))) not in self._scores:
            trials = self.trials(target, fold)
            if not trials:
                self._scores[split] = Choice(0, [None] * len(self.candidates))
            elif trials[0].is_inner:
                self._scores[split] = self._by_inner_folds(target, trials)
            else:
                self._scores[split] = self._by_reports(trials)
        return self._scores[split]

    def _by_reports(self, trials: Sequence[Trial]) -> Choice:
        reports = [fit.report if fit else None for fit in map(self.attempt, trials)]
        scores = [report.validation_score if report else None for report in reports]
        best = _ranking(scores)[0]
        if (report := reports[best]) is None:
            return Choice(best, scores)
        return Choice(best, scores, report.validation_metric, report.validation_units or 0)

    def _by_inner_folds(self, target: TargetData, trials: Sequence[Trial]) -> Choice:
        task = self.plan.task
        # The score of retrieval needs more than a fit's outputs, so its vote stands in.
        metric = next(m for m in metrics_of(task.spec, target.kind, task.metric) if m != MAP_AT_5)
        table = np.reshape(
            [_score(metric, target, trial.fold, self.attempt(trial)) for trial in trials],
            (len(self.candidates), -1),
        )
        # All candidates are judged on the same folds: those on which any of them has a score.
        is_scored = np.isfinite(table).any(axis=0)
        if not is_scored.any():
            return Choice(0, [None] * len(table))
        means = table[:, is_scored].mean(axis=1)
        # The order of a sum must not break a tie.
        scores = [float(f"{mean:.12g}") if np.isfinite(mean) else None for mean in means]
        units = sum(len(trials[i].fold.test) for i in np.flatnonzero(is_scored).tolist())
        name = f"negative {metric.name}" if metric.lower_is_better else metric.name
        return Choice(_ranking(scores)[0], scores, name, units)

    def _needs_report(self, trial: Trial) -> bool:
        """An earlier release cached no validation score, so such a fit is made once more."""
        return self.encoder.protocol.reports_validation and is_tuned(self.encoder, trial.fold)

    def _target_of(self, trial: Trial) -> TargetData:
        target = self.targets[trial.target]
        return replace(target, cohorts={}, groups={}) if trial.is_inner else target


class _Candidate(Fitter):
    """This fits one candidate. It shares the tuner's bags and clock, and any `owner`'s pretraining
    and embeddings, so that a larger grid takes no more memory."""

    def __init__(
        self, data: CohortData, encoder: Encoder, tuner: Tuner, owner: Fitter | None
    ) -> None:
        super().__init__(data, encoder, tuner.design, tuner.device)
        # A cycle of references would keep the embeddings in memory after the tuner is dropped.
        self._tuner: Tuner = proxy(tuner)
        self._owner: Fitter | None = proxy(owner) if owner else None
        self.inputs = tuner.inputs
        if encoder.protocol.reports_validation:  # Then the losers' models, too, are cached.
            self._keeper = Keeper(encoder, tuner.design, len(tuner.encoder.candidates))

    @cached_property
    def _thread_pools(self) -> Any:
        return self._tuner._thread_pools

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        with self._tuner._timed(name):
            yield

    def prepare(self, fold: Fold) -> None:
        if (owner := self._owner) is None:
            super().prepare(fold)
        else:
            owner.prepare(fold)
            self._model, self._embeddings, self.states = (
                owner._model,
                owner._embeddings,
                owner.states,
            )


def is_tuned(encoder: Encoder, fold: Fold) -> bool:
    return bool(len(encoder.grid) > 1 and fold.inner_folds and not fold.half_sample)


def count_fits(encoder: Encoder, fold: Fold) -> int:
    """Returns how many fits a split takes, if the cache has none."""
    if not is_tuned(encoder, fold):
        return 1
    if encoder.protocol.reports_validation:
        return len(encoder.grid)
    return len(encoder.grid) * len(fold.inner_folds) + 1


def _origin(target: TargetData, fold: Fold) -> Fold:
    """A half-sample takes the choice of the split that it halves, the last of its size and seed."""
    if not fold.half_sample:
        return fold
    return next(f for f in reversed(target.folds) if (f.k, f.seed) == (fold.k, fold.seed))


def _inner_splits(target: TargetData, fold: Fold, design: Design) -> Iterator[Fold]:
    """Each has inner folds of its own, so that a protocol never tunes itself on what scores it."""
    for train, validation in fold.inner_folds:
        rows = fold.train_val[train]
        strata = np.unique(target.kind.strata(target.labels[rows]), return_inverse=True)[1]
        patients = [design.units[row].patient for row in rows]
        inner = tuning_folds(strata, [patients], fold.seed)
        yield Fold(rows, fold.train_val[validation], inner, fold.pretrain, seed=fold.seed)


def _score(metric: Metric, target: TargetData, fold: Fold, fit: FoldFit | None) -> float:
    """Returns an inner fold's score, of which higher is better, or else NaN."""
    if fit is None:
        return np.nan
    labels, outputs = target.labels[fold.test], fit.outputs[:, : len(target.outputs)]
    if target.kind.is_panel:
        # All biomarkers count, since the test labels helped to pick those that are `counted`.
        areas = row_aurocs(labels.T, outputs.T)
        return float(np.nanmean(areas)) if np.isfinite(areas).any() else np.nan
    weights = np.ones((1, len(labels)))
    return metric.sign * float(
        measure(metric, target.kind, labels, outputs.astype(float), weights)[0]
    )


def _ranking(scores: Sequence[float | None]) -> list[int]:
    """The best come first and those without a score last. Ties keep the order of the grid."""
    known = [-np.inf if score is None else score for score in scores]
    return sorted(range(len(known)), key=lambda number: -known[number])


def describe(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value_text(value)}" for key, value in publishable(values).items())


def _summary(encoder: Encoder, choices: Sequence[Choice]) -> str:
    counts = Counter(choice.candidate for choice in choices).most_common()
    chosen = abbreviate((f"{describe(encoder.grid[n].values)} ({c})" for n, c in counts), 4)
    return f"used in its {len(choices)} fold(s): {chosen}."


def _notes(encoder: Encoder, choices: Sequence[Choice]) -> Iterator[str]:
    scored = [choice for choice in choices if any(s is not None for s in choice.scores)]
    if untuned := len(choices) - len(scored):
        yield (
            f"In {untuned} of {len(choices)} fold(s) no validation patients could score the "
            "candidates, so nothing was tuned there, and the first that fits was used."
        )
    failed = sorted({n for choice in scored for n, s in enumerate(choice.scores) if s is None})
    if failed:
        names = abbreviate((describe(encoder.grid[n].values) for n in failed), 3)
        yield f"Lost in some fold by diverging or giving no score: {names}."
