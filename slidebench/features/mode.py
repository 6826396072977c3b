"""A run's mode says how much accuracy it may give up for speed."""

from enum import StrEnum
from typing import NamedTuple

from slidebench.errors import UserError


class Mode(StrEnum):
    EXACT = "exact"
    """The exact mode uses float32, and the reference readers and resizing."""
    DEFAULT = "default"
    """The default mode reads the same pixels, and uses half precision where features agree."""
    FAST = "fast"
    """The fast mode also uses int8, and decodes tiles at a reduced size."""

    @classmethod
    def of(cls, exact: bool, fast: bool) -> "Mode":
        if exact and fast:
            raise UserError("--exact and --fast are opposites. Give only one.")
        if exact:
            return cls.EXACT
        return cls.FAST if fast else cls.DEFAULT


class Cosine(NamedTuple):
    """These are the cosine similarities between a mode's features and the exact ones."""

    median: float
    worst: float
    tiles: int
