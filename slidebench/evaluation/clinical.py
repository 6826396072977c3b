"""This module runs the analyses that a task's `clinical` key asks for.

Each takes arrays with one row for each tested patient, and `overlap`, which says how far those
patients trained each other's models, as in `stats.survival.widened_error`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from scipy.special import stdtrit

from slidebench.cohort.design import Design, TargetData
from slidebench.cohort.folds import Indices
from slidebench.cohort.labels import flag, number, stated
from slidebench.cohort.values import follow_up, groups_of, is_known, numeric
from slidebench.errors import UserError, attempt_all
from slidebench.results.evidence import least_margin
from slidebench.results.predictions import Predictions
from slidebench.results.record import (
    FEWEST_DESCRIBED,
    Adjustment,
    Analysis,
    Estimate,
    Finding,
    MarkerCombination,
    MedianSplit,
    ScoreGroup,
    Term,
)
from slidebench.specs.task import Clinical, FollowUp
from slidebench.stats import survival
from slidebench.stats.clinical import (
    Effect,
    NotEstimable,
    Separated,
    concordance,
    direction,
    effects,
    influences,
    percentile_ranks,
    with_error_of_sd,
)
from slidebench.stats.metrics import Floats
from slidebench.stats.survival import widened_error
from slidebench.targets.kinds import SURVIVAL, TargetKind
from slidebench.terminal import log

_MOST_CATEGORIES = 50
_EVENTS_PER_TERM = 2
_HARDLY_VARIES = f"varies in fewer than {FEWEST_DESCRIBED} patients"
_LEAST_REMAINING_SPREAD = 0.01
AnyFinding = TypeVar("AnyFinding", bound=Finding)


@dataclass(frozen=True)
class Covariate:
    name: str
    values: Floats
    """These are numbers, or positions in `categories`. NaN is a missing value."""
    categories: tuple[str, ...] = ()


def check_clinical(clinical: Clinical, design: Design) -> None:
    """Refuses a bad cell in a clinical column before any heavy work."""
    if not clinical.columns:
        return
    patients = _Patients(design)
    readings: list[Callable[[], object]] = []
    if clinical.survival.time:
        readings.append(partial(patients.follow_up, clinical.survival))
    readings += [partial(patients.marker, column) for column in clinical.markers]
    readings += [partial(patients.covariate, column) for column in clinical.covariates]
    attempt_all(lambda read: read(), readings)
    if not any(_is_analysed(clinical, target) for target in design.targets):
        log.warning(
            "`clinical` gives no analysis here. It needs a binary or survival target (or, for "
            "`survival`, a regression), and a split that does not limit the labels to k."
        )


def analyse(clinical: Clinical, design: Design, predictions: list[Predictions]) -> list[Analysis]:
    chosen = [p for p in predictions if _is_analysed(clinical, p.target)]
    analyses = map(_Analyser(clinical, design).analyse, chosen) if chosen else []
    return [analysis for analysis in analyses if analysis.n >= FEWEST_DESCRIBED]


def median_split(scores: Floats, follow_up: Floats, overlap: float) -> MedianSplit:
    known = is_known(follow_up)
    scores, follow_up, n = scores[known], follow_up[known], int(known.sum())
    if n < 2 * FEWEST_DESCRIBED:
        return MedianSplit(n=n, reason=f"fewer than {2 * FEWEST_DESCRIBED} patients have follow-up")
    if SURVIVAL.count_events(follow_up) < FEWEST_DESCRIBED:
        return MedianSplit(n=n, reason=f"fewer than {FEWEST_DESCRIBED} patients have an event")
    (times, events), is_high = follow_up.T, survival.above_median(scores)
    if min(is_high.sum(), (~is_high).sum()) < FEWEST_DESCRIBED:
        return MedianSplit(n=n, reason="too many scores are equal to split them")
    low, high = _score_group(follow_up[~is_high]), _score_group(follow_up[is_high])
    ratio, reason, dof = None, None, n - 1
    if low.events_at_least and high.events_at_least:
        column = is_high[:, None].astype(float)
        try:
            (effect,) = effects(SURVIVAL, column, follow_up, overlap, dof)
            ratio = _ratio(effect)
        except NotEstimable:
            reason = "no hazard ratio, as a group has no event while the other is at risk"
    else:
        reason = f"no hazard ratio, as a group has fewer than {FEWEST_DESCRIBED} events"
    p = survival.log_rank(times, events, is_high, overlap, dof)
    p = None if p is None else _rounded(p)
    return MedianSplit(n=n, low=low, high=high, hazard_ratio=ratio, log_rank_p=p, reason=reason)


def with_marker(
    kind: TargetKind,
    name: str,
    scores: Floats,
    marker: Floats,
    signs: Floats,
    outcomes: Floats,
    overlap: float,
) -> MarkerCombination:
    """Compares the score, a marker and the sum of their ranks. `signs` has the marker's direction
    among the patients who trained each tested patient's model, or NaN where it is unknown."""
    known = is_known(marker) & is_known(outcomes)
    scores, marker, signs, outcomes = scores[known], marker[known], signs[known], outcomes[known]
    metric = kind.concordance
    assert metric is not None
    about: dict[str, Any] = {"n": len(scores), "marker": name, "metric": metric.name}
    if (events := kind.count_events(outcomes)) < FEWEST_DESCRIBED:
        return MarkerCombination(**about, reason=f"too few patients of an outcome have '{name}'")
    if len(marker) - np.unique(marker, return_counts=True)[1].max() < FEWEST_DESCRIBED:
        return MarkerCombination(**about, reason=f"'{name}' {_HARDLY_VARIES}")
    if np.isnan(signs).any():
        signs, about["direction"] = np.ones(len(signs)), "higher (assumed)"
    else:
        about["direction"] = {1: "higher", -1: "lower"}.get(signs.mean(), "varies by fold")
    ranks = [percentile_ranks(scores), signs * percentile_ranks(marker)]
    # Rounded, so that sums that are equal stay tied.
    ranks.append((ranks[0] + ranks[1]).round(12))
    alone, marker_alone, combined = (concordance(kind, outcomes, values) for values in ranks)
    if np.isnan(alone):
        return MarkerCombination(**about, reason=f"nobody with '{name}' outlives an event")
    moves = [influences(kind, outcomes, values) for values in ranks]
    standard_errors = np.linalg.norm([*moves, moves[2] - moves[1]], axis=1)
    score_error, marker_error, combined_error, gain_error = standard_errors
    floor = least_margin(metric, [_rounded_down(events)]) or 0

    def estimate(value: float, error: float, least: float = 0) -> Estimate:
        margin = max(stdtrit(events - 1, 0.975) * error, floor)
        return _estimate(value, max(value - margin, least), min(value + margin, 1))

    # Only the marker's direction is learnt, which adds no error unless it turns out contrary.
    marker_error = widened_error(marker_alone - 0.5, marker_error, overlap, share=0)
    # A loss may be true, as a weak score lowers a good marker. A gain over a contrary marker is as
    # doubtful as the marker's own figure.
    gain_error = widened_error(marker_alone - 0.5, gain_error, overlap)
    return MarkerCombination(
        **about,
        score_alone=estimate(alone, widened_error(alone - 0.5, score_error, overlap)),
        marker_alone=estimate(marker_alone, marker_error),
        combined=estimate(combined, widened_error(combined - 0.5, combined_error, overlap)),
        gain=estimate(combined - marker_alone, gain_error, least=-1),
    )


def adjustment(
    kind: TargetKind,
    scores: Floats,
    covariates: Sequence[Covariate],
    outcomes: Floats,
    overlap: float,
) -> Adjustment:
    """Adjusts the score on the complete cases, without any covariate that no patient has."""
    covariates = [covariate for covariate in covariates if is_known(covariate.values).any()]
    known = is_known(np.column_stack([outcomes, *(covariate.values for covariate in covariates)]))
    about: dict[str, Any] = {"n": known.sum(), "ratio": "hazard" if kind.has_times else "odds"}
    if (events := kind.count_events(outcomes[known])) < FEWEST_DESCRIBED:
        return Adjustment(**about, reason="too few complete cases of an outcome")
    if not _varies(scores[known]):
        return Adjustment(**about, reason=f"the score {_HARDLY_VARIES}")
    terms: list[tuple[str | None, str, Floats]] = [(None, "per SD", _per_sd(scores[known]))]
    terms += [(c.name, *term) for c in covariates for term in _terms(c.values[known], c.categories)]
    if len(terms) == 1:
        reason = f"no covariate varies in {FEWEST_DESCRIBED} or more patients"
        return Adjustment(**about, reason=reason)
    if events < _EVENTS_PER_TERM * len(terms):
        reason = f"{events} complete cases of an outcome are too few for {len(terms)} terms"
        return Adjustment(**about, reason=reason)
    columns = np.column_stack([values for *_, values in terms])
    try:
        term_effects = effects(
            kind, columns, outcomes[known], overlap, dof=len(columns) - len(terms)
        )
    except Separated as error:
        name = terms[error.column][0] or "score"
        return Adjustment(**about, reason=f"'{name}' separates the outcomes: no ratio is finite")
    except NotEstimable as error:
        return Adjustment(**about, reason=str(error))
    estimated = []
    for (column, contrast, values), effect in zip(terms, term_effects, strict=True):
        ratio = _ratio(with_error_of_sd(effect, values) if contrast == "per SD" else effect)
        estimated.append(Term(column=column, contrast=contrast, ratio=ratio, p=_rounded(effect.p)))
    used = {term.column for term in estimated}
    left_out = [
        f"'{c.name}' is left out, as it {_HARDLY_VARIES}" for c in covariates if c.name not in used
    ]
    return Adjustment(**about, terms=estimated, reason="; ".join(left_out) or None)


class _Analyser:
    def __init__(self, clinical: Clinical, design: Design) -> None:
        self.patients = patients = _Patients(design)
        self.follow_up = patients.follow_up(clinical.survival) if clinical.survival.time else None
        self.markers = {column: patients.marker(column) for column in clinical.markers}
        self.covariates = [*map(patients.covariate, dict.fromkeys(clinical.covariates))]

    def analyse(self, predictions: Predictions) -> Analysis:
        target, fits = predictions.target, predictions.fits
        tested, scores = survival.patient_scores(
            np.concatenate([self.patients.of_unit[fit.units] for fit in fits]),
            np.repeat(np.arange(len(fits)), [len(fit.units) for fit in fits]),
            np.concatenate([fit.outputs[:, -1] for fit in fits]),
        )
        trained = self.patients.of_unit[np.concatenate([fold.train_val for fold in target.folds])]
        overlap = float(np.isin(tested, trained).any())
        labels = self.patients.labels(target)
        outcomes, split, markers, adjusted = labels[tested], None, [], None
        if target.kind.has_times:
            split = median_split(scores, outcomes, overlap)
        elif self.follow_up is not None:
            follow_up = self.follow_up[tested]
            known = is_known(outcomes) & is_known(follow_up)
            correlation = survival.correlation_with_hazard(outcomes[known], follow_up[known])
            split = median_split(scores, follow_up, overlap * correlation)
        if target.kind.concordance:
            markers = self._with_markers(predictions, labels, tested, scores, overlap)
            if covariates := [replace(c, values=c.values[tested]) for c in self.covariates]:
                adjusted = adjustment(target.kind, scores, covariates, outcomes, overlap)
        return Analysis(
            target=target.name,
            group=target.group,
            cohort=predictions.cohort,
            n=len(tested),
            errors="cross-validated" if overlap else "held out",
            median_split=split and _without_small_counts(split, len(tested)),
            markers=[_without_small_counts(marker, len(tested)) for marker in markers],
            adjustment=adjusted and _without_small_counts(adjusted, len(tested)),
        )

    def _with_markers(
        self,
        predictions: Predictions,
        labels: Floats,
        tested: Indices,
        scores: Floats,
        overlap: float,
    ) -> list[MarkerCombination]:
        """Combines the score with each marker. The score alone is withheld on a set of patients
        that nearly equals an earlier one, since the two figures would describe the few who
        differ."""
        combinations, patient_sets = [], [np.ones(len(tested), bool)]
        for name, values in self.markers.items():
            signs = self._directions(predictions, labels, values)[tested]
            combination = with_marker(
                predictions.target.kind,
                name,
                scores,
                values[tested],
                signs,
                labels[tested],
                overlap,
            )
            known = is_known(values[tested]) & is_known(labels[tested])
            if not any(0 < (known != other).sum() < FEWEST_DESCRIBED for other in patient_sets):
                patient_sets.append(known)
            elif combination.score_alone:
                reason = (
                    f"the score alone is withheld beside '{name}', as it is given for nearly the "
                    "same patients"
                )
                combination = combination.model_copy(update={"score_alone": None, "reason": reason})
            combinations.append(combination)
        return combinations

    def _directions(self, predictions: Predictions, labels: Floats, marker: Floats) -> Floats:
        """Returns each patient's mean marker direction in their models' training sets."""
        owners, trains = (
            self.patients.of_unit,
            [fold.train_val for fold in predictions.target.folds],
        )
        if len(predictions.fits) < len(trains):
            trains = [np.concatenate(trains)]  # The fold models were averaged.
        kind = predictions.target.kind
        is_usable = is_known(labels) & is_known(marker)
        totals, counts = np.zeros((2, len(marker)))
        for fit, train in zip(predictions.fits, trains, strict=True):
            known = np.unique(owners[train][is_usable[owners[train]]])
            tested = np.unique(owners[fit.units])
            is_enough = kind.count_events(labels[known]) >= FEWEST_DESCRIBED
            sign = direction(kind, labels[known], marker[known]) if is_enough else np.nan
            totals[tested] += sign
            counts[tested] += 1
        return np.asarray(totals / counts.clip(1))


class _Patients:
    """This class reads clinical columns as one value for each patient. Where a patient's slides
    differ, a measurement is averaged, and an outcome or a category counts as missing."""

    def __init__(self, design: Design) -> None:
        self._units = design.units
        self.ids, self.of_unit = np.unique([u.patient for u in design.units], return_inverse=True)

    def labels(self, target: TargetData) -> Floats:
        labels = target.labels.astype(float)
        labels[~is_known(target.labels)] = np.nan
        return self._agreed(labels)

    def follow_up(self, spec: FollowUp) -> Floats:
        return self._agreed(follow_up(spec, self._units))

    def marker(self, column: str) -> Floats:
        """Reads a column of numbers, or of words such as positive and negative."""
        cells = set(self._cells(column))
        if any(flag(text, True) is None for text in cells) or all(map(_is_number, cells)):
            return self._mean(numeric(column, self._units))
        digits = {text: "1" if flag(text, True) else "0" for text in cells}
        return self._mean(numeric(column, self._units, digits))

    def covariate(self, column: str) -> Covariate:
        """A column is numeric if most cells are, so a stray word is an error, not a category."""
        cells = self._cells(column)
        if 2 * sum(map(_is_number, cells)) >= len(cells):
            values = numeric(column, self._units)
            levels = np.unique(values[np.isfinite(values)])
            if len(levels) != 2:
                return Covariate(column, self._mean(values))
            groups = {f"{level:g}": values == level for level in levels}
        elif len({text.casefold() for text in cells}) > _MOST_CATEGORIES:
            raise UserError(
                f"The covariate '{column}' has more than {_MOST_CATEGORIES} categories, such as "
                f"'{cells[0]}'. Merge them under `recode`, or write it as plain numbers."
            )
        else:
            groups = groups_of(column, self._units)
        codes = np.full(len(self._units), np.nan)
        for code, members in enumerate(groups.values()):
            codes[members] = code
        return Covariate(column, self._agreed(codes), tuple(groups))

    def _cells(self, column: str) -> list[str]:
        cells = [record.cells[column] for unit in self._units for record in unit.records]
        values = stated(cells)
        return [text for text in cells if text in values]

    def _mean(self, values: Floats) -> Floats:
        totals = np.bincount(self.of_unit, np.nan_to_num(values))
        with np.errstate(invalid="ignore"):
            return np.asarray(totals / np.bincount(self.of_unit, np.isfinite(values)))

    def _agreed(self, values: Floats) -> Floats:
        least, most = np.full((2, len(self.ids), *values.shape[1:]), np.nan)
        np.fmin.at(least, self.of_unit, values)
        np.fmax.at(most, self.of_unit, values)
        return np.where(least == most, least, np.nan)


def _is_analysed(clinical: Clinical, target: TargetData) -> bool:
    if target.folds[0].k is not None:
        return False
    if target.kind.concordance:  # Markers and covariates need a concordance.
        return target.kind.has_times or bool(clinical.columns)
    return target.kind.is_continuous and bool(clinical.survival.time)


def _without_small_counts(finding: AnyFinding, tested: int) -> AnyFinding:
    """Hides how many patients have what the finding needs, where only a few have or lack it."""
    assert isinstance(finding.n, int)
    if not any(0 < count < FEWEST_DESCRIBED for count in (finding.n, tested - finding.n)):
        return finding
    update: dict[str, Any] = {"n": "a few" if finding.n < FEWEST_DESCRIBED else "all but a few"}
    if isinstance(finding, MedianSplit) and finding.low and finding.high:
        update["low"] = finding.low.model_copy(update={"n": None})
        update["high"] = finding.high.model_copy(update={"n": None})
    return finding.model_copy(update=update)


def _is_number(text: str) -> bool:
    return number(text) is not None


def _score_group(follow_up: Floats) -> ScoreGroup:
    times, events = follow_up.T
    median = survival.smoothed_median(times, events, FEWEST_DESCRIBED)
    return ScoreGroup(
        n=len(times),
        events_at_least=_rounded_down(SURVIVAL.count_events(follow_up)),
        median_reached=survival.median_survival(times, events) is not None,
        smoothed_median=None if median is None else _rounded(median),
    )


def _terms(values: Floats, categories: Sequence[str]) -> Iterator[tuple[str, Floats]]:
    """Yields a covariate's terms. Rare categories are pooled, and a rare pool joins the
    commonest."""
    if not categories:
        if _varies(values):
            yield "per SD", _per_sd(values)
        return
    codes = values.astype(np.intp)
    counts = np.bincount(codes)
    commonest = int(counts.argmax())
    if counts[commonest] < FEWEST_DESCRIBED:
        return
    for code in np.flatnonzero(counts >= FEWEST_DESCRIBED).tolist():
        if code != commonest:
            yield f"{categories[code]} to {categories[commonest]}", (codes == code).astype(float)
    if (is_rare := counts[codes] < FEWEST_DESCRIBED).sum() >= FEWEST_DESCRIBED:
        yield f"rare categories to {categories[commonest]}", is_rare.astype(float)


def _varies(values: Floats) -> bool:
    """Where a few patients make up nearly all of the spread, a ratio tells their outcomes."""
    squares = np.sort((values - np.median(values)) ** 2)
    rounding = 1e-24 * (values @ values)
    remaining = squares[: 1 - FEWEST_DESCRIBED].sum()
    return bool(remaining > _LEAST_REMAINING_SPREAD * squares.sum() + rounding)


def _per_sd(values: Floats) -> Floats:
    return np.asarray(values / values.std(ddof=1))


def _ratio(effect: Effect) -> Estimate:
    return _estimate(effect.ratio, effect.ci_low, effect.ci_high)


def _estimate(value: float, low: float, high: float) -> Estimate:
    return Estimate(value=_rounded(value), ci_low=_rounded(low), ci_high=_rounded(high))


def _rounded_down(count: int) -> int:
    """Exact counts for two nearly equal sets of patients would tell the outcomes of the rest."""
    return count // FEWEST_DESCRIBED * FEWEST_DESCRIBED


def _rounded(value: float) -> float:
    """Further digits would let exact counts of pairs and ranks be worked out."""
    return float(f"{value:.3g}")
