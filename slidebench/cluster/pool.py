"""Starting and replacing workers. dask's `scale` and `adapt` would wait for ever for a worker that
ends before it connects, and would only log that Slurm has refused a job."""

import math
import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from time import monotonic

from slidebench.errors import UserError
from slidebench.parallel import SHARERS, child_environment, core_count
from slidebench.plugin.code import heavy_imports
from slidebench.terminal import log

WORKER_MODULE = "slidebench.cluster.servers"
WORKER_PYTHON = (sys.executable, "-P")
_MAX_FAILED_STARTS = 3
_MAX_WASTED_TIME_LIMITS = 1.5
"""It counts from a job's first interruption, so the job gets three whole workers."""
_RETRY_AFTER_S = 60
_MAX_POLL_INTERVAL_S = 30
_LOG_LINES = 8
_LOOPBACK = "127.0.0.1"
_CORES_PER_WORKER = 4


class WorkerPool(ABC):
    """A pool keeps as many workers as there are jobs, up to its `size`."""

    size: int
    time_limit_s = math.inf
    address: str
    folder: Path
    """The scheduler's address and the run's folder are set when the scheduler starts."""

    def __init__(self, **network: str | None) -> None:
        self.network = network
        """The `host` or `interface` that the scheduler listens on."""
        self.joined: set[str] = set()
        """The names of all workers that have ever reached the scheduler."""
        self.interruptions: deque[tuple[str, float]] = deque()
        """The key of each job whose worker was told to stop, with the seconds that it had run."""
        self._wasted: dict[str, tuple[object, float]] = {}
        self._launched: list[str] = []
        self._attempts = self._failed_starts = self._joined_before = 0
        self._problem = ""
        self._full_at = self._next_poll = self._next_retry = monotonic()

    @abstractmethod
    def start(self, name: str) -> None: ...

    @abstractmethod
    def alive(self) -> Collection[str]:
        """Returns the names of the workers that are queued or running."""

    @abstractmethod
    def stop(self) -> None: ...

    def scale(self, jobs: int, connected: int) -> None:
        wanted, now = min(jobs, self.size), monotonic()
        if connected >= wanted:
            self._full_at = self._next_poll = now
        elif now >= self._next_poll:
            # Polls grow rarer, since a queue can take days and its controller serves everyone.
            self._next_poll = now + min(_MAX_POLL_INTERVAL_S, 0.5 + (now - self._full_at) / 10)
            self._count_failed_starts(self.alive())
            self._launch(wanted)

    def timed_out(self, saved: Callable[[str], object]) -> Iterator[str]:
        """Yields the keys of the jobs that are interrupted again and again while `saved(key)` stays
        the same, which dask would rerun for ever. Only the time lost counts, so that bad luck with
        pre-emption ends no job."""
        while self.interruptions:
            key, seconds = self.interruptions.popleft()
            now = saved(key)
            before, wasted = self._wasted.get(key, (object(), 0))
            wasted = wasted + seconds if now == before else 0
            self._wasted[key] = now, wasted
            if wasted > _MAX_WASTED_TIME_LIMITS * self.time_limit_s:
                yield key

    def log_file(self, name: str) -> Path:
        return self.folder / f"{name}.log"

    def log_tail(self, name: str) -> str:
        try:
            lines = self.log_file(name).read_text(errors="replace").splitlines()[-_LOG_LINES:]
        except OSError:
            return f"It left no log. Do the workers see the cache, {self.folder.parents[2]}?"
        return "\n  ".join(["Its log ends:", *lines]) if lines else "Its log is empty."

    def _count_failed_starts(self, alive: Collection[str]) -> None:
        if len(self.joined) > self._joined_before:
            self._joined_before, self._failed_starts = len(self.joined), 0
        for name in self._launched:
            if name not in alive and name not in self.joined:
                self._failed_starts += 1
                problem = f"One ended before it connected. {self.log_tail(name)}"
                if self.joined and self._failed_starts >= _MAX_FAILED_STARTS:
                    self._back_off(problem)
                self._problem = problem
        self._launched = [name for name in self._launched if name in alive]

    def _launch(self, wanted: int) -> None:
        # One bad node, or a quota on jobs, must not end a run that has other workers.
        if self._failed_starts >= _MAX_FAILED_STARTS and not (self.joined and self._launched):
            raise UserError(f"The workers cannot start. {self._problem}")
        while len(self._launched) < wanted and monotonic() >= self._next_retry:
            self._attempts += 1
            name = f"worker-{self._attempts}"
            try:
                self.start(name)
                self._launched.append(name)
            except UserError as error:
                if self._attempts == 1:
                    raise
                if not self._launched:
                    self._failed_starts += 1
                self._back_off(str(error))

    def _back_off(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("Not all workers can start. %s", problem)
        self._problem, self._next_retry = problem, monotonic() + _RETRY_AFTER_S


class LocalPool(WorkerPool):
    """The workers are plain subprocesses, since dask's Nanny needs a main guard in the user's
    script, and its SubprocessWorker takes neither an environment nor a log file."""

    def __init__(self, workers: int | None, device: str) -> None:
        super().__init__(host=_LOOPBACK)
        self._workers, self._device = workers, device
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._slots: dict[str, int] = {}

    @cached_property
    def _gpus(self) -> list[str]:
        return _visible_gpus() if self._device in ("auto", "cuda") else []

    @cached_property
    def size(self) -> int:  # type: ignore[override]
        if self._device not in ("auto", "cuda", "cpu"):
            return self._workers or 1
        return self._workers or len(self._gpus) or max(1, core_count() // _CORES_PER_WORKER)

    def environment(self, slot: int) -> dict[str, str]:
        # Shares are equal, so that a fold's sums do not depend on which worker gets it.
        variables = child_environment(max(1, core_count() // self.size)) | {SHARERS: str(self.size)}
        if self._gpus:
            variables["CUDA_VISIBLE_DEVICES"] = self._gpus[slot % len(self._gpus)]
        return variables

    def start(self, name: str) -> None:
        taken = {self._slots[other] for other in self.alive()}
        self._slots[name] = min(set(range(self.size)) - taken)
        options = ["--name", name, "--folder", str(self.folder), "--host", _LOOPBACK]
        with self.log_file(name).open("wb") as output:
            self._processes[name] = subprocess.Popen(
                [*WORKER_PYTHON, "-m", WORKER_MODULE, self.address, *options],
                env=self.environment(self._slots[name]),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C is for the driver, which then stops them.
            )

    def alive(self) -> list[str]:
        return [name for name, process in self._processes.items() if process.poll() is None]

    def stop(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()


def has_several_gpus() -> bool:
    # Looking at the device files first spares other machines the seconds that torch takes to load.
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) > 1 and len(_visible_gpus()) > 1


def _visible_gpus() -> list[str]:
    with heavy_imports():
        import torch

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]
