"""This module computes CRoMa, which asks whether embeddings lie nearer by class or by site."""

import numpy as np
from numpy.typing import NDArray

from slidebench.stats.metrics import Floats, Labels

NEIGHBOURS = 5
_DISTANCES_AT_ONCE = 2_000_000


def croma(
    embeddings: NDArray[np.floating],
    labels: Labels,
    sites: Labels,
    patients: Labels,
    queries: Labels,
) -> Floats:
    """Returns each query's margin, from -1 to 1, or NaN where it lacks neighbours of either kind.

    With `site` the mean cosine distance to its nearest units of another class at its own site, and
    `label` that to those of its own class at other sites, the margin is (site - label) / (site +
    label). No unit of the query's own patient is a neighbour.
    """
    directions = embeddings.astype(np.float64)  # Embeddings often differ by very small angles.
    lengths = np.sqrt(np.einsum("ij,ij->i", directions, directions))
    directions /= np.where(lengths > 0, lengths, 1)[:, None]
    margins = []
    for rows in np.array_split(queries, 1 + len(queries) * len(labels) // _DISTANCES_AT_ONCE):
        distances = np.maximum(1 - directions[rows] @ directions.T, 0)
        distances[patients[rows, None] == patients] = np.inf
        same_class, same_site = labels[rows, None] == labels, sites[rows, None] == sites
        by_site = _mean_of_nearest(np.where(same_site & ~same_class, distances, np.inf))
        by_class = _mean_of_nearest(np.where(same_class & ~same_site, distances, np.inf))
        with np.errstate(invalid="ignore"):
            margins.append((by_site - by_class) / (by_site + by_class))
    return np.concatenate(margins)


def _mean_of_nearest(distances: Floats) -> Floats:
    if distances.shape[1] < NEIGHBOURS:
        return np.full(len(distances), np.inf)
    distances.partition(NEIGHBOURS - 1, axis=1)
    return np.asarray(distances[:, :NEIGHBOURS].mean(axis=1))
