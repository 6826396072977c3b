"""Rule-made weights and inputs, for comparing a model with its upstream's recorded output."""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file


def load(name):
    check = draw("check", {"shape": [3], "scale": 1, "offset": 0})
    assert np.allclose(check, [0.07453538, 0.02352959, 0.2495591]), "NumPy's stream changed"
    return json.loads((Path(__file__).parent / "oracles" / f"{name}.json").read_text())


def draw(name, rule):
    if rule.get("derived"):
        return torch.zeros(rule["shape"], dtype=getattr(torch, rule.get("dtype", "float32")))
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(rule["shape"])
    return torch.from_numpy(np.asarray(values * rule["scale"] + rule["offset"], dtype="float32"))


def tensors(oracle):
    return {key: draw(key, rule) for key, rule in oracle["tensors"].items()}


def write_checkpoint(oracle, folder, state=None):
    """A file laid out as the published one is."""
    layout = oracle["checkpoint"]
    content = {layout["prefix"] + key: value for key, value in (state or tensors(oracle)).items()}
    path = folder / layout["file"]
    if path.suffix == ".safetensors":
        save_file(content, path)
    else:
        torch.save({layout["container"]: content} if layout["container"] else content, path)
    return path


def relative_error(got, expected):
    expected = np.asarray(expected)
    return np.linalg.norm(np.asarray(got).ravel() - expected) / np.linalg.norm(expected)
