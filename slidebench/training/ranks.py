"""Training on several processes under torchrun. Alone, each function does nothing."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, distributed

from slidebench.errors import UserError


def rank() -> int:
    return distributed.get_rank() if count() > 1 else 0


def count() -> int:
    is_joined = distributed.is_available() and distributed.is_initialized()
    return distributed.get_world_size() if is_joined else 1


@contextmanager
def joined(device: str) -> Iterator[str]:
    """Yields this process's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device not in ("auto", "cuda", "cpu"):
        raise UserError("Under torchrun each process takes its own GPU. Use --device cuda or cpu.")
    on_gpu = device in ("auto", "cuda") and torch.cuda.is_available()
    device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(device)
    # torch's optimisers import this module, which holds on to any group that exists by then. The
    # group's threads would then still be running when Python exits.
    import_module("torch.distributed.nn")
    # One process may wait for days while another extracts features.
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(days=7))
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def wait_for_all() -> None:
    average([torch.zeros(1)])


@contextmanager
def first_goes_first() -> Iterator[None]:
    """The first process runs the block first, so that the others find its work in the cache."""
    if rank() > 0:
        wait_for_all()
    yield
    if rank() == 0:
        wait_for_all()


def average(tensors: Iterable[Tensor]) -> None:
    """Averages each tensor in place, over all processes."""
    if count() > 1:
        for tensor in tensors:
            distributed.all_reduce(tensor)
            tensor /= count()


def gather(rows: Tensor) -> tuple[Tensor, int]:
    """Returns every process's rows, with gradients, and where this one's start among them. All
    processes get batches of the same size."""
    if count() == 1:
        return rows, 0
    everyone: Tensor = _Gather.apply(rows.float().contiguous())
    return everyone.to(rows.dtype), rank() * len(rows)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(count())]
        distributed.all_gather(parts, rows)
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        summed = gradients[0].clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(summed)
        return summed.chunk(count())[rank()]
