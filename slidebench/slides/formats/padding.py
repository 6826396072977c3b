"""The scale of pyramid levels, which their sizes do not give if they are padded to whole tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slidebench.slides.slide import Level

# Philips rounds a level up to an even number of tiles.
_MAX_PADDING_TILES = 2
_ROUNDING_PIXELS = 2
_SPACING_TOLERANCE = 0.01


@dataclass(frozen=True)
class StoredLevel:
    width: int
    height: int
    tile: tuple[int, int]
    """Its width and height, which are zero for strips."""
    spacing: tuple[float, float] | None = None
    """The level's own pixel size across and down, in the same unit for all levels."""

    @property
    def is_whole_tiles(self) -> bool:
        return all(self.tile) and not (self.width % self.tile[0] or self.height % self.tile[1])


def size_ratio(full: StoredLevel, level: StoredLevel) -> float:
    return (full.width / level.width + full.height / level.height) / 2


def without_padding(stored: Sequence[StoredLevel]) -> list[Level]:
    """A level that is not padded has the ratio of the sizes as its factor, as in OpenSlide."""
    full = stored[0]
    levels, is_padded = [Level(full.width, full.height, 1.0)], False
    for level in stored[1:]:
        factor = _padded_factor(full, level, [finer.downsample for finer in levels], is_padded)
        if factor is None or _fills(full, level, factor):
            levels.append(Level(level.width, level.height, size_ratio(full, level)))
        else:
            is_padded = True
            size = math.ceil(full.width / factor), math.ceil(full.height / factor)
            levels.append(Level(*size, factor))
    return levels


def nominal(factor: float) -> float:
    """The power of two or whole number that a factor stands for, if it is close to one."""
    for whole in (2 ** round(math.log2(factor)), round(factor)):
        if math.isclose(factor, whole, rel_tol=_SPACING_TOLERANCE):
            return float(whole)
    return factor


def _padded_factor(
    full: StoredLevel, level: StoredLevel, finer: list[float], is_padded: bool
) -> float | None:
    if not level.is_whole_tiles:
        return None
    previous = nominal(finer[-1])
    factors = []
    # Many writers copy the first level's spacing to the others, so it must fit the size too.
    if full.spacing and level.spacing:
        across, down = (own / first for own, first in zip(level.spacing, full.spacing, strict=True))
        if math.isclose(across, down, rel_tol=_SPACING_TOLERANCE):
            factors.append(nominal(across))
    same_step = [previous**2 / nominal(finer[-2])] if len(finer) > 1 else []
    if is_padded:
        factors += same_step
    if _fills(full, level, whole := max(1, round(size_ratio(full, level)))):
        factors.append(whole)
    factors += same_step
    factors += [previous * 2**doublings for doublings in range(1, 7)]
    return next((f for f in factors if f > previous and _holds(full, level, f)), None)


def _margins(full: StoredLevel, level: StoredLevel, factor: float) -> tuple[float, float]:
    return level.width - full.width / factor, level.height - full.height / factor


def _fills(full: StoredLevel, level: StoredLevel, factor: float) -> bool:
    return all(abs(margin) < _ROUNDING_PIXELS for margin in _margins(full, level, factor))


def _holds(full: StoredLevel, level: StoredLevel, factor: float) -> bool:
    return all(
        -_ROUNDING_PIXELS < margin < _MAX_PADDING_TILES * tile
        for margin, tile in zip(_margins(full, level, factor), level.tile, strict=True)
    )
