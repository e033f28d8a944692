"""For NumPy's arrays."""

from typing import Any

import numpy as np

from fuzzer.repro.pieces.common import Sizes


def view(memory: Any, shape: Sizes, strides: Sizes, offset: int) -> Any:
    steps = [stride * memory.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(memory[offset:], shape, steps)
