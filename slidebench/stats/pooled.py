"""The mean over many targets and tasks, with an error that respects the patients they share."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from slidebench.grouping import grouped
from slidebench.stats.metrics import Floats
from slidebench.stats.paired import FOLD_TEST, Estimates, Evidence, independent_sum, sum_of_squares

POOLED_TEST = "t-test of the mean, pooling each target's paired error"
# Where there is nothing to learn, the corrected variance is up to 15% too small. The long tails
# of t over a few folds make up for that on one target, but not on the mean of many.
_FOLD_MARGIN = 1.1


@dataclass(frozen=True)
class Term:
    evidence: Evidence
    weight: float
    resamples: str
    """Terms with the same resamples show in their replicates how they covary."""
    cohort: Hashable
    """Terms of different cohorts share no patient."""


def pooled_estimate(terms: Sequence[Term], contrasts: Floats) -> Estimates:
    """One term gives that term's own test."""
    if len(terms) == 1:
        return terms[0].evidence.estimate(terms[0].weight * contrasts)
    errors, freedoms = [], []
    for cohort in grouped(terms, lambda term: term.cohort).values():
        blocks = grouped(cohort, lambda term: term.resamples).values()
        found = np.array([_with_shared_resamples(block, contrasts) for block in blocks])
        # How these covary is not known, so assume the worst: that they move as one.
        errors.append(found[:, 0].sum(axis=0))
        freedoms.append(found[:, 1].min(axis=0))
    means = np.sum([term.weight * term.evidence.values for term in terms], axis=0)
    return Estimates(contrasts @ means, *independent_sum(np.array(errors), np.array(freedoms)))


def _with_shared_resamples(terms: Sequence[Term], contrasts: Floats) -> tuple[Floats, Floats]:
    """Each term has the error of its own test, and the replicates give only the correlations."""
    own = [term.evidence.estimate(contrasts) for term in terms]
    scales = [t.weight * (_FOLD_MARGIN if t.evidence.test == FOLD_TEST else 1) for t in terms]
    errors = np.array([scale * each.errors for scale, each in zip(scales, own, strict=True)])
    freedoms = np.array([each.freedom for each in own])
    if len(terms) == 1:
        return errors[0], freedoms[0]
    tables = [term.evidence.replicates for term in terms]
    count = min((table.shape[1] for table in tables if table is not None), default=0)
    total, unexplained = np.zeros((len(contrasts), count)), np.zeros(len(contrasts))
    for term, table, error in zip(terms, tables, errors, strict=True):
        moves = 0 * total if table is None else term.evidence.deviations(contrasts)[:, :count]
        spread = np.sqrt(sum_of_squares(moves))
        does_move = spread > 1e-9 * error
        total += moves * (does_move * error / np.where(does_move, spread, 1))[:, None]
        unexplained += error * ~does_move
    error = np.sqrt(sum_of_squares(total)) + unexplained
    with np.errstate(invalid="ignore", divide="ignore"):
        worth = np.fmax((errors.sum(axis=0) / error) ** 2, 1)  # In independent terms.
    return error, np.minimum(independent_sum(errors, freedoms)[1], worth * freedoms.min(axis=0))
