"""Helpers for the tests that start other processes."""

import time
from pathlib import Path

import psutil


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def live_readers():
    """Those of this test, whoever their parent is."""
    found = psutil.process_iter(["cmdline", "cwd"])
    here = (p for p in found if p.info["cwd"] == str(Path.cwd()))
    return [p for p in here if "reader_process" in " ".join(p.info["cmdline"] or ())]
