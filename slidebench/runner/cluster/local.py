"""Workers as processes on this machine."""

import math
import os
import subprocess
from functools import cached_property
from pathlib import Path

from slidebench.parallel import SHARERS, child_environment, core_count
from slidebench.registry.code import heavy_imports
from slidebench.runner.cluster.fleet import WORKER_MODULE, WORKER_PYTHON, log_file

_LOOPBACK = "127.0.0.1"
_CORES_A_WORKER = 4


def has_several_gpus() -> bool:
    """The device files spare other machines the seconds that torch takes to load."""
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) > 1 and len(visible_gpus()) > 1


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    with heavy_imports():
        import torch

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


class LocalLauncher:
    time_limit_s = math.inf

    def __init__(self, workers: int | None, device: str) -> None:
        self._workers, self._device = workers, device
        self._running: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}

    @cached_property
    def _gpus(self) -> list[str]:
        return visible_gpus() if self._device in ("auto", "cuda") else []

    @property
    def size(self) -> int:
        if self._device not in ("auto", "cuda", "cpu"):
            return self._workers or 1
        return self._workers or len(self._gpus) or max(1, core_count() // _CORES_A_WORKER)

    @property
    def network(self) -> dict[str, str | None]:
        return {"host": _LOOPBACK}

    def variables(self, slot: int) -> dict[str, str]:
        # Equal shares, so that a fold's sums do not depend on which worker gets it.
        found = child_environment(max(1, core_count() // self.size)) | {SHARERS: str(self.size)}
        if self._gpus:
            found["CUDA_VISIBLE_DEVICES"] = self._gpus[slot % len(self._gpus)]
        return found

    def start(self, name: str, address: str, folder: Path) -> None:
        slot = min(set(range(self.size)) - self._running.keys())
        arguments = [address, "--name", name, "--folder", str(folder), "--host", _LOOPBACK]
        with log_file(folder, name).open("wb") as output:
            process = subprocess.Popen(
                [*WORKER_PYTHON, "-m", WORKER_MODULE, *arguments],
                env=self.variables(slot),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the driver, which then stops them.
            )
        self._running[slot] = name, process

    def alive(self, has_run: bool) -> dict[str, str | None]:
        self._running = {s: each for s, each in self._running.items() if each[1].poll() is None}
        return {name: None for name, _ in self._running.values()}

    def stop(self) -> None:
        for _, process in self._running.values():
            process.kill()
        for _, process in self._running.values():
            process.wait()
