"""The user's own tissue masks and regions. docs/masks.md describes them.
A run from the cache imports this package, so image libraries are imported only where needed."""

from slidebench.slides.masks.check import check_masks
from slidebench.slides.masks.coverage import read_mask
from slidebench.slides.masks.find import find_masks, without_masks
from slidebench.slides.masks.mask import MASK_VERSION, Mask

__all__ = ["MASK_VERSION", "Mask", "check_masks", "find_masks", "read_mask", "without_masks"]
