"""Matrix products in 8-bit integers, which `--fast` uses on x86 processors.

Inputs are scaled afresh for each tile or token, and weights are rounded without seeing a slide. So
nothing is ever clipped, and no slide's features depend on another slide.
"""

from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.functional import interpolate, linear

from slidebench.extraction.fusion import OneDnnConv, fuse

_MIN_CHANNELS = _MIN_TOKENS = 64
"""With fewer, rounding the input costs more than it saves."""
_TINY = 1e-30
_ROUNDER = torch.tensor(1.5 * 2**23)
"""Adding it to a float32 leaves the nearest whole number in the last bits."""


def suits_int8(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@torch.inference_mode()
def in_int8(model: nn.Module, side: int) -> nn.Module | None:
    """Returns an int8 copy that shares the float32 weights, or None if no layer would gain.
    Convolutions are quantised only in a model that comes traced."""
    model = deepcopy(model, {id(weight): weight for weight in model.parameters()})
    if isinstance(model, fx.GraphModule):
        model = fuse(model, torch.float32, on_cpu=True)
    # To a network's first block, bare glass is many equal inputs, whose errors add up.
    first_block, residuals = _first_transformer_block(model), 0
    quantised: dict[nn.Module, Any] = {}

    def quantise(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal residuals
        x, *residual = inputs
        if isinstance(layer, OneDnnConv) and residuals and _Conv.suits(layer, x):
            quantised[layer] = _Conv(layer, x)
        elif type(layer) is nn.Linear and layer not in first_block and _Linear.suits(x):
            quantised[layer] = _Linear(layer, x)
        residuals += len(residual)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, OneDnnConv | nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(quantise))
        model(_calibration_images(side))
    for layer, forward in quantised.items():
        layer.forward = forward
    if any(isinstance(layer, OneDnnConv) for layer in quantised):
        return _TileByTile(model)
    return model if quantised else None


def _first_transformer_block(model: nn.Module) -> set[nn.Module]:
    stacks = (
        layer for layer in model.modules() if isinstance(layer, nn.ModuleList | nn.Sequential)
    )
    blocks = (set(stack[0].modules()) for stack in stacks if len(stack))
    return next((block for block in blocks if any(type(m) is nn.Linear for m in block)), set())


def _calibration_images(side: int) -> Tensor:
    """Returns noise with detail at every scale, which shows a layer's large channels."""
    random = torch.Generator().manual_seed(0)
    image = torch.zeros(2, 3, side, side)
    for cells in (2, 7, 14, 28, 56, 112):
        colour, shade = (torch.randn(2, n, cells, cells, generator=random) for n in (3, 1))
        image += interpolate(colour / 2 + shade, side, mode="bicubic")
    return (0.6 + 0.3 * image).contiguous(memory_format=torch.channels_last)


def _round_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns whole numbers, and each row's step. AVX2 adds the products of two neighbours in
    16 bits, which cannot overflow if their sum is within a byte as well."""
    pairs = rows.unflatten(1, (-1, 2)).sum(2)
    steps = (torch.maximum(pairs.abs().amax(1), rows.abs().amax(1)) / 127).clamp_(min=_TINY)
    return (rows / steps[:, None]).round_(), steps


def _last_byte(x: Tensor) -> Tensor:
    """Taking the last byte is several times faster than a cast from float32."""
    return x.view(torch.int32).to(torch.uint8)


class _Linear:
    """This layer rounds only how each token differs from its tile's mean token. That mean, and the
    class token, stay in float32: their errors would not average out."""

    @staticmethod
    def suits(x: Tensor) -> bool:
        return x.ndim == 3 and x.shape[1] >= _MIN_TOKENS and x.shape[2] >= _MIN_CHANNELS

    def __init__(self, layer: nn.Linear, typical: Tensor) -> None:
        self.exact = layer.weight, layer.bias
        # Channels trade range between input and weights, so that neither is rounded coarsely.
        spread, weight = typical.std(1).mean(0), layer.weight.norm(dim=0)
        self.balance = (weight**2 / (spread + 0.3 * spread.mean())).clamp_(min=_TINY) ** (1 / 3)
        whole, steps = _round_rows(layer.weight / self.balance)
        self.sums = whole.sum(1) * steps
        packed = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8), None)
        self.weight = packed, steps, torch.zeros_like(steps, dtype=torch.long)

    def __call__(self, x: Tensor) -> Tensor:
        if not self.suits(x):
            return linear(x, *self.exact)
        mean = x.mean(1, keepdim=True)
        exact = linear(torch.cat([x[:, :1], mean], 1), *self.exact)
        x = torch.addcmul(-mean * self.balance, x, self.balance)
        low = x.amin(2, keepdim=True)
        step = (x.amax(2, keepdim=True) - low).div_(254).clamp_(min=_TINY)
        zero = low.div_(step).floor_()
        whole = _last_byte(x.mul_(1 / step).add_(_ROUNDER - zero))
        y: Tensor = torch.ops.onednn.qlinear_pointwise(
            whole, 1.0, 0, *self.weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        y.mul_(step).baddbmm_(
            torch.cat([zero * step, torch.ones_like(step)], 2),
            torch.stack([self.sums.expand(len(x), -1), exact[:, 1]], 1),
        )
        y[:, 0] = exact[:, 0]
        return y


class _Conv:
    """This layer takes one tile at a time, and only inputs that are not negative."""

    @staticmethod
    def suits(layer: OneDnnConv, x: Tensor) -> bool:
        return layer.weight.shape[1] >= _MIN_CHANNELS and bool(x.min() >= 0)

    def __init__(self, layer: OneDnnConv, typical: Tensor) -> None:
        padding, stride, dilation, groups = layer.geometry
        self.geometry = stride, padding, dilation, groups
        self.activation, self.in_place = layer.activation, layer.in_place
        rows = layer.weight.permute(0, 2, 3, 1)
        whole, steps = _round_rows(rows.flatten(1))
        whole = whole.view_as(rows).permute(0, 3, 1, 2).contiguous()
        # The bias makes up for what rounding takes from a typical input.
        lost = layer.weight - whole * steps.view(-1, 1, 1, 1)
        level = typical.mean((0, 2, 3), keepdim=True)
        bias = torch.conv2d(level, lost.sum((2, 3), keepdim=True), layer.bias, groups=groups)
        packed = torch.ops.onednn.qconv_prepack(
            whole.to(torch.int8), steps, 1.0, 0, *self.geometry, typical[:1].shape
        )
        self.weight = packed, steps, torch.zeros_like(steps, dtype=torch.long)
        self.bias = bias.flatten()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Any:
        step = max(float(x.permute(0, 2, 3, 1).amax()), _TINY) / 255
        operands = _last_byte(torch.add(_ROUNDER, x, alpha=1 / step)), step, 0, *self.weight
        common = self.bias, *self.geometry, 1.0, 0, torch.float32
        after: tuple[Any, ...] = self.activation, [], ""
        convolve = torch.ops.onednn.qconv2d_pointwise
        if residual is None:
            return convolve(*operands, *common, *after)
        total = residual if self.in_place else residual.clone()
        return convolve.binary(*operands, total, *common, 1.0, 0, "sum", 1.0, *after)


class _TileByTile(nn.Module):
    """oneDNN takes one scale for a whole batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.cat([self.model(tile) for tile in pixels.split(1)])
