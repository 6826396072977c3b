"""Reads that may never return, as on a dead mount. No thread can be interrupted in one, so each is
made in a thread of its own, which the run can leave behind."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from threading import Event, Thread
from typing import Any, TypeVar

from slidebench.errors import SlideError, UserError, some
from slidebench.parallel import count_in, on_stop_checks, stop_if_unwanted
from slidebench.progress import log

Found = TypeVar("Found")

READ_LIMIT = "SLIDEBENCH_READ_LIMIT"
_LIMIT_S = 600
_WARN_AT_SHARE = 0.1
_MAX_HUNG_SLIDES = 10
_TICK_S = 0.25
_STOP_WITHIN_S = 3

_hung: dict[str, Event] = {}
"""The slides that were given up, each with the event of its read's return."""


class Watch:
    """Over one slide's reads, from any threads."""

    def __init__(self, slide: str) -> None:
        self.slide, self.is_given_up = slide, False
        self._limit_s = count_in(READ_LIMIT) or _LIMIT_S
        self._steps = 0
        self._said: set[str] = set()

    def read(self, work: Callable[[], Found]) -> Found:
        """Long work shows that it is getting on by calling `stop_if_unwanted`."""
        returned, unwanted = Event(), Event()
        outcome: list[Any] = []

        def attempt() -> None:
            on_stop_checks(partial(self._step, unwanted))
            try:
                outcome.append(work())
            except BaseException as error:
                outcome.append(error)
            returned.set()

        try:
            Thread(target=attempt, daemon=True).start()
            self._wait(returned)
        except (CancelledError, KeyboardInterrupt):
            unwanted.set()
            # A thread that is still in torch when Python ends would abort the process.
            if not returned.wait(_STOP_WITHIN_S):
                self._warn("Stopping without it.")
            raise
        if isinstance(outcome[0], BaseException):
            raise outcome.pop()  # Left in the list, it would keep its own traceback's pixels.
        found: Found = outcome[0]
        return found

    def _step(self, unwanted: Event) -> None:
        self._steps += 1
        if unwanted.is_set() or self.is_given_up:
            raise CancelledError

    def _wait(self, returned: Event) -> None:
        # Ticks are counted, because the clock also runs while a scheduler suspends the job.
        steps, silent_s = self._steps, 0.0
        while not returned.wait(_TICK_S) and not self.is_given_up:
            stop_if_unwanted()
            steps, silent_s = self._steps, silent_s + _TICK_S if steps == self._steps else 0
            if silent_s >= self._limit_s:
                self.is_given_up, _hung[self.slide] = True, returned
            elif silent_s >= _WARN_AT_SHARE * self._limit_s:
                self._warn(f"After {self._limit_s} s the slide will be left out.")
        if self.is_given_up:
            _refuse_dead_storage()
            raise SlideError(
                "unreadable file",
                f"a read did not return in {self._limit_s} s. For slow storage, raise {READ_LIMIT}",
            )

    def _warn(self, consequence: str) -> None:
        if consequence not in self._said:
            self._said.add(consequence)
            log.warning("A read of '%s' has not returned. %s", self.slide, consequence)


def _refuse_dead_storage() -> None:
    """Waiting out each slide of a cohort would take weeks."""
    still = [slide for slide, returned in _hung.copy().items() if not returned.is_set()]
    if len(still) >= _MAX_HUNG_SLIDES:
        raise UserError(
            f"Reads of {some(still)} have never returned, so their storage seems to be down. "
            "Run again when it is back; finished work is kept."
        )
