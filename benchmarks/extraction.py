"""Extraction with resnet50 beside the usual loop: whole processes, empty cache, same tiles."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import torch
from tabulate import tabulate

import slidebench
from measure import measure
from slidebench.features.fast_path import cosines
from slidebench.features.resize import Preparation
from slidebench.features.slide_job import read_tiles
from slidebench.registry.catalog import Registry
from slidebench.slides.tiles import Decoding, GridTiles
from slides import write_slide
from usual_loop import UsualTiles

PYTHON_API = "import slidebench, sys; slidebench.extract(sys.argv[1], 'resnet50', sys.argv[2])"


def seconds_and_megabytes(*arguments, scratch):
    return measure(*arguments, SLIDEBENCH_CACHE=tempfile.mkdtemp(dir=scratch))[:2]


def whole_process(slide, scratch, repeats):
    ours, theirs = scratch / "cli/resnet50" / f"{slide.stem}.h5", scratch / "usual.npy"
    loop = Path(__file__).with_name("usual_loop.py")
    extract = ["-m", "slidebench", "extract", slide, "--tile-encoder", "resnet50", "--out"]
    commands = {
        "slidebench extract": [*extract, scratch / "cli"],
        "slidebench.extract()": ["-c", PYTHON_API, slide, scratch / "api"],
        "usual loop, batch 64": [loop, slide, ours, 64, theirs],
        "usual loop, batch 4": [loop, slide, ours, 4, theirs],
    }
    rounds = [
        [seconds_and_megabytes(*c, scratch=scratch) for c in commands.values()]
        for _ in range(repeats)
    ]
    seconds, memory = np.median(rounds, axis=0).T
    with h5py.File(ours) as file:
        found = cosines(file["features"][()], np.load(theirs))
    rows = zip(commands, seconds, len(found) / seconds, seconds / seconds[0], memory, strict=True)
    print(tabulate(rows, ["whole process", "s", "tiles/s", "time / ours", "MB"], floatfmt=".1f"))
    print(f"{len(found)} tiles; cosine {np.median(found):.5f}, at worst {found.min():.5f}\n")
    return ours


def supply(slide, features, repeats):
    """One core, from the file to what goes to the device. Ours normalises there."""
    torch.set_num_threads(1)
    spec = Registry.installed().tile_encoder("resnet50")
    with h5py.File(features) as file:
        mpp = file["coords"].attrs["level0_mpp"]

    def rate(decoding):
        tiles = GridTiles(slide, mpp, spec.tiling)
        usual = UsualTiles(slide, tiles.coords, tiles.size)
        order, started = tiles.plan_reading(4, 1).tolist(), time.perf_counter()
        for start in range(0, tiles.count, 4):
            if decoding is None:
                torch.stack([usual[i] for i in range(start, min(start + 4, tiles.count))])
            else:
                pixels = read_tiles(tiles, order[start : start + 4], decoding)
                Preparation.of(spec, exact=False)(list(pixels.values()))
        return tiles.count / (time.perf_counter() - started)

    ways = {
        "OpenSlide + Pillow + torchvision": None,
        "direct JPEG decoding": Decoding.DIRECT,
        "scaled JPEG decoding": Decoding.SCALED,
    }
    rounds = [[rate(way) for way in ways.values()] for _ in range(repeats)]
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    rows = [(name, each, each / rates[0]) for name, each in zip(ways, rates, strict=True)]
    print(tabulate(rows, ["tile supply, one core", "tiles/s", "ratio"], floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", nargs="?", type=Path, help="default: a simulated 40x slide")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    slidebench.download("resnet50")
    with tempfile.TemporaryDirectory() as folder:
        slide = options.slide or write_slide(Path(folder) / "simulated.svs")
        print(f"{slide.name}, median of {options.repeats}\n")
        supply(slide, whole_process(slide, Path(folder), options.repeats), options.repeats)
