"""The one way in which a kernel is called, and its results and gradients are named."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from itertools import dropwhile
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor

from fuzzer.execute.allocations import allocators_replaced
from fuzzer.execute.arrays import as_tensor
from fuzzer.execute.buffers import TORCH_DTYPES
from fuzzer.execute.devices import running_on
from fuzzer.execute.interpreter.launches import interpreting
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.patches import never_eager, on_threads
from fuzzer.execute.process_state import restored
from fuzzer.execute.tuning import turn_knobs
from fuzzer.model.case import (
    DTYPE_ARGUMENTS,
    GRAD_OUTPUT,
    OUT,
    OUTPUT,
    THREADS,
    Case,
    gradient_of,
    is_buffer,
)
from fuzzer.refs.calls import tensor_parameters
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.ops import Composite, Op


@lru_cache(maxsize=1024)
def output_names(op: Op) -> tuple[str, ...]:
    named = op.facts.outputs if isinstance(op.facts, Composite) else ()
    return tuple(named) or (OUTPUT,)


def cotangent_of(op: Op, output: str) -> str:
    without = op.facts.statistics if isinstance(op.facts, Composite) else ()
    first = next((name for name in output_names(op) if name not in without), None)
    return GRAD_OUTPUT if output == first else f"{GRAD_OUTPUT}.{output}"


def buffer_of(op: Op, output: str) -> str:
    return OUT if output == output_names(op)[0] else f"{OUT}.{output}"


def written_by(kernel: Kernel, inplace: bool) -> set[str]:
    """The tensors that a call may change."""
    op, outputs = kernel.op, output_names(kernel.op)
    buffers = (buffer_of(op, output) for output in outputs)
    cotangents = (cotangent_of(op, output) for output in outputs if GRAD_OUTPUT in kernel.mutates)
    return {*outputs, *buffers, *cotangents, *kernel.mutates, *op.parameters[:inplace]}


@contextmanager
def prepared(
    kernel: Kernel, case: Case, device: torch.device
) -> Iterator[Callable[[Mapping[str, Any]], dict[str, Any]]]:
    """Gives a function for calls like `case` on any operands. Leaving waits for the device."""
    with ExitStack() as stack:
        if device.type != "cpu":
            stack.enter_context(running_on(device))
            stack.enter_context(kernel.device_modes())
        elif (threads := int(case.config.get(THREADS, 1))) > 1:
            stack.enter_context(on_threads(threads))
        if kernel.is_interpreted_on(device.type):
            stack.enter_context(allocators_replaced())  # the pretence goes around these
            stack.enter_context(interpreting())
        if kernel.may_use_dynamo:
            stack.enter_context(never_eager())
        call = partial(_invoke, kernel, case, turn_knobs(stack, kernel.knobs, case.config))
        # torch's own functions, and the references, leave the process as it is.
        yield restored(kernel.changes, kernel.state)(call) if kernel.origin else call


def site_of(error: BaseException) -> tuple[tuple[int, ...], bool]:
    """The lines from `_invoke` on, the same for any caller; and whether it was in a gradient."""
    frames = list(
        dropwhile(lambda f: f[0].f_code is not _invoke.__code__, walk_tb(error.__traceback__))
    )
    in_backward = any(frame.f_code is _gradients.__code__ for frame, _ in frames)
    return tuple(line for _, line in frames), in_backward


def _invoke(
    kernel: Kernel, case: Case, settings: Mapping[str, Any], operands: Mapping[str, Any]
) -> dict[str, Any]:
    given, leaves = _arguments(kernel, case, operands)
    given |= settings
    results = _name_outputs(kernel, case, _call(kernel, case, given), given)
    if case.direction == "forward":
        return results
    gradients = _gradients(kernel, case, results, operands, given, leaves)
    # Which gradients are right can depend on which of several right outputs it gave.
    return results | gradients if kernel.op.needs_outputs and gradients else gradients


class _Intermediate(torch.autograd.Function):
    """The same memory, but no leaf: autograd lets nothing change a leaf in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def with_torch_dtypes(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A case holds a dtype by its name."""
    named = (name for name in DTYPE_ARGUMENTS if arguments.get(name) in TORCH_DTYPES)
    return {**arguments, **{name: TORCH_DTYPES[arguments[name]] for name in named}}


def _arguments(
    kernel: Kernel, case: Case, operands: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """All that the kernel is given, by name, and the tensors whose gradients are judged."""
    given, leaves = with_torch_dtypes(case.arguments), {}
    for name, operand in case.tensors.items():
        if name in kernel.op.parameters or is_buffer(name):
            given[name] = operands[name]
        if operand.grad:
            leaves[name] = operands[name].requires_grad_(not kernel.backward)
            if name in kernel.mutates and not kernel.backward:
                given[name] = _Intermediate.apply(leaves[name])  # type: ignore[no-untyped-call]
    return given, leaves


def _call(kernel: Kernel, case: Case, given: dict[str, Any]) -> Any:
    keywords = dict(given)
    required = [keywords.pop(p) for p in kernel.op.parameters if p not in kernel.op.defaults]
    function = kernel.inplace if case.inplace and kernel.inplace else kernel.call
    return function(*required, **keywords)


def _name_outputs(
    kernel: Kernel, case: Case, returned: Any, given: dict[str, Any]
) -> dict[str, Any]:
    op = kernel.op
    if case.inplace:
        return {OUTPUT: given[op.parameters[0]]}
    names = [name for name in output_names(op) if name not in op.parameters]
    values = returned if isinstance(returned, tuple | list) else (returned,)
    if kernel.mutates and all(value is None for value in values):
        values = [given.get(name) for name in kernel.mutates if name != GRAD_OUTPUT]
    outputs = dict(zip(names, map(as_tensor, values), strict=False))
    # What counts is what reached the caller's tensor, whatever was returned.
    outputs |= {name: given[buffer_of(op, name)] for name in names if buffer_of(op, name) in given}
    updated = (name for name in output_names(op) if name in op.parameters)
    return outputs | {name: given[name] for name in updated if name in case.tensors}


def _gradients(
    kernel: Kernel,
    case: Case,
    outputs: dict[str, Any],
    operands: Mapping[str, Any],
    given: dict[str, Any],
    leaves: dict[str, Tensor],
) -> dict[str, Any]:
    heads = [
        (output, operands[cotangent_of(kernel.op, name)])
        for name, output in outputs.items()
        if cotangent_of(kernel.op, name) in operands
        and isinstance(output, Tensor)
        and (output.requires_grad or kernel.backward)
    ]
    # A wrong shape is the forward direction's finding.
    if not (heads and leaves) or any(output.shape != head.shape for output, head in heads):
        return {}
    roots, cotangents = zip(*heads, strict=True)
    if kernel.backward:
        results = tuple(outputs.values())
        output = results if len(results) > 1 else results[0]
        returned = kernel.backward(cotangents, given | {OUTPUT: output})
        return _name_gradients(kernel.op, returned, leaves)
    gradients = torch.autograd.grad(roots, list(leaves.values()), cotangents, allow_unused=True)
    return {
        gradient_of(name): torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
    }


def gradient_order(op: Op, leaves: Collection[str]) -> list[list[str]]:
    """What a backward kernel's results may stand for. Their number tells which."""
    present = [name for name in op.parameters if name in leaves]
    possible = [
        n for n, meta in tensor_parameters(op).items() if meta.grad and is_float(meta.dtype)
    ]
    return [present, possible, list(tensor_parameters(op)), list(op.parameters)]


def _name_gradients(op: Op, returned: Any, leaves: dict[str, Tensor]) -> dict[str, Any]:
    """They come in the order of the call: one for each tensor that has one, or that might."""
    values = returned if isinstance(returned, tuple | list) else (returned,)
    present, possible, *_ = orders = gradient_order(op, leaves)
    names = next((order for order in orders if len(order) == len(values)), possible)
    by_name = dict(zip(names, values, strict=False))
    return {gradient_of(name): as_tensor(by_name.get(name)) for name in present}
