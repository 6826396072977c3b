"""Workers as Slurm jobs. dask-jobqueue writes their scripts, but it never looks at the queue, and
cannot cancel a job whose submission was interrupted."""

import math
import operator
import re
import shlex
import signal
import subprocess
import uuid
from pathlib import Path
from time import monotonic
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from slidebench.cluster.pool import WORKER_MODULE, WORKER_PYTHON, WorkerPool
from slidebench.errors import UserError, abbreviate
from slidebench.parallel import child_environment
from slidebench.specs.base import Spec
from slidebench.specs.yaml_file import read_yaml
from slidebench.terminal import log

_EXAMPLE = "\n  jobs: 8\n  partition: gpu\n  time: 04:00:00"
_WORD = r"[\w.,:+=@/&|*\[\]-]+"
_RESERVED = "array|wrap|wait|output|error|job-name|export|requeue|test-only"
_NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|.*Per(Job|Node)(Limit)?|QOSMin.*"
)
_REPORT_EVERY_S = 600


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
        rf"--(?!({_RESERVED})(=|$))[a-z][a-z-]+(={_WORD})?",
        f"--exclude=node7 (but none of {_RESERVED.replace('|', ', ')})",
    ),
]


class SlurmSettings(Spec):
    jobs: int = Field(ge=1, le=1000)
    partition: Word | None = None
    account: Word | None = None
    gres: Word | None = None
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


class SlurmPool(WorkerPool):
    def __init__(self, settings: SlurmSettings, device: str) -> None:
        super().__init__(interface=settings.interface)
        gres = settings.gres or ("none" if device == "cpu" else "gpu:1")
        self.settings = settings.model_copy(update={"gres": gres})
        self.size, self.time_limit_s = settings.jobs, settings.time_s
        # All jobs share a name, so even one whose number never came back is cancelled.
        self._job_name = f"slidebench-{uuid.uuid4().hex[:12]}"
        self._workers: dict[str, str] = {}
        """The workers' names, by job number."""
        self._next_report = monotonic()

    def script(self, name: str) -> str:
        handler = signal.getsignal(signal.SIGINT)
        from dask_jobqueue.slurm import SLURMJob

        signal.signal(signal.SIGINT, handler)  # That import makes Ctrl-C exit as a success.
        settings = self.settings
        gres = [] if settings.gres == "none" else [f"--gres={settings.gres}"]
        job = SLURMJob(
            self.address,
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
            worker_extra_args=["--folder", shlex.quote(str(self.folder))],
        )
        return str(job.job_script())

    def start(self, name: str) -> None:
        output = str(self.log_file(name)).replace("%", "%%")
        command = ["sbatch", "--parsable", "--no-requeue", "--export=ALL"]
        command += [f"--job-name={self._job_name}", f"--output={output}", f"--error={output}"]
        environment = child_environment(self.settings.cores)
        try:
            printed = _call(*command, input=self.script(name), env=environment)
        except UserError as error:
            raise self._with_settings(str(error)) from error
        self._workers[printed.splitlines()[-1].partition(";")[0]] = name

    def alive(self) -> set[str]:
        try:
            listed = _call("squeue", "--noheader", f"--name={self._job_name}", "--format=%i %T %r")
        except UserError:
            return set(self._launched)  # A busy controller says nothing about the jobs.
        alive, reasons = set(), []
        for line in listed.splitlines():
            job, state, reason = line.split(" ", 2)
            if job in self._workers and state != "COMPLETING":
                alive.add(self._workers[job])
            if state == "PENDING" and reason != "None":
                # Once a job like it has run, such a reason means drained nodes, which come back.
                if _NEVER_STARTS.fullmatch(reason) and not self.joined:
                    raise self._with_settings(f"Slurm will never start these jobs ({reason}).")
                reasons.append(reason)
        if reasons and monotonic() >= self._next_report:
            self._next_report = monotonic() + _REPORT_EVERY_S
            why, running = abbreviate(sorted(set(reasons))), len(alive & self.joined)
            log.info("%d job(s) wait in the queue (%s); %d at work.", len(reasons), why, running)
        return alive

    def stop(self) -> None:
        try:
            _call("scancel", f"--name={self._job_name}")
        except UserError as error:
            log.warning("%s Cancel the jobs with: scancel --name=%s", error, self._job_name)

    def _with_settings(self, problem: str) -> UserError:
        given = self.settings.model_dump(exclude={"jobs", "interface"})
        listed = ", ".join(f"{key}: {value}" for key, value in given.items() if value)
        return UserError(f"{problem} The settings for each job are {listed}.")


def _call(*command: str, **more: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, **more)
    if done.returncode:
        raise UserError(f"Slurm refused: {done.stderr.strip().rstrip('.')}.")
    return str(done.stdout)
