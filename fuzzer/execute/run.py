"""Runs one case and reports what happened, without judging it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from fuzzer.execute.allocations import guarding_allocations
from fuzzer.execute.buffers import DTYPE_NAMES, TORCH_DTYPES, Guarded, read_bits, unwritten_bits
from fuzzer.execute.devices import synchronize
from fuzzer.execute.kernel import Kernel
from fuzzer.model.case import GRAD_OUTPUT, OUT, OUTPUT, Case, gradient_of
from fuzzer.refs.encoding import encode
from fuzzer.refs.ops import Composite, Op
from fuzzer.refs.rounding import Array


@dataclass(frozen=True)
class Result:
    dtype: str  # or the name of what was returned in place of a tensor
    bits: Array | None = None


@dataclass
class Outcome:
    results: dict[str, Result] = field(default_factory=dict)  # outputs, or gradients
    exception: BaseException | None = None
    overrun: str = ""  # a tensor whose surroundings were written
    modified: str = ""  # an input that should have been left alone
    no_gradient: bool = False  # a backward case had nothing to differentiate


def output_names(op: Op) -> tuple[str, ...]:
    return (
        tuple(op.facts.outputs)
        if isinstance(op.facts, Composite) and op.facts.outputs
        else (OUTPUT,)
    )


def cotangent_of(op: Op, output: str) -> str:
    return GRAD_OUTPUT if output == output_names(op)[0] else f"{GRAD_OUTPUT}.{output}"


def run_case(kernel: Kernel, case: Case, device: torch.device) -> Outcome:
    for earlier in case.earlier:
        run_case(kernel, earlier, device)
    buffers = _place(case, device)
    written = {OUT, *output_names(kernel.op), *(kernel.op.parameters[:1] if case.inplace else ())}
    allocated: list[Guarded] = []
    outcome = Outcome()
    call = _bind(kernel, case, buffers)
    guard = guarding_allocations(allocated, case.poison)
    try:
        with guard if kernel.is_users else nullcontext():
            results = _name_outputs(kernel.op, case, call(), buffers)
            if case.direction == "backward":
                gradients = _gradients(kernel.op, case, results, buffers)
                outcome.no_gradient = not gradients
                # Which gradients are right can depend on which of several right outputs it gave.
                admits = isinstance(kernel.op.facts, Composite) and kernel.op.facts.admits
                results = results | gradients if admits else gradients
        synchronize(device)
    except (Exception, SystemExit) as error:
        return Outcome(exception=error)
    outcome.results = {name: _read(value) for name, value in results.items()}
    for name, buffer in [*buffers.items(), *(("a tensor it allocated", b) for b in allocated)]:
        damage = buffer.damage()
        if damage == "outside":
            outcome.overrun = name
        elif damage == "inside" and name in buffers and name not in written:
            outcome.modified = name
    return outcome


def _place(case: Case, device: torch.device) -> dict[str, Guarded]:
    buffers = {}
    for name, t in case.tensors.items():
        if not t.as_scalar:
            bits = unwritten_bits(t.dtype) if name == OUT else encode(t.values, t.dtype)
            buffers[name] = Guarded(bits, t.shape, t.dtype, t.layout, case.poison, device)
            if t.grad:
                buffers[name].tensor.requires_grad_()
    return buffers


def _bind(kernel: Kernel, case: Case, buffers: dict[str, Guarded]) -> Callable[[], Any]:
    given = dict(case.arguments)
    if given.get("dtype"):
        given["dtype"] = TORCH_DTYPES[given["dtype"]]
    for name, operand in case.tensors.items():
        if operand.as_scalar:
            given[name] = float(operand.values)
        elif name in kernel.op.parameters or name == OUT:
            given[name] = buffers[name].tensor
    required = [given.pop(p) for p in kernel.op.parameters if p not in kernel.op.defaults]
    function = kernel.inplace if case.inplace and kernel.inplace else kernel.call
    return lambda: function(*required, **given)


def _name_outputs(op: Op, case: Case, returned: Any, buffers: dict[str, Guarded]) -> dict[str, Any]:
    # What counts is what reached the caller's tensor, whatever was returned.
    if OUT in buffers or case.inplace:
        return {OUTPUT: buffers[op.parameters[0] if case.inplace else OUT].tensor}
    names = output_names(op)
    values = returned if isinstance(returned, tuple | list) else (returned,)
    outputs = dict(zip((n for n in names if n not in op.parameters), values, strict=False))
    return outputs | {n: buffers[n].tensor for n in names if n in op.parameters and n in buffers}


def _gradients(
    op: Op, case: Case, outputs: dict[str, Any], buffers: dict[str, Guarded]
) -> dict[str, Any]:
    heads = [
        (output, buffers[cotangent_of(op, name)].tensor)
        for name, output in outputs.items()
        if cotangent_of(op, name) in buffers and getattr(output, "requires_grad", False)
    ]
    # A wrong shape is the forward direction's finding.
    if not heads or any(output.shape != cotangent.shape for output, cotangent in heads):
        return {}
    leaves = {name: buffers[name].tensor for name, t in case.tensors.items() if t.grad}
    roots, cotangents = zip(*heads, strict=True)
    gradients = torch.autograd.grad(roots, list(leaves.values()), cotangents, allow_unused=True)
    return {
        gradient_of(name): torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
    }


def _read(value: Any) -> Result:
    if not isinstance(value, torch.Tensor):
        return Result(type(value).__name__)
    if value.dtype not in DTYPE_NAMES or value.layout != torch.strided or value.is_meta:
        return Result(value.type())
    return Result(DTYPE_NAMES[value.dtype], read_bits(value))
