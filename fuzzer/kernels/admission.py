"""Whether a kernel takes a concrete case that was drawn for another, or stored long ago."""

from collections.abc import Iterator

import numpy as np

from fuzzer.execute.kernel import Kernel
from fuzzer.model.case import OUT, Case, Operand, is_buffer
from fuzzer.model.limits import EVERY, Limits, layout_is
from fuzzer.refs.calls import tensor_parameters
from fuzzer.refs.dtypes import is_float


def objections(kernel: Kernel, case: Case) -> Iterator[str]:
    """The ways in which the case is outside what the kernel is meant for."""
    limits, given = kernel.limits, {*case.arguments, *case.tensors}
    if limits.dtypes and case.dtype not in limits.dtypes:
        yield f"it does not take {case.dtype}"
    for name in sorted((given & kernel.never) - {OUT}):
        yield f"it does not take {name}"
    for name in sorted(kernel.always - given):
        yield f"it needs {name}"
    arguments = kernel.op.defaults | case.arguments
    for name, value in limits.fixed.items():
        if name in case.tensors or arguments.get(name) != value:
            yield f"its {name} is fixed"
    if kernel.fills and OUT not in given:
        yield "it needs an output buffer"
    for form in sorted(_forms(kernel, case) - kernel.forms - ({"out"} if kernel.fills else set())):
        yield f"it is not called in the form {form!r}"
    shapes = {name: operand.shape for name, operand in case.inputs.items()}
    if not limits.empty and any(0 in shape for shape in shapes.values()):
        yield "it takes no empty tensors"
    for name, ranks in limits.ranks.items():
        extent = shapes.get(name, arguments.get(name))
        if isinstance(extent, tuple) and len(extent) not in ranks:
            yield f"the rank of {name} is outside its limits"
    for size in limits.sizes:
        for name, shape in shapes.items():
            lengths = shape if size.axis is None else shape[size.axis :][:1]
            if size.subject in (name, EVERY) and any(n not in size.allowed for n in lengths):
                yield f"the size of {name} is outside its limits"
    for name, operand in case.tensors.items():
        if not layout_is(limits.layout_of(name), operand.layout, operand.shape):
            yield f"the layout of {name} is outside its limits"
        if not is_buffer(name) and not _within(limits, name, operand, name in shapes):
            yield f"the values of {name} are outside its limits"


def _forms(kernel: Kernel, case: Case) -> set[str]:
    usual = tensor_parameters(kernel.op, case.dtype)
    other = (t for n, t in case.inputs.items() if n in usual and usual[n].dtype != t.dtype)
    floats = (t for t in other if is_float(t.dtype) and not t.as_scalar)
    used = {
        "out": OUT in case.tensors,
        "inplace": case.inplace,
        "dtype": case.arguments.get("dtype"),
        "scalar": any(operand.as_scalar for operand in case.tensors.values()),
        "mixed": any(operand.dtype != case.dtype for operand in floats),
    }
    return {form for form, is_used in used.items() if is_used}


def _within(limits: Limits, name: str, operand: Operand, is_input: bool) -> bool:
    every = limits.values.get(EVERY) if is_input and is_float(operand.dtype) else None
    bounds = limits.values.get(name, every)
    return not bounds or bool(np.all((operand.values >= bounds[0]) & (operand.values <= bounds[1])))
