"""The process of a worker that we start. It never outlives its scheduler, or idles for long."""

import asyncio
import os
import signal
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask
from distributed import Worker
from distributed.metrics import time

from slidebench.allocator import reuse_freed_memory
from slidebench.cluster.connection import CUT_SHORT, LEAN, WithoutHttp, read_credentials

_CONNECT_WITHIN_S = 60
_LEAVE_IF_IDLE_S = 300
_GOODBYE_WITHIN_S = 10


class _Worker(WithoutHttp, Worker):
    async def handle_scheduler(self, comm: Any) -> None:
        try:
            await self.handle_stream(comm)
        finally:
            os._exit(0)  # An orderly close would wait for the job, which may take hours.


async def _serve(given: Namespace) -> None:
    worker = _Worker(
        given.address,
        name=given.name,
        nthreads=1,
        memory_limit=0,
        host=given.host,
        interface=given.interface,
        protocol="tls",
        security=read_credentials(given.folder),
        local_directory=str(given.folder),
        death_timeout=_CONNECT_WITHIN_S,
    )
    await worker
    dismissed = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, dismissed.set)
    done = -1
    while not dismissed.is_set() and (worker.state.tasks or worker.state.executed_count > done):
        done = worker.state.executed_count
        with suppress(TimeoutError):
            await asyncio.wait_for(dismissed.wait(), _LEAVE_IF_IDLE_S)
    # Pre-emption and time limits are not the fault of the job in hand.
    spent = {job.key: time() - job.start_time for job in worker.state.executing if job.start_time}
    with suppress(OSError):
        async with asyncio.timeout(_GOODBYE_WITHIN_S):
            await worker.scheduler.log_event(topic=CUT_SHORT, msg=spent)
            goodbye = {"address": worker.address, "expected": True, "stimulus_id": "dismissed"}
            await worker.scheduler.unregister(**goodbye)
    os._exit(0)


def main() -> None:
    parser = ArgumentParser(allow_abbrev=False)
    parser.add_argument("address")
    parser.add_argument("--folder", type=Path)
    for option in ("--name", "--host", "--interface"):
        parser.add_argument(option)
    reuse_freed_memory()
    dask.config.set(LEAN)
    asyncio.run(_serve(parser.parse_known_args()[0]))  # dask-jobqueue adds options of its own.


if __name__ == "__main__":
    main()
