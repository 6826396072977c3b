import os
import signal
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import psutil
import pytest

from slidebench import forking
from slidebench.terminal import progress

pytestmark = pytest.mark.skipif(not forking.can_fork(), reason="needs fork")


def note(name):
    Path(f"{name}.done").write_text(str(os.getpid()))


def notes():
    return {path.stem: int(path.read_text()) for path in Path().glob("*.done")}


def test_all_jobs_are_done_by_other_processes_which_then_end():
    assert forking.run_forked("test", [partial(note, name) for name in "abcde"], 2)
    processes = set(notes().values())
    assert sorted(notes()) == list("abcde") and len(processes) == 2
    assert not any(map(psutil.pid_exists, processes))


def test_no_job_begins_after_one_has_raised():
    jobs = [partial(note, "a"), lambda: 1 / 0, partial(note, "c")]
    assert not forking.run_forked("test", jobs, 1)
    assert list(notes()) == ["a"]


def test_the_others_go_on_when_a_process_is_killed():
    jobs = [lambda: os.kill(os.getpid(), signal.SIGKILL), partial(note, "b"), partial(note, "c")]
    assert not forking.run_forked("test", jobs, 2)
    assert sorted(notes()) == ["b", "c"]


def test_an_interruption_unwinds_the_jobs_and_ends_their_processes(monkeypatch):
    def long_job():
        try:
            with progress("job", 1, lambda: "loss 0.5") as advance:
                advance(1)
                time.sleep(60)
        finally:
            note("unwound")

    def interrupted(label, total, status):
        def advance(_):
            raise KeyboardInterrupt(status())

        return nullcontext(advance)

    monkeypatch.setattr(forking, "progress", interrupted)
    with pytest.raises(KeyboardInterrupt, match=r"loss 0\.5"):
        forking.run_forked("test", [long_job], 1)
    assert not psutil.pid_exists(notes()["unwound"])
