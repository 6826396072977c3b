"""Handing out jobs in order, and doing again what a lost worker had in hand."""

import logging
import shutil
import tempfile
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any

from slidebench.cache.store import Cache
from slidebench.cluster.payload import Payload, Reply, Requirements, do_job, forget
from slidebench.cluster.pool import Launcher, WorkerPool, log_tail
from slidebench.errors import UserError, raise_all
from slidebench.files import ensure_folder
from slidebench.terminal import log, progress

# @@ A run's hold on a cluster. Each part is made when it is first needed.


class Session:
    def __init__(self, workers: Launcher | str, runs: Path) -> None:
        """`workers` starts them, or is the address of a scheduler that has them."""
        self.workers, self._runs, self._stack = workers, runs, ExitStack()
        self.fleet: WorkerPool | None = None

    def close(self) -> None:
        self._stack.close()

    def connected(self) -> int:
        client = self.client
        try:
            return len(client.nthreads())
        except OSError as error:
            raise UserError(f"The scheduler is gone ({error}). Run again to go on.") from error

    @cached_property
    def folder(self) -> Path:
        """For this run's key, parcels and logs. Only its owner can enter it."""
        folder = tempfile.mkdtemp(dir=ensure_folder(self._runs.absolute()))
        self._stack.callback(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    @cached_property
    def client(self) -> Any:
        from slidebench.cluster.connection import join, start_own

        if isinstance(self.workers, str):
            client = join(self.workers, self._stack)
            self._stack.callback(_free_workers, client)
        else:
            log.info("Starting up to %d worker(s).", self.workers.size)
            client, self.fleet = start_own(self.workers, self.folder, self._stack)
        return client


def _free_workers(client: Any) -> None:
    with suppress(OSError):
        client.run(forget, on_error="ignore")


_MAX_DEATHS = 3
_MAX_LOST_AT_FIRST = 10
_TICK_S = 0.25
_FETCH_WITHIN_S = 10
_CRASHES = "it crashes its worker", f"{_MAX_DEATHS} times, perhaps out of memory"
_OUTLASTS = "it outlasts the time limit", "raise `time` in the Slurm settings"
_VISIBLE_WITHIN_S = 90
"""NFS may go on saying for a minute that a new file is not there."""


@dataclass(frozen=True)
class Stage:
    label: str
    work: Callable[[list[Any]], Any]
    """Runs on a worker, on a batch of items."""
    needs: Requirements
    may_lose: bool = False
    """Whether an item that kills its workers is left out, rather than ending the run."""
    heard_from: int = logging.WARNING
    """The least level of the workers' messages that the user gets."""
    kept: Callable[[list[Any]], object] = len
    """Of a batch: something that changes when part of its work is saved."""


@dataclass
class Done:
    replies: list[tuple[list[Any], Reply]] = field(default_factory=list)
    lost: dict[Any, tuple[str, str]] = field(default_factory=dict)
    """The items left out, each with a reason and its detail."""
    most_workers: int = 0


class Cluster:
    def __init__(self, session: Session, device: str, cache: Cache) -> None:
        self._session, self.device, self.cache = session, device, cache
        self._heard: set[str] = set()

    @property
    def size(self) -> int:
        workers = self._session.workers
        return max(1, self._session.connected()) if isinstance(workers, str) else workers.size

    def run(self, stage: Stage, batches: Sequence[list[Any]]) -> Done:
        done = Done()
        if not batches:
            return done
        self.cache.metadata.save()
        folder = self._session.folder
        payload = Payload.pack(stage.work, stage.needs, folder)
        waiting, deaths = deque(batches), Counter[Any]()
        with progress(stage.label, sum(map(len, batches))) as advance:
            for batch, reply in self._replies(stage, payload, waiting, done):
                if isinstance(reply, Reply):
                    self._relay(reply, stage.heard_from)
                    done.replies.append((batch, reply))
                    advance(len(batch))
                    continue
                if death := reply:
                    log.warning("A worker was lost. What it had in hand is done again.")
                    deaths[batch[0]] += (death.allowed_failures + 1) * (len(batch) == 1)
                # In a batch of several, nothing says which item is to blame.
                if len(batch) > 1 or (death and deaths[batch[0]] < _MAX_DEATHS):
                    waiting.extendleft([item] for item in reversed(batch))
                    continue
                done.lost[batch[0]] = _CRASHES if death else _OUTLASTS
                advance(1)
                if not stage.may_lose or (len(done.lost) >= _MAX_LOST_AT_FIRST > len(done.replies)):
                    raise UserError(f"{stage.label}: {self._why_given_up(death)}".strip())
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

    def _replies(
        self, stage: Stage, payload: Payload, waiting: deque[list[Any]], done: Done
    ) -> Iterator[tuple[list[Any], Any]]:
        """Each batch with its reply, the `KilledWorker`, or None if it outlasts the time limit.
        A worker gets one job at a time, so the order holds and a death has one suspect."""
        from distributed import KilledWorker

        session = self._session
        running: dict[str, tuple[Any, list[Any]]] = {}
        ended: SimpleQueue[Any] = SimpleQueue()
        while waiting or running:
            connected = session.connected()
            done.most_workers = max(done.most_workers, connected)
            if session.fleet:
                session.fleet.tend(len(waiting) + len(running), connected)
                for key in session.fleet.outlasting(
                    lambda key: key in running and stage.kept(running[key][1])
                ):
                    if key in running:
                        future, batch = running.pop(key)
                        future.cancel()
                        yield batch, None
            elif not connected:
                self._say(logging.INFO, f"Waiting for a worker to join {session.workers}.")
            while waiting and len(running) < max(1, connected):
                key, batch = f"slidebench-{uuid.uuid4().hex}", waiting.popleft()
                future = session.client.submit(do_job, payload, batch, key=key)
                running[key] = future, batch
                future.add_done_callback(ended.put)
            with suppress(Empty):
                future = ended.get(timeout=_TICK_S)
                if future.key not in running:
                    continue
                if future.cancelled():
                    raise UserError("The scheduler has dropped the jobs. Run again to go on.")
                try:
                    reply = future.result(_FETCH_WITHIN_S)
                except KilledWorker as death:
                    reply = death
                except TimeoutError:
                    if future.status == "error":
                        raise
                    # The reply went with its worker, and only this loop can start another.
                    ended.put(future)
                    continue
                yield running.pop(future.key)[1], reply

    def _why_given_up(self, death: Any) -> str:
        if not death:
            return f"a job never ends, because {_OUTLASTS[0]}. To go on, {_OUTLASTS[1]}."
        session = self._session
        words = log_tail(session.folder, death.last_worker.name) if session.fleet else ""
        return (
            "worker after worker dies, perhaps for lack of memory. "
            f"Give each more, or use fewer on a machine. {words}"
        )

    def _relay(self, reply: Reply, least: int) -> None:
        for level, message in reply.messages:
            if level >= least:
                self._say(level, message)
        raise_all(reply.problems)

    def _say(self, level: int, message: str) -> None:
        if message not in self._heard:
            self._heard.add(message)
            log.log(level, "%s", message)
