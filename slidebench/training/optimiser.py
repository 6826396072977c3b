"""torch's fused AdamW without `torch.optim.Optimizer`, which takes over a second to import its
compiler."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw


class AdamW:
    """Biases, norms and temperatures are not decayed. Its state is laid out as torch's is."""

    def __init__(self, parameters: Iterable[nn.Parameter], weight_decay: float) -> None:
        trained = (parameter for parameter in parameters if parameter.requires_grad)
        self.parameters = sorted(trained, key=lambda parameter: parameter.ndim <= 1)
        self.weight_decay = weight_decay
        self._states = [
            {
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
                "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
            }
            for parameter in self.parameters
        ]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Uses up the gradients."""
        for is_decayed in (True, False):
            group = [
                (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"], state["step"])
                for parameter, state in zip(self.parameters, self._states, strict=True)
                if parameter.grad is not None and (parameter.ndim > 1) == is_decayed
            ]
            if group:
                values, gradients, means, squares, steps = map(list, zip(*group, strict=True))
                adamw(
                    *(values, gradients, means, squares, [], steps),
                    lr=rate,
                    weight_decay=self.weight_decay if is_decayed else 0.0,
                    beta1=0.9,
                    beta2=0.999,
                    eps=1e-8,
                    fused=True,
                    amsgrad=False,
                    maximize=False,
                )
        for parameter in self.parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(enumerate(self._states))}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for index, state in saved["state"].items():
            for name, tensor in state.items():
                self._states[index][name].copy_(tensor)
