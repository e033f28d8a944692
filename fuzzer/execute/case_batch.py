"""Runs several cases that differ only in their values, and waits for the device once.

Each tensor's cases lie side by side in one buffer, each between guards of its own.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, empty

from fuzzer.execute.allocations import guarding_allocations
from fuzzer.execute.buffers import DTYPE_NAMES, Guarded, can_share_buffer, fetch, unwritten_bits
from fuzzer.execute.call import prepared
from fuzzer.execute.devices import works
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.run import (
    ALLOCATED,
    Outcome,
    Result,
    is_readable,
    lacking_dtype,
    note_damage,
    raised,
    returned,
)
from fuzzer.execute.streams import is_on_other_stream
from fuzzer.model.case import Case, is_buffer
from fuzzer.refs.encoding import bits_dtype, encode
from fuzzer.refs.rounding import Array


@dataclass
class CaseBatch:
    results: dict[str, Result]  # with a leading axis, of the first `regular` cases
    regular: int
    odd: Outcome | None = None  # of the case after those. Any later ones do not count

    def outcome(self, index: int) -> Outcome:
        if index == self.regular and self.odd:
            return self.odd
        every = self.results.items()
        return Outcome(
            {n: Result(r.dtype, r.bits[index, ...]) for n, r in every if r.bits is not None}
        )


def can_batch(kernel: Kernel, case: Case, device: torch.device) -> bool:
    if is_on_other_stream(kernel, case, device) or lacking_dtype(case, device):
        return False
    return all(can_share_buffer(t.layout, t.shape, device) for t in case.tensors.values())


class _Stacks:
    """Copies each call's results at once, since a kernel may return the same memory again."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._count, self._device = count, device
        self.tensors: dict[str, Tensor] = {}
        self._rows: dict[str, tuple[Tensor, ...]] = {}
        self.kept = 0

    def keep(self, results: Mapping[str, Any]) -> bool:
        """False if they are not tensors like the first call's."""
        if not results or not all(map(is_readable, results.values())):
            return False
        if not self.kept:
            for name, value in results.items():
                shape = (self._count, *value.shape)
                self.tensors[name] = empty(shape, dtype=value.dtype, device=self._device)
                self._rows[name] = self.tensors[name].unbind()
        if results.keys() != self._rows.keys():
            return False
        for name, value in results.items():
            row = self._rows[name][self.kept]
            if row.shape != value.shape or row.dtype != value.dtype:
                return False
            row.copy_(value.detach())
        self.kept += 1
        return True


def run_case_batch(
    kernel: Kernel,
    case: Case,
    values: Mapping[str, Array],
    poisons: list[int],
    device: torch.device,
    calling: Callable[[int], AbstractContextManager[None]],
) -> CaseBatch:
    """Cases like `case`, with `values` along a leading axis. `calling` goes around each call."""
    buffers, columns = {}, {}
    for serial, (name, t) in enumerate(case.tensors.items()):
        if t.as_scalar:
            columns[name] = values[name].tolist()
        else:
            bits = unwritten_bits(t.dtype) if is_buffer(name) else encode(values[name], t.dtype)
            buffers[name] = Guarded(bits, t.shape, t.dtype, t.layout, poisons, device, serial)
            columns[name] = buffers[name].tensors
    stacks, odd, index = _Stacks(len(poisons), device), None, 0
    allocated: list[list[Guarded]] = []
    watched = guarding_allocations if kernel.is_users else lambda *_: nullcontext()
    try:
        with ExitStack() as stack:
            call = stack.enter_context(prepared(kernel, case, device))
            stack.enter_context(watched([], 0))
            for index, operands in enumerate(zip(*columns.values(), strict=True)):
                allocated.append([])
                with calling(index), watched(allocated[-1], poisons[index]):
                    results = call(dict(zip(columns, operands, strict=True)))
                    if not stacks.keep(results):
                        odd = returned(case, results)
                        break
            with calling(index):
                stack.close()  # this waits for the device
    except (Exception, SystemExit) as error:
        odd = raised(kernel, error)
        stacks.kept = index
        if not works(device):
            return CaseBatch({}, 0, odd)
    guards = [(name, 0, buffer) for name, buffer in buffers.items()]
    guards += [(ALLOCATED, i, buffer) for i, own in enumerate(allocated) for buffer in own]
    return _gathered(kernel, case, stacks, guards, odd)


def _gathered(
    kernel: Kernel,
    case: Case,
    stacks: _Stacks,
    guards: list[tuple[str, int, Guarded]],
    odd: Outcome | None,
) -> CaseBatch:
    """`guards` has the name of each buffer, and the number of its first case."""
    near = [guard for guard in guards if guard[2].is_poisoned]
    fetched = fetch([*stacks.tensors.values(), *(buffer.memory for *_, buffer in near)])
    case_batch = CaseBatch({}, stacks.kept, odd)
    for (name, tensor), data in zip(stacks.tensors.items(), fetched, strict=False):
        dtype = DTYPE_NAMES[tensor.dtype]
        case_batch.results[name] = Result(dtype, data.view(bits_dtype(dtype)).reshape(tensor.shape))
    harm: dict[int, Outcome] = {}
    for (name, first, buffer), data in zip(near, fetched[len(stacks.tensors) :], strict=True):
        for i, damage in buffer.damages(data).items():
            note_damage(harm.setdefault(first + i, Outcome()), kernel, case, name, damage)
    if harmed := [i for i, outcome in harm.items() if outcome.overrun or outcome.modified]:
        case_batch.regular = min(*harmed, stacks.kept - (odd is None))
        case_batch.odd = harm[min(harmed)]
    return case_batch
