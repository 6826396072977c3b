"""The device, the precision that it offers and the room that it has."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from slidebench.errors import UserError

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def pick_device(name: str) -> torch.device:
    available = ["cpu"]
    if torch.backends.mps.is_available():
        available.insert(0, "mps")
    if torch.cuda.is_available():
        available[:0] = ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name != "auto" and name not in available:
        raise UserError(f"--device {name} is not available here. Use auto, {', '.join(available)}.")
    return torch.device(available[0] if name == "auto" else name)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()})"


def half_types(device: torch.device, preferred: str) -> list[torch.dtype]:
    """The half-precision types that the hardware runs natively, in the order to try them."""
    if device.type == "cpu":
        # ATEN_CPU_CAPABILITY may have switched off what the processor has.
        is_on = torch.backends.cpu.get_cpu_capability() == "AVX512"
        return [torch.bfloat16] if is_on and torch.cpu._is_avx512_bf16_supported() else []
    native = [torch.float16]
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8:
        native.append(torch.bfloat16)
    return sorted(native, key=lambda dtype: dtype != getattr(torch, preferred))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = int(psutil.virtual_memory().available)
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def is_out_of_memory(error: BaseException) -> bool:
    # MPS, cuBLAS and cuDNN raise a plain RuntimeError.
    signs = "out of memory", "_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED"
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def true_float32() -> Iterator[None]:
    """cuDNN rounds float32 convolutions to TF32 unless told not to."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
