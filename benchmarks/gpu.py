"""Extraction on a GPU with a ViT-L/16 of random weights, on SIMULATED 40x slides.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --tiny --slides 2 --tiles 30    # only shows that it runs

The goals are 90% of the model's rate on tiles already in the GPU's memory, and twice the usual
loop under float16 autocast with a worker a core. Our time runs from opening the slides to stored
features, in a job long enough to be compiled. Loading and compiling are timed apart.
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from safetensors.torch import save_file
from tabulate import tabulate

from slidebench import TileEncoderSpec, Weights
from slidebench.cache.store import Cache
from slidebench.features import compiling
from slidebench.features.extracted import Extracted
from slidebench.features.fast_path import cosines
from slidebench.features.known_slides import read_digests, read_headers
from slidebench.features.pipeline import Extractor
from slidebench.models.build import construct
from slidebench.models.device import describe, torch_threads, true_float32
from slidebench.parallel import core_count
from slidebench.runner.encoders import Resolver
from slidebench.slides.discover import slide_at
from slidebench_plugins.tile_encoders.builders import TIMM
from slides import sides_for, write_slide
from usual_loop import UsualTiles

MPP = 0.2527
VIT_LARGE = {"architecture": "vit_large_patch16_224"}
TINY = VIT_LARGE | {"embed_dim": 32, "depth": 1, "num_heads": 2}


def simulated_source(folder, cache, options):
    spec = TileEncoderSpec(name="vit", build=TIMM, options=TINY if options.tiny else VIT_LARGE)
    spec = spec.model_copy(update={"version": "1", "weights": Weights(file="vit.safetensors")})
    save_file(construct(spec, (), seed=0).model.state_dict(), folder / "vit.safetensors")
    fields = spec.model_dump(exclude_defaults=True)
    plugin = folder / "vit.py"
    plugin.write_text(f"import slidebench\nSPEC = slidebench.TileEncoderSpec(**{fields!r})\n")
    model = Resolver(cache, [plugin], None, None).tile("vit").model
    sides = sides_for(options.tiles, MPP)
    paths = [write_slide(folder / f"{n}.svs", *sides, MPP) for n in range(1 + options.slides)]
    files = {path.stem: slide_at(path) for path in paths}
    known, _ = read_headers(files, dict.fromkeys(files), cache.notes)
    read_digests(known, cache.notes)
    return Extracted("vit", model, known, cache, exact=False)


@torch.inference_mode()
def rate_in_memory(module, dtype, device, batch_size, seconds):
    pixels = torch.randn(batch_size, 3, 224, 224, device=device)
    pixels = pixels.contiguous(memory_format=torch.channels_last)

    def run(batches):
        started = perf_counter()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            for _ in range(batches):
                output = module(pixels)
        output.cpu()
        return perf_counter() - started

    run(3)
    batches = 1 + int(seconds / run(1))
    return batches * batch_size / run(batches)


@torch.inference_mode()
def usual_loop(source, slides, device, batch_size):
    """Its rate and its features. It is handed the tiles' positions, and is timed once it flows."""
    module, parts, times = source.model.build().to(device), [], []
    bags = {source.slides[slide].file.path: source.load(slide) for slide in slides}
    tiles = torch.utils.data.ConcatDataset(
        UsualTiles(path, bag.coords, bag.tile_size) for path, bag in bags.items()
    )
    on_gpu, workers = device.type == "cuda", core_count()
    for batch in torch.utils.data.DataLoader(
        tiles, batch_size, num_workers=workers, pin_memory=on_gpu
    ):
        with torch.autocast(device.type, torch.float16, enabled=on_gpu):
            parts.append(module(batch.to(device, non_blocking=True)).float().cpu().numpy())
        times.append(perf_counter())
    # The workers' first batches come together.
    skipped = min(workers, len(parts) - 1)
    rate = sum(map(len, parts[skipped:])) / (times[-1] - times[skipped - 1])
    return rate, np.concatenate(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--slides", type=int, default=10)
    parser.add_argument("--tiles", type=int, default=12_000, help="a slide")
    parser.add_argument("--tiny", action="store_true", help="a model that a CPU can run")
    parser.add_argument("--no-compile", action="store_true", help="as in a short job")
    options = parser.parse_args()
    compiling.REPAID_AFTER_S = float("inf") if options.no_compile else 0
    extractor = Extractor(options.device)
    device = extractor.device
    with TemporaryDirectory() as name, Cache(Path(name, "cache")) as cache:
        source = simulated_source(Path(name), cache, options)
        first, *slides = source.slides
        warming = extractor.run([source], [first])
        summary = extractor.run([source], slides)
        model = extractor.loaded[source]
        in_memory = partial(
            rate_in_memory,
            dtype=model.dtype,
            device=device,
            batch_size=model.batch_size,
            seconds=0.2 if options.tiny else 10,
        )
        # As in extraction. Under other settings the model would be compiled again.
        with torch_threads(1), true_float32():
            rates = {"model alone": in_memory(model.module)}
            if model.compiled:
                rates["model alone, compiled"] = in_memory(model.compiled)
        decodings = sorted({source.stored(slide)["decoding"] for slide in slides})
        best = max(rates.values())
        usual, theirs = usual_loop(source, slides[:3], device, model.batch_size)
        found = cosines(np.concatenate([source.load(s).features for s in slides[:3]]), theirs)
    rates |= {"usual loop": usual, "slidebench": summary.tiles_read / summary.wall_s}
    rows = [(way, rate, rate / best, rate / usual) for way, rate in rates.items()]
    print(f"SIMULATED: {describe(device)}, {core_count()} cores, torch {torch.__version__}\n")
    headers = ["", "tiles/s", "of the model's best", "times the usual loop"]
    print(tabulate(rows, headers, "github", floatfmt=["", ".0f", ".0%", ".2f"]))
    print(
        f"\n{summary}\nBatches of {model.batch_size}; compiled: {bool(model.compiled)}; resized on "
        f"the device: {bool(model.preparation.on_device_from)}; decoding: {', '.join(decodings)}. "
        f"Loading, compiling and a first slide took {warming.wall_s:.0f} s.\n"
        f"Cosine to the usual loop: {np.median(found):.5f}, at worst {found.min():.5f}."
    )


if __name__ == "__main__":
    main()
