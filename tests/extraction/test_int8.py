"""Integer arithmetic on a CPU, against float32."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import fx, nn

import slidebench
from made_up import cosine, read_h5, slide_cohort
from slidebench.extraction.int8 import in_int8, suits_int8
from tile_plugins import NETWORK, STEADY

pytestmark = pytest.mark.skipif(not suits_int8(torch.device("cpu")), reason="needs AVX2")

TOUCHY = "(y[:, 1] - x[:, 1] @ self.mix.weight.T - self.mix.bias) * 1000 + y[:, 0]"


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("resnet10t", {}),
        ("resnet14t", {"zero_init_last": False}),
        ("vit_tiny_patch16_224", {"img_size": 64, "patch_size": 8, "depth": 2}),
    ],
)
def test_a_network_keeps_its_features_and_its_float32_form(name, sizes):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0, **sizes).eval().requires_grad_(False)
    pixels = torch.randn(3, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    pixels[1] *= 30
    expected = model(pixels)
    with torch.inference_mode():
        found = in_int8(model if "vit" in name else fx.symbolic_trace(model), 64)(pixels)
    assert all(1e-5 < error(*pair) < 0.03 for pair in zip(found, expected, strict=True))
    assert torch.equal(model(pixels), expected)


def test_a_networks_first_block_stays_in_float32():
    sizes = {"img_size": 64, "patch_size": 8, "depth": 1}
    assert in_int8(timm.create_model("vit_tiny_patch16_224", **sizes).eval(), 64) is None
    first_stage = timm.create_model("resnet10t", features_only=True, out_indices=[1]).eval()
    assert in_int8(fx.symbolic_trace(first_stage), 64) is None


class Tokens(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.layer = nn.Linear(*weight.shape, bias=False).requires_grad_(False)
        self.layer.weight.copy_(weight)

    def forward(self, x):
        return self.layer(x.mean(1) if x.ndim == 4 else x)


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_the_largest_products_do_not_overflow(size):
    """Equal weights and inputs at the ends of their range are the worst case for AVX2."""
    model = Tokens(torch.ones(64, 64))
    x = torch.ones(1, 64, 64) * size
    x[:, :, 0] *= -1
    x[:, ::2] *= -1
    with torch.inference_mode():
        assert error(in_int8(model, 64)(x), model(x)) < 0.01


def test_a_blank_tile_is_exact():
    model = Tokens(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)))
    x = torch.full((2, 64, 64), 0.5)
    with torch.inference_mode():
        assert error(in_int8(model, 64)(x), model(x)) < 1e-5


def test_a_model_with_nothing_to_gain_has_no_such_form():
    assert in_int8(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(288, 4)), 8) is None


@pytest.mark.parametrize(("output", "is_close"), [(STEADY, True), (TOUCHY, False)])
def test_fast_uses_it_on_every_slide_and_the_result_gives_its_error(output, is_close):
    torch.manual_seed(0)
    layers = nn.ModuleDict({"patches": nn.Conv2d(3, 64, 4, 4), "mix": nn.Linear(64, 64)})
    save_file(layers.state_dict(), "net.safetensors")
    Path("net.py").write_text(NETWORK.format(output=output))
    slide_cohort(8)  # These are 16 tiles, so all are in the sample.

    def features(**mode):
        done = slidebench.extract("slides", "net.py", "out", device="cpu", **mode)
        return np.concatenate([read_h5(status.file)["features"] for status in done])

    found = cosine(features(fast=True), features(exact=True))
    (record,) = slidebench.run("mean:net.py", "task.yaml", fast=True).records
    (made,) = record.features
    assert (made.precision, made.slides, found.min() > 0.999) == ("int8", 8, is_close)
    stated = made.median_cosine, made.worst_cosine
    assert stated == pytest.approx((np.median(found), found.min()), abs=1e-4)
