"""This module runs threads for work that releases the interpreter lock: reading, decoding,
torch."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, local

from slidebench.errors import Item, Outcome, UserError

CORES = "SLIDEBENCH_CORES"
SHARERS = "SLIDEBENCH_SHARERS"

_THREAD_LIMITS = (CORES, "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_WAKE_EVERY_S = 0.25
_this_thread = local()


def core_count() -> int:
    """Returns the cores that this process may use, which under a scheduler are not all."""
    if given := count_in(CORES):
        return given
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def sharers() -> int:
    """Returns how many of a run's workers share this machine's memory."""
    return count_in(SHARERS) or 1


def count_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if text and not (text.isdecimal() and int(text)):
        raise UserError(f"{variable} must be a positive whole number, not '{text}'.")
    return int(text) if text else None


def child_environment(cores: int) -> dict[str, str]:
    """A child imports what this process does, and its thread pools keep to its share of cores."""
    paths = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return {**os.environ, "PYTHONPATH": paths, **dict.fromkeys(_THREAD_LIMITS, str(cores))}


@contextmanager
def thread_pool(workers: int) -> Iterator[Executor]:
    closing = Event()

    def check() -> None:
        if closing.is_set():
            raise CancelledError

    pool = ThreadPoolExecutor(workers, initializer=on_stop_checks, initargs=(check,))
    try:
        yield pool
    finally:
        closing.set()
        pool.shutdown(cancel_futures=True)


def stop_if_unwanted() -> None:
    """Raises if the thread's pool is closing. Long loops call it, so that Ctrl-C need not wait."""
    if check := getattr(_this_thread, "check", None):
        check()


def on_stop_checks(check: Callable[[], None]) -> None:
    """Sets what `stop_if_unwanted` does in this thread."""
    _this_thread.check = check


def map_ahead(
    pool: Executor, work: Callable[[Item], Outcome], items: Iterable[Item], ahead: int
) -> Iterator[Outcome]:
    """Works like `pool.map` with at most `ahead` items under way, so that memory stays flat."""
    pending: deque[Future[Outcome]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) >= ahead:
            yield result_of(pending.popleft())
    while pending:
        yield result_of(pending.popleft())


def result_of(future: Future[Outcome]) -> Outcome:
    """Ctrl-C may reach another thread, and is then handled only when this one wakes."""
    while not future.done():
        with suppress(TimeoutError):
            future.exception(_WAKE_EVERY_S)
    return future.result()
