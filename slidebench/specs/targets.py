"""What a task predicts, and what is then asked of the predictions."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from slidebench.contracts import AlterationKind
from slidebench.specs.base import AnyCase, Spec, Text, Texts
from slidebench.specs.tables import ValueMap


class FollowUp(Spec):
    time: Text | None = None
    event: Text | None = None
    """The column that says the event was seen."""
    censored: Text | None = None
    """Or the column that says it was not."""
    censored_time: Text | None = None
    """The time of the censored, where `time` has only that of events, as in GDC's exports."""

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.time, self.event, self.censored, self.censored_time) if name]

    @model_validator(mode="after")
    def _has_status(self) -> Self:
        if bool(self.time) != bool(self.event) + bool(self.censored):
            raise ValueError("follow-up needs `time`, and either `event` or `censored`")
        if self.censored_time and not self.time:
            raise ValueError("`censored_time` belongs to a `time`")
        return self


class Target(FollowUp):
    name: Text
    kind: Annotated[Literal["binary", "multiclass", "regression", "survival"], AnyCase]
    column: Text | None = None
    gene: Text | None = None
    alterations: tuple[Annotated[AlterationKind, AnyCase], ...] = ()
    positive: Text | None = None
    map: ValueMap = Field(default_factory=dict)
    threshold: float | None = None
    within: Texts = ()
    """The values of the task's `by` column to fit it in. By default, all."""

    @property
    def columns(self) -> list[str]:
        return [self.column] if self.column else super().columns

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        name = fields.get("column") or fields.get("gene") or fields.get("time") or "?"
        is_derived = fields.get("gene") or "threshold" in fields
        return {"name": name} | ({"kind": "binary"} if is_derived else {}) | fields

    @model_validator(mode="after")
    def _keys_fit_kind(self) -> Self:
        if sum(map(bool, (self.column, self.gene, self.time))) != 1:
            raise ValueError("a target needs one of `column`, `gene` and `time`")
        for key in ("positive", "threshold", "gene"):
            if getattr(self, key) is not None and self.kind != "binary":
                raise ValueError(f"`{key}` belongs to `kind: binary`")
        if (self.kind == "survival") != bool(self.time and self.threshold is None):
            raise ValueError(
                "`time` needs `kind: survival` or a `threshold`, and survival a `time`"
            )
        if self.positive is not None and (self.gene or self.threshold is not None):
            raise ValueError("`positive` does not go with `gene` or `threshold`")
        if self.alterations and not self.gene:
            raise ValueError("`alterations` belongs to a `gene`")
        if self.gene and (self.map or self.threshold is not None):
            raise ValueError("a `gene` takes no `map` or `threshold`")
        return self


class Clinical(Spec):
    npv: float | None = Field(None, gt=0, lt=1)
    survival: FollowUp = FollowUp()
    markers: Texts = ()
    covariates: Texts = ()

    @property
    def columns(self) -> list[str]:
        return [*self.survival.columns, *self.markers, *self.covariates]
