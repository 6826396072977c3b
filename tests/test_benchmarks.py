"""The scripts in benchmarks/ keep up with the code that they measure."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.heavy
def test_the_calibration_benchmark_runs():
    script = Path(__file__).parents[1] / "benchmarks" / "calibration.py"
    command = [sys.executable, script, "--replicates", "8", "--processes", "1"]
    assert "Friedman" in subprocess.run(command, capture_output=True, text=True).stdout
