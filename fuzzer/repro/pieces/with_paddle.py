"""For PaddlePaddle's tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from fuzzer.repro.pieces.common import Sizes


def flat(result: Any) -> list[Any]:
    return list(result.astype("float64").numpy().ravel().tolist())


def view(memory: Any, shape: Sizes, strides: Sizes, offset: int) -> Any:
    return paddle.as_strided(memory, list(shape), list(strides), offset * memory.element_size())


def gradients(forward: Callable[..., Any], inputs: Sequence[Any], heads: Sequence[Any]) -> Any:
    for each in inputs:
        each.stop_gradient = False
    return paddle.grad(forward(*inputs), list(inputs), list(heads))
