"""The analyses that a task's `clinical` key asks for."""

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
from slidebench.stats.intervals import least_margin
from slidebench.stats.metrics import Floats
from slidebench.stats.survival import (
    MEDIAN_SPLIT_SHARE,
    correlation_with_hazard,
    patient_scores,
    widened_error,
)
from slidebench.targets.kinds import SURVIVAL, TargetKind
from slidebench.terminal import log

# @@ The columns that clinical analyses read, with one value for each patient.


_MOST_CATEGORIES = 50


@dataclass(frozen=True)
class Covariate:
    name: str
    values: Floats
    """Numbers, or positions in `categories`. NaN is missing."""
    categories: tuple[str, ...] = ()


class Patients:
    """A patient's slides may differ where the unit is the slide. Measurements are then averaged,
    and an outcome or a category counts as missing."""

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
        """Numbers, or words such as positive and negative."""
        cells = set(self._cells(column))
        if any(flag(text, True) is None for text in cells) or all(map(_is_number, cells)):
            return self._mean(numeric(column, self._units))
        digits = {text: "1" if flag(text, True) else "0" for text in cells}
        return self._mean(numeric(column, self._units, digits))

    def covariate(self, column: str) -> Covariate:
        """Numeric if most of its cells are, so that a stray word is an error and not a category."""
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


def _is_number(text: str) -> bool:
    return number(text) is not None


# @@ Each clinical analysis, from arrays with one row for each tested patient. `overlap` says how far
# the tested patients trained each other's models, as in `widened_error`.


FEWEST = FEWEST_DESCRIBED
"""Patients in anything that is described, so that no figure or category is one patient's."""
_EVENTS_PER_TERM = 2
_HARDLY_VARIES = f"varies in fewer than {FEWEST} patients"
_LEAST_SPREAD_OF_THE_REST = 0.01


def median_split(scores: Floats, follow_up: Floats, overlap: float) -> MedianSplit:
    known = is_known(follow_up)
    scores, follow_up, n = scores[known], follow_up[known], int(known.sum())
    if n < 2 * FEWEST:
        return MedianSplit(n=n, reason=f"fewer than {2 * FEWEST} patients have follow-up")
    if SURVIVAL.count_events(follow_up) < FEWEST:
        return MedianSplit(n=n, reason=f"fewer than {FEWEST} patients have an event")
    (times, events), is_high = follow_up.T, survival.above_median(scores)
    if min(is_high.sum(), (~is_high).sum()) < FEWEST:
        return MedianSplit(n=n, reason="too many scores are equal to split them")
    low, high = _score_group(follow_up[~is_high]), _score_group(follow_up[is_high])
    ratio, reason, dof = None, None, n - 1
    if low.events_at_least and high.events_at_least:
        try:
            column = is_high[:, None].astype(float)
            ratio = _ratio(
                effects(SURVIVAL, column, follow_up, overlap, MEDIAN_SPLIT_SHARE, dof)[0]
            )
        except NotEstimable:
            reason = "no hazard ratio, as a group has no event while the other is at risk"
    else:
        reason = f"no hazard ratio, as a group has fewer than {FEWEST} events"
    p = survival.log_rank(times, events, is_high, overlap, dof)
    p = None if p is None else _rounded(p)
    return MedianSplit(n=n, low=low, high=high, hazard_ratio=ratio, log_rank_p=p, reason=reason)


def _score_group(follow_up: Floats) -> ScoreGroup:
    times, events = follow_up.T
    median = survival.smoothed_median(times, events, FEWEST)
    return ScoreGroup(
        n=len(times),
        events_at_least=_rounded_down(SURVIVAL.count_events(follow_up)),
        median_reached=survival.median_survival(times, events) is not None,
        smoothed_median=None if median is None else _rounded(median),
    )


def with_marker(
    kind: TargetKind,
    name: str,
    scores: Floats,
    marker: Floats,
    signs: Floats,
    outcomes: Floats,
    overlap: float,
) -> MarkerCombination:
    """`signs` is the marker's direction where each patient was not trained on, or else NaN."""
    known = is_known(marker) & is_known(outcomes)
    scores, marker, signs, outcomes = (each[known] for each in (scores, marker, signs, outcomes))
    metric = kind.concordance
    assert metric is not None
    about: dict[str, Any] = {"n": len(scores), "marker": name, "metric": metric.name}
    if (events := kind.count_events(outcomes)) < FEWEST:
        return MarkerCombination(**about, reason=f"too few patients of an outcome have '{name}'")
    if len(marker) - np.unique(marker, return_counts=True)[1].max() < FEWEST:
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
    errors = np.linalg.norm([*moves, moves[2] - moves[1]], axis=1)
    floor = least_margin(metric, [_rounded_down(events)]) or 0

    def estimate(value: float, error: float, least: float = 0) -> Estimate:
        margin = max(stdtrit(events - 1, 0.975) * error, floor)
        return _estimate(value, max(value - margin, least), min(value + margin, 1))

    return MarkerCombination(
        **about,
        score_alone=estimate(alone, widened_error(alone - 0.5, errors[0], overlap)),
        # Only the marker's direction is learnt, which adds no error unless it turns out contrary.
        marker_alone=estimate(
            marker_alone, widened_error(marker_alone - 0.5, errors[1], overlap, share=0)
        ),
        combined=estimate(combined, widened_error(combined - 0.5, errors[2], overlap)),
        # A loss may be true, as a weak score lowers a good marker. A gain over a contrary marker
        # is as doubtful as the marker's own figure.
        gain=estimate(
            combined - marker_alone, widened_error(marker_alone - 0.5, errors[3], overlap), least=-1
        ),
    )


def adjustment(
    kind: TargetKind,
    scores: Floats,
    covariates: Sequence[Covariate],
    outcomes: Floats,
    overlap: float,
) -> Adjustment:
    """On the complete cases. A covariate that none of these patients has is left out."""
    covariates = [each for each in covariates if is_known(each.values).any()]
    known = is_known(np.column_stack([outcomes, *(each.values for each in covariates)]))
    about: dict[str, Any] = {"n": known.sum(), "ratio": "hazard" if kind.has_times else "odds"}
    if (events := kind.count_events(outcomes[known])) < FEWEST:
        return Adjustment(**about, reason="too few complete cases of an outcome")
    if not _varies(scores[known]):
        return Adjustment(**about, reason=f"the score {_HARDLY_VARIES}")
    terms: list[tuple[str | None, str, Floats]] = [(None, "per SD", _per_sd(scores[known]))]
    terms += [(c.name, *term) for c in covariates for term in _terms(c.values[known], c.categories)]
    if len(terms) == 1:
        return Adjustment(**about, reason=f"no covariate varies in {FEWEST} or more patients")
    if events < _EVENTS_PER_TERM * len(terms):
        reason = f"{events} complete cases of an outcome are too few for {len(terms)} terms"
        return Adjustment(**about, reason=reason)
    columns = np.column_stack([values for *_, values in terms])
    try:
        found = effects(kind, columns, outcomes[known], overlap, dof=len(columns) - len(terms))
    except Separated as error:
        name = terms[error.column][0] or "score"
        return Adjustment(**about, reason=f"'{name}' separates the outcomes: no ratio is finite")
    except NotEstimable as error:
        return Adjustment(**about, reason=str(error))
    estimated = []
    for (column, contrast, values), effect in zip(terms, found, strict=True):
        ratio = _ratio(with_error_of_sd(effect, values) if contrast == "per SD" else effect)
        estimated.append(Term(column=column, contrast=contrast, ratio=ratio, p=_rounded(effect.p)))
    used = {term.column for term in estimated}
    left_out = [
        f"'{c.name}' is left out, as it {_HARDLY_VARIES}" for c in covariates if c.name not in used
    ]
    return Adjustment(**about, terms=estimated, reason="; ".join(left_out) or None)


def _terms(values: Floats, categories: Sequence[str]) -> Iterator[tuple[str, Floats]]:
    """Rare categories are pooled. If even the pool is rare, it joins the commonest."""
    if not categories:
        if _varies(values):
            yield "per SD", _per_sd(values)
        return
    codes = values.astype(np.intp)
    counts = np.bincount(codes)
    if counts[commonest := int(counts.argmax())] < FEWEST:
        return
    for code in np.flatnonzero(counts >= FEWEST).tolist():
        if code != commonest:
            yield f"{categories[code]} to {categories[commonest]}", (codes == code).astype(float)
    if (is_rare := counts[codes] < FEWEST).sum() >= FEWEST:
        yield f"rare categories to {categories[commonest]}", is_rare.astype(float)


def _varies(values: Floats) -> bool:
    """Where a few patients make up nearly all of the spread, a ratio tells their outcomes."""
    squares = np.sort((values - np.median(values)) ** 2)
    rounding = 1e-24 * (values @ values)
    return bool(squares[: 1 - FEWEST].sum() > _LEAST_SPREAD_OF_THE_REST * squares.sum() + rounding)


def _per_sd(values: Floats) -> Floats:
    return np.asarray(values / values.std(ddof=1))


def _ratio(effect: Effect) -> Estimate:
    return _estimate(effect.ratio, effect.ci_low, effect.ci_high)


def _estimate(value: float, low: float, high: float) -> Estimate:
    return Estimate(value=_rounded(value), ci_low=_rounded(low), ci_high=_rounded(high))


def _rounded_down(count: int) -> int:
    """Exact counts for two nearly equal sets of patients would tell the outcomes of the rest."""
    return count // FEWEST * FEWEST


def _rounded(value: float) -> float:
    """Further digits would let exact counts of pairs and ranks be worked out."""
    return float(f"{value:.3g}")


AnyFinding = TypeVar("AnyFinding", bound=Finding)


def check_clinical(clinical: Clinical, design: Design) -> None:
    """Finds a bad cell before any heavy work."""
    if not clinical.columns:
        return
    patients = Patients(design)
    readings: list[Callable[[], object]] = [
        *([partial(patients.follow_up, clinical.survival)] if clinical.survival.time else []),
        *(partial(patients.marker, column) for column in clinical.markers),
        *(partial(patients.covariate, column) for column in clinical.covariates),
    ]
    attempt_all(lambda read: read(), readings)
    if not any(_is_analysed(clinical, target) for target in design.targets):
        log.warning(
            "`clinical` gives no analysis here. It needs a binary or survival target (or, for "
            "`survival`, a regression), and a split that does not limit the labels to k."
        )


def analyse(clinical: Clinical, design: Design, answers: list[Predictions]) -> list[Analysis]:
    answers = [answer for answer in answers if _is_analysed(clinical, answer.target)]
    analyses = map(_Analyst(clinical, design).analyse, answers) if answers else []
    return [analysis for analysis in analyses if analysis.n >= FEWEST]


def _is_analysed(clinical: Clinical, target: TargetData) -> bool:
    kind = target.kind
    # Markers and covariates need a concordance. Follow-up also serves to split a regression.
    is_asked = (
        clinical.columns if kind.concordance else kind.is_continuous and clinical.survival.time
    )
    return bool(kind.has_times or is_asked) and target.folds[0].k is None


def _without_small_counts(finding: AnyFinding, tested: int) -> AnyFinding:
    """Hides how many patients have what the finding needs, where only a few have or lack it."""
    assert isinstance(finding.n, int)
    if not any(0 < count < FEWEST for count in (finding.n, tested - finding.n)):
        return finding
    update: dict[str, Any] = {"n": "a few" if finding.n < FEWEST else "all but a few"}
    if isinstance(finding, MedianSplit) and finding.low and finding.high:
        update["low"] = finding.low.model_copy(update={"n": None})
        update["high"] = finding.high.model_copy(update={"n": None})
    return finding.model_copy(update=update)


class _Analyst:
    def __init__(self, clinical: Clinical, design: Design) -> None:
        self.patients = patients = Patients(design)
        self.follow_up = patients.follow_up(clinical.survival) if clinical.survival.time else None
        self.markers = {column: patients.marker(column) for column in clinical.markers}
        self.covariates = [*map(patients.covariate, dict.fromkeys(clinical.covariates))]

    def analyse(self, answer: Predictions) -> Analysis:
        target, fits = answer.target, answer.fits
        tested, scores = patient_scores(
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
            likeness = correlation_with_hazard(outcomes[known], follow_up[known])
            split = median_split(scores, follow_up, overlap * likeness)
        if target.kind.concordance:
            markers = self._with_markers(answer, labels, tested, scores, overlap)
            if covariates := [replace(c, values=c.values[tested]) for c in self.covariates]:
                adjusted = adjustment(target.kind, scores, covariates, outcomes, overlap)
        return Analysis(
            target=target.name,
            group=target.group,
            cohort=answer.cohort,
            n=len(tested),
            errors="cross-validated" if overlap else "held out",
            median_split=split and _without_small_counts(split, len(tested)),
            markers=[_without_small_counts(marker, len(tested)) for marker in markers],
            adjustment=adjusted and _without_small_counts(adjusted, len(tested)),
        )

    def _with_markers(
        self, answer: Predictions, labels: Floats, tested: Indices, scores: Floats, overlap: float
    ) -> list[MarkerCombination]:
        """The same score on two nearly equal sets of patients would tell about the few in only one
        of them. The first such set is the main score's."""
        found, scored = [], [np.ones(len(tested), bool)]
        for name, values in self.markers.items():
            signs = self._directions(answer, labels, values)[tested]
            combination = with_marker(
                answer.target.kind, name, scores, values[tested], signs, labels[tested], overlap
            )
            known = is_known(values[tested]) & is_known(labels[tested])
            if not any(0 < (known != other).sum() < FEWEST for other in scored):
                scored.append(known)
            elif combination.score_alone:
                reason = (
                    f"the score alone is withheld beside '{name}', as it is given for nearly the "
                    "same patients"
                )
                combination = combination.model_copy(update={"score_alone": None, "reason": reason})
            found.append(combination)
        return found

    def _directions(self, answer: Predictions, labels: Floats, marker: Floats) -> Floats:
        """For each patient, the marker's mean direction where the models that tested them were
        trained."""
        owners, trains = self.patients.of_unit, [fold.train_val for fold in answer.target.folds]
        if len(answer.fits) < len(trains):
            trains = [np.concatenate(trains)]  # The fold models were averaged.
        kind = answer.target.kind
        is_usable = is_known(labels) & is_known(marker)
        totals, counts = np.zeros((2, len(marker)))
        for fit, train in zip(answer.fits, trains, strict=True):
            known = np.unique(owners[train][is_usable[owners[train]]])
            tested = np.unique(owners[fit.units])
            is_enough = kind.count_events(labels[known]) >= FEWEST
            sign = direction(kind, labels[known], marker[known]) if is_enough else np.nan
            totals[tested] += sign
            counts[tested] += 1
        return np.asarray(totals / counts.clip(1))
