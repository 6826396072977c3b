"""Slides are read in other processes, which do not share the interpreter lock and can be killed.

A reader is a new interpreter that imports none of the caller's code. So it needs no main guard, is
safe to start after CUDA, and may be the child of a daemonic process such as a dask worker.
"""

import mmap
import os
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from math import ceil
from multiprocessing import Pipe
from threading import Lock
from time import monotonic
from typing import Any, cast

from slidebench.errors import Outcome, SlideError, UserError, abbreviate
from slidebench.parallel import CORES, child_environment, count_in, stop_if_unwanted
from slidebench.terminal import log

BUFFER_BYTES = 128 * 512 * 512 * 3
"""A reader's shared memory holds a GPU's batch of tiles as a 40x scan stores them. That is also
room for one tile of the largest size that a tiling may have."""
MAX_READERS = 32
READ_LIMIT = "SLIDEBENCH_READ_LIMIT"
_PROGRAM = "from slidebench.extraction.reader_process import serve; serve()"
_LIMIT_S = 600
_WARN_AT_SHARE = 0.1
_MAX_HUNG_SLIDES = 10
_TICK_S = 0.25
_EXIT_WITHIN_S = 1


class Reader:
    """A reader is a process with shared memory. It starts on first use, and after it has died."""

    def __init__(self, hung_slides: set[str]) -> None:
        self.busy_s = self.cpu_s = 0.0
        """The time spent in calls, and the part of it that was not spent waiting for storage."""
        self._hung_slides = hung_slides
        self._limit_s = count_in(READ_LIMIT) or _LIMIT_S
        self._process: subprocess.Popen[bytes] | None = None
        with _starting():
            self._memory = _anonymous_file()
            os.ftruncate(self._memory, BUFFER_BYTES)
            self.buffer = mmap.mmap(self._memory, BUFFER_BYTES)

    def call(self, slide: str, function: Callable[..., Outcome], *arguments: Any) -> Outcome:
        """Runs a module's function in the process. Any failure is a `SlideError`."""
        try:
            if self._process is None:
                self._start(slide)
            started = monotonic()
            try:
                self._connection.send((function, arguments))
                outcome = self._receive(slide)
            finally:
                self.busy_s += monotonic() - started
        except (EOFError, ConnectionError):
            raise SlideError(
                "unreadable file", f"its reader crashed, with exit code {self.kill()}"
            ) from None
        except BaseException:
            self.kill()  # Its late reply must not be taken for that of the next call.
            raise
        if isinstance(outcome, SlideError):
            raise outcome
        return cast(Outcome, outcome)

    def kill(self) -> int | None:
        """Kills the process and returns its exit code, which on a dead mount may not have come."""
        if (process := self._process) is None:
            return None
        self._process = None
        process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_WITHIN_S)
        assert process.stdin is not None
        process.stdin.close()
        self._connection.close()
        return process.returncode

    def clear_if_dead(self) -> None:
        """A process that died while it was idle must not cost the next slide."""
        if self._process and self._process.poll() is not None:
            self.kill()

    def close(self) -> None:
        self.kill()
        os.close(self._memory)

    def _start(self, slide: str) -> None:
        with _starting():
            self._connection, theirs = Pipe()
        self._replies = select.poll()  # The connection's own `poll` builds a selector each time.
        self._replies.register(self._connection, select.POLLIN)
        with _starting(), theirs:
            files = theirs.fileno(), self._memory
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, files)],
                env=child_environment(cores=1),
                pass_fds=files,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for this process, which then kills its readers.
            )
        try:
            self._receive(slide)
        except EOFError:
            raise UserError(
                f"A process for reading slides could not start: {sys.executable} ended with exit "
                f"code {self.kill()}. Its own message, if any, is above."
            ) from None

    def _receive(self, slide: str) -> Any:
        # Ticks are counted, because the clock also runs while a scheduler suspends the job.
        silent_ticks, limit = 0, round(self._limit_s / _TICK_S)
        while silent_ticks < limit:
            stop_if_unwanted()
            if self._replies.poll(1000 * _TICK_S):
                if message := self._connection.recv():
                    outcome, cpu_seconds = message
                    self.cpu_s += cpu_seconds
                    return outcome
                silent_ticks = 0  # An empty message says that long work is getting on.
            elif (silent_ticks := silent_ticks + 1) == ceil(_WARN_AT_SHARE * limit):
                log.warning(
                    "A read of '%s' has not returned. After %d s the slide will be left out.",
                    slide,
                    self._limit_s,
                )
        self._hung_slides.add(slide)
        if len(self._hung_slides) >= _MAX_HUNG_SLIDES:
            # Waiting out each slide of a cohort would take weeks.
            raise UserError(
                f"Reads of {abbreviate(sorted(self._hung_slides))} have never returned, so their "
                "storage seems to be down. Run again when it is back; finished work is kept."
            )
        raise SlideError(
            "unreadable file",
            f"a read did not return in {self._limit_s} s. For slow storage, raise {READ_LIMIT}",
        )


class ReaderPool:
    """A pool has as many readers as threads have asked for at once."""

    def __init__(self) -> None:
        self._idle: list[Reader] = []
        self._hung_slides: set[str] = set()
        self._lock = Lock()

    @contextmanager
    def borrow(self) -> Iterator[Reader]:
        with self._lock:
            reader = self._idle.pop() if self._idle else Reader(self._hung_slides)
        try:
            reader.clear_if_dead()
            yield reader
        finally:
            with self._lock:
                self._idle.append(reader)

    def call(self, slide: str, function: Callable[..., Outcome], *arguments: Any) -> Outcome:
        with self.borrow() as reader:
            return reader.call(slide, function, *arguments)

    def stop(self) -> None:
        """Ends the idle readers. The pool starts others if it is used again."""
        with self._lock:
            while self._idle:
                self._idle.pop().close()


_current: ContextVar[ReaderPool | None] = ContextVar("reader_pool", default=None)


@contextmanager
def reader_pool() -> Iterator[ReaderPool]:
    """Nested uses share the outermost pool, so that a command's steps start their readers once."""
    if pool := _current.get():
        yield pool
        return
    token = _current.set(pool := ReaderPool())
    try:
        yield pool
    finally:
        _current.reset(token)
        pool.stop()


@contextmanager
def _starting() -> Iterator[None]:
    """A limit of the system must stop the run, and not pass for a slide that cannot be read."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"A process for reading slides could not start: {error}. Raise that limit (see "
            f"`ulimit -a`), or set {CORES} to fewer cores."
        ) from error


def _anonymous_file() -> int:
    """Opens a file that goes with its last user, even after a kill, and is not in /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("slidebench-tiles")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
