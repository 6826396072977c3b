"""How tiles reach a device and are resized there, and how batches share it. Tiles are uint8 tensors
of [tiles, height, width, 3]."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import groupby
from time import perf_counter, sleep
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from slidebench.parallel import core_count, stop_if_unwanted
from slidebench.plugin.specs import TileEncoderSpec
from slidebench.slides.tiles import resize_with_pillow

Features = NDArray[np.float32]
Timed = tuple[Features, float]
"""Features come with the seconds that the device spent on them, without waiting for a turn."""
_WAITS_FOR_MEMORY = 1200
_LIGHT_PARAMETERS = 30_000_000
_LIGHT_BATCH_SIZE = 16


class DeviceRunner:
    """On a CPU each core runs its own call, on a batch small enough to be done in seconds."""

    batch_size = 4
    chunk_size = 16
    """The most tiles that a reader hands over at once."""
    compiles = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.calls_at_once = core_count()

    def batch_size_for(self, parameters: int | None) -> int:
        """With small batches of a light model, many cores would queue for the interpreter lock.
        The number of cores must not count, since the batch size changes how sums are rounded."""
        is_light = parameters is not None and parameters < _LIGHT_PARAMETERS
        return max(self.batch_size, _LIGHT_BATCH_SIZE) if is_light else self.batch_size

    @contextmanager
    def pinned(self, memory: Tensor) -> Iterator[None]:
        """Prepares a reader's shared memory for `receive`."""
        yield

    def receive(self, tiles: Tensor, px: int | None, exact: bool) -> Tensor:
        """Returns a copy at the tiling's size, so that the reader can use its memory again."""
        resized = resize(tiles, px, "bicubic", exact)
        return tiles.clone() if resized is tiles else resized

    def run(self, work: Callable[[], Tensor]) -> Timed:
        started = perf_counter()
        return work().cpu().numpy(), perf_counter() - started


class MpsRunner(DeviceRunner):
    """Apple's GPU takes calls from one thread at a time, so tiles are resized on the CPU."""

    batch_size = chunk_size = 32

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.calls_at_once = 1


class CudaRunner(DeviceRunner):
    """A call only queues kernels, so the next batches are copied and queued while one runs."""

    batch_size = chunk_size = 128
    compiles = True
    _queueing = ThreadPoolExecutor(1)
    """A lasting thread stands in for a lock, since cuDNN plans its kernels anew in each thread."""

    def __init__(self, device: torch.device) -> None:
        with torch.cuda.device(device):
            super().__init__(torch.device("cuda", torch.cuda.current_device()))
        self.calls_at_once = 3
        self._copies = torch.cuda.Stream(self.device)

    @contextmanager
    def pinned(self, memory: Tensor) -> Iterator[None]:
        """Pins `memory`, so that the GPU fetches tiles by itself. If that fails, CUDA copies."""
        runtime = torch.cuda.cudart()
        # Each thread has its own current device, which events and pinned memory belong to.
        with torch.cuda.device(self.device):
            status = runtime.cudaHostRegister(memory.data_ptr(), memory.numel(), 0)
            try:
                yield
            finally:
                if status == runtime.cudaError.success:
                    runtime.cudaHostUnregister(memory.data_ptr())

    def receive(self, tiles: Tensor, px: int | None, exact: bool) -> Tensor:
        if exact:
            return super().receive(tiles, px, exact)
        for _ in range(_WAITS_FOR_MEMORY):
            with suppress(torch.OutOfMemoryError):
                return self._upload(tiles, px)
            stop_if_unwanted()
            sleep(0.1)  # A model that is being tried, or a batch that is running, has the room.
        return self._upload(tiles, px)

    def _upload(self, tiles: Tensor, px: int | None) -> Tensor:
        with torch.cuda.stream(self._copies):
            uploaded = tiles.to(self.device, non_blocking=True)
            arrived = _record_event()
        arrived.synchronize()

        def queue() -> Tensor:
            uploaded.record_stream(torch.cuda.current_stream(self.device))
            return resize(uploaded, px, "bicubic", exact=False)

        return self._queueing.submit(queue).result()

    def run(self, work: Callable[[], Tensor]) -> Timed:
        def queue() -> tuple[Any, Tensor, Any]:
            with torch.cuda.device(self.device):
                started = _record_event()
                features = work().contiguous().to("cpu", non_blocking=True)
                return started, features, _record_event()

        started, features, done = self._queueing.submit(queue).result()
        done.synchronize()
        return features.numpy().copy(), started.elapsed_time(done) / 1000


def _record_event() -> Any:
    """Records a blocking event, since a thread that waits for any other spins on a core."""
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    event.record()
    return event


def runner_for(device: torch.device) -> DeviceRunner:
    return {"cuda": CudaRunner, "mps": MpsRunner}.get(device.type, DeviceRunner)(device)


def resize(tiles: Tensor, side: int | None, mode: str, exact: bool) -> Tensor:
    """Pillow is the reference. Torch has the same antialiased filters, several times faster."""
    if side is None or tiles.shape[1:3] == (side, side):
        return tiles
    if exact:
        resized = [resize_with_pillow(tile, side, mode) for tile in tiles.numpy()]
        return torch.from_numpy(np.stack(resized))
    if not tiles.is_cpu:
        return resize_by_matrices(tiles, side, mode)
    planes = tiles.permute(0, 3, 1, 2)
    return interpolate(planes, (side, side), mode=mode, antialias=True).permute(0, 2, 3, 1)


def to_model_size(batches: Sequence[Tensor], spec: TileEncoderSpec, exact: bool) -> Tensor:
    """Joins batches, which may differ in size, into one that is resized and cropped for a model."""
    side = spec.resize_px or spec.input_px
    start = round((side - spec.input_px) / 2)
    centre = slice(start, start + spec.input_px)
    resized = [
        resize(torch.cat(list(alike)), side, spec.interpolation, exact)[:, centre, centre]
        for _, alike in groupby(batches, lambda tiles: tiles.shape[1:])
    ]
    return torch.cat(resized)


def resize_by_matrices(tiles: Tensor, side: int, mode: str) -> Tensor:
    """Like Pillow, this goes across and then down, and rounds to whole numbers after each."""
    count, height, width, _ = tiles.shape
    down, across = (_weights(length, side, mode, tiles.device) for length in (height, width))
    planes = down.new_zeros(count, 3, down.shape[1], across.shape[1])
    planes[..., :height, :width] = tiles.permute(0, 3, 1, 2)
    planes = (planes @ across.T).round_().clamp_(0, 255)
    planes = (down @ planes).round_().clamp_(0, 255)
    return planes.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


@lru_cache(64)
def _weights(length: int, side: int, mode: str, device: torch.device) -> Tensor:
    """Returns Pillow's filter as a matrix of `side` rows, by having it resize the identity.
    Zeros pad it to a multiple of eight columns, which a GPU multiplies faster."""
    identity = Image.fromarray(np.eye(length, length + -length % 8, dtype=np.float32))
    resized = identity.resize((identity.width, side), Image.Resampling[mode.upper()])
    return torch.tensor(np.asarray(resized), dtype=torch.float16, device=device)
