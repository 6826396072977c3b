"""Putting a score and a laboratory marker on one scale, with nothing fitted."""

import numpy as np
from numpy.typing import NDArray

from slidebench.stats.metrics import Floats, Labels, auroc
from slidebench.stats.outcomes import c_index
from slidebench.targets.kinds import TargetKind


def percentile_ranks(values: Floats) -> Floats:
    """From -0.5 to 0.5, so that a change of sign reverses them. Ties share their mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - counts / 2 - len(values) / 2)[places] / len(values))


def concordance(kind: TargetKind, outcomes: Floats, values: Floats) -> float:
    """AUROC for [patients] of 0 and 1, and the C-index for [patients, 2] of times and events."""
    weights = np.ones((1, len(values)))
    if kind.has_times:
        return float(c_index(outcomes, values[:, None], weights)[0])
    return float(auroc(outcomes.astype(np.intp), np.column_stack([-values, values]), weights)[0])


def influences(kind: TargetKind, outcomes: Floats, values: Floats) -> Floats:
    """Returns how far each patient moves the concordance. Their norm is its standard error
    (DeLong's, for an AUROC), and the norm of a difference of two is the paired standard error."""
    if not kind.has_times:
        outcomes = np.column_stack([1 - outcomes, outcomes])
    is_event, everyone = outcomes[:, 1] == 1, np.ones(len(values), bool)
    # An event precedes a censoring at the same time.
    times = 2 * np.unique(outcomes[:, 0], return_inverse=True)[1] + ~is_event
    ranks = np.unique(values, return_inverse=True)[1]
    later = len(times) - np.searchsorted(np.sort(times), times, "right")
    pairs = is_event * later + np.searchsorted(np.sort(times[is_event]), times)
    net_wins = is_event * _net_lead(times, ranks, everyone)
    net_wins += _net_lead(times.max() - times, ranks.max() - ranks, is_event)
    return np.asarray((net_wins - pairs * net_wins.sum() / pairs.sum()) / pairs.sum())


def _net_lead(times: Labels, ranks: Labels, is_counted: NDArray[np.bool_]) -> Labels:
    """For each patient, counts the later ones who rank lower, less those who rank higher."""
    lead, span = np.zeros_like(ranks), times.max() + 1
    # Two ranks first differ at one bit, so each pair is met once.
    for bit in range(int(ranks.max()).bit_length()):
        buckets = ranks >> bit
        places, other = np.sort((buckets * span + times)[is_counted]), (buckets ^ 1) * span
        later = np.searchsorted(places, other + span) - np.searchsorted(places, other + times + 1)
        lead += np.where(buckets % 2, later, -later)
    return lead


def direction(kind: TargetKind, outcomes: Floats, marker: Floats) -> float:
    """1 if high values go with the positive class or the event, -1 if low, NaN if unknown."""
    return float(np.sign(concordance(kind, outcomes, marker) - 0.5) or 1)
