"""These options of the frozen protocols are checked when a run is planned."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from slidebench.plugin.interface import Options

Share = Annotated[float, Field(gt=0, le=1)]
Count = Annotated[PositiveInt, Field(lt=2**31)]


class Penalised(Options):
    c: PositiveFloat | None


class Linear(Penalised):
    balanced: bool


class Knn(Options):
    neighbours: Count


class Retrieval(Options):
    centre: bool


class Mlp(Options):
    hidden: Count
    dropout: float = Field(ge=0, lt=1)
    epochs: Count
    patience: Count
    batch_size: Count
    learning_rate: PositiveFloat
    weight_decay: float = Field(ge=0)


class ElfAuthors(Options):
    script: Literal["bracs", "ebrains_12", "ebrains_30", "tcga_wgd", "tcga_aneuploidy"]


class Boosting(Options):
    trees: Count
    depth: Count
    learning_rates: Annotated[list[Share], Field(min_length=1)]
    row_share: Share
    column_share: Share
