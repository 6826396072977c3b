"""This module words what records say about sites, for the terminal, the board and the page."""

from collections.abc import Iterable, Iterator, Mapping

from slidebench.cohort.design import title_of
from slidebench.errors import abbreviate
from slidebench.grouping import grouped
from slidebench.results.record import ResultRecord, SiteEffect
from slidebench.targets.metrics import AUROC, C_INDEX, PEARSON

CROMA_NOTE = (
    "CRoMa runs from -1 to 1. Above 0, a case lies nearer to its class at other sites than to "
    "other classes at its own. Only cases with five neighbours of each kind count."
)
_LIMITS = {AUROC.name: (0.5, 0.8), C_INDEX.name: (0.5, 0.8), PEARSON.name: (0.0, 0.6)}
"""Each metric has its score by chance, and one that is 60% of the way from there to perfect."""


def site_warnings(records: Iterable[ResultRecord]) -> Iterator[str]:
    """Yields a statement for each column that alone gives a label. The records are of one task."""
    scores = {}
    for record in records:
        for effect in filter(_gives_label, record.site_effects):
            title, metric = (
                title_of(str(effect.target), effect.group),
                record.metrics[effect.metric],
            )
            scores[effect.column, title] = f"'{title}' ({metric.label} {effect.value:.2f})"
    for column, keys in grouped(scores, lambda key: key[0]).items():
        yield (
            f"The {column} alone gives the label of {abbreviate(scores[key] for key in keys)}, "
            f"with no image. A model can score well by recognising the {column}, so go by the "
            f"scores with {column}s held out."
        )


def croma_lines(by_row: Mapping[str, ResultRecord]) -> list[dict[str, str]]:
    """Returns the cells of one task's table of CRoMa, by their headings."""
    lines = [
        {
            "By": found.column,
            "Target": title_of(found.target, found.group),
            "Encoder": row,
            "CRoMa": "" if found.median is None else f"{found.median:z.3f}",
            "Worst tenth": "" if found.worst_tenth is None else f"{found.worst_tenth:z.3f}",
            "Cases that count": "too few" if found.share is None else f"{found.share:.0%}",
        }
        for row, record in by_row.items()
        for found in record.robustness
    ]
    return sorted(lines, key=lambda line: (line["By"], line["Target"]))


def site_limits(records: Iterable[ResultRecord]) -> Iterator[str]:
    """Yields why "sites mixed" may differ from the score that is ranked."""
    measured = [record for record in records if record.site_effects]
    if measured and measured[0].seeds:
        yield f"Site effects are those of seed {measured[0].seed} alone."
    if any(record.tuning for record in measured):
        yield "A tuned encoder's site effects are those of its first candidate."


def _gives_label(effect: SiteEffect) -> bool:
    if effect.question != "label from site" or effect.metric not in _LIMITS:
        return False
    chance, high = _LIMITS[effect.metric]
    return effect.value >= high and effect.ci_low > chance
