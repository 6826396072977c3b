"""This module runs jobs in forked processes, which share this one's memory until they write to it.

Unlike threads, each has its own interpreter lock and its own random numbers. Nothing comes back
from a job, so it must leave its outcome in the cache.
"""

import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from slidebench.allocator import reuse_freed_memory
from slidebench.parallel import CORES
from slidebench.terminal import log, progress, relay

Jobs = Sequence[Callable[[], object]]

_GRACE_S = 2
_WAKE_EVERY_S = 0.25


def can_fork() -> bool:
    """The system libraries of macOS do not survive a fork, and a daemon may have no children."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def run_forked(label: str, jobs: Jobs, processes: int) -> bool:
    """Hands out the jobs in their order, and says whether all were done. After one that raises, no
    more are begun. The caller must do what is left itself, and so meets any error first-hand."""
    waiting, done, status = list(reversed(range(len(jobs)))), 0, ""
    # The processes come first, since a thread that draws the bar might hold a lock at the fork.
    with _forked(jobs, processes) as pipes, progress(label, len(jobs), lambda: status) as advance:

        def hand_out(pipe: Connection) -> bool:
            if not waiting:
                return False
            with suppress(OSError):  # A process that has died is noticed when its pipe is read.
                pipe.send(waiting.pop())
            return True

        busy = list(filter(hand_out, pipes))
        while busy:
            for pipe in cast(list[Connection], wait(busy, _WAKE_EVERY_S)):
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    log.warning("A process was killed, perhaps for memory. Its work is done again.")
                    busy.remove(pipe)
                    continue
                if isinstance(message, str):
                    status = message
                    advance(0)
                    continue
                if message:
                    done += 1
                    advance(1)
                else:
                    waiting.clear()
                if not hand_out(pipe):
                    busy.remove(pipe)
    return done == len(jobs)


@contextmanager
def _forked(jobs: Jobs, count: int) -> Iterator[list[Connection]]:
    """Yields a pipe to each process, of which there are fewer if the system refuses more."""
    context = multiprocessing.get_context("fork")
    pipes, children = list[Connection](), list[BaseProcess]()
    try:
        with warnings.catch_warnings(), suppress(OSError):
            # Python warns of any other thread, and so of torch's idle ones, which no child uses.
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            for _ in range(count):
                ours, theirs = context.Pipe()
                child = context.Process(target=_serve, args=(jobs, theirs, [*pipes, ours]))
                with theirs:
                    child.start()
                children.append(child)
                pipes.append(ours)
        yield pipes
    finally:
        for process, pipe in zip(children, pipes, strict=False):
            process.terminate()
            pipe.close()
        for process in children:
            process.join(_GRACE_S)
            process.kill()
            process.join()


def _serve(jobs: Jobs, pipe: Connection, parents_ends: Sequence[Connection]) -> None:
    """Ends when its pipe closes, and so at its next report of progress if the parent is killed."""
    try:
        # The parent handles Ctrl-C. Its SIGTERM unwinds a job, so that no draft of a file is left.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        for end in parents_ends:
            end.close()
        os.environ[CORES] = "1"
        reuse_freed_memory()
        relay.set(pipe.send)
        while True:
            job = jobs[pipe.recv()]
            try:
                job()
                print(end="", flush=True)  # What a plugin has printed would be lost at the exit.
            except Exception:
                pipe.send(False)
            else:
                pipe.send(True)
    finally:
        os._exit(0)  # The parent's open files and exit handlers are not this process's to finish.
