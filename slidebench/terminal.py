"""This module holds what the terminal shows: the log, progress bars and tables."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("slidebench")

_LOG_EVERY_S = 30

listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)
"""Where it is set, it hears of all progress and nothing is shown."""
relay: ContextVar[Callable[[str], None] | None] = ContextVar("relay", default=None)
"""Where it is set, it gets the status at each advance, for another process to show."""
SIMULATED = "SIMULATED DATA: these scores say nothing about real slides."


@contextmanager
def progress(
    label: str, total: int, status: Callable[[], str] = str
) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`. A terminal gets a bar, and a log file a line now and then. Both
    end with what `status()` said at the last advance."""
    if send := relay.get():
        yield lambda _: send(status())
        return
    if listening := listener.get():
        yield listening
        return
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _logging_counter(label, total, status)
        return
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(label, total=total, status="")
        yield lambda amount: bar.update(task, advance=amount, status=status())


def printable(text: str) -> str:
    """A user's text must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    return text if text.isprintable() else printable(" ".join(text.split()))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from tabulate import tabulate

    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    return tabulate(cells, header, disable_numparse=True)


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def duration_text(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _logging_counter(label: str, total: int, status: Callable[[], str]) -> Callable[[float], None]:
    done, last = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, last
        done += amount
        if time.monotonic() - last > _LOG_EVERY_S:
            last = time.monotonic()
            log.info("%s", f"{label}: {int(done)} of {total} {status()}".rstrip())

    return advance
