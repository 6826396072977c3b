"""What the default and --fast do to features and scores, on real tiles.

    python benchmarks/fast_error.py TASK.yaml SLIDES [--encoder resnet50 ...]

SLIDES is the task's folder of slides. A cosine forgives much where all features share a large mean,
so the error is also given as a share of the variance between tiles.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
from tabulate import tabulate

import slidebench
from slidebench.models.device import cosines


def features_and_result(options, encoder, **mode):
    with TemporaryDirectory() as out:
        bags = []
        for status in slidebench.extract(options.slides, encoder, out, **mode):
            if status.file:
                with h5py.File(status.file) as file:
                    bags.append(file["features"][()])
        results = slidebench.run(f"mean:{encoder}", options.task, out=out, **mode)
    return np.concatenate(bags), results.records[0]


def compare(options, encoder):
    exact, expected = features_and_result(options, encoder, exact=True)
    for fast in (False, True):
        features, record = features_and_result(options, encoder, fast=fast)
        found, error = cosines(features, exact), np.square(features - exact).sum(1).mean()
        yield {
            "encoder": record.encoder,
            "precision": record.features[0].precision,
            "tiles": len(found),
            "median cosine": f"{np.median(found):.5f}",
            "worst": f"{found.min():.4f}",
            "of tiles' variance": f"{error / exact.var(0).sum():.2%}",
            f"{expected.scores[0].metric}, exact": f"{expected.scores[0].value:.3f}",
            "here": f"{record.scores[0].value:.3f}",
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", type=Path)
    parser.add_argument("slides", type=Path)
    parser.add_argument("--encoder", nargs="+", default=["resnet50", "dinov2-small", "resnet18"])
    options = parser.parse_args()
    with TemporaryDirectory() as cache:
        os.environ["SLIDEBENCH_CACHE"] = cache
        rows = [row for encoder in options.encoder for row in compare(options, encoder)]
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
