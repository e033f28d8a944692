"""Cases written out in full, and the verdict on a kernel for one."""

import numpy as np
import torch

from fuzzer.backends.eager import torch_kernel
from fuzzer.execute.run import run_case
from fuzzer.kernels.binding import Declared, bind, find_op
from fuzzer.model.case import Case, Layout, Operand, contiguous_strides
from fuzzer.oracle.judge import judge
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import round_to


def operand(values, dtype="float32", strides=None, offset=0, **marks):
    values = np.asarray(values)
    values = round_to(values.astype(float), FORMATS[dtype]) if dtype in FORMATS else values
    kind = "contiguous" if strides is None and not offset else "as_strided"
    return Operand(
        dtype, values, Layout(kind, strides or contiguous_strides(values.shape), offset), **marks
    )


def make_case(op, dtype="float32", **given):
    """Lists and arrays become tensors, and a `grad_output` makes it a backward case."""
    backward = "grad_output" in given
    tensors = {
        name: value
        if isinstance(value, Operand)
        else operand(value, dtype, grad=backward and name != "grad_output")
        for name, value in given.items()
        if isinstance(value, list | np.ndarray | Operand)
    }
    arguments = {name: value for name, value in given.items() if name not in tensors}
    return Case(op, "backward" if backward else "forward", dtype, dtype, tensors, arguments)


def verdict_on(function, case):
    """`function` may be None for torch's own kernel."""
    op = find_op(case.op)
    kernel = (
        bind(Declared(function, op, {"forms": "out"}), "test") if function else torch_kernel(op)
    )
    return judge(op, case, run_case(kernel, case, torch.device("cpu")))


def outcome_of(function, case):
    """The severity of a failure, or else the status."""
    verdict = verdict_on(function, case)
    return verdict.severity if verdict.failed else verdict.status


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def with_gradient(forward, backward):
    """A one-input kernel whose gradient is `backward(x, grad_output)`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(*ctx.saved_tensors, grad)

    return lambda x: Kernel.apply(x)
