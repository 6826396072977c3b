"""A tile encoder on its device, in the fastest form that keeps its features.

Its precision is chosen on drawn tiles, so that it follows from the model and the device, and not
from the slides at hand. Real tiles overrule it only if half precision breaks the promised cosine.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from copy import copy
from functools import partial
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from slidebench.errors import UserError
from slidebench.extraction.fusion import fuse, is_convolutional
from slidebench.extraction.int8 import in_int8, suits_int8
from slidebench.extraction.runners import DeviceRunner, Features, Timed, resize, to_model_size
from slidebench.extraction.slide_job import SampledTile
from slidebench.features.mode import Cosine, Mode
from slidebench.grouping import grouped
from slidebench.models.device import (
    CLOSE,
    PROMISED,
    agrees,
    cosines,
    drawn_tiles,
    half_types,
    is_out_of_memory,
)
from slidebench.models.model import Model
from slidebench.plugin.specs import TileEncoderSpec
from slidebench.terminal import log

_DRAWN_TILES = 8
_MIN_REPEATS = 4
_MAX_GRAPHS = 64
"""Several models, and several batch sizes, may share one class of block."""


class TileModel:
    """A tile model starts as the plain float32 module, which `_convert` may then replace."""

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
        """The similarity to the exact features, on a sample of the cohort's tiles."""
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
        for block in self.compiled_blocks:
            vars(block).pop("forward", None)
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


def load_tile_model(
    model: Model[TileEncoderSpec],
    runner: DeviceRunner,
    mode: Mode,
    wanted: str | None,
    sample: Sequence[SampledTile],
    threads: Executor,
) -> TileModel:
    """`wanted` is the precision of the features that the cohort already has."""
    batch_size = runner.batch_size_for(model.spec.parameters)
    build = partial(TileModel, model, runner, batch_size, mode == Mode.EXACT)
    encoder = build()
    check = _AccuracyCheck(encoder, mode, sample, threads)
    if mode == Mode.EXACT:
        return encoder
    fusing = [True, False] if is_convolutional(encoder.module) else [False]
    precisions = _precisions(model.spec, runner.device, mode, wanted)
    if precisions[0] != _precisions(model.spec, runner.device, mode, None)[0]:
        log.info(
            "%s runs in %s, as most of the cohort's cached features did.", model.spec.name, wanted
        )
    for precision in precisions:
        for fused in fusing:
            try:
                if _convert(encoder, precision, fused) and check.passes(encoder):
                    return encoder
            except Exception as error:  # A plugin's code may refuse in any way.
                if is_out_of_memory(error):
                    raise  # The room that other models leave must not decide the precision.
                log.debug("%s fails in %s: %r", model.spec.name, precision, error)
            del encoder
            encoder = build()
        if precision != "float32":
            log.info("%s does not suit %s; falling back.", model.spec.name, precision)
    check.measure(encoder)
    return encoder


def _precisions(
    spec: TileEncoderSpec, device: torch.device, mode: Mode, wanted: str | None
) -> list[str]:
    """Returns the precisions in the order to try them."""
    names = ["int8"] if mode == Mode.FAST and suits_int8(device) else []
    names += [str(dtype).removeprefix("torch.") for dtype in half_types(device, spec.half)]
    if wanted and (wanted != "int8" or wanted in names):
        names.insert(0, wanted)
    names = list(dict.fromkeys([*names, "float32"]))
    return names[: names.index("float32") + 1]


def _convert(encoder: TileModel, precision: str, fused: bool) -> bool:
    """Converts the model in place, and returns whether it has such a form."""
    module, device = encoder.module, encoder.runner.device
    encoder.precision, encoder.memory_format = precision, torch.channels_last
    if precision == "int8":
        quantised = in_int8(fx.symbolic_trace(module) if fused else module, encoder.spec.input_px)
        encoder.module = quantised or module
        return quantised is not None
    dtype = getattr(torch, precision)
    is_native = dtype == torch.float32 or dtype in half_types(device, precision)
    if fused:
        encoder.module = module = fuse(module, dtype, on_cpu=device.type == "cpu" and is_native)
    for layer in module.modules():
        # These are what autocast would cast at every call. Norms and residual sums stay in float32.
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
            if not is_native:
                _emulate(layer, dtype)
    encoder.autocast = dtype if is_native and dtype != torch.float32 else None
    if encoder.runner.compiles:
        encoder.compiled_blocks = repeated_blocks(module)
        _compile_blocks(encoder.compiled_blocks)
    return True


def _emulate(layer: nn.Module, dtype: torch.dtype) -> None:
    """Rounds as a device with that type would, at float32's speed. With this a CPU can add a few
    slides to a cohort that a GPU made."""
    layer.float()
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype).float())
    layer.register_forward_hook(lambda _, _inputs, output: output.to(dtype).float())


class _AccuracyCheck:
    def __init__(
        self, plain: TileModel, mode: Mode, sample: Sequence[SampledTile], threads: Executor
    ) -> None:
        self._mode, self._threads = mode, threads
        spec, runner = plain.spec, plain.runner
        drawn = drawn_tiles(_DRAWN_TILES, spec.resize_px or spec.input_px)
        pixels = drawn.mul(255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()
        self._drawn = list(runner.receive(pixels, None, exact=False).split(1))
        self._real = [runner.receive(tile.decoded, tile.px, exact=False) for tile in sample]
        tiles = list(pixels.split(1))
        tiles += [resize(tile.reference, tile.px, "bicubic", exact=True) for tile in sample]
        # Padding these few tiles to a GPU's batch would cost seconds in float32.
        reference = copy(plain)
        reference.batch_size, reference.exact = min(plain.batch_size, _DRAWN_TILES), True
        try:
            self._expected = self._encode(reference, tiles[:1] if mode == Mode.EXACT else tiles)
        except Exception as error:
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise UserError(f"{spec.name} fails on its first tiles: {error!r}") from error

    def passes(self, encoder: TileModel) -> bool:
        found = self.measure(encoder)
        if encoder.precision == "int8":  # It was asked for, and its error is reported.
            return bool(np.isfinite(found[:_DRAWN_TILES]).all())
        if self._keeps_features(encoder, found):
            return True
        if not encoder.compiled_blocks:
            return False
        encoder.stop_compiling("to see whether that keeps its features")
        return self.passes(encoder)

    def measure(self, encoder: TileModel) -> Features:
        """Sets the model's `cosine`, and returns its features of the drawn and real tiles."""
        found = self._encode(encoder, self._drawn + self._real)
        real = np.nan_to_num(cosines(*self._real_rows(found)))
        if len(real):
            encoder.cosine = Cosine(
                round(float(np.median(real)), 6), round(float(real.min()), 6), len(real)
            )
        return found

    def _keeps_features(self, encoder: TileModel, found: Features) -> bool:
        columns = encoder.spec.columns
        if not agrees(found[:_DRAWN_TILES], self._expected[:_DRAWN_TILES], CLOSE, columns):
            return False
        ours, expected = self._real_rows(found)
        return self._mode == Mode.FAST or not len(ours) or agrees(ours, expected, PROMISED, columns)

    def _real_rows(self, found: Features) -> tuple[Features, Features]:
        """Tiles that overflow are left out, since a run encodes them again in float32."""
        ours, expected = found[_DRAWN_TILES:], self._expected[_DRAWN_TILES:]
        finite = np.isfinite(ours).all(axis=1) & np.isfinite(expected).all(axis=1)
        return ours[finite], expected[finite]

    def _encode(self, encoder: TileModel, tiles: list[Tensor]) -> Features:
        size = encoder.batch_size
        batches = [tiles[start : start + size] for start in range(0, len(tiles), size)]
        return np.concatenate([found for found, _ in self._threads.map(encoder.run, batches)])


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the outermost layers that a stack repeats. They share one compiled graph."""
    blocks = []
    if isinstance(model, nn.ModuleList | nn.Sequential):
        layers = [layer for layer in model if any(layer.children())]
        for alike in grouped(layers, _structure).values():
            blocks += alike if len(alike) >= _MIN_REPEATS else []
    return blocks or [block for child in model.children() for block in repeated_blocks(child)]


def _structure(block: nn.Module) -> tuple[object, ...]:
    layers = tuple((type(layer), len(layer._forward_pre_hooks)) for layer in block.modules())
    return layers, tuple(parameter.shape for parameter in block.parameters())


def _compile_blocks(blocks: list[nn.Module]) -> None:
    """Compiling, and any failure such as a missing compiler, comes with a block's first call."""
    config = torch._dynamo.config
    config.cache_size_limit = max(config.cache_size_limit, _MAX_GRAPHS)
    for block in blocks:
        # A block has few kernels, and a pool of compilers would outlive the extraction.
        block.forward = torch.compile(block.forward, dynamic=False, options={"compile_threads": 1})
