"""Runs some of a CPU kernel's cases on several threads, which split a tensor and may race."""

from collections.abc import Mapping

from fuzzer.execute.arrays import NUMPY
from fuzzer.execute.kernel import Kernel
from fuzzer.model.case import THREADS
from fuzzer.model.work import Settings

_USUAL = (2, 3)  # few lengths divide evenly by both


def thread_counts(kernel: Kernel, settings: Settings) -> tuple[int, ...]:
    """Besides one. Other libraries size their pools once, and take no orders from torch."""
    library = kernel.origin and kernel.origin.library
    if settings.device != "cpu" or library not in (None, NUMPY):
        return ()
    return tuple(n for n in dict.fromkeys((settings.threads, *_USUAL)) if n > 1)


def threads_of(config: Mapping[str, str]) -> int:
    return int(config.get(THREADS, 1))
