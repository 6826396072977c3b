"""This module computes every score, with its interval, from a target's predictions.

`Scorer.score` is the entry point, and `measure` calls a metric's function. The built-in functions
are in `stats.metrics`, and those for a panel of biomarkers are in `stats.biomarkers`.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from math import isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slidebench.cache.keys import files_digest, helper_digests, key_of
from slidebench.cohort.design import Design, TargetData, title_of
from slidebench.cohort.training_variance import are_one_test, overlap
from slidebench.errors import UserError
from slidebench.evaluation.clinical import analyse
from slidebench.evaluation.fitter import Fitted, SiteFit
from slidebench.evaluation.robustness import robustness_of
from slidebench.plugin.code import load_code, source_of
from slidebench.plugin.interface import UNKNOWN
from slidebench.results.evidence import interval_of, least_margin
from slidebench.results.predictions import NO_NEIGHBOUR, FoldPredictions, Outputs, Predictions
from slidebench.results.record import (
    FEWEST_DESCRIBED,
    Analysis,
    BiomarkerEvidence,
    BiomarkerScores,
    EvidencedScore,
    Robustness,
    SiteEffect,
)
from slidebench.results.resamples import Resamples, design_digest
from slidebench.specs.task import Split, TaskSpec
from slidebench.stats.biomarkers import PerBiomarker, score_biomarkers
from slidebench.stats.intervals import FOLD_REPLICATES, REPLICATES, error_dof, tail_margin
from slidebench.stats.metrics import Floats, mean_of_defined
from slidebench.stats.paired import seed_means
from slidebench.targets.kinds import KINDS, TargetKind
from slidebench.targets.metrics import (
    BUILT_IN,
    MAP_AT_5,
    PPV_AT_NPV,
    WITHIN_STRATUM,
    Metric,
    MetricDefinition,
)
from slidebench.tasks.loading import Task

_ROUNDING = 1e-6
_MOST_COINCIDENT = 0.2
"""At most this share of the resamples may score one unit's own value by chance."""
_FEWEST_UNITS = 6
_LEAST_PROBABILITY = 1e-12
_FEWEST_IN_A_FOLD = 3
_BIOMARKER_REPLICATES = 40
"""A panel has hundreds of biomarkers, and their tests need only a variance."""


@dataclass
class Scores:
    scores: list[EvidencedScore] = field(default_factory=list)
    by_biomarker: list[BiomarkerScores] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Evaluation:
    """This is all that the scoring stage finds for one result."""

    scores: list[EvidencedScore]
    by_biomarker: list[BiomarkerScores]
    analyses: list[Analysis]
    site_effects: list[SiteEffect]
    robustness: list[Robustness]
    plugin_metrics: list[MetricDefinition]
    notes: list[str]
    target_digests: list[str]
    """Each target of the design has one, which may be published."""
    design_digests: list[str]
    """Each set of predictions has one, which is private."""


def score(task: Task, fitted: Fitted) -> Evaluation:
    """Scores one result's predictions. It reads no features, and runs no model."""
    spec, design, metric = task.spec, fitted.design, task.metric
    about = {
        "task": spec.name,
        "encoder": fitted.name,
        "protocol": fitted.protocol_name,
        "synthetic": spec.synthetic,
    }
    scorer = Scorer(spec, design, metric, about)
    scored = scorer.score(fitted.predictions)
    plugin_metrics = [definition_of(metric)] if metric and metric.name not in BUILT_IN else []
    if plugin_metrics and not any(found.ranked for found in scored.scores):
        raise UserError(
            f"The metric {spec.metric} is NaN or infinite for {fitted.name} on '{spec.name}', "
            "which leaves nothing to rank by. Its function must give a number on every fold, also "
            "for constant predictions and for probabilities of 0 and 1."
        )
    # A patient's mean prediction over the seeds would be an ensemble's, which was not scored.
    first_seed = [predictions.by_seed[0] for predictions in fitted.predictions]
    is_baseline = not fitted.encoder and not first_seed[0].is_submitted
    analyses = [] if is_baseline else analyse(spec.clinical, design, first_seed)
    if analyses and len(design.seeds) > 1:
        scored.notes.append(f"Clinical analyses are those of seed {design.seeds[0]} alone.")
    return Evaluation(
        scores=scored.scores,
        by_biomarker=scored.by_biomarker,
        analyses=analyses,
        site_effects=[effect for fit in fitted.by_site for effect in _site_effects(task, fit)],
        robustness=[found for fit in fitted.by_site for found in robustness_of(fit)],
        plugin_metrics=plugin_metrics,
        notes=scored.notes,
        target_digests=[
            key_of([scorer.digests(target, cohort)[1] for cohort in (None, *target.cohorts)])
            for target in design.targets
        ],
        design_digests=[scorer.digests(p.target, p.external)[0] for p in fitted.predictions],
    )


@dataclass(frozen=True)
class _Measurement:
    metric: Metric
    group: str | None
    by_fit: Sequence[float]
    resampled: Floats
    half_samples: Floats
    class_sizes: Sequence[int]


class Scorer:
    """A scorer scores any number of predictions on one design, with the same resamples.

    `about` names the run in each score. Secret resamples are slow, so they are drawn only if the
    scores may be published.
    """

    def __init__(
        self,
        task: TaskSpec,
        design: Design,
        metric: Metric | None = None,
        about: dict[str, Any] | None = None,
        is_published: bool = True,
    ) -> None:
        self._task, self._design, self._metric = task, design, metric
        self._about = about or {"task": "", "encoder": "", "protocol": "", "synthetic": False}
        self._strata = design.strata() if task.columns.stratum else None
        self._resamples = cache(partial(Resamples.of, design, is_published=is_published))
        self._digests: dict[tuple[str, str | None], tuple[str, str]] = {}

    def digests(self, target: TargetData, cohort: str | None) -> tuple[str, str]:
        """Returns the digest of the units, labels and splits, and its form for publication."""
        if (key := (target.title, cohort)) not in self._digests:
            digest = design_digest(target, self._design, cohort)
            public = self._resamples(cohort).published_digest(digest, target, self._design, cohort)
            self._digests[key] = digest, public
        return self._digests[key]

    def score(self, all_predictions: Iterable[Predictions]) -> Scores:
        """Scores each set of predictions by every metric that fits its target."""
        result = Scores()
        for predictions in all_predictions:
            target, resamples = predictions.target, self._resamples(predictions.external)
            metrics = metrics_of(self._task, target.kind, self._metric)
            if target.groups:
                measurements, tables = self._measure_panel(predictions, resamples)
                result.by_biomarker += tables
            else:
                measurements = list(self._measure_target(predictions, resamples, metrics))
            about = self._about | self._interval_fields(predictions)
            about |= {"resamples": resamples.key, "patients": resamples.patients}
            about["design"] = self.digests(target, predictions.external)[1]
            has_refits = predictions.half_samples or predictions.draw_overlap is not None
            if predictions.is_one_test and not has_refits:
                why = "could not be fitted on half of its training patients"
                why = "has submitted predictions" if predictions.is_submitted else why
                result.notes.append(
                    f"'{target.title}' {why}, so "
                    "its intervals and tests leave out the variance from the training set."
                )
            for measured in measurements:
                if np.isfinite(measured.by_fit).all():
                    about["ranked"] = measured.metric == metrics[0]
                    result.scores.append(_with_interval(predictions, measured, **about))
                else:
                    result.notes.append(
                        f"'{title_of(target.name, measured.group)}' has no {measured.metric.name}: "
                        "a fold or cohort leaves it undefined."
                    )
        return result

    def _interval_fields(self, predictions: Predictions) -> dict[str, Any]:
        if predictions.is_one_test:
            return {"interval": "patient bootstrap", "draw_overlap": predictions.draw_overlap}
        tests = sum(len(fit.units) for fit in predictions.fits)
        ratio = {"test_to_train": tests / sum(fit.trained for fit in predictions.fits)}
        # Sites differ by more than their patients show, and a fold's one or two positives hardly
        # vary under resampling. Only the folds then tell the error.
        if self._task.split.group == "site" or _has_few_in_a_fold(predictions):
            return ratio | {"interval": "corrected resampled t"}
        share = round(float(np.mean([training_share(own) for own in predictions.by_seed])), 2)
        return ratio | {"interval": "corrected patient bootstrap", "training_share": share}

    def _measure_target(
        self, predictions: Predictions, resamples: Resamples, metrics: list[Metric]
    ) -> Iterator[_Measurement]:
        target, tested = predictions.target, predictions.by_seed[0].tested
        fits, is_one_test = predictions.fits, predictions.is_one_test
        count = REPLICATES if is_one_test else FOLD_REPLICATES
        members = target.kind.members(target.labels[tested], target.classes)
        sizes = resamples.patients_among(tested, members)
        if self._strata is not None and target.classes:
            metrics = [*metrics, WITHIN_STRATUM]
        # What retrieves is always scored on that. The site alone never is.
        if fits[0].neighbours is None:
            metrics = [metric for metric in metrics if metric != MAP_AT_5]
        elif MAP_AT_5 not in metrics:
            metrics = [*metrics, MAP_AT_5]

        def scored(metric: Metric, fit: FoldPredictions, weights: Floats | None = None) -> Floats:
            labels, outputs = target.labels[fit.units], fit.outputs.astype(float)
            weights = np.ones((1, len(fit.units))) if weights is None else weights
            options = self._options(metric, target, fit)
            return measure(metric, target.kind, labels, outputs, weights, **options)

        def resampled(metric: Metric, fit: FoldPredictions, value: float) -> Floats:
            draws = resamples.weights(fit, count)
            if metric.divides_by_variance and metric.vectorised and not is_one_test:
                # A resample of a small fold may leave the labels next to no variance to divide
                # by. Going half of the way to it, and doubling the change, avoids that.
                return 2 * np.concatenate([scored(metric, fit, (1 + w) / 2) for w in draws]) - value
            return np.concatenate([scored(metric, fit, weights) for weights in draws])

        for metric in metrics:
            if metric.name not in BUILT_IN:
                _check_privacy(metric, predictions, resamples)
            values = [scored(metric, fit)[0] for fit in fits]
            by_fit = [resampled(metric, fit, v) for fit, v in zip(fits, values, strict=True)]
            halves = np.array([scored(metric, fit)[0] for fit in predictions.half_samples])
            mean = _mean_replicates(predictions, np.array(by_fit), np.array(values))
            yield _Measurement(metric, target.group, values, mean, halves, sizes)

    def _options(self, metric: Metric, target: TargetData, fit: FoldPredictions) -> dict[str, Any]:
        """Returns the arguments of the metrics that need more than labels and outputs."""
        if metric == MAP_AT_5 and (found := fit.neighbours) is not None:
            return {"retrieved": np.where(found == NO_NEIGHBOUR, UNKNOWN, target.labels[found])}
        if metric is WITHIN_STRATUM:
            return {"strata": self._strata_of(fit)}
        return {"npv": self._task.clinical.npv} if metric is PPV_AT_NPV else {}

    def _measure_panel(
        self, predictions: Predictions, resamples: Resamples
    ) -> tuple[list[_Measurement], list[BiomarkerScores]]:
        """Measures the mean of each group of biomarkers, and each biomarker on its own."""
        target, tested = predictions.target, predictions.by_seed[0].tested

        def scored(fits: list[FoldPredictions], weights: Floats) -> list[PerBiomarker]:
            labels = target.labels[fits[0].units][:, target.counted]
            scores = np.stack([fit.outputs for fit in fits])
            thresholds = np.array([fit.thresholds for fit in fits])
            strata = self._strata_of(fits[0])
            return list(score_biomarkers(labels, scores, thresholds, weights, strata))

        if predictions.is_one_test:  # The draws' mean is resampled over their one test set.
            count, test_sets = REPLICATES, [own.fits for own in predictions.by_seed]
        else:
            count, test_sets = FOLD_REPLICATES, [[fit] for fit in predictions.fits]
        by_test_set = [
            scored(fits, np.concatenate([*resamples.weights(fits[0], count)])) for fits in test_sets
        ]
        half_fits = predictions.half_samples
        halves = scored(half_fits, np.ones((1, len(tested)))) if half_fits else []
        calls = target.labels[tested][:, target.counted]
        sizes = np.array([resamples.patients_among(tested, calls == call) for call in (0, 1)])
        measurements, tables = [], []
        for place, parts in enumerate(zip(*by_test_set, strict=True)):
            metric, by_fit = parts[0].metric, np.concatenate([part.by_fit for part in parts])
            by_half = halves[place].by_fit if halves else by_fit[:0]
            # A fold may lose a rare biomarker's positives, which leaves its score where it was.
            changes = [np.nan_to_num(part.resampled - part.by_fit.mean(axis=0)) for part in parts]
            change = _mean_replicates(predictions, np.array(changes), np.zeros(len(changes)))
            evidence = [*_biomarker_evidence(metric, by_fit, change, by_half, sizes)]
            table = [_rounded(row, 4) for row in by_fit]
            tables.append(
                BiomarkerScores(
                    metric=metric.name, k=predictions.k, values=table, evidence=evidence
                )
            )
            for group, members in target.groups.items():
                columns = np.isin(target.counted, members)
                values = mean_of_defined(by_fit[:, columns].T).tolist()
                means = [mean_of_defined(part.resampled[:, columns].T) for part in parts]
                centres = seed_means(np.array(values), len(parts))
                resampled = _mean_replicates(predictions, np.array(means), centres)
                half_samples = mean_of_defined(by_half[:, columns].T)
                class_sizes = sizes[:, columns].ravel().tolist()
                measurements.append(
                    _Measurement(metric, group, values, resampled, half_samples, class_sizes)
                )
        return measurements, tables

    def _strata_of(self, fit: FoldPredictions) -> NDArray[np.intp] | None:
        return None if self._strata is None else self._strata[fit.units]


def measure(
    metric: Metric,
    kind: TargetKind,
    labels: NDArray[Any],
    outputs: Floats,
    weights: Floats,
    **options: Any,
) -> Floats:
    """Returns the score under each row of `weights`, or NaN where it is undefined."""
    function = load_code(metric.function)
    try:
        if metric.vectorised:
            values = np.asarray(function(labels, outputs, weights, **options), float)
        else:
            values = _measure_each_resample(function, kind, labels, outputs, weights)
        values = values.reshape(len(weights))
    except Exception as error:
        raise UserError(
            f"The metric {metric.name} gave no number for a {kind.name} target "
            f"({type(error).__name__}: {error}). Correct its function, or its `fits`."
        ) from error
    values = np.where(np.isfinite(values), values, np.nan)
    least, most = metric.bounds
    outside = values[(values < least - _ROUNDING) | (values > most + _ROUNDING)]
    if len(outside):
        raise UserError(
            f"The metric {metric.name} gave {outside[0]:.4g}, which is outside its `range` of "
            f"{least:g} to {most:g}. Correct one of the two."
        )
    return values


def metrics_of(task: TaskSpec, kind: TargetKind, chosen: Metric | None) -> list[Metric]:
    """Returns a target's metrics, starting with the one to rank by."""
    metrics = list(kind.metrics)
    if chosen and (chosen in metrics or kind.name in chosen.fits):
        metrics = [chosen, *(metric for metric in metrics if metric != chosen)]
    if task.clinical.npv and kind.has_positive and not kind.is_panel:
        metrics.append(PPV_AT_NPV)
    return metrics


def definition_of(metric: Metric) -> MetricDefinition:
    """Returns what a result says about a plugin's metric, which names no file or module."""
    fields = metric.model_dump(include=set(MetricDefinition.model_fields))
    if metric.version is None:
        code = files_digest([source_of(metric.function)]), helper_digests([metric.function], {})
        fields["version"] = key_of(metric.function, *code)[:12]
    return MetricDefinition(**fields)


def refuse_single_patients(
    metric: Metric, kind: TargetKind, labels: NDArray[Any], outputs: Floats, weights: Floats
) -> None:
    """Refuses a metric such as a maximum, whose replicates would list single patients' values."""
    alone = np.full(len(labels), np.nan)
    for row in range(len(labels)):
        with suppress(UserError):  # Many metrics are undefined on one unit.
            alone[row] = measure(metric, kind, labels[[row]], outputs[[row]], np.ones((1, 1)))[0]
    values = np.unique(alone[np.isfinite(alone)])
    weights = weights[np.count_nonzero(weights, axis=1) >= FEWEST_DESCRIBED]
    # A few possible values, such as right and wrong, describe nobody.
    if len(values) < FEWEST_DESCRIBED or not len(weights):
        return
    # Nor does a perfect score, which any number of patients may share.
    values = np.setdiff1d(values, metric.bounds)
    if np.isin(measure(metric, kind, labels, outputs, weights), values).mean() > _MOST_COINCIDENT:
        raise UserError(
            f"The metric {metric.name} gives the value of a single patient, as a maximum or a "
            "median does, and a result may be published. Use one that averages over patients."
        )


def training_share(predictions: Predictions) -> float:
    """Returns the share of the predictions' variance, among units with the same label, that comes
    from the training set. It is 1 where the fold models cannot show it.

    One of two models that are compared has seen the units. That moves its predictions towards
    their labels, which is taken out. Whatever else it does only raises the share.
    """
    target, shares = predictions.target, []
    folds, fits = target.folds, predictions.fits
    for place, (fold, fit) in enumerate(zip(folds, fits, strict=False)):
        following = (place + 1) % len(fits)
        rows, unshared = fold.cross_check, 1 - overlap([fold, folds[following]])
        if fit.cross_check is None or len(rows) < _FEWEST_UNITS or not unshared:
            continue
        held_out = fits[following].outputs[np.isin(fits[following].units, rows)]
        first, second = (
            _residuals(target, target.labels[rows], outputs)
            for outputs in (fit.cross_check, held_out)
        )
        lengths = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
        correlations = (first * second).sum(axis=0) / np.maximum(lengths, np.finfo(float).tiny)
        shares.append((1 - correlations.mean()) / unshared)
    return float(np.clip(np.mean(shares), 0, 1)) if shares else 1.0


def _site_effects(task: Task, fit: SiteFit) -> Iterator[SiteEffect]:
    is_of_site = fit.question == "site from embedding"
    split = Split(group="site" if fit.question == "sites held out" else "patient")
    spec, metric = (
        task.spec.model_copy(update={"split": split}),
        None if is_of_site else task.metric,
    )
    # Where sites are mixed as in the task itself, its own resamples give its own interval.
    scorer = Scorer(spec, fit.design, metric, is_published=not is_of_site)
    # Whether the site gives the label is judged by the usual metric, whose chance level is known.
    usual = {kind.metrics[0].name for kind in KINDS.values()}
    for found in scorer.score(fit.predictions).scores:
        if found.ranked or (fit.question == "label from site" and found.metric in usual):
            yield SiteEffect(
                column=fit.column,
                sites=len(fit.design.targets[0].outputs) if is_of_site else fit.sites,
                question=fit.question,
                target=None if is_of_site else found.target,
                **found.model_dump(include={"group", "metric", "value", "ci_low", "ci_high"}),
            )


def _with_interval(
    predictions: Predictions, measured: _Measurement, **about: Any
) -> EvidencedScore:
    target, metric, values = predictions.target, measured.metric, measured.by_fit
    first, seeds = predictions.by_seed[0], len(predictions.by_seed)
    if target.kind.is_continuous:
        about |= _long_tail_fields(first, metric)
    value = float(np.mean(values))
    score = EvidencedScore(
        **about,
        target=target.name,
        metric=metric.name,
        k=predictions.k,
        group=measured.group,
        cohort=predictions.cohort,
        value=value,
        ci_low=value,
        ci_high=value,
        n=len(first.tested),
        folds=list(values) if len(values) > 1 else None,
        by_seed=seed_means(np.array(values), seeds).tolist() if seeds > 1 else None,
        replicates=_rounded(measured.resampled, 5),
        half_samples=_filled(measured.half_samples, 5),
        least_margin=least_margin(metric, measured.class_sizes, value),
    )
    low, high = interval_of(score, metric)
    return score.model_copy(update={"ci_low": low, "ci_high": high})


def _mean_replicates(predictions: Predictions, replicates: Floats, values: Floats) -> Floats:
    """Averages [test sets, resamples, ...], whose scores are `values`, over the test sets.

    Where each seed holds out other patients, the mean would vary less with every seed, as if no
    tested patient had trained another seed's model. The seeds then take turns at the resamples,
    which keeps the error of one test set.
    """
    by_seed = predictions.by_seed
    if are_one_test([own.tested for own in by_seed]):
        return mean_of_defined(replicates)
    parts = np.split((replicates.T - values).T, len(by_seed))
    changes = np.array([mean_of_defined(part) for part in parts])
    turns = np.arange(replicates.shape[1])
    return np.asarray(values.mean() + changes[turns % len(by_seed), turns])


def _long_tail_fields(predictions: Predictions, metric: Metric) -> dict[str, float | None]:
    labels, predicted = predictions.target.labels, np.zeros(len(predictions.target.labels))
    for fit in predictions.fits:
        predicted[fit.units] = fit.outputs[:, 0]
    errors = (labels - predicted)[predictions.tested]
    margin = None
    if metric.has_tail_margin:
        trained = predictions.target.folds[0].train_val
        margin = tail_margin(labels[np.union1d(trained, predictions.tested)])
    dof = error_dof(metric, errors, is_cross_validated=not predictions.is_one_test)
    # More digits could give away the value of the most extreme patient.
    return {"dof": float(f"{dof:.2g}"), "tail_margin": margin and float(f"{margin:.1g}")}


def _measure_each_resample(
    function: Callable[..., Any],
    kind: TargetKind,
    labels: NDArray[Any],
    outputs: Floats,
    weights: Floats,
) -> Floats:
    """Calls a plain function once for each resample, with every unit as often as it was drawn."""
    predictions, members = kind.predictions(outputs), kind.members(labels, outputs.shape[1])
    values = np.full(len(weights), np.nan)
    with warnings.catch_warnings(action="ignore"):  # Each would come once for every resample.
        for place, counts in enumerate(weights):
            rows = np.repeat(np.arange(len(labels)), counts.astype(np.intp))
            if not len(rows):
                continue
            try:
                values[place] = float(function(labels[rows], predictions[rows]))
            except (ValueError, ZeroDivisionError):
                # Many functions refuse labels that lack a class. The score is then undefined.
                if members[rows].any(axis=0).all():
                    raise
    return values


def _check_privacy(metric: Metric, predictions: Predictions, resamples: Resamples) -> None:
    target, fit = predictions.target, predictions.fits[0]
    labels, weights = target.labels[fit.units], next(resamples.weights(fit, FOLD_REPLICATES))
    refuse_single_patients(metric, target.kind, labels, fit.outputs.astype(float), weights)


def _biomarker_evidence(
    metric: Metric, by_fit: Floats, changes: Floats, by_half: NDArray[Any], sizes: NDArray[np.intp]
) -> Iterator[BiomarkerEvidence]:
    """Yields what each biomarker's paired test needs. The arrays' last axis is the biomarker."""
    if metric is WITHIN_STRATUM:  # No table tests it biomarker by biomarker.
        return
    is_tested = (sizes.min(axis=0) >= FEWEST_DESCRIBED) & np.isfinite(by_fit).all(axis=0)
    for column in np.flatnonzero(is_tested).tolist():
        replicates = by_fit[:, column].mean() + changes[:_BIOMARKER_REPLICATES, column]
        yield BiomarkerEvidence(
            position=column,
            replicates=_rounded(replicates, 3),
            half_samples=_filled(by_half[:, column], 3),
            least_margin=round(least_margin(metric, sizes[:, column].tolist()) or 0, 4),
        )


def _has_few_in_a_fold(predictions: Predictions) -> bool:
    target = predictions.target
    if not target.kind.concordance:
        return False
    sizes = [target.kind.count_events(target.labels[fit.units]) for fit in predictions.fits]
    return bool(np.mean(sizes) < _FEWEST_IN_A_FOLD)


def _residuals(target: TargetData, labels: NDArray[Any], outputs: Outputs) -> Floats:
    """Returns the residuals of a regression of the outputs, as logits, on the labels."""
    values = outputs.astype(float)
    if target.kind.is_panel:
        values = _log(values) - _log(1 - values)
        calls = labels[:, target.counted]
        for call in np.unique(calls):
            members = calls == call
            values -= members * (values * members).sum(axis=0) / np.maximum(members.sum(axis=0), 1)
        return values
    if target.classes:
        values = _log(values) - _log(values).mean(axis=1, keepdims=True)
        terms = np.eye(target.classes)[labels]
    else:
        terms = np.column_stack([np.ones(len(labels)), labels])
    return np.asarray(values - terms @ np.linalg.lstsq(terms, values, rcond=None)[0])


def _log(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, _LEAST_PROBABILITY))


def _filled(values: Floats, digits: int) -> list[float] | None:
    """Gives a half-sample that leaves the score undefined the mean of the others."""
    if not np.isfinite(values).any():
        return None
    filled = np.where(np.isfinite(values), values, np.nanmean(values))
    return [value for value in _rounded(filled, digits) if value is not None]


def _rounded(values: NDArray[np.floating[Any]], digits: int) -> list[float | None]:
    """Rounds to significant digits, since an error may be on any scale."""
    return [float(f"{v:.{digits}g}") if isfinite(v) else None for v in values.tolist()]
