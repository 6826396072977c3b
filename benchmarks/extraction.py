"""Extraction with resnet50 beside the usual loop: whole processes, empty cache, same tiles."""

import argparse
import tempfile
from pathlib import Path

import h5py
import numpy as np
from tabulate import tabulate

import slidebench
from measure import measure
from slidebench.models.device import cosines
from slides import write_slide

PYTHON_API = "import slidebench, sys; slidebench.extract(sys.argv[1], 'resnet50', sys.argv[2])"


def seconds_and_megabytes(*arguments, scratch):
    return measure(*arguments, SLIDEBENCH_CACHE=tempfile.mkdtemp(dir=scratch))[:2]


def whole_process(slide, scratch, repeats):
    ours, theirs = scratch / "cli/resnet50" / f"{slide.stem}.h5", scratch / "usual.npy"
    loop = Path(__file__).with_name("usual_loop.py")
    extract = ["-m", "slidebench", "extract", slide, "--tile-encoder", "resnet50", "--out"]
    commands = {
        "slidebench extract": [*extract, scratch / "cli"],
        "slidebench extract --fast": [*extract, scratch / "cli", "--fast"],
        "slidebench.extract()": ["-c", PYTHON_API, slide, scratch / "api"],
        "usual loop, batch 64": [loop, slide, ours, 64, theirs],
        "usual loop, batch 4": [loop, slide, ours, 4, theirs],
    }
    rounds = [
        [seconds_and_megabytes(*c, scratch=scratch) for c in commands.values()]
        for _ in range(repeats)
    ]
    seconds, memory = np.median(rounds, axis=0).T
    expected = np.load(theirs)
    rates = len(expected) / seconds
    rows = zip(commands, seconds, rates, rates / rates[3], memory, strict=True)
    headers = ["whole process", "s", "tiles/s", "times the usual loop", "MB"]
    print(tabulate(rows, headers, floatfmt=".1f"), f"\n\n{len(expected)} tiles")
    for folder in ("resnet50", "resnet50-fast"):
        with h5py.File(scratch / "cli" / folder / ours.name) as file:
            found, precision = cosines(file["features"][()], expected), file.attrs["precision"]
        print(f"{folder}, {precision}: cosine {np.median(found):.5f}, at worst {found.min():.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", nargs="?", type=Path, help="default: a simulated 40x slide")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    slidebench.download("resnet50")
    with tempfile.TemporaryDirectory() as folder:
        slide = options.slide or write_slide(Path(folder) / "simulated.svs")
        print(f"{slide.name}, median of {options.repeats}\n")
        whole_process(slide, Path(folder), options.repeats)
