"""Keeping the readers busy, and their tiles flowing to the device.

Each reader has a thread here, which sleeps while the reader works. A reader takes a whole slide, so
that it decodes no block twice. When no slide is left, it takes over half of another's tiles.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from threading import Condition, RLock

import torch
from torch import Tensor

from slidebench.errors import SlideError
from slidebench.extraction.headers import fingerprint
from slidebench.extraction.reader_process import BufferRead, fill_buffer
from slidebench.extraction.readers import Reader, ReaderPool
from slidebench.extraction.runners import DeviceRunner
from slidebench.extraction.slide_job import SlideJob
from slidebench.features.extracted import Extracted
from slidebench.features.mode import Mode
from slidebench.parallel import thread_pool

_MAX_WAITING_CHUNKS = 16
_MAX_PIECE_BYTES = 48 << 20
"""Every reader may have a piece on the GPU that is waiting to be resized."""
_MIN_TILES_TO_SHARE = 32
"""For fewer, a second reader would spend more on opening the slide than it saves."""


@dataclass(frozen=True)
class Chunk:
    """A chunk holds the tiles of one read. After a slide's last comes one without `read`."""

    job: SlideJob
    read: BufferRead | None = None
    pixels: Sequence[Tensor] = ()


@dataclass(eq=False)
class _Share:
    """A share is the part of a slide that one reader has still to read."""

    number: int
    """The slide's place in the run."""
    job: SlideJob
    indices: list[int] = field(default_factory=list)
    is_open: bool = False
    """Whether the slide's tiles are known."""


class TileSupply:
    def __init__(
        self, jobs: Sequence[SlideJob], sources: Sequence[Extracted], runner: DeviceRunner
    ) -> None:
        self.read_s = self.read_cpu_s = 0.0
        """The times are summed over the readers, once they have stopped."""
        self._sources, self._runner = sources, runner
        self._unopened = deque(enumerate(jobs))
        self._shares: list[_Share] = []
        self._chunks: deque[Chunk] = deque()
        self._room = _MAX_WAITING_CHUNKS
        self._blocked: list[int] = []
        """The numbers of the slides whose readers wait for room."""
        self._failure: BaseException | None = None
        self._is_closed = False
        self._precisions: Mapping[Extracted, str] | None = None
        self._lock = RLock()
        self._has_chunks = Condition(self._lock)
        self._has_room = Condition(self._lock)
        self._has_work = Condition(self._lock)

    @contextmanager
    def running(self, pool: ReaderPool, readers: int) -> Iterator[None]:
        with thread_pool(readers) as threads:
            try:
                for _ in range(readers):
                    threads.submit(self._run_reader, pool)
                yield
            finally:
                with self._lock:
                    self._is_closed = True
                    self._has_room.notify_all()
                    self._has_work.notify_all()

    def models_are_loaded(self, precisions: Mapping[Extracted, str]) -> None:
        with self._lock:
            self._precisions = precisions
            self._has_work.notify_all()

    def take(self, timeout_s: float) -> Chunk | None:
        with self._lock:
            self._has_chunks.wait_for(lambda: self._chunks or self._failure, timeout_s)
            if self._failure:
                raise self._failure
            if not self._chunks:
                return None
            if (chunk := self._chunks.popleft()).read:
                self._room += 1
                self._has_room.notify_all()
            return chunk

    def _run_reader(self, pool: ReaderPool) -> None:
        try:
            if share := self._next_share():
                with pool.borrow() as reader:
                    memory = torch.frombuffer(reader.buffer, dtype=torch.uint8)
                    with self._runner.pinned(memory):
                        self._read_shares(share, reader, memory)
        except BaseException as error:
            with self._lock:
                self._failure = self._failure or error
                self._has_chunks.notify()

    def _read_shares(self, share: _Share | None, reader: Reader, memory: Tensor) -> None:
        reader.busy_s = reader.cpu_s = 0
        while share:
            try:
                self._open(share, reader)
                while share.indices and not share.job.error:
                    self._read_chunk(share, reader, memory)
            except SlideError as error:
                share.job.error = error.bare()
            except OSError as error:
                share.job.error = SlideError("unreadable file", str(error))
            self._end(share)
            share = self._next_share()
        with self._lock:
            self.read_s += reader.busy_s
            self.read_cpu_s += reader.cpu_s

    def _next_share(self) -> _Share | None:
        with self._lock:
            while not self._is_closed:
                if self._unopened:
                    self._shares.append(_Share(*self._unopened.popleft()))
                    return self._shares[-1]
                largest = max(self._shares, key=lambda share: len(share.indices), default=None)
                if largest and (half := len(largest.indices) // 2) >= _MIN_TILES_TO_SHARE:
                    taken, largest.indices = largest.indices[-half:], largest.indices[:-half]
                    self._shares.append(_Share(largest.number, largest.job, taken, is_open=True))
                    return self._shares[-1]
                if all(share.is_open for share in self._shares):
                    break
                self._has_work.wait()
        return None

    def _open(self, share: _Share, reader: Reader) -> None:
        job = share.job
        if job.error:
            return
        if share.is_open:
            job.open(reader)
            return
        fingerprint(job.name, job.slide, self._sources[0].cache.metadata, reader)
        job.sources = [source for source in self._sources if source.lacks(job.name)]
        job.to_read = job.open(reader).order.tolist() if job.sources else []
        if job.to_read and any(source.reusable(job.name) for source in job.sources):
            job.find_reusable(self._wait_for_precisions())
        with self._lock:
            share.indices, share.is_open = list(job.to_read), True
            self._has_work.notify_all()

    def _wait_for_precisions(self) -> Mapping[Extracted, str]:
        """Which cached tiles can serve is known only once the models have been loaded."""
        with self._lock:
            self._has_work.wait_for(lambda: self._is_closed or self._precisions is not None)
            if self._precisions is None:
                raise CancelledError
            return self._precisions

    def _read_chunk(self, share: _Share, reader: Reader, memory: Tensor) -> None:
        job, size = share.job, self._runner.chunk_size
        with self._lock:
            asked = share.indices[:size]
            del share.indices[:size]
        read = reader.call(job.name, fill_buffer, asked, job.decoding)
        with self._lock:
            share.indices[:0] = asked[read.tried :]
        self._wait_for_room(share.number)
        pixels, start = [], 0
        for shape in read.shapes:
            tiles = memory[start : start + prod(shape)].view(shape)
            for piece in tiles.split(max(1, _MAX_PIECE_BYTES // prod(shape[1:]))):
                pixels.append(self._runner.receive(piece, job.px, job.mode == Mode.EXACT))
            start += prod(shape)
        self._put(Chunk(job, read, pixels))

    def _wait_for_room(self, number: int) -> None:
        """The earliest slide goes first, so that a run which is killed has few half done."""
        with self._lock:
            self._blocked.append(number)
            self._has_room.wait_for(
                lambda: self._is_closed or (self._room and number == min(self._blocked))
            )
            if self._is_closed:
                raise CancelledError
            self._blocked.remove(number)
            self._room -= 1
            if self._room:
                self._has_room.notify_all()

    def _end(self, share: _Share) -> None:
        with self._lock:
            self._shares.remove(share)
            if all(other.job is not share.job for other in self._shares):
                self._put(Chunk(share.job))
            self._has_work.notify_all()

    def _put(self, chunk: Chunk) -> None:
        with self._lock:
            self._chunks.append(chunk)
            self._has_chunks.notify()
