"""A metric is one record. The built-in ones are declared here."""

from math import inf
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from slidebench.specs.base import Code, Spec, Text


def _none_if_infinite(end: Any) -> Any:
    return None if end in (inf, -inf) else end  # JSON has no infinity.


_End = Annotated[float | None, BeforeValidator(_none_if_infinite)]


class MetricDefinition(Spec):
    """All that is needed to rank and show a metric's scores. A result carries a plugin's."""

    name: str = Field(pattern=r"^[a-z][a-z0-9_]*$")
    label: Text
    """The name on figures and on the page."""
    range: tuple[_End, _End]
    """The least and the greatest score. An open end is None."""
    lower_is_better: bool
    version: str | None = None
    """Scores are compared only where this is equal. Without one, a digest of the code serves."""

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.bounds[0] >= self.bounds[1]:
            raise ValueError("`range` must go from the least score to the greatest")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        least, most = self.range
        return -inf if least is None else least, inf if most is None else most

    @property
    def sign(self) -> int:
        """A better score is higher once it is multiplied by this."""
        return -1 if self.lower_is_better else 1

    @property
    def has_units(self) -> bool:
        """Whether its scale may be the target's own, as that of an error or its negative is."""
        return self.range[1] in (None, 0)

    @property
    def number_format(self) -> str:
        return "#.4g" if self.has_units else ".3f"


class Metric(MetricDefinition):
    """`function(labels, predictions)` gives one number. A task asks for it with `metric`."""

    kind: ClassVar[str] = "metric"

    function: Code
    fits: tuple[Literal["binary", "multiclass", "regression", "survival"], ...]
    """The kinds of target on which a task's `metric` adds it to the usual ones."""
    vectorised: bool = False
    """If so, `function(labels, outputs, weights)` scores all resamples at once: from [units,
    classes or 1] outputs and [resamples, units] weights it gives [resamples]."""
    weighs_classes_alike: bool = False
    """Each class carries an equal part of a score from 0 to 1, so a rare one widens intervals."""
    scores_positives: bool = False
    """Of two classes that weigh alike, it scores only the positive one, which carries it all."""
    shift_variance: float = 0
    """A rare class's m training patients shift all of a model's probabilities, which resampling the
    tested ones cannot show. Simulations put the square of that margin below this, divided by m."""
    lost_dof: tuple[int, int] = (2, 2)
    """The degrees of freedom that a regression's interval gives up, on one test set and in
    cross-validation. The built-in values were chosen by simulation."""
    has_tail_margin: bool = False
    """It is a mean of squared errors, which labels beyond all that were drawn would raise."""
    divides_by_variance: bool = False
    """It divides by the labels' variance, of which a small fold's resample may have none."""


def _built_in(function: str, label: str, **fields: Any) -> Metric:
    usual = {"name": function.partition(":")[2], "range": (0, 1), "lower_is_better": False}
    return Metric(
        function=f"slidebench.stats.{function}", label=label, vectorised=True, **usual | fields
    )


_CLASSES, _VALUES = ("binary", "multiclass"), ("regression",)

AUROC = _built_in("metrics:auroc", "AUROC", fits=_CLASSES, weighs_classes_alike=True)
BALANCED_ACCURACY = _built_in(
    "metrics:balanced_accuracy", "Balanced accuracy", fits=_CLASSES, weighs_classes_alike=True
)
WEIGHTED_KAPPA = _built_in("metrics:weighted_kappa", "Weighted kappa", fits=_CLASSES, range=(-1, 1))
_BY_CLASS: dict[str, Any] = {
    "fits": _CLASSES,
    "weighs_classes_alike": True,
    "scores_positives": True,
}
AUPRC = _built_in("metrics:auprc", "AUPRC", **_BY_CLASS)
F1 = _built_in("metrics:f1", "F1", **_BY_CLASS, shift_variance=0.8)
BRIER = _built_in(
    "metrics:brier",
    "Brier score",
    fits=_CLASSES,
    range=(0, 2),
    lower_is_better=True,
    weighs_classes_alike=True,  # The score does not, but the protocols' losses do.
    shift_variance=0.11,
)
# It scores the neighbours that a protocol retrieves, and not its probabilities.
MAP_AT_5 = _built_in("metrics:map_at_5", "mAP@5", fits=_CLASSES)
PEARSON = _built_in("metrics:pearson", "Pearson r", fits=_VALUES, range=(-1, 1))
MSE = _built_in(
    "metrics:mse",
    "MSE",
    fits=_VALUES,
    range=(0, None),
    lower_is_better=True,
    lost_dof=(4, 4),
    has_tail_margin=True,
)
MAE = _built_in(
    "metrics:mae", "MAE", fits=_VALUES, range=(0, None), lower_is_better=True, lost_dof=(4, 8)
)
R2 = _built_in(
    "metrics:r2", "R²", fits=_VALUES, range=(None, 1), lost_dof=(2, 8), divides_by_variance=True
)
C_INDEX = _built_in("metrics:c_index", "C-index", fits=("survival",), weighs_classes_alike=True)
# A task's `stratum` column and its `npv` add these two, and nothing is ranked by them.
WITHIN_STRATUM = AUROC.model_copy(
    update={"name": "auroc_within_stratum", "label": "AUROC within strata", "fits": ()}
)
PPV_AT_NPV = _built_in("metrics:ppv_at_npv", "PPV at NPV", fits=())

RANKABLE = (
    AUROC,
    BALANCED_ACCURACY,
    WEIGHTED_KAPPA,
    AUPRC,
    F1,
    BRIER,
    MAP_AT_5,
    PEARSON,
    MSE,
    MAE,
    R2,
    C_INDEX,
)
BUILT_IN = {metric.name: metric for metric in (*RANKABLE, WITHIN_STRATUM, PPV_AT_NPV)}
