"""The SIMULATED inputs of all.py. Each case fills the working folder, at 1 or 10 times its usual
size, and returns the job to time there."""

import sys
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch
import yaml
from safetensors.torch import save_file

import elf_embedding
import probe_sweep
from measure import Job
from slidebench.files import write_csv
from slides import sides_for, write_slide

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from made_up_results import made_up_records, write_records

# So that what is timed is the supply of tiles and the work around it.
FREE_ENCODER = """
import slidebench, torch

class Mean(torch.nn.Module):
    def forward(self, pixels):
        return pixels.mean((2, 3))

SPEC = slidebench.TileEncoderSpec(name="free", build=Mean)
"""
BAGS, BAG_TILES, BAG_WIDTH = 40, 500, 1024


def _extraction(size):
    Path("free.py").write_text(FREE_ENCODER)
    line = "extract slides --tile-encoder free.py --out {out}"
    return Job(size, "extract", line, "extract", ["slides", "free.py", "{out}"])


def one_slide(scale, mpp, tiles=150, **layout):
    width, height = sides_for(tiles * scale, mpp)
    write_slide("slides/a.svs", width, height, mpp, **layout)
    return _extraction(f"{width:,} px square")


def biopsies(scale):
    """Two thin cores on a whole glass slide."""
    cores = [(0.2, 0.3, 0.62, 0.32), (0.4, 0.7, 0.7, 0.72)]
    for number in range(scale):
        write_slide(f"slides/{number}.svs", 40_000, 30_000, 0.2527, tissue=cores)
    return _extraction(f"{scale} slide(s)")


def tiny_slides(scale):
    for number in range(100 * scale):
        write_slide(f"slides/{number}.svs", 600, 600, 0.5)
    return _extraction(f"{100 * scale:,} slides")


def huge_slide(scale):
    width, height = (round(side * (scale / 10) ** 0.5) for side in (100_000, 80_000))
    pieces = [(x, y, x + 0.07, y + 0.07) for x in (0.1, 0.45, 0.8) for y in (0.2, 0.7)]
    write_slide("slides/a.svs", width, height, 0.2527, 256, tissue=pieces)
    return _extraction(f"{width:,} x {height:,}")


def _bags(scale, split=None):
    random, names = np.random.default_rng(0), [f"s{i:04}" for i in range(BAGS * scale)]
    features = random.standard_normal((BAG_TILES, BAG_WIDTH), "float32")
    Path("bags").mkdir()
    for name in names:
        with h5py.File(f"bags/{name}.h5", "w") as file:
            file["features"] = features + random.standard_normal(BAG_WIDTH, "float32")
    partitions = ["train", "train", "train", "val", "test"]
    rows = [(name, i % 2, partitions[i % 5]) for i, name in enumerate(names)]
    write_csv(Path("labels.csv"), ["slide", "label", "split"], rows)
    task = {
        "table": "labels.csv",
        "columns": {"slide": "slide", "patient": "slide"},
        "features": {"f": "bags"},
        "targets": [{"column": "label", "kind": "binary"}],
        "split": split or {"kind": "kfold"},
        "synthetic": True,
    }
    Path("task.yaml").write_text(yaml.safe_dump(task))
    return f"{len(names)} bags of {BAG_TILES}"


def importing(scale):
    line = "embed --encoder mean:f --task task.yaml --out {out}.h5"
    return Job(_bags(scale), "pool", line, "embed", ["mean:f", "task.yaml", "{out}.h5"])


def embed(scale):
    torch.manual_seed(0)
    save_file(elf_embedding.made_up_model().state_dict(), "elf.safetensors")
    line = "embed --encoder elf:f --task task.yaml --out {out}.h5 --weights elf=elf.safetensors"
    call = ["elf:f", "task.yaml", "{out}.h5"], {"weights": {"elf": "elf.safetensors"}}
    return Job(_bags(scale), "embed", line, "embed", *call)


def probe(scale, baseline="probe", is_warm=False):
    units = 300 * scale
    embeddings, labels = probe_sweep.simulate(units, 512, 2, 2)
    probe_sweep.write_task(Path(), [f"s{i:05}" for i in range(units)], embeddings, labels[1:])
    line = "run --encoder mean:simulated --task sweep.yaml --out {out}"
    call = ["mean:simulated", "sweep.yaml"], {"out": "{out}"}
    return Job(f"{units:,} x 512", baseline, line, "run", *call, is_warm)


def finetune(scale):
    size = _bags(scale, {"kind": "fixed", "column": "split"})
    line = "run --encoder abmil:f --task task.yaml --out {out} --set epochs=1"
    line += " --set learning_rate=1e-4"
    call = (
        ["abmil:f", "task.yaml"],
        {"out": "{out}", "options": {"epochs": 1, "learning_rate": 1e-4}},
    )
    return Job(size, "finetune", line, "run", *call)


def pretrain(scale):
    line = "pretrain --encoder elf-scratch:f --task task.yaml --out {out}.safetensors"
    call = ["elf-scratch:f", "task.yaml", "{out}.safetensors"], {"options": {"epochs": 1}}
    return Job(_bags(scale), "pretrain", f"{line} --set epochs=1", "pretrain", *call)


def leaderboard(scale):
    write_records(made_up_records(12, 10 * scale), "records")
    size = f"12 encoders, {10 * scale} tasks"
    return Job(size, "leaderboard", "leaderboard records", "leaderboard", ["records"])


def start_up(_scale):
    return Job("`list`", "start", "list", None)


CASES = {
    "extract 20x": partial(one_slide, mpp=0.499),
    "extract 0.2527 um, 256 px blocks": partial(one_slide, mpp=0.2527, tile=256),
    "extract 0.2527 um, 512 px blocks": partial(one_slide, mpp=0.2527, tile=512),
    "extract JPEG 2000": partial(one_slide, mpp=0.2527, tiles=50, tile=256, codec="jpeg2000"),
    "extract biopsies": biopsies,
    "extract tiny slides": tiny_slides,
    "extract huge slide": huge_slide,
    "import": importing,
    "embed": embed,
    "probe": probe,
    "finetune": finetune,
    "pretrain": pretrain,
    "leaderboard": leaderboard,
    "warm rerun": partial(probe, baseline="rerun", is_warm=True),
    "start-up": start_up,
}
