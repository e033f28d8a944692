"""Runs one case and reports what happened, without judging it."""

import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import dropwhile
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor

from fuzzer.execute import dynamo
from fuzzer.execute.allocations import guarding_allocations
from fuzzer.execute.arrays import as_tensor
from fuzzer.execute.buffers import (
    DTYPE_NAMES,
    TORCH_DTYPES,
    Damage,
    Guarded,
    read_bits,
    unwritten_bits,
)
from fuzzer.execute.convention import tensor_parameters
from fuzzer.execute.devices import holds, running_on, works
from fuzzer.execute.introspection import source_line
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.process_state import restored
from fuzzer.execute.streams import arriving_late, delay_for, is_on_other_stream
from fuzzer.execute.threads import on_threads, threads_of
from fuzzer.execute.tuning import turn_knobs
from fuzzer.model.case import GRAD_OUTPUT, OUT, OUTPUT, Case, gradient_of, is_buffer
from fuzzer.refs.encoding import encode
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.ops import Composite, Op
from fuzzer.refs.rounding import Array

ALLOCATED = "a tensor it allocated"


@dataclass(frozen=True)
class Result:
    dtype: str  # or the name of what was returned in place of a tensor
    bits: Array | None = None


@dataclass
class Outcome:
    results: dict[str, Result] = field(default_factory=dict)  # outputs, or gradients
    exception: BaseException | None = None
    site: tuple[int, ...] = ()  # where a user's kernel raised it
    source: str = ""  # the last line there that is the kernel's own
    overrun: str = ""  # a tensor whose surroundings were written
    modified: str = ""  # an input that should have been left alone
    no_gradient: bool = False  # a backward case had nothing to differentiate, or raised there


@lru_cache(maxsize=1024)
def output_names(op: Op) -> tuple[str, ...]:
    return (
        tuple(op.facts.outputs)
        if isinstance(op.facts, Composite) and op.facts.outputs
        else (OUTPUT,)
    )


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
    return {*outputs, *buffers, *kernel.mutates, *op.parameters[:inplace]}


def run_case(kernel: Kernel, case: Case, device: torch.device) -> Outcome:
    for earlier in case.earlier:
        outcome = run_case(kernel, earlier, device)
        if outcome.exception and not works(device):
            return outcome
    if lacking := lacking_dtype(case, device):
        return Outcome(exception=NotImplementedError(f"{device.type} has no {lacking}"))
    if not is_on_other_stream(kernel, case, device):
        return _run(kernel, case, device)
    # Loading code and taking memory can wait for the whole device, so a first call gets that done.
    started = time.perf_counter()
    first = _run(kernel, case, device, delay_s=0)
    if first.exception:
        return first
    return _run(kernel, case, device, delay_for(time.perf_counter() - started))


def lacking_dtype(case: Case, device: torch.device) -> str:
    if device.type == "cpu":
        return ""
    dtypes = (case.result_dtype, *(t.dtype for t in case.tensors.values()))
    return next((dtype for dtype in dtypes if not holds(device, TORCH_DTYPES[dtype])), "")


def _run(kernel: Kernel, case: Case, device: torch.device, delay_s: float | None = None) -> Outcome:
    """With a delay, the call is on another stream than the default one."""
    buffers = _place(case, device)
    allocated: list[Guarded] = []
    operands = {
        name: float(t.values) if t.as_scalar else buffers[name].tensor
        for name, t in case.tensors.items()
    }
    try:
        with ExitStack() as stack:
            settings = set_up(stack, kernel, case, device)
            if delay_s is not None:  # guarding an allocation would wait for the stream
                stack.enter_context(arriving_late(buffers.values(), device, delay_s))
            elif kernel.is_users:
                stack.enter_context(guarding_allocations(allocated, case.poison))
            results = invoke(kernel, case, operands, settings)
    except (Exception, SystemExit) as error:
        return raised(kernel, error)
    outcome = returned(case, results)
    for name, buffer in [*buffers.items(), *((ALLOCATED, b) for b in allocated)]:
        note_damage(outcome, kernel, case, name, buffer.damage())
    return outcome


def set_up(stack: ExitStack, kernel: Kernel, case: Case, device: torch.device) -> Mapping[str, Any]:
    """For any number of calls like this one. Gives the keywords that the kernel's knobs add."""
    if device.type != "cpu":
        stack.enter_context(running_on(device))
        stack.enter_context(kernel.device_modes())
    elif (threads := threads_of(case.config)) > 1:
        stack.enter_context(on_threads(threads))
    if dynamo.may_be_used(kernel):
        stack.enter_context(dynamo.never_eager())
    return turn_knobs(stack, kernel.knobs, case.config)


def invoke(
    kernel: Kernel, case: Case, operands: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """The results of a call like `case`, on these tensors and scalars in place of its own."""
    if kernel.origin is None:  # torch's own functions, and the references
        return _invoke(kernel, case, operands, settings)
    with restored(kernel.changes, kernel.state):
        return _invoke(kernel, case, operands, settings)


def _invoke(
    kernel: Kernel, case: Case, operands: Mapping[str, Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    given, leaves = _arguments(kernel, case, operands)
    given |= settings
    results = _name_outputs(kernel, case, _call(kernel, case, given), given)
    if case.direction == "forward":
        return results
    gradients = _gradients(kernel, case, results, operands, given, leaves)
    # Which gradients are right can depend on which of several right outputs it gave.
    return results | gradients if kernel.op.needs_outputs and gradients else gradients


def raised(kernel: Kernel, error: BaseException) -> Outcome:
    """The site begins at `_invoke`, so it is the same whoever called that."""
    every = walk_tb(error.__traceback__)
    frames = list(dropwhile(lambda f: f[0].f_code is not _invoke.__code__, every))
    if not kernel.is_users:
        return Outcome(exception=error)
    site = tuple(line for _, line in frames)
    in_backward = any(frame.f_code is _gradients.__code__ for frame, _ in frames)
    return Outcome(exception=error, site=site, source=source_line(error), no_gradient=in_backward)


def returned(case: Case, results: Mapping[str, Any]) -> Outcome:
    outcome = Outcome({name: _read(value) for name, value in results.items()})
    outcome.no_gradient = case.direction == "backward" and not results
    return outcome


def note_damage(
    outcome: Outcome, kernel: Kernel, case: Case, name: str, damage: Damage | None
) -> None:
    if damage == "outside":
        outcome.overrun = name
    elif damage and name != ALLOCATED and name not in written_by(kernel, case.inplace):
        outcome.modified = name


def _place(case: Case, device: torch.device) -> dict[str, Guarded]:
    buffers = {}
    for serial, (name, t) in enumerate(case.tensors.items()):
        if not t.as_scalar:
            bits = unwritten_bits(t.dtype) if is_buffer(name) else encode(t.values, t.dtype)
            buffers[name] = Guarded(bits, t.shape, t.dtype, t.layout, case.poison, device, serial)
    return buffers


class _Intermediate(torch.autograd.Function):
    """The same memory, but no leaf: autograd lets nothing change a leaf in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _arguments(
    kernel: Kernel, case: Case, operands: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """All that the kernel is given, by name, and the tensors whose gradients are judged."""
    given, leaves = dict(case.arguments), {}
    if given.get("dtype"):
        given["dtype"] = TORCH_DTYPES[given["dtype"]]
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
        values = [given.get(name) for name in kernel.mutates]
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
        n for n, slot in tensor_parameters(op).items() if slot.grad and slot.dtype in FORMATS
    ]
    return [present, possible, list(tensor_parameters(op)), list(op.parameters)]


def _name_gradients(op: Op, returned: Any, leaves: dict[str, Tensor]) -> dict[str, Any]:
    """They come in the order of the call: one for each tensor that has one, or that might."""
    values = returned if isinstance(returned, tuple | list) else (returned,)
    present, possible, *_ = orders = gradient_order(op, leaves)
    names = next((order for order in orders if len(order) == len(values)), possible)
    by_name = dict(zip(names, values, strict=False))
    return {gradient_of(name): as_tensor(by_name.get(name)) for name in present}


def is_readable(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype in DTYPE_NAMES
        and value.layout == torch.strided
        and not value.is_meta
    )


def _read(value: Any) -> Result:
    if not isinstance(value, Tensor):
        return Result(type(value).__name__)
    if not is_readable(value):
        return Result(value.type() if value.layout == torch.strided else str(value.layout))
    return Result(DTYPE_NAMES[value.dtype], read_bits(value))
