"""What it costs to feed a GPU, measured without one, on SIMULATED 40x slides of real blocks.

    python benchmarks/feeding.py JPEG.svs [--jpeg2000 JPEG2000.svs] [--slide OWN.svs ...]

A stand-in takes the device's place. Like a GPU it fetches tiles without the CPU's help, and it
answers at once with 1,024 features a tile. So a GPU's kernel launches are not counted.

Each case is a whole job with one reader: starting it, fingerprinting, finding tissue, decoding and
writing the cache. The usual loop's worker is handed the tiles' positions.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from unittest.mock import patch

import numpy as np
import torch
from tabulate import tabulate

from slidebench.cache.store import Cache
from slidebench.evaluation.encoders import Resolver
from slidebench.extraction import engine
from slidebench.extraction.headers import read_headers
from slidebench.extraction.runners import CudaRunner, DeviceRunner
from slidebench.features.extracted import Extracted
from slidebench.features.mode import Mode
from slidebench.slides.discover import slide_at
from slides import write_cohort
from usual_loop import UsualTiles

USUAL_TILES = 600
PLUGIN = """
import slidebench, torch
def build():
    return torch.nn.Flatten()
SPEC = slidebench.TileEncoderSpec(name="stand-in", build=build, input_px=8, version="1")
"""


class StandIn(DeviceRunner):
    batch_size, chunk_size = CudaRunner.batch_size, CudaRunner.chunk_size
    features = np.random.default_rng(0).standard_normal((batch_size, 1024), np.float32)

    def receive(self, tiles, px, exact):
        return torch.empty(len(tiles), px or 8, px or 8, 3, dtype=torch.uint8, device="meta")

    def run(self, work):
        tiles, _ = work.args
        return self.features[: sum(map(len, tiles))].copy(), 1e-9


def measure(slides, folder):
    (folder / "plugin.py").write_text(PLUGIN)
    with Cache(folder / "cache") as cache, patch.object(engine, "runner_for", StandIn):
        model = Resolver(cache).tile(str(folder / "plugin.py")).model
        files = {path.stem: slide_at(path) for path in slides}
        started, cpu_started = perf_counter(), process_time()
        known, _ = read_headers(files, dict.fromkeys(files), cache.metadata)
        source = Extracted("stand-in", model, known, cache, Mode.DEFAULT)
        tiles = engine.Extractor("cpu").run([source], list(known)).tiles_read
        rate, cpu_s = tiles / (perf_counter() - started), process_time() - cpu_started
        bags = {path: source.load(path.stem) for path in slides}
    usual = torch.utils.data.ConcatDataset(
        UsualTiles(path, bag.coords, bag.tile_size) for path, bag in bags.items()
    )
    count, started = min(USUAL_TILES, len(usual)), perf_counter()
    for start in range(0, count, 64):
        torch.stack([usual[i] for i in range(start, min(start + 64, count))])
    usual_rate = count / (perf_counter() - started)
    return len(slides), tiles, 1e6 * cpu_s / tiles, rate, usual_rate, rate / usual_rate


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jpeg", type=Path, help="a real Aperio file of JPEG blocks")
    parser.add_argument("--jpeg2000", type=Path, help="and one of JPEG 2000 blocks")
    parser.add_argument("--slide", type=Path, nargs="+", help="slides to read as they are")
    options = parser.parse_args()
    os.environ["SLIDEBENCH_CORES"] = "1"
    torch.set_num_threads(1)
    cases = {
        "JPEG resections": (options.jpeg, 3, 12_544),
        "JPEG biopsies": (options.jpeg, 100, 196),
    }
    if options.jpeg2000:
        cases["JPEG 2000 resections"] = options.jpeg2000, 1, 2500
    rows = []
    for name, case in (cases | ({"as given": None} if options.slide else {})).items():
        with TemporaryDirectory() as folder:
            slides = write_cohort(Path(folder, "slides"), *case) if case else options.slide
            rows.append((name, *measure(slides, Path(folder))))
    headers = ["SIMULATED", "slides", "tiles", "feeder's CPU, us a tile", "a reader, tiles/s"]
    print(tabulate(rows, [*headers, "the usual worker", "ratio"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
