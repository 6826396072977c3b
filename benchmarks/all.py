"""Time every user path on SIMULATED data, beside a plain script that does the same job.

    python benchmarks/all.py [--only extract probe ...] [--scale usual|10x]

The command line is compared with the script as whole processes, imports included. Python is
compared with it as in a notebook, with the libraries already loaded. Every run has an empty cache
but the warm rerun, and is timed once. A ratio above 1 means that slidebench is faster.
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from tabulate import tabulate

from measure import measure

HERE = str(Path(__file__).parent.resolve())
SCALES = {"usual": 1, "10x": 10}
COMMANDS = ("extract", "embed", "run", "pretrain", "leaderboard")
PRELOADED = ["cases", "slidebench.extraction.engine", "slidebench.training.loop", "torch._dynamo"]
HEADERS = ["path", "size", "CLI s", "plain s", "ratio", "API s", "plain s", "ratio"]


def in_new_process(work, *arguments):
    """Forked from a process that has the libraries loaded, which keeps this one small."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*PRELOADED, *(f"slidebench.commands.{c}" for c in COMMANDS)])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work, *arguments).result()


def case_names():
    from cases import CASES

    return list(CASES)


def prepare(name, scale, folder):
    from cases import CASES

    os.chdir(folder)
    return CASES[name](scale)


def call(job, folder, way):
    import slidebench

    def placed(value):
        return value.format(out=way) if isinstance(value, str) else value

    os.chdir(folder)
    os.environ["SLIDEBENCH_CACHE"] = f"{way}-cache"
    options = {name: placed(value) for name, value in job.options.items()}
    started = perf_counter()
    getattr(slidebench, job.function)(*map(placed, job.arguments), **options)
    return perf_counter() - started


def time_case(name, scale):
    with TemporaryDirectory() as folder:
        job = in_new_process(prepare, name, scale, folder)
        line = job.line.format(out="cli").split()
        for _ in range(1 + job.is_warm):
            cli = measure("-m", "slidebench", *line, cwd=folder, SLIDEBENCH_CACHE="cli-cache")
            plain = measure("-m", "plain", job.baseline, cwd=folder)
            if job.function:
                api, bare = in_new_process(call, job, folder, "api"), plain.output.split()[-1]
            else:
                api, bare = measure("-c", "import slidebench").seconds, plain.seconds
    whole = cli.seconds, plain.seconds, plain.seconds / cli.seconds
    loaded = api, float(bare), float(bare) / api
    return name, job.size, *whole, *loaded, cli.megabytes, plain.megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the paths' names")
    parser.add_argument("--scale", choices=SCALES, help="default: both")
    options = parser.parse_args()
    # So that the fork server finds cases.py, and the plain scripts their package.
    paths = [HERE, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in paths if path)
    known = in_new_process(case_names)
    if not (names := [name for name in known if any(part in name for part in options.only)]):
        parser.error(f"--only matches none of: {', '.join(known)}")
    scales, rows = [SCALES[options.scale]] if options.scale else [*SCALES.values()], []
    for name in names:
        for scale in scales[:1] if name == "start-up" else scales:
            rows.append(time_case(name, scale))
            print(f"{name}, {rows[-1][1]}: {rows[-1][2]:.1f} s", file=sys.stderr)
    print(f"SIMULATED data, {os.cpu_count()} cores\n")
    formats = ["", "", *[".2f"] * 6, ".0f", ".0f"]
    print(tabulate(rows, [*HEADERS, "CLI MB", "plain MB"], "github", floatfmt=formats))


if __name__ == "__main__":
    main()
