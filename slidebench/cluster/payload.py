"""The work of one stage, which goes to the workers once, as a file in the shared cache."""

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
from typing import Any, cast

from slidebench.cache.keys import spec_key
from slidebench.errors import UserError, problems_of
from slidebench.files import write_bytes
from slidebench.models.model import Model
from slidebench.plugin.code import source_of
from slidebench.plugin.registry import Registry
from slidebench.plugin.specs import CodeSpec
from slidebench.terminal import listener, log
from slidebench.version import VERSION


@dataclass(frozen=True)
class Requirements:
    """What a worker must see as the driver does."""

    files: Sequence[Path] = ()
    models: Sequence[Model[Any]] = ()
    """With their weights."""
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
    """It travels over the connection, so that write access to the cache runs no code."""
    working_folder: Path
    version: str = VERSION

    @classmethod
    def pack(cls, work: Callable[[Any], Any], needs: Requirements, folder: Path) -> "Payload":
        import cloudpickle

        sources = {}
        for spec in needs.specs:
            with suppress(UserError):
                sources[spec.build] = source_of(spec.build)
        keys = [spec_key(spec) for spec in needs.specs]
        content = pickle.dumps([sources, cloudpickle.dumps([work, needs, keys])])
        file = folder / f"{uuid.uuid4().hex}.parcel"
        write_bytes(file, content)
        return cls(file, hashlib.sha256(content).hexdigest(), Path.cwd())

    def check(self) -> None:
        if self.version != VERSION:
            raise _differs(f"has slidebench {VERSION}. Install {self.version} there, as here.")
        if not self.file.exists():
            raise _differs(
                f"does not see the cache, {self.file.parents[3]}. "
                "Set SLIDEBENCH_CACHE to a folder that all machines share."
            )
        _require(self.working_folder)

    def unpack(self) -> Callable[[Any], Any]:
        content = self.file.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise _differs(f"finds {self.file} changed since it was written. Run again.")
        sources, inner = pickle.loads(content)
        for reference, file in sources.items():
            _find_code(reference, file)
        work, needs, keys = pickle.loads(inner)
        for spec, key in zip(needs.specs, keys, strict=True):
            if spec_key(spec) != key:
                raise _differs(f"has other code for {spec.name}. Install the same there as here.")
        for file in needs.files:
            _require(file)
        for model in needs.models:
            if model.checkpoint and not model.checkpoint.local():
                raise _differs(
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
        raise _differs(f"cannot load {file} as it was when the run began: {error}") from error


def _require(path: Path) -> None:
    if not path.exists():
        raise _differs(f"does not see {path.absolute()}. All machines need it at that path.")


def _differs(how: str) -> UserError:
    return UserError(f"The worker on {socket.gethostname()} {how}")


# @@ A job, as a worker does it.


# A job uses all of its worker's cores and device, even where dask gives that several threads.
_ONE_AT_A_TIME = Lock()
_LOOK_EVERY_S = 1


@dataclass
class Reply:
    outcome: Any = None
    seconds: float = 0
    problems: list[str] = field(default_factory=list)
    messages: list[tuple[int, str]] = field(default_factory=list)


def do_job(payload: Payload, batch: list[Any]) -> Reply:
    reply = Reply()
    with _ONE_AT_A_TIME, _listening(payload, reply):
        try:
            payload.check()
            with chdir(payload.working_folder):
                work, started = _unpacked(payload), monotonic()
                reply.outcome = work(batch)
                reply.seconds = monotonic() - started
        except UserError as error:
            reply.problems = problems_of(error)
    return reply


def forget() -> None:
    """Frees the last stage's models."""
    _unpacked.cache_clear()
    gc.collect()


@lru_cache(maxsize=1)
def _unpacked(payload: Payload) -> Callable[[Any], Any]:
    """Kept from job to job, along with the models that it has loaded."""
    forget()
    return payload.unpack()


@contextmanager
def _listening(payload: Payload, reply: Reply) -> Iterator[None]:
    looked_at = monotonic()

    def stop_if_withdrawn(_: float) -> None:
        nonlocal looked_at
        if monotonic() - looked_at > _LOOK_EVERY_S:  # dask cannot stop a job that has begun.
            looked_at = monotonic()
            if not payload.file.exists():
                raise UserError(f"The run has ended, or {payload.file} was removed.")

    handler, level = BufferingHandler(capacity=100_000), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    token = listener.set(stop_if_withdrawn)
    try:
        yield
    finally:
        listener.reset(token)
        log.setLevel(level)
        log.removeHandler(handler)
        reply.messages = [(record.levelno, record.getMessage()) for record in handler.buffer]
