"""A slide encoder on its device."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from slidebench.contracts import Bag
from slidebench.errors import UserError
from slidebench.features.bags import BagSource, StoredBag, views_of
from slidebench.models.device import pick_device
from slidebench.models.model import Model
from slidebench.parallel import map_ahead, thread_pool
from slidebench.specs.plugins import SlideEncoderSpec


class SlideModel:
    def __init__(
        self, model: Model[SlideEncoderSpec], widths: Sequence[int], device_name: str
    ) -> None:
        self.spec = model.spec
        self.device = pick_device(device_name)
        self.module = model.build(widths).to(self.device)

    def embed(
        self, units: Iterable[Sequence[str]], sources: Sequence[BagSource]
    ) -> Iterator[NDArray[np.float32]]:
        """A vector for each unit's slides. The next unit is read while this one is encoded."""

        def read(slides: Sequence[str]) -> list[list[StoredBag]]:
            return list(views_of(slides, sources, self.spec.needs_coords))

        with thread_pool(1) as reader:
            for views in map_ahead(reader, read, units, 2):
                yield np.mean([self.encode(view) for view in views], axis=0)

    def encode(self, bags: Sequence[StoredBag]) -> NDArray[np.float32]:
        try:
            with torch.inference_mode():
                output = self.module([as_bag(bag, torch.float32, self.device) for bag in bags])
        except UserError:
            raise
        except Exception as error:
            shapes = [list(bag.features.shape) for bag in bags]
            raise UserError(f"{self.spec.name} fails on bags of {shapes}: {error!r}") from error
        if not isinstance(output, torch.Tensor) or output.ndim != 1:
            found = (
                list(output.shape) if isinstance(output, torch.Tensor) else type(output).__name__
            )
            raise UserError(f"{self.spec.name} must give one vector for a case, not {found}.")
        # A copy, so that a view does not keep the whole bag alive.
        return np.array(output.float().cpu().numpy())


def as_bag(bag: StoredBag, dtype: torch.dtype, device: torch.device | None = None) -> Bag:
    """Always a copy, so that a model which works in place cannot change the source."""
    native = bag.features.astype(bag.features.dtype.newbyteorder("="), copy=False)
    coords = None if bag.coords is None else torch.tensor(bag.coords, device=device)
    return Bag(torch.tensor(native, dtype=dtype, device=device).contiguous(), coords, bag.tile_size)
