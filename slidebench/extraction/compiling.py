"""torch.compile, block by block. Equal blocks share one graph, so it takes seconds."""

import torch
from torch import nn

from slidebench.grouping import grouped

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
