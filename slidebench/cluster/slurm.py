"""Workers as Slurm jobs."""

import math
import operator
import re
import shlex
import signal
import subprocess
import uuid
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from slidebench.cluster.pool import WORKER_MODULE, WORKER_PYTHON, log_file
from slidebench.errors import UserError
from slidebench.parallel import child_environment
from slidebench.specs.base import Spec
from slidebench.specs.yaml_file import read_yaml
from slidebench.terminal import log

# @@ What slurm.yaml may say.


_EXAMPLE = "\n  jobs: 8\n  partition: gpu\n  time: 04:00:00"
_WORD = r"[\w.,:+=@/&|*\[\]-]+"
_OURS = "array|wrap|wait|output|error|job-name|export|requeue|test-only"


def _written_as(pattern: str, example: str) -> AfterValidator:
    """Values go into the job script, so none may hold a space, a quote or a line break."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"expected something like {example}")
        return text

    return AfterValidator(check)


Word = Annotated[str, _written_as(_WORD, "one word, without spaces or quotes")]
Option = Annotated[
    str,
    _written_as(
        rf"--(?!({_OURS})(=|$))[a-z][a-z-]+(={_WORD})?",
        f"--exclude=node7 (but none of {_OURS.replace('|', ', ')})",
    ),
]


class SlurmSettings(Spec):
    jobs: int = Field(ge=1, le=1000)
    partition: Word | None = None
    account: Word | None = None
    gres: Word | None = None
    """By default one GPU, or none with --device cpu."""
    cores: int = Field(8, ge=1)
    memory: Annotated[str, _written_as(r"[1-9]\d*[MGT]B?", "32G")] = "32G"
    time: Annotated[str, _written_as(r"(\d+-)?\d+(:\d\d){0,2}", "04:00:00")] = "04:00:00"
    interface: Annotated[str, _written_as(r"\w[\w.-]*", "ib0")] | None = None
    options: tuple[Option, ...] = ()

    @property
    def time_s(self) -> float:
        """Slurm reads M, M:S and H:M:S, or hours first after days. 0 is no limit."""
        days, _, clock = self.time.rpartition("-")
        parts = [*map(int, clock.split(":"))]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        return 86_400 * int(days or 0) + sum(map(operator.mul, parts, units)) or math.inf


def read_settings(file: Path) -> SlurmSettings:
    if not file.is_file():
        raise UserError(f"--cluster slurm reads {file}, which does not exist. Such as:{_EXAMPLE}")
    return read_yaml(file).parse(SlurmSettings)


_NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|.*Per(Job|Node)(Limit)?|QOSMin.*"
)


class SlurmLauncher:
    def __init__(self, settings: SlurmSettings, device: str) -> None:
        self.settings, self.size = settings, settings.jobs
        self.time_limit_s = settings.time_s
        self._gres = settings.gres or ("none" if device == "cpu" else "gpu:1")
        # All jobs share a name, so even one whose number we never heard is cancelled.
        self._job_name = f"slidebench-{uuid.uuid4().hex[:12]}"
        self._names: dict[str, str] = {}
        self._alive: dict[str, str | None] = {}

    @property
    def network(self) -> dict[str, str | None]:
        return {"interface": self.settings.interface}

    @property
    def _asked(self) -> str:
        given = self.settings.model_dump(exclude={"jobs", "interface"}) | {"gres": self._gres}
        listed = ", ".join(f"{key}: {value}" for key, value in given.items() if value)
        return f"The settings for each job are {listed}."

    def script(self, name: str, address: str, folder: Path) -> str:
        handler = signal.getsignal(signal.SIGINT)
        from dask_jobqueue.slurm import SLURMJob

        signal.signal(signal.SIGINT, handler)  # That import makes Ctrl-C exit as a success.
        settings = self.settings
        gres = [] if self._gres == "none" else [f"--gres={self._gres}"]
        job = SLURMJob(
            address,
            name,
            job_name=self._job_name,
            queue=settings.partition,
            account=settings.account,
            walltime=settings.time,
            cores=settings.cores,
            processes=1,
            memory=settings.memory,
            job_mem=settings.memory.removesuffix("B"),
            interface=settings.interface,
            job_extra_directives=[*gres, *settings.options],
            python=f"exec {shlex.join(WORKER_PYTHON)}",
            worker_command=WORKER_MODULE,
            worker_extra_args=["--folder", shlex.quote(str(folder))],
        )
        return str(job.job_script())

    def start(self, name: str, address: str, folder: Path) -> None:
        output = str(log_file(folder, name)).replace("%", "%%")
        try:
            answer = _call(
                *("sbatch", "--parsable", "--no-requeue", "--export=ALL"),
                *(f"--job-name={self._job_name}", f"--output={output}", f"--error={output}"),
                input=self.script(name, address, folder),
                env=child_environment(self.settings.cores),
            )
        except UserError as error:
            raise UserError(f"{error} {self._asked}") from error
        self._names[answer.splitlines()[-1].partition(";")[0]] = name
        self._alive[name] = None

    def alive(self, has_run: bool) -> dict[str, str | None]:
        try:
            listed = _call("squeue", "--noheader", f"--name={self._job_name}", "--format=%i %T %r")
        except UserError:
            return self._alive  # A busy controller says nothing about the jobs.
        self._alive = {}
        for job, state, reason in (line.split(" ", 2) for line in listed.splitlines()):
            # Once a job like it has run, such a reason means drained nodes, which come back.
            if state == "PENDING" and _NEVER_STARTS.fullmatch(reason) and not has_run:
                raise UserError(f"Slurm will never start these jobs ({reason}). {self._asked}")
            if job in self._names and state != "COMPLETING":
                is_queued = state == "PENDING" and reason != "None"
                self._alive[self._names[job]] = reason if is_queued else None
        return self._alive

    def stop(self) -> None:
        try:
            _call("scancel", f"--name={self._job_name}")
        except UserError as error:
            log.warning("%s Cancel the jobs with: scancel --name=%s", error, self._job_name)


def _call(*command: str, **more: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, **more)
    if done.returncode:
        raise UserError(f"Slurm refused: {done.stderr.strip().rstrip('.')}.")
    return str(done.stdout)
