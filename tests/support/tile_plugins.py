"""Small tile encoders, written as local plugins."""

from pathlib import Path

import slidebench
from made_up import read_h5

NETWORK = """
import slidebench, torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.mix = nn.Conv2d(3, 64, 4, 4), nn.Linear(64, 64)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        y = self.mix(x)
        return {output}

SPEC = slidebench.TileEncoderSpec(
    name="net",
    build=Model,
    input_px=32,
    weights=slidebench.Weights(file="net.safetensors"),
)
"""
STEADY = "y.relu().mean(1)"


def plugin(name, forward, **spec):
    """A tile encoder without weights, whose forward pass is one expression of `x`."""
    Path(f"{name}.py").write_text(
        "import torch, slidebench\n"
        "class Model(torch.nn.Module):\n"
        f"    def forward(self, x):\n        return {forward}\n"
        f"SPEC = slidebench.TileEncoderSpec(name={name!r}, build=Model, **{spec!r})\n"
    )
    return f"{name}.py"


def features(encoder, slide="a.svs", **options):
    (status,) = slidebench.extract(slide, encoder, "out", **options)
    assert status.reason is None
    return read_h5(status.file)["features"]
