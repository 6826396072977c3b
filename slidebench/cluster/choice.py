"""What --cluster means. Nothing here imports dask, and nothing starts before there is a job."""

import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from slidebench.cache.store import Cache
from slidebench.cluster.dispatch import Cluster, Session
from slidebench.cluster.pool import Launcher, LocalLauncher, has_several_gpus
from slidebench.cluster.slurm import SlurmLauncher, read_settings
from slidebench.errors import UserError
from slidebench.evaluation.readiness import check_device
from slidebench.terminal import log

_INSTALL = "run `pip install '.[cluster]'` in the project's folder."
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}")
_DEVICE = re.compile(r"auto|cpu|mps|cuda(:\d+)?")


@contextmanager
def open_cluster(text: str | None, device: str, cache: Cache) -> Iterator[Cluster | None]:
    """None where this process does the work itself."""
    if text is None and device == "auto" and has_several_gpus():
        if _is_installed():
            text = "local"
        else:
            log.warning("Only one GPU will be used. For all of them: %s", _INSTALL)
    if text is None:
        check_device(device)
        yield None
        return
    workers = _workers(text, device)
    if not _is_installed():
        raise UserError(f"--cluster needs dask: {_INSTALL}")
    with closing(Session(workers, cache.runs)) as session:
        yield Cluster(session, device, cache)


def _is_installed() -> bool:
    return all(map(find_spec, ("distributed", "dask_jobqueue", "cryptography")))


def _workers(text: str, device: str) -> Launcher | str:
    kind, colon, rest = text.partition(":")
    if not _DEVICE.fullmatch(device):
        raise UserError(f"--device {device} is not a device. Use auto, cpu, mps, cuda or cuda:N.")
    if kind == "local":
        if colon and not (rest.isdecimal() and int(rest)):
            raise UserError(f"--cluster {text}: give a number of workers, as in local:2.")
        check_device(device)
        return LocalLauncher(int(rest) if rest else None, device)
    if kind == "slurm":
        settings = read_settings(Path(rest or "slurm.yaml").expanduser())
        if not shutil.which("sbatch"):
            raise UserError("--cluster slurm: there is no `sbatch` here. Run on a login node.")
        return SlurmLauncher(settings, device)
    if not _ADDRESS.fullmatch(text):
        raise UserError(
            "Write --cluster as local, local:N, slurm, slurm:FILE or a scheduler's address, "
            f"such as tls://host:8786, not '{text}'."
        )
    return text
