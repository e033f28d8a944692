"""Tunes the C library's allocator for a process that makes and frees large arrays all the time."""

import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT = 2**28  # bytes
_FROM_HEAP_BELOW = 2**25  # the most that glibc allows


def keep_freed_memory() -> None:
    """glibc would give it back after each case, and the next would fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _KEPT)
        mallopt(_M_MMAP_THRESHOLD, _FROM_HEAP_BELOW)


def release_freed_memory() -> None:
    """Or a process would keep the memory of its largest case, and the arrays in dead cycles."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
