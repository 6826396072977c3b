"""Time `leaderboard --out` on SIMULATED records, through the command line and through Python.

    python benchmarks/leaderboard.py [--encoders 30] [--tasks 100] [--suites 1]

Each way runs in a new process, so its time includes the imports and reading the records. Half of
the tasks are cross-validated and half have one test set with 1,000 replicates, for two metrics.
"""

import argparse
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from tabulate import tabulate

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from made_up_results import made_up_records, write_records
from slidebench.terminal import size_text

WAYS = {
    "command line": ["-m", "slidebench", "leaderboard", "results", "--out"],
    "Python": ["-c", "import sys, slidebench; slidebench.leaderboard('results', sys.argv[1])"],
}


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoders", type=int, default=30)
    parser.add_argument("--tasks", type=int, default=100)
    parser.add_argument("--suites", type=int, default=1, help="How many share out the tasks.")
    options = parser.parse_args()
    records = [
        record.model_copy(update={"suites": [f"suite{i // options.encoders % options.suites}"]})
        for i, record in enumerate(made_up_records(options.encoders, options.tasks))
    ]
    rows = []
    with TemporaryDirectory() as folder:
        write_records(records, Path(folder, "results"))
        for way, arguments in WAYS.items():
            out, wall, cpu = Path(folder, way), perf_counter(), children_cpu()
            command = [sys.executable, *arguments, str(out)]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            times = [perf_counter() - wall, children_cpu() - cpu]
            page = size_text((out / "index.html").stat().st_size)
            rows.append([way, *times, page, len([*out.rglob("*.pdf")])])
    print(f"SIMULATED: {options.encoders} encoders on {options.tasks} tasks")
    print(tabulate(rows, ["through", "wall s", "CPU s", "page", "figures"], floatfmt=".1f"))


if __name__ == "__main__":
    main()
