"""Opening the cluster that --cluster names, and handing out jobs to it. dask is imported, and
workers start, only when there is a job."""

import asyncio
import logging
import re
import shutil
import tempfile
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple

from slidebench.cache.store import Cache
from slidebench.cluster.payload import Payload, Reply, Requirements, do_job, release_models
from slidebench.cluster.pool import LocalPool, WorkerPool, has_several_gpus
from slidebench.cluster.slurm import SlurmPool, read_settings
from slidebench.errors import UserError, raise_all
from slidebench.files import ensure_folder
from slidebench.terminal import log, progress
from slidebench.version import VERSION

_INSTALL = "run `pip install '.[cluster]'` in the project's folder."
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}")
_DEVICE = re.compile(r"auto|cpu|mps|cuda(:\d+)?")
_MAX_CRASHES = 3
_MAX_LOST_AT_FIRST = 10
_CRASHES = "it crashes its worker", f"{_MAX_CRASHES} times, perhaps out of memory"
_TOO_LONG = "it outlasts the time limit", "raise `time` in the Slurm settings"
_TICK_S = 0.25
_CONNECT_WITHIN_S = 10
_VISIBLE_WITHIN_S = 90
"""NFS may go on saying for a minute that a new file is not there."""


@dataclass(frozen=True)
class Stage:
    label: str
    work: Callable[[list[Any]], Any]
    """It runs on a worker, on a batch of items."""
    needs: Requirements
    may_lose: bool = False
    """Whether an item that kills its workers is left out, rather than ending the run."""
    log_level: int = logging.WARNING
    """The lowest level of the workers' messages that the user sees."""
    kept: Callable[[list[Any]], object] = len
    """Its value for a batch changes whenever part of that batch's work is saved."""


@dataclass
class Done:
    replies: list[tuple[list[Any], Reply]] = field(default_factory=list)
    lost: dict[Any, tuple[str, str]] = field(default_factory=dict)
    """The items left out, each with a reason and its detail."""
    most_workers: int = 0


class _Job(NamedTuple):
    batch: list[Any]
    task: Any
    reply: Future[Reply]


class Cluster:
    def __init__(self, workers: WorkerPool | str, cache: Cache, stack: ExitStack) -> None:
        """`workers` is a pool to start, or the address of the user's scheduler."""
        self._workers, self.cache, self._stack = workers, cache, stack
        self._logged: set[str] = set()

    @property
    def size(self) -> int:
        return max(1, self._connected()) if isinstance(self._workers, str) else self._workers.size

    def run(self, stage: Stage, batches: Sequence[list[Any]]) -> Done:
        """Runs one job for each batch. A batch that crashes its worker is split to find the item to
        blame, where dask's own retries would only repeat the whole of it."""
        done = Done()
        if not batches:
            return done
        self.cache.metadata.save()
        payload = Payload.pack(stage.work, stage.needs, self._folder)
        waiting, crashes = deque(batches), Counter[Any]()
        with progress(stage.label, sum(map(len, batches))) as advance:
            for batch, outcome in self._outcomes(stage, payload, waiting, done):
                if isinstance(outcome, Reply):
                    for level, message in outcome.messages:
                        if level >= stage.log_level:
                            self._log_once(level, message)
                    raise_all(outcome.problems)
                    done.replies.append((batch, outcome))
                    advance(len(batch))
                    continue
                if crash := outcome:
                    log.warning("A worker was lost. Its job is run again.")
                    if len(batch) == 1:  # The user's scheduler may have retried it already.
                        crashes[batch[0]] += crash.allowed_failures + 1
                if len(batch) > 1 or (crash and crashes[batch[0]] < _MAX_CRASHES):
                    waiting.extendleft([item] for item in reversed(batch))
                    continue
                done.lost[batch[0]] = _CRASHES if crash else _TOO_LONG
                advance(1)
                is_early = len(done.replies) < _MAX_LOST_AT_FIRST
                if not stage.may_lose or (is_early and len(done.lost) >= _MAX_LOST_AT_FIRST):
                    raise UserError(f"{stage.label}: {self._why_given_up(crash)}".strip())
        payload.file.unlink()
        return done

    def wait_to_see(self, is_missing: Callable[[], object]) -> None:
        deadline = monotonic() + _VISIBLE_WITHIN_S
        while is_missing():
            if monotonic() > deadline:
                raise UserError(
                    f"What the workers computed has not appeared in {self.cache.root}. "
                    "Check that all machines have the same packages, and run again."
                )
            sleep(2)

    def _outcomes(
        self, stage: Stage, payload: Payload, waiting: deque[list[Any]], done: Done
    ) -> Iterator[tuple[list[Any], Any]]:
        """Yields each batch with its `Reply`, its `KilledWorker`, or None if it has timed out.
        A worker gets one job at a time, since dask blames a crash on its queued jobs too."""
        from distributed import KilledWorker

        jobs: dict[str, _Job] = {}
        while waiting or jobs:
            connected = self._connected()
            done.most_workers = max(done.most_workers, connected)
            if isinstance(pool := self._workers, WorkerPool):
                pool.scale(len(waiting) + len(jobs), connected)
                for key in pool.timed_out(lambda key: key in jobs and stage.kept(jobs[key].batch)):
                    if job := jobs.pop(key, None):
                        job.task.cancel()
                        yield job.batch, None
            elif not connected:
                self._log_once(logging.INFO, f"Waiting for a worker to join {self._workers}.")
            while waiting and len(jobs) < max(1, connected):
                job = self._submit(payload, waiting.popleft())
                jobs[job.task.key] = job
            wait([job.reply for job in jobs.values()], _TICK_S, FIRST_COMPLETED)
            for key in [key for key, job in jobs.items() if job.reply.done()]:
                job = jobs.pop(key)
                try:
                    outcome: Any = job.reply.result()
                except KilledWorker as crash:
                    outcome = crash
                except CancelledError:
                    raise UserError("The scheduler dropped the jobs. Run again to go on.") from None
                yield job.batch, outcome

    def _submit(self, payload: Payload, batch: list[Any]) -> _Job:
        client = self._client
        task = client.submit(do_job, payload, batch, key=f"slidebench-{uuid.uuid4().hex}")
        # dask makes a lost reply again, but waits for it, so it must not block the pool's thread.
        reply = client.gather(task, asynchronous=True)
        return _Job(batch, task, asyncio.run_coroutine_threadsafe(reply, client.loop.asyncio_loop))

    @cached_property
    def _folder(self) -> Path:
        """The folder holds this run's key, payloads and logs. Only its owner can enter it."""
        folder = tempfile.mkdtemp(dir=ensure_folder(self.cache.runs.absolute()))
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    @cached_property
    def _client(self) -> Any:
        if isinstance(self._workers, str):
            return self._stack.enter_context(_connect(self._workers))
        from slidebench.cluster.servers import start_scheduler

        log.info("Starting up to %d worker(s).", self._workers.size)
        return start_scheduler(self._workers, self._folder, self._stack)

    def _connected(self) -> int:
        client = self._client
        try:
            return len(client.nthreads())
        except OSError as error:
            raise UserError(f"The scheduler is gone ({error}). Run again to go on.") from error

    def _why_given_up(self, crash: Any) -> str:
        if not crash:
            return f"a job never ends, because {_TOO_LONG[0]}. To go on, {_TOO_LONG[1]}."
        pool = self._workers
        tail = pool.log_tail(crash.last_worker.name) if isinstance(pool, WorkerPool) else ""
        return (
            "worker after worker dies, perhaps for lack of memory. "
            f"Give each more, or use fewer on a machine. {tail}"
        )

    def _log_once(self, level: int, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.log(level, "%s", message)


@contextmanager
def open_cluster(text: str | None, device: str, cache: Cache) -> Iterator[Cluster | None]:
    """Gives the cluster that `text` names, or None if this process is to do the work itself."""
    if text is None and device == "auto" and has_several_gpus():
        if _has_dask():
            text = "local"
        else:
            log.warning("Only one GPU will be used. For all of them: %s", _INSTALL)
    if text is None:
        check_device(device)
        yield None
        return
    workers = _parse_workers(text, device)
    if not _has_dask():
        raise UserError(f"--cluster needs dask: {_INSTALL}")
    with ExitStack() as stack:
        yield Cluster(workers, cache, stack)


def check_device(name: str) -> None:
    """The usual choices always work, and are not worth loading torch for."""
    if name not in ("auto", "cpu"):
        from slidebench.models.device import pick_device

        pick_device(name)


def _has_dask() -> bool:
    return all(map(find_spec, ("distributed", "dask_jobqueue", "cryptography")))


def _parse_workers(text: str, device: str) -> WorkerPool | str:
    kind, colon, rest = text.partition(":")
    if not _DEVICE.fullmatch(device):
        raise UserError(f"--device {device} is not a device. Use auto, cpu, mps, cuda or cuda:N.")
    if kind == "local":
        if colon and not (rest.isdecimal() and int(rest)):
            raise UserError(f"--cluster {text}: give a number of workers, as in local:2.")
        check_device(device)
        return LocalPool(int(rest) if rest else None, device)
    if kind == "slurm":
        settings = read_settings(Path(rest or "slurm.yaml").expanduser())
        if not shutil.which("sbatch"):
            raise UserError("--cluster slurm: there is no `sbatch` here. Run on a login node.")
        return SlurmPool(settings, device)
    if not _ADDRESS.fullmatch(text):
        raise UserError(
            "Write --cluster as local, local:N, slurm, slurm:FILE or a scheduler's address, "
            f"such as tls://host:8786, not '{text}'."
        )
    return text


@contextmanager
def _connect(address: str) -> Iterator[Any]:
    """Connects to the user's scheduler, with the credentials in dask's own configuration."""
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_WITHIN_S, set_as_default=False)
    except (OSError, RuntimeError, TypeError) as error:
        raise UserError(f"Cannot connect to the scheduler at {address}: {error}") from error
    with closing(client):
        versions: Any = client.get_versions(packages=["slidebench"])
        for host, found in (versions["workers"] | {address: versions["scheduler"]}).items():
            if (theirs := found["packages"]["slidebench"]) != VERSION:
                has = f"slidebench {theirs}" if theirs else "no slidebench"
                raise UserError(f"{host} has {has}. Install slidebench {VERSION} there, as here.")
        try:
            yield client
        finally:
            with suppress(OSError):
                client.run(release_models, on_error="ignore")
