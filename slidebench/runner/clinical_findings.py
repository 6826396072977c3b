"""Each clinical analysis, from arrays with one row for each tested patient.

`overlap` says how far the tested patients trained each other's models, as in `widened_error`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from slidebench.cohort.values import is_known
from slidebench.report.analyses import (
    Adjustment,
    Estimate,
    MarkerCombination,
    MedianSplit,
    ScoreGroup,
    Term,
)
from slidebench.report.record import FEWEST_DESCRIBED
from slidebench.runner.clinical_columns import Covariate
from slidebench.stats import survival
from slidebench.stats.adjustment import Effect, NotEstimable, Separated, effects, with_error_of_sd
from slidebench.stats.intervals import least_margin
from slidebench.stats.markers import concordance, influences, percentile_ranks
from slidebench.stats.metrics import Floats
from slidebench.stats.overlap import MEDIAN_SPLIT_SHARE, widened_error
from slidebench.targets.kinds import SURVIVAL, TargetKind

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
