"""PaddlePaddle's CPU kernels for the unary ops, on Paddle's own views of a case's memory."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fuzzer.backends.views import as_transpose, flat_storage
from fuzzer.execute.arrays import Library, Pullback, adapt
from fuzzer.execute.kernel import Kernel, Origin, by_position
from fuzzer.model.limits import Limits
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.ops import Function

with warnings.catch_warnings():
    # Paddle would log a warning for each gradient that it declines.
    os.environ.setdefault("GLOG_minloglevel", "2")
    warnings.filterwarnings("ignore", "No ccache found")  # it is for building extensions
    import paddle
    from paddle.nn import functional

paddle.disable_signal_handler()  # the supervisor reports a crash; Paddle would print every one

_MATH = """
    abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad digamma erf erfinv exp expm1 floor
    frac i0 i0e i1 i1e lgamma log log10 log1p log2 logit neg rad2deg reciprocal round rsqrt sign sin
    sinc sinh sqrt square tan tanh trunc
"""
_ACTIVATIONS = """
    celu elu gelu hardshrink hardswish hardtanh leaky_relu mish relu relu6 selu sigmoid silu
    softplus softshrink softsign tanhshrink
"""

# Each is given all of the op's arguments by position, with torch's defaults.
CALLS: dict[str, Function] = {
    **{name: getattr(paddle, name) for name in _MATH.split()},
    **{name: getattr(functional, name) for name in _ACTIVATIONS.split()},
    # The documented default slope is 0.1666667.
    "hardsigmoid": lambda x: functional.hardsigmoid(x, slope=1 / 6),
    "logsigmoid": functional.log_sigmoid,
    "swish": lambda x, beta: functional.swish(x),
    "threshold": functional.thresholded_relu,
}
_DOCUMENTED = {"swish": Limits(fixed={"beta": 1.0})}


def view(tensor: torch.Tensor) -> Any:
    """The same memory, so that a stray read meets poison and a stray write is seen."""
    flat = paddle.from_dlpack(flat_storage(tensor))
    if transpose := as_transpose(
        tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    ):
        shape, axes = transpose
        return paddle.transpose(flat[: tensor.numel()].reshape(shape), axes)
    offset_bytes = int(tensor.storage_offset()) * tensor.element_size()
    return paddle.as_strided(flat, list(tensor.shape), list(tensor.stride()), offset_bytes)


def _to_torch(result: Any) -> torch.Tensor:
    tensor = torch.from_numpy(result.numpy())
    # It comes as uint16, since NumPy has no bfloat16.
    return tensor.view(torch.bfloat16) if result.dtype == paddle.bfloat16 else tensor


@contextmanager
def _declining_dtypes() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError) as error:
        if any(s in str(error) for s in ("Selected wrong DataType", "type of input must be one")):
            raise NotImplementedError(str(error).partition("\n")[0]) from None
        raise


def _vjp(function: Function, primals: Sequence[Any]) -> tuple[Sequence[Any], Pullback]:
    for primal in primals:
        primal.stop_gradient = False
    outputs = function(*primals)

    @_declining_dtypes()
    def pull(cotangents: Sequence[Any]) -> Any:
        return paddle.grad(list(outputs), list(primals), list(cotangents))

    return outputs, pull


PADDLE = Library("paddle", view, _to_torch, _vjp)


def _kernel(name: str) -> Kernel:
    op = catalogue()[name]

    def on_tensors(function: Function) -> Function:
        call = adapt(_declining_dtypes()(function), PADDLE)
        return lambda *args, **kwargs: call(*args, *(op.defaults | kwargs).values())

    own_name = f"{CALLS[name].__name__.lstrip('_')}_"
    inplace = getattr(functional, own_name, None) or getattr(paddle.Tensor, own_name, None)
    return Kernel(
        op,
        on_tensors(CALLS[name]),
        inplace and on_tensors(inplace),
        forms=frozenset({"inplace"} if inplace else ()),
        limits=_DOCUMENTED.get(name, Limits()),
        on_host=True,
        origin=Origin(CALLS[name], inplace, by_position(op), PADDLE),
    )


KERNELS = {name: _kernel(name) for name in CALLS}
