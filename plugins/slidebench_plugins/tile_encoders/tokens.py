"""From a transformer's output tokens to one vector a tile."""

from typing import Literal

import torch
from torch import Tensor, nn

from slidebench import UserError

TokenPooling = Literal["cls", "mean", "cls+mean"]


def skip_patch_tokens(last_mlp: nn.Module) -> None:
    """For a model whose class token alone is read. The last block's MLP treats each token by
    itself, so it is run on that one, and the residual sum broadcasts it to tokens never used."""
    last_mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])


def pool_tokens(tokens: Tensor, pooling: str, prefix_tokens: int) -> Tensor:
    """The first `prefix_tokens` are the class and register tokens, which the mean leaves out."""
    if tokens.ndim != 3:
        raise UserError(f"Pooling '{pooling}' needs a model whose output is a row of tokens.")
    cls = tokens[:, 0].float()
    if pooling == "cls":
        return cls
    mean = tokens[:, prefix_tokens:].mean(1, dtype=torch.float32)
    return mean if pooling == "mean" else torch.cat([cls, mean], dim=1)
