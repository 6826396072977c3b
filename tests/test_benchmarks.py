"""The scripts in benchmarks/ keep up with the code that they measure."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.heavy
def test_every_script_imports():
    files = [file.relative_to(BENCHMARKS) for file in BENCHMARKS.rglob("[!_]*.py")]
    modules = [".".join(file.with_suffix("").parts) for file in files]
    code = f"import sys; sys.path.insert(0, {str(BENCHMARKS)!r}); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.heavy
def test_the_calibration_benchmark_runs():
    script = BENCHMARKS / "calibration.py"
    command = [sys.executable, script, "--replicates", "8", "--processes", "1"]
    assert "Friedman" in subprocess.run(command, capture_output=True, text=True).stdout
