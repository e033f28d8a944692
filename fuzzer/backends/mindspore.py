"""MindSpore's CPU kernels for the unary ops, in PyNative mode, on views of a case's memory."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from fuzzer.backends.views import as_transpose, flat_storage
from fuzzer.execute.arrays import Library, Pullback, adapt
from fuzzer.execute.kernel import Kernel, Origin, by_position
from fuzzer.model.limits import Limits
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.ops import Function

# MindSpore would log a warning for each empty tensor that it divides.
os.environ.setdefault("GLOG_minloglevel", "2")

import mindspore
from mindspore import ops
from mindspore.ops.auto_generate import as_strided

_SAME_NAME = """
    abs acos acosh asin asinh atan atanh ceil celu cos cosh deg2rad digamma elu erf erfc erfinv exp
    exp2 expm1 floor frac gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu lgamma log log10
    log1p log2 logit logsigmoid mish neg rad2deg reciprocal relu relu6 round rsqrt selu sigmoid sign
    silu sin sinc sinh softplus softshrink softsign sqrt square tan tanh tanhshrink threshold trunc
"""

# Each is given all of the op's arguments by position, with torch's defaults: MindSpore's own
# slope for leaky_relu is 0.2.
CALLS: dict[str, Function] = {name: getattr(ops, name) for name in _SAME_NAME.split()} | {
    "quick_gelu": ops.fast_gelu
}

# On a CPU only neg and trunc have bfloat16.
_USUAL = Limits(dtypes=("float64", "float32", "float16"))
_NARROW = Limits(dtypes=("float32", "float16"))
_NO_FLOAT64 = "celu hardshrink logsigmoid quick_gelu relu6 silu softshrink softsign threshold"
_DOCUMENTED = dict.fromkeys(_NO_FLOAT64.split(), _NARROW) | {
    "elu": replace(_NARROW, fixed={"alpha": 1.0})
}

_WRONG_DTYPE = re.compile("Unsupported data type|must be a type of|type should be float")


@cache
def _start() -> None:
    """Not on import: it starts a thread, and a process that has one cannot be forked."""
    mindspore.set_device("CPU")
    mindspore.runtime.launch_blocking()  # or an op's exception would be raised by a later call
    mindspore.device_context.cpu.op_tuning.threads_num(1)  # there is a worker for each core
    # MindSpore 2.10 is built for NumPy 1. Beside NumPy 2, the first call that is given a number or
    # a tuple fails whatever their values are, and no later one does.
    with suppress(SystemError), redirect_stderr(io.StringIO()):
        ops.transpose(mindspore.Tensor([0.0]), (0,))


def view(tensor: torch.Tensor) -> Any:
    """The same memory, so that a stray read meets poison and a stray write is seen."""
    _start()
    flat = mindspore.Tensor.from_dlpack(flat_storage(tensor).__dlpack__())
    if transpose := as_transpose(
        tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    ):
        shape, axes = transpose
        return ops.transpose(ops.reshape(flat[: tensor.numel()], tuple(shape)), tuple(axes))
    return as_strided(flat, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


def _to_torch(result: Any) -> torch.Tensor:
    return torch.from_numpy(result.asnumpy().copy())


@contextmanager
def _declining_dtypes() -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        if _WRONG_DTYPE.search(str(error)):
            raise NotImplementedError(str(error).partition("\n")[0]) from None
        raise


def _vjp(function: Function, primals: Sequence[Any]) -> tuple[Sequence[Any], Pullback]:
    # MindSpore keeps a recorded forward pass until its backward pass, which may never be asked for.
    @_declining_dtypes()
    def pull(cotangents: Sequence[Any]) -> Any:
        return mindspore.vjp(function, *primals)[1](*cotangents)

    return function(*primals), pull


MINDSPORE = Library("mindspore", view, _to_torch, _vjp)


def _kernel(name: str) -> Kernel:
    op, call = catalogue()[name], adapt(_declining_dtypes()(CALLS[name]), MINDSPORE)
    return Kernel(
        op,
        lambda *args, **kwargs: call(*args, *(op.defaults | kwargs).values()),
        limits=_DOCUMENTED.get(name, _USUAL),
        on_host=True,
        origin=Origin(CALLS[name], None, by_position(op), MINDSPORE),
    )


KERNELS = {name: _kernel(name) for name in CALLS}
