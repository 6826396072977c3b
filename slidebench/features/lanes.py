"""How the workers' batches share a device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Features = NDArray[np.float32]
Timed = tuple[Features, float]
"""With the seconds that the device spent on them, which leave out waiting for a turn."""


class Lane:
    """A CPU: each core runs its own call, small enough for its activations to stay in cache."""

    batch_size = 4
    resizes = compiles = False
    spare_workers = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def run(self, work: Callable[[Tensor], Tensor], pixels: Tensor) -> Timed:
        started = perf_counter()
        return work(pixels.to(self.device)).cpu().numpy(), perf_counter() - started


class AcceleratorLane(Lane):
    """One call at a time, while the other workers read."""

    batch_size = 32
    resizes = True
    spare_workers = 2
    """A worker whose batch is on the device leaves its core idle."""
    turns = ThreadPoolExecutor(1)
    """One lasting thread and not a lock, since cuDNN plans its kernels anew in each thread."""

    def run(self, work: Callable[[Tensor], Tensor], pixels: Tensor) -> Timed:
        return self.turns.submit(super().run, work, pixels).result()


class CudaLane(AcceleratorLane):
    """A turn only queues kernels, so the next batch is copied and queued while this one runs."""

    batch_size = 128
    compiles = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._copies = torch.cuda.Stream(device)

    def run(self, work: Callable[[Tensor], Tensor], pixels: Tensor) -> Timed:
        arrived, started, done = _event(), _event(), _event()

        def queue() -> Tensor:
            with torch.cuda.device(self.device):
                compute = torch.cuda.current_stream()
                uploaded.record_stream(compute)
                compute.wait_event(arrived)
                started.record()
                pinned = work(uploaded).contiguous().to("cpu", non_blocking=True)
                done.record()
            return pinned

        # Each thread has its own current device, which events and pinned memory belong to.
        with torch.cuda.device(self.device):
            with torch.cuda.stream(self._copies):
                uploaded = pixels.pin_memory().to(self.device, non_blocking=True)
                arrived.record()
            features = self.turns.submit(queue).result()
            done.synchronize()
            return features.numpy().copy(), started.elapsed_time(done) / 1000


def _event() -> Any:
    """Blocking, or every worker that waits would spin on a core."""
    return torch.cuda.Event(enable_timing=True, blocking=True)


def lane_for(device: torch.device) -> Lane:
    return {"cpu": Lane, "cuda": CudaLane}.get(device.type, AcceleratorLane)(device)
