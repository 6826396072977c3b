"""This module tunes the memory allocator. That lasts as long as the process, so only our own
processes ask for it: the command line and the cluster's workers."""

import ctypes
import platform

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3


def reuse_freed_memory() -> None:
    """glibc hands a network's activations back to the system after each layer, and takes them
    again page by page. From now on each thread's heap keeps up to 64 MB for the next layer."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        library.mallopt(_M_TOP_PAD, 64 << 20)
