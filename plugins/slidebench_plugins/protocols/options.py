"""The options of the frozen protocols, which are checked when a run is planned."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from slidebench.errors import Problems
from slidebench.specs.base import Spec

Share = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[PositiveInt, Field(lt=2**31)]


class Options(Spec):
    @classmethod
    def checked(cls, **options: Any) -> Self:
        try:
            return cls.model_validate(options, strict=True)
        except ValidationError as error:
            faults = [
                f"--set {e['loc'][0]}: {e['msg']}, not {e['input']!r}." for e in error.errors()
            ]
            raise Problems(faults) from None


class Penalised(Options):
    c: PositiveFloat | None


class Linear(Penalised):
    balanced: bool


class ElfAuthors(Options):
    script: Literal["bracs", "ebrains_12", "ebrains_30", "tcga_wgd", "tcga_aneuploidy"]


class Boosting(Options):
    trees: Count
    depth: Count
    learning_rates: Annotated[list[Share], Field(min_length=1)]
    row_share: Share
    column_share: Share
