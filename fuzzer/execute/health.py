"""Self-tests: calls whose results are exact on any sound device, in any order of operations."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from fuzzer.refs.rounding import Array

_TESTS: dict[str, Callable[[Any, Any], Any]] = {
    "copy": lambda a, b: a,
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "sum": lambda a, b: a.sum(-1),
    "matmul": lambda a, b: a @ b,
}


@cache
def _known_answers() -> tuple[Array, dict[str, Array]]:
    """Integers so small that a device may round its factors to bfloat16."""
    operands = np.random.default_rng(0).integers(-100, 100, (2, 96, 96))
    return operands.astype(np.float32), {name: test(*operands) for name, test in _TESTS.items()}


def passed_self_tests(device: torch.device) -> frozenset[str]:
    operands, answers = _known_answers()
    passed = set()
    for name, test in _TESTS.items():
        with suppress(Exception):  # a young backend may lack the op
            result = test(*(torch.from_numpy(each).to(device) for each in operands))
            if np.array_equal(result.numpy(force=True), answers[name]):
                passed.add(name)
    return frozenset(passed)
