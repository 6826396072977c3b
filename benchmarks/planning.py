"""Planning a large cohort whose features are cached. The slides are tiny and simulated, and all
share one slide's features: planning reads neither pixels nor features."""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import slidebench
from slidebench.cache.store import Cache
from slidebench.cluster.executor import Executor
from slidebench.evaluation.encoders import Resolver
from slidebench.evaluation.plan import make_plans
from slidebench.evaluation.prepare import fingerprint
from slidebench.features.mode import Mode

TASK = """table: labels.csv
columns: {slide: slide, patient: patient}
slides: slides/
mpp: 0.5
targets: [{column: label, kind: binary}]
"""


def write_cohort(count):
    pixels = np.random.default_rng(0).normal((170, 90, 160), 25, (32, 32, 3)).clip(0, 255)
    image = io.BytesIO()
    Image.fromarray(pixels.astype("uint8")).resize((256, 256)).save(image, "JPEG", quality=30)
    Path("slides").mkdir()
    for i in range(count):
        Path(f"slides/s{i}.jpg").write_bytes(image.getvalue() + str(i).encode())
    rows = (f"s{i},p{i // 2},{i // 2 % 2}\n" for i in range(count))
    Path("labels.csv").write_text("slide,patient,label\n" + "".join(rows))
    Path("task.yaml").write_text(TASK)


def fill_cache():
    slidebench.extract("slides/s0.jpg", "resnet18", "exported", mpp=0.5)
    with Cache() as cache:
        resolver = Resolver(cache)
        (plan,) = make_plans(
            resolver, "mean:resnet18", "task.yaml", None, Mode.DEFAULT, lambda p: p
        )
        fingerprint(plan, Executor("cpu"))
        (source,) = plan.extracted
        entry = source.namespace.path(source.entry("s0")).read_bytes()
        for slide in plan.cohort.slide_ids:
            source.namespace.path(source.entry(slide)).write_bytes(entry)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=50_000)
    count = parser.parse_args().slides
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["SLIDEBENCH_CACHE"] = "cache"
        write_cohort(count)
        fill_cache()
        command = "-m slidebench run --encoder mean:resnet18 --task task.yaml --dry-run"
        for label in ("CLI, first look at this cache", "CLI, again"):
            started = time.perf_counter()
            done = subprocess.run(
                [sys.executable, *command.split()], check=True, capture_output=True
            )
            print(f"{label}: {time.perf_counter() - started:.1f} s")
        started = time.perf_counter()
        slidebench.dry_run("mean:resnet18", "task.yaml")
        print(f"API: {time.perf_counter() - started:.1f} s\nSimulated {done.stdout.decode()}")
