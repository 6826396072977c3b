"""How much accuracy a run may give up for speed."""

from enum import StrEnum
from typing import NamedTuple

from slidebench.errors import UserError


class Mode(StrEnum):
    EXACT = "exact"
    """Float32, and the reference readers and resizing."""
    DEFAULT = "default"
    """The same pixels, and half precision where the device has it and the features keep."""
    FAST = "fast"
    """Also int8, and decoding at a reduced size."""

    @classmethod
    def of(cls, exact: bool, fast: bool) -> "Mode":
        if exact and fast:
            raise UserError("--exact and --fast are opposites. Give only one.")
        return cls.EXACT if exact else cls.FAST if fast else cls.DEFAULT


class Cosine(NamedTuple):
    """Between a mode's features and the exact ones."""

    median: float
    worst: float
    tiles: int
