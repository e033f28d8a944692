"""Runs one case and reports what happened, without judging it."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fuzzer.execute.allocations import guarding_allocations
from fuzzer.execute.buffers import (
    DTYPE_NAMES,
    TORCH_DTYPES,
    Damage,
    Guarded,
    is_addressable,
    read_bits,
    unwritten_bits,
)
from fuzzer.execute.call import prepared, site_of, written_by
from fuzzer.execute.devices import holds, is_crowded, is_out_of_memory, works
from fuzzer.execute.introspection import source_line
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.streams import arriving_late, delay_for, is_on_other_stream
from fuzzer.model.case import Case, Layout, is_buffer
from fuzzer.refs.encoding import encode
from fuzzer.refs.rounding import Array

ALLOCATED = "a tensor it allocated"


class NoRoom(Exception):
    """The device is out of memory, and this call of the kernel is not to blame."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(f"out of memory, since other work has most of that on {device.type}")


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


def run_case(kernel: Kernel, case: Case, device: torch.device, reads: bool = True) -> Outcome:
    """Unless it `reads`, the outcome tells only of an exception."""
    for earlier in case.earlier:
        outcome = run_case(kernel, earlier, device, reads)
        if outcome.exception and not works(device):
            return outcome
    if lacking := lacking_dtype(case, device):
        return Outcome(exception=NotImplementedError(f"{device.type} has no {lacking}"))
    if not is_on_other_stream(kernel, case, device):
        return _run(kernel, case, device, reads)
    # Loading code and taking memory can wait for the whole device, so a first call gets that done.
    started = time.perf_counter()
    first = _run(kernel, case, device, reads=False, delay_s=0)
    if first.exception:
        return first
    return _run(kernel, case, device, reads, delay_for(time.perf_counter() - started))


def lacking_dtype(case: Case, device: torch.device) -> str:
    if device.type == "cpu":
        return ""
    dtypes = (case.result_dtype, *(t.dtype for t in case.tensors.values()))
    return next((dtype for dtype in dtypes if not holds(device, TORCH_DTYPES[dtype])), "")


def _run(
    kernel: Kernel, case: Case, device: torch.device, reads: bool, delay_s: float | None = None
) -> Outcome:
    """With a delay, the call is on another stream than the default one."""
    try:
        buffers = _place(case, device)
    except RuntimeError as error:
        return unplaced(error, device)
    allocated: list[Guarded] = []
    operands = {
        name: float(t.values) if t.as_scalar else buffers[name].tensor
        for name, t in case.tensors.items()
    }
    try:
        with ExitStack() as stack:
            call = stack.enter_context(prepared(kernel, case, device))
            if delay_s is not None:  # guarding an allocation would wait for the stream
                stack.enter_context(arriving_late(buffers.values(), device, delay_s))
            elif kernel.is_users:
                stack.enter_context(guarding_allocations(allocated, case.poison))
            results = call(operands)
    except (Exception, SystemExit) as error:
        return raised(kernel, error, device)
    if not reads:
        return Outcome()
    outcome = returned(case, results)
    for name, buffer in [*buffers.items(), *((ALLOCATED, b) for b in allocated)]:
        note_damage(outcome, kernel, case, name, buffer.damage())
    return outcome


def unplaced(error: RuntimeError, device: torch.device) -> Outcome:
    """For an error in making a case's tensors."""
    if not is_out_of_memory(error):
        raise error
    return Outcome(exception=NoRoom(device))


def raised(kernel: Kernel, error: BaseException, device: torch.device) -> Outcome:
    if is_out_of_memory(error) and is_crowded(device):
        return Outcome(exception=NoRoom(device))
    if not kernel.is_users:
        return Outcome(exception=error)
    site, in_backward = site_of(error)
    return Outcome(exception=error, site=site, source=source_line(error), no_gradient=in_backward)


def returned(case: Case, results: Mapping[str, Any]) -> Outcome:
    outcome = Outcome({name: read(value) for name, value in results.items()})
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


def is_readable(value: Any) -> bool:
    return not _unreadable(value)


def _unreadable(value: Any) -> str:
    """What it is, unless it is a dense tensor. A stray write may have hit its sizes, too."""
    if not isinstance(value, Tensor):
        return type(value).__name__
    if value.is_nested:
        return "a nested tensor"
    if value.layout != torch.strided:
        return str(value.layout)
    if value.dtype not in DTYPE_NAMES or value.is_meta:
        return value.type()
    if type(value) is Tensor and is_addressable(value.device) and 0 not in value.shape:
        span = Layout("as_strided", value.stride(), int(value.storage_offset())).span(value.shape)
        try:
            if span * value.element_size() > value.untyped_storage().nbytes():
                return "a tensor that is larger than its storage"
        except NotImplementedError:  # as for one that has escaped from vmap
            return "a tensor without storage"
    return ""


def read(value: Any) -> Result:
    if what := _unreadable(value):
        return Result(what)
    try:
        return Result(DTYPE_NAMES[value.dtype], read_bits(value))
    except (RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error) or not works(value.device):
            raise
        return Result(f"a {type(value).__name__} that cannot be read")
