"""A whole study of ABMIL (5 folds x 3 rates x 2 seeds) on simulated bags in .pt files, through
`slidebench.run` and through the usual loop. Both train and validate on as many bags."""

import argparse
import math
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import yaml
from tabulate import tabulate
from torch.utils.data import DataLoader, Dataset

from slidebench import Bag, run
from slidebench.models.build import construct
from slidebench.models.device import describe, half_types, pick_device
from slidebench.parallel import core_count
from slidebench_plugins.protocols import SPECS as PROTOCOLS
from slidebench_plugins.slide_encoders import ABMIL

FOLDS, RATES, SEEDS = 5, [3e-5, 1e-4, 3e-4], [0, 1]
FITS = FOLDS * len(RATES) * len(SEEDS)
GPU_SIZE = {"bags": 400, "tiles": 4000, "width": 1024, "epochs": 6, "usual_fits": 1}
CPU_SIZE = {"bags": 200, "tiles": 250, "width": 1024, "epochs": 3, "usual_fits": 5}


def simulate(folder, size, device):
    """Writes the bags and their task. A twentieth of a positive bag's tiles are shifted."""
    tiles = (size.tiles * np.random.default_rng(0).lognormal(-0.125, 0.5, size.bags)).astype(int)
    files = [folder / "bags" / f"slide{i:05}.pt" for i in range(size.bags)]
    labels = [i % 2 for i in range(size.bags)]
    files[0].parent.mkdir()

    def write(i):
        random = torch.Generator(device).manual_seed(i)
        bag = torch.randn(max(tiles[i], 20), size.width, generator=random, device=device)
        bag[::20, :64] += 2 * labels[i]
        torch.save(bag.cpu(), files[i])

    write(0)
    with ThreadPoolExecutor(min(8, core_count())) as pool:
        list(pool.map(write, range(1, size.bags)))
    rows = (f"{file.stem},patient{i},{labels[i]}\n" for i, file in enumerate(files))
    (folder / "labels.csv").write_text("slide,patient,label\n" + "".join(rows))
    task = {
        "name": "simulated_study",
        "synthetic": True,
        "table": "labels.csv",
        "columns": {"slide": "slide", "patient": "patient"},
        "targets": [{"column": "label", "kind": "binary"}],
        "features": {"bags": "bags"},
        "split": {"folds": FOLDS},
    }
    (folder / "task.yaml").write_text(yaml.safe_dump(task))
    return files, labels, int(tiles.sum())


class Bags(Dataset):
    def __init__(self, files, labels):
        self.files, self.labels = files, labels

    def __len__(self):
        return len(self.files)

    def __getitem__(self, row):
        return torch.load(self.files[row], weights_only=True), torch.tensor(self.labels[row])


def usual_fit(bags, counts, rate, seed, epochs, size, device):
    """Trains on one bag a step, validates after each epoch, and tests. The workers last for the
    whole fit, the optimiser is fused, and nothing is read back from the GPU during an epoch."""
    order = np.random.default_rng(seed).permutation(len(bags)).tolist()
    trained, seen = counts[0], sum(counts)
    rows = list[int]()  # The loader's sampler, which each pass fills anew.
    loader = DataLoader(
        bags,
        batch_size=None,
        sampler=rows,
        num_workers=size.workers,
        pin_memory=device.type == "cuda",
        persistent_workers=size.workers > 0,
    )
    encoder = construct(ABMIL, ([size.width],), seed).to(device)
    head = torch.nn.Linear(ABMIL.options["width"], 2).to(device)
    optimiser = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], rate, fused=True)

    def losses(wanted):
        rows[:] = wanted
        for features, label in loader:
            with torch.autocast(device.type, torch.bfloat16, enabled=size.usual_bfloat16):
                logits = head(encoder([Bag(features.to(device, non_blocking=True))]))
            truth = label.to(device, non_blocking=True)
            yield torch.nn.functional.cross_entropy(logits.float(), truth)

    @torch.no_grad()
    def mean_loss(wanted):
        encoder.eval()
        return torch.stack(list(losses(wanted))).mean().item()

    for epoch in range(epochs):
        encoder.train()
        for loss in losses(np.random.default_rng(epoch).permutation(order[:trained]).tolist()):
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        mean_loss(order[trained:seen])
    return mean_loss(order[seen:])


def our_study(folder, size):
    os.environ["SLIDEBENCH_CACHE"] = str(folder / "cache")
    options = {"epochs": size.epochs, "patience": None}
    if size.batch_size:
        options["batch_size"] = size.batch_size
    results = run(
        "abmil:bags",
        folder / "task.yaml",
        out=folder / "results",
        seed=SEEDS,
        options=options,
        tune={"learning_rate": RATES},
        exact=size.exact,
        device=size.device,
    )
    return results.records[0]


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    for name in GPU_SIZE:
        defaults = f"{GPU_SIZE[name]} on a GPU, and {CPU_SIZE[name]} on a CPU"
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help=defaults)
    parser.add_argument("--workers", type=int, help="the usual loop's: 8 on a GPU, 0 on a CPU")
    parser.add_argument("--usual-bfloat16", action="store_true", help="autocast in the usual loop")
    parser.add_argument("--exact", action="store_true", help="slidebench in float32")
    parser.add_argument("--batch-size", type=int, help="slidebench's most bags a step")
    size = parser.parse_args()
    is_cpu = pick_device(size.device).type == "cpu"
    defaults = CPU_SIZE if is_cpu else GPU_SIZE
    for name, value in (defaults | {"workers": 0 if is_cpu else min(8, core_count())}).items():
        if getattr(size, name) is None:
            setattr(size, name, value)
    return size


def main():
    size = parse()
    device = pick_device(size.device)
    with tempfile.TemporaryDirectory() as name:
        files, labels, tiles = simulate(Path(name), size, device)
        bags = Bags(files, labels)
        # Neither side pays for starting the device, or for imports.
        usual_fit(Bags(files[:6], labels), (2, 2), RATES[0], 0, 1, size, device)
        record, ours = timed(lambda: our_study(Path(name), size))
        print(f"slidebench took {ours:.1f} s.", flush=True)
        assert {len(fit.train_losses) for fit in record.fits} == {size.epochs}
        counts = record.fits[0].train_units, record.fits[0].validation_units
        fits = [(RATES[i % len(RATES)], i) for i in range(size.usual_fits)]
        _, sampled = timed(
            lambda: [usual_fit(bags, counts, *fit, size.epochs, size, device) for fit in fits]
        )
    usual = sampled * FITS / size.usual_fits
    schedule = next(spec.options for spec in PROTOCOLS if spec.name == "finetune")
    batch_size = size.batch_size or schedule["batch_size"]
    steps = min(counts[0], max(schedule["min_batches"], math.ceil(counts[0] / batch_size)))
    is_mixed = not size.exact and torch.bfloat16 in half_types(device, "bfloat16")
    precision = {True: "bfloat16 autocast", False: "float32"}
    rows = [
        ["usual loop", 1, precision[size.usual_bfloat16], usual, 1.0],
        ["slidebench.run", counts[0] / steps, precision[is_mixed], ours, usual / ours],
    ]
    print(
        f"\nSIMULATED: {size.bags} bags, {tiles:,} tiles of width {size.width}, on "
        f"{describe(device)} with {core_count()} cores.\n{FITS} fits of {size.epochs} epochs, "
        f"each on {counts[0]} training and {counts[1]} validation bags.\n"
    )
    print(tabulate(rows, ["study", "bags a step", "precision", "s", "speed-up"], floatfmt=".1f"))
    print(
        f"\nThe usual loop, with {size.workers} workers, was timed on {size.usual_fits} of its "
        f"{FITS} fits ({sampled:.1f} s), and scaled.\nslidebench's time is the whole run from an "
        f"empty cache, of which fitting took {record.timings['fit_s']:.1f} s."
    )


if __name__ == "__main__":
    main()
