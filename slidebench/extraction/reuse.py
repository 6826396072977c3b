"""Features that the cache already holds for some of a slide's tiles.

The grid does not depend on how tissue is found. So after a change of the tissue rule, or with a new
mask, most tiles are in an earlier entry of the same slide.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from slidebench.errors import SlideError
from slidebench.features.extracted import Extracted
from slidebench.slides.tiles import Decoding


@dataclass(frozen=True)
class Reuse:
    source: Extracted
    entry: str
    rows: NDArray[np.intp]
    """For each of the slide's tiles, its row in the entry, or -1 if it has to be encoded."""

    @classmethod
    def find(
        cls,
        source: Extracted,
        slide: str,
        coords: NDArray[np.int64],
        precision: str,
        decoding: Decoding,
    ) -> Self | None:
        """One bag never holds two precisions, nor scaled tiles beside others."""
        for entry, stored in source.reusable(slide).items():
            same_pixels = (stored["decoding"] == Decoding.SCALED) == (decoding == Decoding.SCALED)
            if stored["precision"] != precision or not same_pixels:
                continue
            if arrays := source.shelf.arrays(entry, "coords"):
                row_at = {(x, y): row for row, (x, y) in enumerate(arrays["coords"].tolist())}
                rows = [row_at.get((x, y), -1) for x, y in coords.tolist()]
                return cls(source, entry, np.array(rows, np.intp))
        return None

    @property
    def is_cached(self) -> NDArray[np.bool_]:
        return self.rows >= 0

    def complete(self, bag: NDArray[np.floating] | None) -> NDArray[np.floating]:
        """`bag` has a row for each tile, and None means that no tile had to be encoded."""
        if (arrays := self.source.shelf.arrays(self.entry, "features")) is None:
            self.source.shelf.path(self.entry).unlink(missing_ok=True)
            raise SlideError("cached features went missing", "run again to redo them")
        cached: NDArray[np.floating] = arrays["features"][self.rows]
        return cached if bag is None else np.where(self.is_cached[:, None], cached, bag)
