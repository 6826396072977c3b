"""The work of one stage, and how a worker does a job of it. The work goes to the workers as a file
in the shared cache, since what dask scatters is lost with the workers that hold it."""

import gc
import hashlib
import logging
import pickle
import socket
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from logging.handlers import BufferingHandler
from pathlib import Path
from threading import Lock
from time import monotonic
from typing import Any, Self, cast

from slidebench.cache.keys import spec_key
from slidebench.errors import UserError, problems_of
from slidebench.files import write_bytes
from slidebench.models.model import Model
from slidebench.plugin.code import source_of
from slidebench.plugin.in_python import is_live
from slidebench.plugin.registry import Registry
from slidebench.plugin.specs import CodeSpec
from slidebench.terminal import listener, log
from slidebench.version import VERSION

# A job uses all of its worker's cores and device, even where dask gives that several threads.
_ONE_AT_A_TIME = Lock()
_CHECK_EVERY_S = 1


@dataclass(frozen=True)
class Requirements:
    """The files, models with their weights, and code that a worker must see as the driver does."""

    files: Sequence[Path] = ()
    models: Sequence[Model[Any]] = ()
    code: Sequence[CodeSpec] = ()

    @property
    def specs(self) -> list[CodeSpec]:
        specs = [*(model.spec for model in self.models), *self.code]
        pretraining = filter(None, (getattr(spec, "pretrain", None) for spec in specs))
        return [*specs, *pretraining]


@dataclass(frozen=True)
class Payload:
    file: Path
    sha256: str
    """The digest travels over the connection, so that write access to the cache runs no code."""
    working_folder: Path
    version: str = VERSION

    @classmethod
    def pack(cls, work: Callable[[Any], Any], needs: Requirements, folder: Path) -> Self:
        import cloudpickle

        sources = {}
        for spec in needs.specs:
            if is_live(spec.build):
                raise UserError(
                    f"{spec.name} has no file for a cluster's workers to load. Put its code and "
                    "its spec in a .py file, and name that in `plugins`."
                )
            with suppress(UserError):
                sources[spec.build] = source_of(spec.build)
        keys = [spec_key(spec) for spec in needs.specs]
        content = pickle.dumps([sources, cloudpickle.dumps([work, needs, keys])])
        file = folder / f"{uuid.uuid4().hex}.payload"
        write_bytes(file, content)
        return cls(file, hashlib.sha256(content).hexdigest(), Path.cwd())

    def check(self) -> None:
        if self.version != VERSION:
            raise _mismatch(f"has slidebench {VERSION}. Install {self.version} there, as here.")
        if not self.file.exists():
            raise _mismatch(
                f"does not see the cache, {self.file.parents[3]}. "
                "Set SLIDEBENCH_CACHE to a folder that all machines share."
            )
        _require(self.working_folder)

    def unpack(self) -> Callable[[Any], Any]:
        content = self.file.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise _mismatch(f"finds {self.file} changed since it was written. Run again.")
        sources, inner = pickle.loads(content)
        for reference, file in sources.items():
            _find_code(reference, file)
        work, needs, keys = pickle.loads(inner)
        for spec, key in zip(needs.specs, keys, strict=True):
            if spec_key(spec) != key:
                raise _mismatch(f"has other code for {spec.name}. Install the same there as here.")
        for file in needs.files:
            _require(file)
        for model in needs.models:
            if model.checkpoint and not model.checkpoint.local():
                raise _mismatch(
                    f"does not see the weights of {model.spec.name}. Keep them, or HF_HOME, in "
                    "a folder that all machines share."
                )
        return cast(Callable[[Any], Any], work)


def _find_code(reference: str, file: Path) -> None:
    """Code that is not installed comes from a local plugin, whose name stands for its content."""
    with suppress(UserError):
        source_of(reference)
        return
    _require(file)
    try:
        Registry().add_file(file)
        source_of(reference)
    except UserError as error:
        raise _mismatch(f"cannot load {file} as it was when the run began: {error}") from error


def _require(path: Path) -> None:
    if not path.exists():
        raise _mismatch(f"does not see {path.absolute()}. All machines need it at that path.")


def _mismatch(how: str) -> UserError:
    return UserError(f"The worker on {socket.gethostname()} {how}")


@dataclass
class Reply:
    outcome: Any = None
    seconds: float = 0
    problems: list[str] = field(default_factory=list)
    messages: list[tuple[int, str]] = field(default_factory=list)
    """dask's `forward_logging` would also send the messages of a scheduler's other users."""


def do_job(payload: Payload, batch: list[Any]) -> Reply:
    reply = Reply()
    with _ONE_AT_A_TIME, _watching(payload, reply):
        try:
            payload.check()
            with chdir(payload.working_folder):
                work, started = _unpacked(payload), monotonic()
                reply.outcome = work(batch)
                reply.seconds = monotonic() - started
        except UserError as error:
            reply.problems = problems_of(error)
    return reply


def release_models() -> None:
    _unpacked.cache_clear()
    gc.collect()


@lru_cache(maxsize=1)
def _unpacked(payload: Payload) -> Callable[[Any], Any]:
    """The work is kept from job to job, along with the models that it has loaded."""
    release_models()
    return payload.unpack()


@contextmanager
def _watching(payload: Payload, reply: Reply) -> Iterator[None]:
    """Collects a job's messages, and stops it when its run has ended, which dask cannot do."""
    checked_at = monotonic()

    def stop_if_ended(_: float) -> None:
        nonlocal checked_at
        if monotonic() - checked_at > _CHECK_EVERY_S:
            checked_at = monotonic()
            if not payload.file.exists():
                raise UserError(f"The run has ended, or {payload.file} was removed.")

    handler, level = BufferingHandler(capacity=100_000), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    token = listener.set(stop_if_ended)
    try:
        yield
    finally:
        listener.reset(token)
        log.setLevel(level)
        log.removeHandler(handler)
        reply.messages = [(record.levelno, record.getMessage()) for record in handler.buffer]
