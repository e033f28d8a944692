"""For MindSpore's tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import mindspore
from mindspore.ops.auto_generate import as_strided

from fuzzer.repro.pieces.common import Sizes


def start() -> None:
    mindspore.set_device("CPU")
    mindspore.runtime.launch_blocking()
    mindspore.device_context.cpu.op_tuning.threads_num(1)
    with suppress(SystemError):  # beside NumPy 2, the first call that is given a tuple fails
        mindspore.ops.transpose(mindspore.Tensor([0.0]), (0,))


def flat(result: Any) -> list[Any]:
    return list(result.asnumpy().ravel().tolist())


def view(memory: Any, shape: Sizes, strides: Sizes, offset: int) -> Any:
    return as_strided(memory, tuple(shape), tuple(strides), offset)


def gradients(forward: Callable[..., Any], inputs: Sequence[Any], heads: Sequence[Any]) -> Any:
    return mindspore.vjp(lambda *given: forward(*given)[0], *inputs)[1](*heads)
