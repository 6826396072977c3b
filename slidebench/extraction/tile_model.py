"""A tile encoder on its device, in one precision."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slidebench.errors import UserError
from slidebench.extraction.runners import DeviceRunner, Timed, to_model_size
from slidebench.features.mode import Cosine
from slidebench.grouping import grouped
from slidebench.models.device import is_out_of_memory
from slidebench.models.model import Model
from slidebench.plugin.specs import TileEncoderSpec
from slidebench.terminal import log

# @@ torch.compile, block by block. Equal blocks share one graph, so it takes seconds.


_MIN_REPEATS = 4
_MAX_GRAPHS = 64
"""Several models, and several batch sizes, may share one class of block."""


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost layers that a stack has several times over."""
    blocks = []
    if isinstance(model, nn.ModuleList | nn.Sequential):
        layers = [layer for layer in model if any(layer.children())]
        for alike in grouped(layers, _structure).values():
            blocks += alike if len(alike) >= _MIN_REPEATS else []
    return blocks or [block for child in model.children() for block in repeated_blocks(child)]


def _structure(block: nn.Module) -> tuple[object, ...]:
    layers = tuple((type(layer), len(layer._forward_pre_hooks)) for layer in block.modules())
    return layers, tuple(parameter.shape for parameter in block.parameters())


def compile_blocks(blocks: list[nn.Module]) -> None:
    """The work, and any failure such as a missing compiler, comes with the first call."""
    config = torch._dynamo.config
    config.cache_size_limit = max(config.cache_size_limit, _MAX_GRAPHS)
    for block in blocks:
        # A block has few kernels, and a pool of compilers would outlive the extraction.
        block.forward = torch.compile(block.forward, dynamic=False, options={"compile_threads": 1})


def uncompile(blocks: list[nn.Module]) -> None:
    for block in blocks:
        vars(block).pop("forward", None)


class TileModel:
    """It starts as the plain float32 module. `precision.py` may then put a faster one in."""

    def __init__(
        self, model: Model[TileEncoderSpec], runner: DeviceRunner, batch_size: int, exact: bool
    ) -> None:
        self.model, self.spec, self.runner = model, model.spec, runner
        self.batch_size, self.exact = batch_size, exact
        self.module: nn.Module = model.build().to(runner.device)
        self.precision = "float32"
        self.autocast: torch.dtype | None = None
        self.memory_format = torch.contiguous_format
        self.compiled_blocks: list[nn.Module] = []
        self.cosine: Cosine | None = None
        """To the exact features, on a sample of the cohort's tiles."""
        self._float32: TileModel | None = None
        self._building = Lock()
        mean, std = (
            torch.tensor(v, device=runner.device) * 255 for v in (self.spec.mean, self.spec.std)
        )
        # A whole row of pixels at a time is several times faster than a pixel at a time.
        self._scale, self._shift = (
            v.repeat(1, 1, self.spec.input_px, 1).permute(0, 3, 1, 2)
            for v in (1 / std, -mean / std)
        )

    def encode(self, tiles: Sequence[Tensor]) -> Timed:
        """Several threads may call this. A tile that overflows is encoded again in float32."""
        features, seconds = self.run(tiles)
        if self.precision != "float32" and not np.isfinite(features).all():
            rows = np.flatnonzero(~np.isfinite(features).all(axis=1))
            singles = [tile for batch in tiles for tile in batch.split(1)]
            try:
                features[rows], again = self._in_float32().run([singles[row] for row in rows])
                seconds += again
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                log.warning(
                    "%s overflows in %s, and float32 does not fit beside it. --exact needs only "
                    "float32.",
                    self.spec.name,
                    self.precision,
                )
        return features, seconds

    def run(self, tiles: Sequence[Tensor]) -> Timed:
        """`tiles` are batches from `DeviceRunner.receive`."""
        while True:
            size, was_compiled = self.batch_size, bool(self.compiled_blocks)
            try:
                return self.runner.run(partial(self._forward_all, tiles, size))
            except Exception as error:
                if is_out_of_memory(error) and size > 1:
                    self.batch_size = min(self.batch_size, size // 2)
                    log.info("%s: out of memory; batches are now %d.", self.spec.name, size // 2)
                elif was_compiled:  # If the fault is not the compiler's, it will come again.
                    self.stop_compiling(f"after {type(error).__name__}")
                else:
                    raise

    def stop_compiling(self, why: str) -> None:
        uncompile(self.compiled_blocks)
        self.compiled_blocks = []
        log.info("%s goes on uncompiled, %s.", self.spec.name, why)

    def _in_float32(self) -> "TileModel":
        with self._building:
            if self._float32 is None:
                self._float32 = TileModel(self.model, self.runner, batch_size=1, exact=self.exact)
        return self._float32

    @torch.inference_mode()
    def _forward_all(self, tiles: Sequence[Tensor], size: int) -> Tensor:
        pixels = to_model_size(tiles, self.spec, self.exact).to(self.runner.device)
        return torch.cat([self._forward(batch, size) for batch in pixels.split(size)])

    def _forward(self, pixels: Tensor, size: int) -> Tensor:
        # Kernels are chosen by shape, so a shorter batch would round a tile's sums differently.
        if (count := len(pixels)) < size:
            pixels = pixels[torch.arange(size, device=pixels.device) % count]
        planes = pixels.permute(0, 3, 1, 2).float().mul_(self._scale).add_(self._shift)
        planes = planes.contiguous(memory_format=self.memory_format)
        device = self.runner.device.type
        with torch.autocast(device, self.autocast) if self.autocast else nullcontext():
            output: Tensor = self.module(planes)
        self._check_shape(output, size)
        return output[:count].float()

    def _check_shape(self, output: Any, tiles: int) -> None:
        shape = list(output.shape) if isinstance(output, Tensor) else []
        width = None if self.spec.columns else self.spec.width
        if len(shape) != 2 or shape != [tiles, width or shape[1]]:
            raise UserError(
                f"{self.spec.name} must give a [{tiles}, {width or 'width'}] tensor for {tiles} "
                f"tiles, not {shape or type(output).__name__}."
            )
