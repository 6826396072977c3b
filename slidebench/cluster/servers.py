"""The dask scheduler and workers that slidebench starts. Only holders of the run's key can reach
them. Run as a program, this module is a worker."""

import asyncio
import logging
import os
import signal
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Scheduler, SchedulerPlugin, Security, SpecCluster, Worker
from distributed.metrics import time

from slidebench.allocator import reuse_freed_memory
from slidebench.cluster.pool import WorkerPool
from slidebench.errors import UserError
from slidebench.files import write_bytes

_DASK_CONFIG = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.use-file-locking": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
    "distributed.diagnostics.nvml": False,
}
_INTERRUPTED = "interrupted"
_KEY_FILE = "credentials.pem"
_CONNECT_WITHIN_S = 60
_LEAVE_IF_IDLE_S = 300
_UNREGISTER_WITHIN_S = 10


class WithoutHttp:
    """Even with no dashboard, dask would open an HTTP port that asks for no credentials."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        pass


class _Scheduler(WithoutHttp, Scheduler):
    pass


class _PoolEvents(SchedulerPlugin):
    def __init__(self, pool: WorkerPool) -> None:
        self.pool = pool

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.pool.joined.add(str(scheduler.workers[worker].name))

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == _INTERRUPTED:
            self.pool.interruptions.extend(msg.items())


def start_scheduler(pool: WorkerPool, folder: Path, stack: ExitStack) -> Client:
    """Starts a scheduler for `pool` in this process. Closing `stack` stops both."""
    security = Security.temporary()
    write_bytes(folder / _KEY_FILE, (security.tls_worker_key + security.tls_ca_file).encode())
    (folder / _KEY_FILE).chmod(0o600)
    options = {"protocol": "tls", "port": 0, "security": security, "dashboard": False}
    options |= {"allowed_failures": 0, "plugins": [_PoolEvents(pool)]}
    options |= {"local_directory": str(folder), **pool.network}
    stack.enter_context(dask.config.set(_DASK_CONFIG))
    try:
        spec = {"cls": _Scheduler, "options": options}
        cluster = SpecCluster(scheduler=spec, security=security, silence_logs=logging.CRITICAL)
    except RuntimeError as error:
        raise UserError(str(error)) from error
    stack.callback(cluster.close)
    client = Client(cluster.scheduler_address, security=security, set_as_default=False)
    stack.callback(client.close)
    pool.address, pool.folder = cluster.scheduler_address, folder
    stack.callback(pool.stop)
    return client


class _Worker(WithoutHttp, Worker):
    async def handle_scheduler(self, comm: Any) -> None:
        try:
            await self.handle_stream(comm)
        finally:
            os._exit(0)  # dask's own close would wait for the job, which may take hours.


async def _run_worker(arguments: Namespace) -> None:
    key = str(arguments.folder / _KEY_FILE)
    worker = await _Worker(
        arguments.address,
        name=arguments.name,
        nthreads=1,
        memory_limit=0,
        host=arguments.host,
        interface=arguments.interface,
        protocol="tls",
        security=Security(require_encryption=True, tls_ca_file=key, tls_worker_cert=key),
        local_directory=str(arguments.folder),
        death_timeout=_CONNECT_WITHIN_S,
    )
    terminated, state = asyncio.Event(), worker.state
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    executed = -1
    while not terminated.is_set() and (state.tasks or state.executed_count > executed):
        executed = state.executed_count
        with suppress(TimeoutError):
            await asyncio.wait_for(terminated.wait(), _LEAVE_IF_IDLE_S)
    # dask would count pre-emption or a time limit as a crash. Told to expect it, it reruns the job.
    seconds = {job.key: time() - job.start_time for job in state.executing if job.start_time}
    with suppress(OSError):
        async with asyncio.timeout(_UNREGISTER_WITHIN_S):
            await worker.scheduler.log_event(topic=_INTERRUPTED, msg=seconds)
            await worker.scheduler.unregister(
                address=worker.address, expected=True, stimulus_id=_INTERRUPTED
            )
    os._exit(0)


if __name__ == "__main__":
    parser = ArgumentParser(allow_abbrev=False)
    parser.add_argument("address")
    parser.add_argument("--folder", type=Path)
    for option in ("--name", "--host", "--interface"):
        parser.add_argument(option)
    reuse_freed_memory()
    dask.config.set(_DASK_CONFIG)
    asyncio.run(_run_worker(parser.parse_known_args()[0]))  # dask-jobqueue adds its own options.
