"""This module summarises CRoMa for a record, on the patients whom the site effects use."""

from collections.abc import Iterator

import numpy as np

from slidebench.cohort.folds import Indices, shuffled
from slidebench.evaluation.fitter import SiteFit
from slidebench.results.record import FEWEST_DESCRIBED, Robustness
from slidebench.stats.metrics import Floats
from slidebench.stats.robustness import croma

_MOST_QUERIES = 2000
"""Every unit is a possible neighbour, but a sample of queries keeps the time linear."""
_FEWEST_PATIENTS = 20


def robustness_of(fit: SiteFit) -> Iterator[Robustness]:
    """Yields one for each target with classes, if the encoder is frozen."""
    if fit.question != "sites mixed" or fit.embeddings is None:
        return
    units = fit.design.units
    has_one_site = np.array([len({record.site for record in unit.records}) == 1 for unit in units])
    sites = np.unique([str(unit.records[0].site) for unit in units], return_inverse=True)[1]
    patients = np.unique(fit.design.patients, return_inverse=True)[1]
    for predictions in fit.predictions:
        target, rows = predictions.target, predictions.tested
        if not target.kind.has_classes or not len(rows := rows[has_one_site[rows]]):
            continue
        queries = shuffled([units[row].id for row in rows], "queries")[:_MOST_QUERIES]
        embeddings, labels = fit.embeddings[rows], target.labels[rows]
        margins = croma(embeddings, labels, sites[rows], patients[rows], queries)
        figures = summarise(margins, patients[rows][queries])
        yield Robustness(column=fit.column, target=target.name, group=target.group, **figures)


def summarise(margins: Floats, patients: Indices) -> dict[str, float]:
    """Each figure is a mean over five patients or more, so that it describes none of them."""
    order = np.argsort(margins)[: np.isfinite(margins).sum()]
    ranked, owners = margins[order], patients[order]

    def describes_nobody(part: slice) -> bool:
        return len(np.unique(owners[part])) >= FEWEST_DESCRIBED

    if len(np.unique(owners)) < _FEWEST_PATIENTS:
        return {}
    count = len(ranked)
    middles = (slice(cut, count - cut) for cut in range((count - 1) // 2, -1, -1))
    figures = {
        "median": ranked[next(filter(describes_nobody, middles))].mean(),
        "share": max(round(20 * count / len(margins)), 1) / 20,
    }
    if describes_nobody(worst := slice(count // 10)):
        figures["worst_tenth"] = ranked[worst].mean()
    return {name: round(float(value), 3) for name, value in figures.items()}
