"""An ABMIL epoch in the training loop, beside the usual loop, on simulated bags in HDF5 files."""

import argparse
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from tabulate import tabulate

from slidebench import Bag, TrainingData
from slidebench.cache.metadata import MetadataStore
from slidebench.features.imported import FeatureFolder
from slidebench.models.build import construct
from slidebench.models.device import half_types, pick_device
from slidebench.plugin.interface import Schedule
from slidebench.training.cases import BagStore, StoredCases
from slidebench.training.context import TrainContext
from slidebench.training.loop import Trainer
from slidebench_plugins.protocols import SPECS as PROTOCOLS
from slidebench_plugins.protocols.finetune import Classifier
from slidebench_plugins.slide_encoders import ABMIL


def usual_epoch(files, labels, width, device):
    """One read and one optimiser step a bag, in float32."""
    encoder, head = construct(ABMIL, ([width],), 0).to(device), torch.nn.Linear(512, 2).to(device)
    optimiser = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], 1e-4, fused=True)
    for row in np.random.default_rng(0).permutation(len(files)):
        with h5py.File(files[row]) as file:
            features = torch.from_numpy(file["features"][()]).to(device)
        truth = torch.tensor(labels[row], device=device)
        loss = torch.nn.functional.cross_entropy(head(encoder([Bag(features)])), truth)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    loss.item()


def our_epoch(files, labels, tiles, width, device, budget):
    source = FeatureFolder("bags", files[0].parent, MetadataStore(files[0].parent / "notes"))
    source.entry_of = {file.name: file.name for file in files}
    dtype = torch.bfloat16 if torch.bfloat16 in half_types(device, "bfloat16") else torch.float32
    cases = StoredCases(BagStore([source], False, dtype, budget), [(f.name,) for f in files], tiles)
    rows, data = np.arange(len(files)), TrainingData(np.empty(0), labels, 2, [], 0, kind="classes")
    model = Classifier(construct(ABMIL, ([width],), 0), 512, cases, data, rows)
    options = next(spec.options for spec in PROTOCOLS if spec.trains_encoder)
    schedule, context = Schedule(**options | {"epochs": 1}), TrainContext(device, dtype, 0)
    trainer = Trainer(model, cases, rows, schedule, context, is_additive=True)
    return lambda: trainer.train("epoch")


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"bags": 100, "tiles": 2000, "width": 1024, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    size = parser.parse_args()
    random, device = np.random.default_rng(0), pick_device("auto")
    tiles = (size.tiles * random.lognormal(-0.125, 0.5, size.bags)).astype(int) + 1
    labels = np.arange(size.bags) % 2
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder) / f"{i}.h5" for i in range(size.bags)]
        for path, count in zip(files, tiles, strict=True):
            with h5py.File(path, "w") as file:
                file["features"] = random.standard_normal((count, size.width), "float32")
        ways = {
            "usual loop": lambda: usual_epoch(files, labels, size.width, device),
            "slidebench, read from disk": our_epoch(files, labels, tiles, size.width, device, 0),
            "slidebench, in memory": our_epoch(files, labels, tiles, size.width, device, 10**11),
        }
        rounds = [[seconds(way) for way in ways.values()] for _ in range(size.repeats + 1)]
    times = np.median(rounds[1:], axis=0)
    print(
        f"Simulated: {size.bags} bags, {tiles.sum():,} tiles of width {size.width}, on {device}\n"
    )
    print(
        tabulate(
            zip(ways, times, times[0] / times, strict=True),
            ["epoch", "s", "speed-up"],
            floatfmt=".2f",
        )
    )
