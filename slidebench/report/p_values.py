"""This module formats p-values for tables, figures and the page, never rounding across 0.05."""

from math import floor, isfinite

from slidebench.stats.paired import LEVEL

LEAST_P = 1e-4


def p_text(p: float | None) -> str:
    if p is None:
        return ""
    if p < LEAST_P:
        return f"<{LEAST_P}"
    text = f"{p:.2g}" if p < 0.01 else f"{p:.3f}"
    return f"<{LEVEL}" if p < LEVEL <= float(text) else text


def p_clause(p: float) -> str:
    """Returns "p = 0.012" or "p < 0.0001"."""
    text = p_text(p)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def short_p(p: float) -> float | None:
    """Returns a number for the page, which sorts by it and shows 0 as below `LEAST_P`."""
    if not isfinite(p):
        return None
    if p == 1 or p < LEAST_P:
        return int(p)
    text = p_text(p)
    return floor(p * 1e4) / 1e4 if text.startswith("<") else float(text)
