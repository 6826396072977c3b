"""Slides that stand out from their cohort. A group, such as the biopsies among resections or the
scans of a second scanner, is ordinary, so a slide stands out only if few are like it."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from statistics import median_low

_SMALLEST_COHORT = 5
_FEW_TILES = 1 / 10
_HARDLY_ANY_TILES = 1 / 200
_SIMILAR_TILES = 3
_SMALLEST_GROUP = 0.05

_SMALLEST_COHORT_FOR_RESOLUTION = 10
_SIMILAR_RESOLUTION = 1.25
_RARE_RESOLUTION = 0.01


def few_tiles(tiles: Mapping[str, int]) -> dict[str, str]:
    """A phrase for each slide that has far fewer tiles than the others."""
    if len(counts := sorted(tiles.values())) < _SMALLEST_COHORT:
        return {}
    usual, most_alike = median_low(counts), max(2, _SMALLEST_GROUP * len(counts))

    def is_odd(count: int) -> bool:
        is_rare = bisect_right(counts, count * _SIMILAR_TILES) <= most_alike
        return count < usual * (_FEW_TILES if is_rare else _HARDLY_ANY_TILES)

    phrase = f"far fewer tiles than the cohort's median of {usual:,}"
    return {slide: phrase for slide, count in tiles.items() if is_odd(count)}


def odd_resolutions(mpp: Mapping[str, float]) -> dict[str, str]:
    """A phrase for each slide whose resolution hardly any other shares, since it may be wrong."""
    if len(values := sorted(mpp.values())) < _SMALLEST_COHORT_FOR_RESOLUTION:
        return {}

    def is_odd(value: float) -> bool:
        low, high = value / _SIMILAR_RESOLUTION, value * _SIMILAR_RESOLUTION
        alike = bisect_right(values, high) - bisect_left(values, low)
        return alike <= max(1, _RARE_RESOLUTION * len(values))

    phrase = f"an odd resolution: the cohort's median is {median_low(values):.3g} µm a pixel"
    return {slide: phrase for slide, value in mpp.items() if is_odd(value)}
