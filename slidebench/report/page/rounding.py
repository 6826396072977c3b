"""Numbers at the precision that the page shows, which keeps it small."""

from math import floor, isfinite, log10

from slidebench.report.board.model import Column


def digits_of(columns: list[Column]) -> int:
    """Decimal places. An error may be on any scale, so it keeps four significant digits."""
    best = min(abs(column.entries[0].value) for column in columns)
    if columns[0].definition.has_units and best:
        return min(max(3 - floor(log10(best)), 0), 15)
    return 3


def rounded(values: list[float | None], digits: int) -> list[float | None]:
    return [
        None if value is None or not isfinite(value) else round(value, digits) for value in values
    ]


def whole(value: float) -> int | None:
    return round(value) if isfinite(value) else None
