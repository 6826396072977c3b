"""Our own scheduler, which only holders of this run's key can reach, or the user's."""

import logging
from collections import deque
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Scheduler, SchedulerPlugin, Security, SpecCluster

from slidebench.cluster.pool import Launcher, WorkerPool
from slidebench.errors import UserError
from slidebench.files import write_bytes
from slidebench.version import VERSION

LEAN = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.use-file-locking": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
    "distributed.diagnostics.nvml": False,
}
CUT_SHORT = "cut-short"
_CREDENTIALS = "credentials.pem"
_CONNECT_WITHIN_S = 10


class WithoutHttp:
    """Even with no dashboard, dask would open an HTTP port that asks for no credentials."""

    def start_http_server(self, *_: Any, **__: Any) -> None:
        pass


class _Scheduler(WithoutHttp, Scheduler):
    pass


class _Roll(SchedulerPlugin):
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.cuts: deque[tuple[str, float]] = deque()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == CUT_SHORT:
            self.cuts.extend(msg.items())

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.names.add(str(scheduler.workers[worker].name))


def read_credentials(folder: Path) -> Security:
    file = str(folder / _CREDENTIALS)
    return Security(require_encryption=True, tls_ca_file=file, tls_worker_cert=file)


def start_own(launcher: Launcher, folder: Path, stack: ExitStack) -> tuple[Client, WorkerPool]:
    """`folder` is one that only this user can enter."""
    security, roll = Security.temporary(), _Roll()
    write_bytes(folder / _CREDENTIALS, (security.tls_worker_key + security.tls_ca_file).encode())
    (folder / _CREDENTIALS).chmod(0o600)
    options = {"protocol": "tls", "port": 0, "security": security, "dashboard": False}
    options |= {"allowed_failures": 0, "plugins": [roll], "local_directory": str(folder)}
    stack.enter_context(dask.config.set(LEAN))
    try:
        cluster = SpecCluster(
            scheduler={"cls": _Scheduler, "options": options | launcher.network},
            security=security,
            silence_logs=logging.CRITICAL,
        )
    except RuntimeError as error:
        raise UserError(str(error)) from error
    stack.callback(cluster.close)
    client = Client(cluster.scheduler_address, security=security, set_as_default=False)
    stack.callback(client.close)
    stack.callback(launcher.stop)
    return client, WorkerPool(launcher, cluster.scheduler_address, folder, roll.names, roll.cuts)


def join(address: str, stack: ExitStack) -> Client:
    """Credentials come from dask's own configuration."""
    try:
        client = Client(address, timeout=_CONNECT_WITHIN_S, set_as_default=False)
    except (OSError, RuntimeError, TypeError) as error:
        raise UserError(f"Cannot connect to the scheduler at {address}: {error}") from error
    stack.callback(client.close)
    found = client.run(version, "slidebench", on_error="return")
    try:
        found[address] = client.run_on_scheduler(version, "slidebench")
    except ImportError as error:
        found[address] = error
    for where, theirs in found.items():
        if theirs != VERSION:
            has = f"slidebench {theirs}" if isinstance(theirs, str) else "no slidebench"
            raise UserError(f"{where} has {has}. Install slidebench {VERSION} there, as here.")
    return client
