"""Extraction on a GPU with a ViT-L/16 of random weights, on SIMULATED 40x slides.

    python benchmarks/gpu.py --blocks CMU-1-Small-Region.svs
    python benchmarks/gpu.py --device cpu --tiny --slides 2 --tiles 30    # only shows that it runs

--blocks names a real Aperio file whose JPEG blocks fill the slides. They then take 1.2 GB each, in
TMPDIR. Without it the slides are drawn, and quicker to decode.

Our job is one call of `slidebench.extract` with empty caches: it starts the readers, loads, checks
and compiles the model, fingerprints the slides, finds their tissue and writes the files. The usual
loop has float16 autocast and a worker a core. It is handed its model and the tiles' positions.
"""

import argparse
import logging
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import h5py
import numpy as np
import torch
from safetensors.torch import save_file
from tabulate import tabulate

import slidebench
from slidebench.extraction import engine
from slidebench.models.build import construct
from slidebench.models.device import cosines, describe, torch_threads, true_float32
from slidebench.parallel import core_count
from slidebench_plugins.tile_encoders import TIMM
from slides import write_cohort
from usual_loop import UsualTiles

VIT_LARGE = {"architecture": "vit_large_patch16_224"}
TINY = VIT_LARGE | {"embed_dim": 32, "depth": 1, "num_heads": 2}
USUAL_SLIDES = 2


def write_plugin(folder, options):
    weights = slidebench.Weights(file="vit.safetensors")
    spec = slidebench.TileEncoderSpec(
        name="vit", build=TIMM, options=options, version="1", weights=weights
    )
    save_file(construct(spec, (), seed=0).model.state_dict(), folder / weights.file)
    fields = spec.model_dump(exclude_defaults=True)
    plugin = folder / "vit.py"
    plugin.write_text(f"import slidebench\nSPEC = slidebench.TileEncoderSpec(**{fields!r})\n")
    return str(plugin)


def whole_job(slides, plugin, out, device):
    """Returns its rate, the slides' statuses, and the model as it was run."""
    models, load = [], engine.load_tile_model

    def load_and_keep(*arguments):
        models.append(load(*arguments))
        return models[-1]

    with patch.object(engine, "load_tile_model", load_and_keep):
        started = perf_counter()
        done = slidebench.extract(slides, plugin, out, device=device)
        seconds = perf_counter() - started
    return sum(status.tiles for status in done) / seconds, done, models[0]


@torch.inference_mode()
def rate_in_memory(model, seconds):
    device = model.runner.device
    pixels = torch.randn(model.batch_size, 3, 224, 224, device=device)
    pixels = pixels.contiguous(memory_format=model.memory_format)

    def run(batches):
        started = perf_counter()
        with torch.autocast(device.type, model.autocast, enabled=bool(model.autocast)):
            for _ in range(batches):
                output = model.module(pixels)
        output.cpu()
        return perf_counter() - started

    # These are extraction's settings. Under others the model would be compiled again.
    with torch_threads(1), true_float32():
        run(3)
        batches = 1 + int(seconds / run(1))
        return batches * model.batch_size / run(batches)


@torch.inference_mode()
def usual_loop(model, slides, files):
    """Returns its rate, and the cosines between its features and ours."""
    device, datasets, ours, theirs = model.runner.device, [], [], []
    module, on_gpu = model.model.build().to(device), device.type == "cuda"
    for slide, path in zip(slides, files, strict=True):
        with h5py.File(path) as file:
            coords = file["coords"]
            datasets.append(UsualTiles(slide, coords[()], coords.attrs["patch_size_level0"]))
            ours.append(file["features"][()])
    tiles, started = torch.utils.data.ConcatDataset(datasets), perf_counter()
    for batch in torch.utils.data.DataLoader(
        tiles, 64, num_workers=core_count(), pin_memory=on_gpu
    ):
        with torch.autocast(device.type, torch.float16, enabled=on_gpu):
            theirs.append(module(batch.to(device, non_blocking=True)).float().cpu().numpy())
    rate = len(tiles) / (perf_counter() - started)
    return rate, cosines(np.concatenate(ours), np.concatenate(theirs))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=Path, help="a real Aperio file")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--slides", type=int, default=40)
    parser.add_argument("--tiles", type=int, default=12_544, help="a slide")
    parser.add_argument("--tiny", action="store_true", help="a model that a CPU can run")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("slidebench").setLevel(logging.INFO)
    with TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SLIDEBENCH_CACHE"] = str(folder / "cache")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
        slides = write_cohort(folder / "slides", options.blocks, options.slides, options.tiles)
        plugin = write_plugin(folder, TINY if options.tiny else VIT_LARGE)
        os.sync()  # Or the job's own writes would queue behind the slides'.
        ours, done, model = whole_job(slides, plugin, folder / "out", options.device)
        alone = rate_in_memory(model, seconds=0.2 if options.tiny else 8)
        files = [status.file for status in done]
        usual, found = usual_loop(model, slides[:USUAL_SLIDES], files[:USUAL_SLIDES])
    rates = {"the model alone": alone, "the usual loop": usual, "slidebench, whole job": ours}
    rows = [(way, rate, rate / alone, rate / usual) for way, rate in rates.items()]
    device, blocks = describe(model.runner.device), "real" if options.blocks else "drawn"
    print(
        f"\nSIMULATED, {blocks} blocks: {device}, {core_count()} cores, torch {torch.__version__}"
    )
    headers = ["", "tiles/s", "of the model's rate", "times the usual loop"]
    print(tabulate(rows, headers, "github", floatfmt=["", ".0f", ".0%", ".2f"]))
    print(
        f"{len(model.compiled_blocks)} blocks were compiled. "
        f"Cosine to the usual loop: {np.median(found):.5f}, at worst {found.min():.5f}."
    )


if __name__ == "__main__":
    main()
