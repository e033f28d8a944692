"""Checks the errors of a campaign on a backend without the oracle or the references.

    python tests/bench/confirm_errors.py DIR

Each stored failure is rebuilt with plain torch and called in a process of its own, and must fail
as recorded. The right value of its worst element is then computed afresh: from the mpmath formula
for a pointwise op, and by torch's float64 kernel on contiguous copies for a composite one. That
kernel can share the bug, so a disagreement is for a person to settle and counts as unconfirmed.

Another backend than `torch` is called through its table, which the backend's tests check.

This shows that an error is real and how large it is. Whether rounding explains it is not checked.
"""

import argparse
import math
import multiprocessing
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import mpmath as mp
import numpy as np
import torch

from fuzzer.execute.tuning import turn_knobs
from fuzzer.kernels.backends import backend_kernel
from fuzzer.model.case import GRAD_OUTPUT, OUT, OUTPUT
from fuzzer.model.failure import USER
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.exact import exact_derivative, exact_value
from fuzzer.refs.ops import Pointwise
from fuzzer.store.folder import Folder
from fuzzer.triage.findings import read_failures

NAMESPACES = (torch.nn.functional, torch, torch.special, torch.linalg)
HALVES = (torch.float16, torch.bfloat16)
TIMEOUT_S = 120
SPARE = 2048  # elements after each tensor, to catch a store past its end
FILLERS = (math.nan, 24601.0)  # around a tensor, by the case's `poison`
AGREEMENT = 0.25  # the two right values may differ by this share of the error


@dataclass(frozen=True)
class Check:
    confirmed: bool
    text: str


def function_of(op, inplace):
    if op.facts.composition:
        casts = isinstance(op.facts, Pointwise) and op.facts.returns
        return op.facts.composition if casts else through_float32(op.facts.composition)
    function = next(getattr(space, op.name) for space in NAMESPACES if hasattr(space, op.name))
    if not inplace:
        return function
    method = getattr(torch.Tensor, f"{op.name}_", None)
    return method or (lambda *args, **kwargs: function(*args, **kwargs, inplace=True))


def through_float32(composition):
    def widen(value):
        return value.float() if getattr(value, "dtype", None) in HALVES else value

    def call(*args, **kwargs):
        result = composition(*map(widen, args), **{k: widen(v) for k, v in kwargs.items()})
        return result.to(args[0].dtype)

    return call


def laid_out(name, operand, filler, device):
    """The tensor with its recorded strides and offset, in a fresh buffer."""
    dtype, layout = getattr(torch, operand.dtype), operand.layout
    size = layout.span(operand.shape) + SPARE
    buffer = torch.full((size,), filler if dtype.is_floating_point else 0, dtype=torch.float64)
    places = torch.arange(size).as_strided(operand.shape, layout.strides, layout.offset)
    values = torch.tensor(operand.values, dtype=torch.float64)
    buffer[places.flatten()] = math.nan if name == OUT else values.flatten()
    view = buffer.to(device, dtype).as_strided(operand.shape, layout.strides, layout.offset)
    return view.detach()


def as_recorded(case, device):
    filler = FILLERS[case.poison]
    return {name: laid_out(name, t, filler, device) for name, t in case.tensors.items()}


def tested(op, failure):
    if failure.kernel.backend == "torch":
        return function_of(op, failure.case.inplace)
    kernel = backend_kernel(failure.kernel.backend, op.name)
    function = kernel.inplace if failure.case.inplace else kernel.call
    return partial(function, **turn_knobs(ExitStack(), kernel.knobs, failure.case.config))


def call(function, op, case, tensors, arguments):
    """Every result by name: the outputs, and in a backward case the gradients too."""
    leaves = {n: tensors[n].requires_grad_() for n, t in case.tensors.items() if t.grad}
    given = {k: getattr(torch, v) if k == "dtype" and v else v for k, v in arguments.items()}
    for name, tensor in tensors.items():
        if not name.startswith(GRAD_OUTPUT):
            operand = case.tensors[name]
            given[name] = float(operand.values) if operand.as_scalar else tensor
    required = [given.pop(p) for p in op.parameters if p not in op.defaults]
    returned = function(*required, **given)
    if OUT in tensors or case.inplace:
        return {OUTPUT: required[0] if case.inplace else tensors[OUT]}
    names = getattr(op.facts, "outputs", ()) or (OUTPUT,)
    values = returned if isinstance(returned, tuple | list) else (returned,)
    results = dict(zip((n for n in names if n not in op.parameters), values, strict=False))
    results |= {n: tensors[n] for n in names if n in tensors}
    if case.direction == "backward":
        heads = {n: GRAD_OUTPUT if n == names[0] else f"{GRAD_OUTPUT}.{n}" for n in results}
        roots = [n for n in results if heads[n] in tensors and results[n].requires_grad]
        gradients = torch.autograd.grad(
            [results[n] for n in roots],
            list(leaves.values()),
            [tensors[heads[n]] for n in roots],
            materialize_grads=True,
        )
        results |= {f"grad_{n}": g for n, g in zip(leaves, gradients, strict=True)}
    return results


def by_float64_kernel(op, case):
    tensors = {n: torch.tensor(t.values).contiguous() for n, t in case.tensors.items() if n != OUT}
    arguments = {k: v for k, v in case.arguments.items() if k != "dtype"}
    return call(function_of(op, case.inplace), op, case, tensors, arguments)


def by_mpmath(op, case, result, worst):
    """The gradient of a broadcast operand is a sum over every place that it reaches."""
    arrays = {name: t.values for name, t in case.tensors.items() if name != OUT}
    shape = np.broadcast_shapes(*(a.shape for a in arrays.values()))

    def at(index):
        elements = {n: np.broadcast_to(a, shape)[index].item() for n, a in arrays.items()}
        given = op.defaults | case.arguments | elements
        return [given[p] for p in op.parameters], given.get(GRAD_OUTPUT)

    if case.direction == "forward":
        return float(exact_value(op.facts.exact, at(worst)[0]))
    operand = result.removeprefix("grad_")
    chosen = np.zeros(arrays[operand].shape, bool)
    chosen[worst] = True
    places = (at(tuple(index)) for index in np.argwhere(np.broadcast_to(chosen, shape)))
    position = op.parameters.index(operand)
    with mp.workprec(192):
        terms = [head * exact_derivative(op.facts.exact, point, position) for point, head in places]
        return float(mp.fsum(terms))


def same(a, b):
    return a == b or (math.isnan(a) and math.isnan(b))


def check_value(op, failure, results):
    name, mismatch = failure.verdict.output, failure.verdict.mismatch
    got = float(results[name].detach()[mismatch.worst])
    stored, expected = (float(a[mismatch.worst]) for a in (mismatch.actual, mismatch.expected))
    if isinstance(op.facts, Pointwise):
        source, right = "mpmath", by_mpmath(op, failure.case, name, mismatch.worst)
    else:
        source = "torch's float64 kernel"
        right = float(by_float64_kernel(op, failure.case)[name].detach()[mismatch.worst])
    error = abs(got - right)
    relative = error / abs(right) if right else math.inf
    text = f"{name}: got {got:.17g}, right {right:.17g}, relative error {relative:.2g}"
    if not same(got, stored):
        return Check(False, f"{text}; the campaign got {stored:.17g}")
    contract = AGREEMENT * (error if math.isfinite(error) else abs(expected))
    if not (same(right, expected) or abs(right - expected) <= contract < math.inf):
        return Check(False, f"{text}; {source.upper()} DISAGREES with the stored {expected:.17g}")
    if same(got, float(torch.tensor(right, dtype=torch.float64).to(results[name].dtype))):
        return Check(False, f"{text}; that is the right value, rounded")
    return Check(True, text)


def memory_of(tensor):
    """A copy of the whole buffer's bytes, with a row for each element."""
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return raw.reshape(-1, tensor.element_size()).clone()


def check_memory(failure, tensor, before):
    changed = (memory_of(tensor) != before).any(1)
    if failure.verdict.kind == "out_of_bounds":
        places = torch.arange(len(changed))
        own = places.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        changed[own.flatten()] = False
    count = int(changed.sum())
    return Check(count > 0, f"{count} elements changed in the buffer of {failure.verdict.output}")


def check(failure):
    op, case, verdict = catalogue()[failure.case.op], failure.case, failure.verdict
    function = tested(op, failure)
    for earlier in case.earlier:
        call(function, op, earlier, as_recorded(earlier, failure.place.device), earlier.arguments)
    tensors = as_recorded(case, failure.place.device)
    before = {name: memory_of(tensor) for name, tensor in tensors.items()}
    try:
        results = call(function, op, case, tensors, case.arguments)
    except Exception as error:
        message = f"{type(error).__name__}: {error}".splitlines()[0]
        return Check(verdict.kind == "exception" and verdict.message.startswith(message), message)
    if verdict.mismatch:
        return check_value(op, failure, results)
    if verdict.kind in ("out_of_bounds", "input_modified") and verdict.output in tensors:
        return check_memory(failure, tensors[verdict.output], before[verdict.output])
    if verdict.kind in ("wrong_shape", "wrong_dtype"):
        result = results[verdict.output]
        dtype = str(result.dtype).removeprefix("torch.")
        seen = f"has shape {list(result.shape)}" if verdict.kind == "wrong_shape" else f"is {dtype}"
        return Check(f"{seen}, not" in verdict.message, f"{verdict.output} {seen}")
    return Check(False, f"the call returned, where the campaign saw: {verdict.kind}")


def send_check(failure, pipe):
    try:
        pipe.send(check(failure))
    except Exception as error:  # or it would pass for the kernel's crash
        pipe.send(Check(False, f"could not be checked: {error!r}"))


def check_apart(failure):
    """In a child, since the kernel may crash or hang."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=send_check, args=(failure, theirs))
    child.start()
    theirs.close()
    try:
        if not ours.poll(TIMEOUT_S):
            return Check(failure.verdict.kind == "hang", f"no answer in {TIMEOUT_S} s")
        return ours.recv()
    except EOFError:
        child.join()
        return Check(failure.verdict.kind == "crash", f"died with exit code {child.exitcode}")
    finally:
        child.kill()
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", metavar="DIR")
    folder = Folder.open(parser.parse_args().folder)
    torch.set_num_threads(1)  # as in a campaign's workers; sums depend on it
    catalogue()  # loaded once, for every child
    rows = folder.read("failures", ["id", "severity", "backend"]).to_pylist()
    ids = [row["id"] for row in rows if row["severity"] == "error" and row["backend"] != USER]
    failures = read_failures(folder, ids)
    confirmed = 0
    for failure in sorted(failures.values(), key=lambda f: (f.case.op, f.finding)):
        result = check_apart(failure)
        confirmed += result.confirmed
        word = "confirmed" if result.confirmed else "NOT CONFIRMED"
        case = failure.case
        print(f"{word:13}  {failure.finding}  {case.op} {case.dtype}  {result.text}", flush=True)
    findings = len({failure.finding for failure in failures.values()})
    print(f"{confirmed} of {len(failures)} errors confirmed, in {findings} findings")
    return int(confirmed < len(failures))


if __name__ == "__main__":
    sys.exit(main())
