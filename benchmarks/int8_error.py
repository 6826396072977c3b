"""What int8 does to features and scores, on real tiles, with its check switched off.

    python benchmarks/int8_error.py TASK.yaml SLIDES [--encoder resnet50 ...]

SLIDES is the task's folder of slides. A cosine forgives much where all features share a large mean,
so the error is also given as a share of the variance between tiles, and of that between slides.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import h5py
import numpy as np
from tabulate import tabulate

import slidebench
from slidebench.features import tile_model
from slidebench.features.fast_path import agrees, cosines
from slidebench.features.slide_job import CHECK_TILES, SlideJob


def always_int8(job, models, assign=SlideJob.assign):
    assign(job, {source: model.in_int8() for source, model in models.items()})


def bags_and_scores(options, encoder, exact):
    with TemporaryDirectory() as out:
        done = slidebench.extract(options.slides, encoder, out, exact=exact, device="cpu")
        bags = []
        for status in (status for status in done if status.file):
            with h5py.File(status.file) as file:
                bags.append(file["features"][()])
        results = slidebench.run(f"mean:{encoder}", options.task, out=out, exact=exact)
    return bags, results.scores.query("encoder.str.startswith('mean')").iloc[0]


def share_of_variance(found, expected):
    return np.square(found - expected).sum(1).mean() / expected.var(0).sum()


def compare(options, encoder):
    exact, score = bags_and_scores(options, encoder, exact=True)
    with (
        patch.object(SlideJob, "assign", always_int8),
        patch.object(tile_model, "half_types", lambda *_: []),
        patch("slidebench.features.shortcuts.MIN_TILES", np.inf),
    ):
        rounded, moved = bags_and_scores(options, encoder, exact=False)
    tiles = np.concatenate(rounded), np.concatenate(exact)
    means = (np.stack([bag.mean(0) for bag in bags]) for bags in (rounded, exact))
    passed = [agrees(a[:CHECK_TILES], b[:CHECK_TILES]) for a, b in zip(rounded, exact, strict=True)]
    found = cosines(*tiles)
    return {
        "encoder": encoder,
        "tiles": len(found),
        "median cosine": f"{np.median(found):.5f}",
        "worst": f"{found.min():.4f}",
        "slides that pass": f"{np.mean(passed):.0%}",
        "of tiles' variance": f"{share_of_variance(*tiles):.2%}",
        "of slides'": f"{share_of_variance(*means):.2%}",
        f"{score.metric}, exact": f"{score.value:.3f}",
        "int8": f"{moved.value:.3f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", type=Path)
    parser.add_argument("slides", type=Path)
    parser.add_argument("--encoder", nargs="+", default=["resnet50", "dinov2-small", "resnet18"])
    options = parser.parse_args()
    with TemporaryDirectory() as cache:
        os.environ["SLIDEBENCH_CACHE"] = cache
        rows = [compare(options, encoder) for encoder in options.encoder]
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
