"""A tile encoder on its device, in the fastest form that keeps its features."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from copy import copy
from functools import cached_property, partial
from itertools import product
from threading import Lock
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, fx, nn

from slidebench.errors import SlideError, UserError
from slidebench.features.compiling import FixedBatch, Forecast, fills
from slidebench.features.fast_path import agrees, cast_layers
from slidebench.features.fusion import fuse, is_convolutional
from slidebench.features.int8 import in_int8, suits_int8
from slidebench.features.lanes import Features, Lane, Timed
from slidebench.features.resize import Inputs, Preparation
from slidebench.models.device import half_types, is_out_of_memory
from slidebench.models.model import Model
from slidebench.progress import log
from slidebench.slides.blocks import Pixels
from slidebench.specs.plugins import TileEncoderSpec


class TileModel:
    def __init__(self, model: Model[TileEncoderSpec], lane: Lane, exact: bool) -> None:
        self.model, self.spec, self.lane, self.exact = model, model.spec, lane, exact
        self.device, self.batch_size, self.dtype = lane.device, lane.batch_size, torch.float32
        self.preparation = Preparation.of(self.spec, exact)
        self.module = self._build()
        self.compiled: FixedBatch | None = None
        self._forecast = Forecast() if lane.compiles and not exact else None
        self._plain: nn.Module | None = self.module
        self._rebuilding = Lock()
        self._int8_source: nn.Module | None = None
        self._is_int8 = False
        mean, std = (
            torch.tensor(v, device=self.device) * 255 for v in (self.spec.mean, self.spec.std)
        )
        # A whole row of pixels at a time is several times faster than a pixel at a time.
        self._scale, self._shift = (
            v.repeat(1, 1, self.spec.input_px, 1).permute(0, 3, 1, 2)
            for v in (1 / std, -mean / std)
        )

    def calibrate(self, tiles: Sequence[Pixels], pool: Executor) -> None:
        """Try the fast forms on these tiles, and keep the first that agrees with float32."""
        dtypes = [*half_types(self.device, self.spec.half), torch.float32]
        fusing = [True, False] if is_convolutional(self.module) else [False]
        # In plain float32 only the memory layout is new, and two tiles show if that works.
        is_plain = self.exact or (len(dtypes) == len(fusing) == 1 and not self.lane.resizes)
        self._sample = Preparation.of(self.spec, exact=True)(tiles[:2] if is_plain else tiles)

        def encode_all(inputs: Inputs) -> Features:
            batches = inputs.split(self.batch_size)
            return np.concatenate([found for found, _ in pool.map(self._run_fastest, batches)])

        def encode_as(dtype: torch.dtype, fused: bool) -> Features:
            self.dtype, self._plain = dtype, None
            if dtype == torch.float32 and suits_int8(self.device):
                # Tracing patches torch in every thread, so it cannot wait until slides are read.
                self._int8_source = fx.symbolic_trace(self.module) if fused else self.module
            if fused:
                self.module = fuse(self.module, dtype, on_cpu=self.device.type == "cpu")
            cast_layers(self.module, dtype)
            return encode_all(self._sample)

        try:
            self._reference = encode_all(self._sample)
        except Exception as error:
            if isinstance(error, UserError) or is_out_of_memory(error):
                raise
            raise UserError(f"{self.spec.name} fails on its first tiles: {error!r}") from error
        if self.exact:
            return
        for dtype, fused in product(dtypes, fusing):
            if self._keeps_features(partial(encode_as, dtype, fused)):
                break
            if not fused:
                log.info("%s changes too much in %s; falling back.", self.spec.name, self.precision)
            del self.module
            self._int8_source = None
            self._plain = self.module = self._build()
        on_device = self.preparation._replace(on_device_from=self.spec.tiling.px)
        raw = on_device(tiles) if self.lane.resizes else self._sample
        if raw.pending and self._keeps_features(partial(encode_all, raw)):
            self.preparation = on_device

    def after_slide(self, slides_left: int) -> None:
        """Compiles, once, if the job looks long enough."""
        if self._forecast is None or not self._forecast.repays(slides_left):
            return
        self._forecast, compiled = None, FixedBatch(self.module, self.batch_size)
        log.info("Compiling %s, which a job this long repays.", self.spec.name)
        first = self._sample.split(compiled.size)[0]
        if self._keeps_features(lambda: self._call(compiled, self.dtype, first)[0]):
            self.compiled = compiled
        else:
            log.info("%s fails or changes when compiled; going on without.", self.spec.name)

    def in_int8(self) -> Self | None:
        """Made on first use, and not yet checked: its error varies by slide."""
        with self._rebuilding:
            return self._int8

    @cached_property
    def _int8(self) -> Self | None:
        if self._int8_source is None:
            return None
        try:
            if (module := in_int8(self._int8_source, self.spec.input_px)) is None:
                return None
            form = copy(self)
            form.module, form._is_int8 = module, True
            form._run_fastest(self._sample.split(1)[0])
        except Exception as error:  # A plugin's code may refuse in any way.
            log.debug("%s fails in int8: %r", self.spec.name, error)
            return None
        return form

    @property
    def precision(self) -> str:
        return "int8" if self._is_int8 else str(self.dtype).removeprefix("torch.")

    def encode(self, inputs: Inputs) -> Timed:
        """`inputs` come from `preparation`. Safe to call from several threads."""
        features, seconds = self._run_fastest(inputs)
        size = self.batch_size
        if (forecast := self._forecast) and fills(min(len(features), size), size):
            forecast.seconds += seconds
        if not np.isfinite(features).all() and self.precision != "float32":
            features, again = self._redo_in_float32(inputs)
            seconds += again
        if not np.isfinite(features).all():
            raise SlideError("features are not finite", f"from {self.spec.name}")
        return features, seconds

    def _build(self) -> nn.Module:
        return self.model.build().to(self.device)

    def _keeps_features(self, encode: Callable[[], Features]) -> bool:
        try:
            features = encode()
            return agrees(features, self._reference[: len(features)], self.spec.columns)
        except Exception as error:  # A plugin's code may refuse in any way.
            log.debug("A fast form of %s fails: %r", self.spec.name, error)
            return False

    def _redo_in_float32(self, inputs: Inputs) -> Timed:
        try:
            with self._rebuilding:
                self._plain = self._plain if self._plain is not None else self._build()
            return self._in_batches(partial(self._call, self._plain, torch.float32), inputs)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        raise SlideError(
            "features are not finite",
            f"from {self.spec.name} in {self.precision}, and float32 does not fit beside it. "
            "--exact needs only float32",
        )

    def _run_fastest(self, inputs: Inputs) -> Timed:
        return self._in_batches(self._call_fastest, inputs)

    def _call_fastest(self, inputs: Inputs) -> Timed:
        if (compiled := self.compiled) is not None and fills(len(inputs.pixels), compiled.size):
            try:
                return self._call(compiled, self.dtype, inputs)
            except Exception as error:  # If it is not the compiler's, it comes again below.
                self.compiled = None
                log.info("%s goes on uncompiled, after %s.", self.spec.name, type(error).__name__)
        return self._call(self.module, self.dtype, inputs)

    def _in_batches(self, call: Callable[[Inputs], Timed], inputs: Inputs) -> Timed:
        while True:
            size = min(self.batch_size, len(inputs.pixels))
            try:
                parts = [call(part) for part in inputs.split(size)]
                return np.concatenate([part[0] for part in parts]), sum(part[1] for part in parts)
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            self.batch_size = min(self.batch_size, size // 2)
            log.info("%s: out of memory; batches are now %d.", self.spec.name, self.batch_size)

    def _call(self, module: nn.Module | FixedBatch, dtype: torch.dtype, inputs: Inputs) -> Timed:
        @torch.inference_mode()
        def forward(pixels: Tensor) -> Tensor:
            planes = pixels.permute(0, 3, 1, 2).float()
            if inputs.pending:
                planes = inputs.pending.on_device(planes)
            normalised = planes.mul_(self._scale).add_(self._shift)
            if module is self._plain:
                normalised = normalised.contiguous()
            is_half = dtype != torch.float32
            with torch.autocast(self.device.type, dtype) if is_half else nullcontext():
                output: Tensor = module(normalised)
            self._check_shape(output, len(pixels))
            return output.float()

        return self.lane.run(forward, inputs.pixels)

    def _check_shape(self, output: Any, tiles: int) -> None:
        shape = list(output.shape) if isinstance(output, Tensor) else []
        width = None if self.spec.columns else self.spec.width
        if len(shape) != 2 or shape != [tiles, width or shape[1]]:
            raise UserError(
                f"{self.spec.name} must give a [{tiles}, {width or 'width'}] tensor for {tiles} "
                f"tiles, not {shape or type(output).__name__}."
            )
