"""Keeping as many workers as there is work for, and noticing when none can start."""

import math
import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from time import monotonic
from typing import Protocol

from slidebench.errors import UserError, abbreviate
from slidebench.parallel import SHARERS, child_environment, core_count
from slidebench.plugin.code import heavy_imports
from slidebench.terminal import log

WORKER_MODULE = "slidebench.cluster.worker"
WORKER_PYTHON = (sys.executable, "-P")
_MAX_FAILED_STARTS = 3
_MAX_WASTED_LIMITS = 1.5
"""After the first cut, so a job gets three whole workers."""
_RETRY_AFTER_S = 60
_MAX_PAUSE_S = 30
_SAY_EVERY_S = 600
_LOG_LINES = 8


class Launcher(Protocol):
    time_limit_s: float

    @property
    def size(self) -> int: ...

    @property
    def network(self) -> dict[str, str | None]:
        """Where the scheduler listens: its `host` or `interface`."""

    def start(self, name: str, address: str, folder: Path) -> None: ...

    def alive(self, has_run: bool) -> Mapping[str, str | None]:
        """The workers that have not ended, and why each is still queued, if it is.
        `has_run` says that one has reached the scheduler before."""

    def stop(self) -> None: ...


def log_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.log"


def log_tail(folder: Path, name: str) -> str:
    try:
        lines = log_file(folder, name).read_text(errors="replace").splitlines()
    except OSError:
        return f"It left no log. Do the workers see the cache, {folder.parents[2]}?"
    return "\n  ".join(["Its log ends:", *lines[-_LOG_LINES:]]) if lines else "Its log is empty."


class WorkerPool:
    def __init__(
        self,
        launcher: Launcher,
        address: str,
        folder: Path,
        joined: Collection[str],
        cuts: deque[tuple[str, float]],
    ) -> None:
        """`joined` grows by the name of each worker that reaches the scheduler, and `cuts` by the
        key of each job whose worker was dismissed, with the seconds that it had run."""
        self.launcher, self.address, self.folder, self.joined = launcher, address, folder, joined
        self._started, self._failed_starts, self._joined_before = 0, 0, 0
        self._trouble, self._cuts = "", cuts
        self._wasted: dict[str, tuple[object, float]] = {}
        self._out: list[str] = []
        self._whole_at = self._next_look = self._next_word = self._next_retry = monotonic()

    def tend(self, jobs: int, connected: int) -> None:
        wanted, now = min(jobs, self.launcher.size), monotonic()
        if connected >= wanted:
            self._whole_at = self._next_look = now
        elif now >= self._next_look:
            # Ever less often, since a queue can take days and its controller serves everyone.
            self._next_look = now + min(_MAX_PAUSE_S, 0.5 + (now - self._whole_at) / 10)
            alive = self.launcher.alive(has_run=bool(self.joined))
            self._count_ended(alive)
            self._replace(wanted)
            self._say_if_queued(alive, connected)

    def outlasting(self, kept: Callable[[str], object]) -> Iterator[str]:
        """The jobs that are cut short again and again, while what `kept` says of them stays the
        same. They are judged by the time lost, so that bad luck with pre-emption ends none."""
        while self._cuts:
            key, seconds = self._cuts.popleft()
            now = kept(key)
            before, wasted = self._wasted.get(key, (object(), 0))
            wasted = wasted + seconds if now == before else 0
            self._wasted[key] = now, wasted
            if wasted > _MAX_WASTED_LIMITS * self.launcher.time_limit_s:
                yield key

    def _count_ended(self, alive: Collection[str]) -> None:
        if len(self.joined) > self._joined_before:
            self._joined_before, self._failed_starts = len(self.joined), 0
        for name in [name for name in self._out if name not in alive]:
            self._out.remove(name)
            if name not in self.joined:
                self._failed_starts += 1
                trouble = f"One ended before it connected. {log_tail(self.folder, name)}"
                if self.joined and self._failed_starts >= _MAX_FAILED_STARTS:
                    self._pause(trouble)
                self._trouble = trouble

    def _replace(self, wanted: int) -> None:
        """One bad node, or a quota on jobs, must not end a run that has other workers."""
        if self._failed_starts >= _MAX_FAILED_STARTS and not (self.joined and self._out):
            raise UserError(f"The workers cannot start. {self._trouble}")
        while len(self._out) < wanted and monotonic() >= self._next_retry:
            self._started += 1
            name = f"worker-{self._started}"
            try:
                self.launcher.start(name, self.address, self.folder)
                self._out.append(name)
            except UserError as error:
                if self._started == 1:
                    raise
                self._failed_starts += not self._out
                self._pause(str(error))

    def _pause(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("Not all workers can start. %s", trouble)
        self._trouble, self._next_retry = trouble, monotonic() + _RETRY_AFTER_S

    def _say_if_queued(self, alive: Mapping[str, str | None], connected: int) -> None:
        reasons = [reason for reason in alive.values() if reason]
        if reasons and monotonic() >= self._next_word:
            self._next_word = monotonic() + _SAY_EVERY_S
            why = abbreviate(sorted(set(reasons)))
            log.info("%d job(s) wait in the queue (%s); %d at work.", len(reasons), why, connected)


# @@ Workers as processes on this machine.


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
