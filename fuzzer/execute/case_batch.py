"""Runs several cases that differ only in their values. The host waits for the device twice.

Each small tensor's cases lie side by side in one buffer, each between guards of its own.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, empty

from fuzzer.execute.allocations import guarding_allocations
from fuzzer.execute.buffers import (
    DTYPE_NAMES,
    Guarded,
    GuardedOnDevice,
    fetch,
    is_addressable,
    is_small,
    unwritten_bits,
)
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
    read,
    returned,
    unplaced,
)
from fuzzer.execute.streams import arriving_late, delay_for, is_on_other_stream
from fuzzer.model.case import Case, is_buffer
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.encoding import bits_dtype, encode
from fuzzer.refs.rounding import Array

Values = Mapping[str, Any]
"""For each tensor, along a leading axis: values on the host, or their bits on the device."""

Calling = Callable[[int], AbstractContextManager[None]]
"""Goes around each call, and gets its number."""

Measure = Callable[[dict[str, Tensor], dict[str, Tensor]], Tensor | None]
"""From stacks of inputs and of results on the device, to float64 figures there, a row for each."""


@dataclass
class CaseBatch:
    results: dict[str, Result]  # with a leading axis, of the first `regular` cases
    regular: int
    odd: Outcome | None = None  # of the case after those. Any later ones do not count
    on_device: dict[str, Tensor] = field(default_factory=dict)  # in place of `results`
    figures: Array | None = None  # from the `Measure`
    kernel_s: float = 0

    def outcome(self, index: int) -> Outcome:
        if index == self.regular and self.odd:
            return self.odd
        if self.on_device:
            return Outcome({n: read(stack[index]) for n, stack in self.on_device.items()})
        every = self.results.items()
        return Outcome(
            {n: Result(r.dtype, r.bits[index, ...]) for n, r in every if r.bits is not None}
        )


def can_batch(case: Case, device: torch.device) -> bool:
    """With the results on the host."""
    are_small = all(is_small(t.layout, t.shape) for t in case.tensors.values())
    return is_float(case.dtype) and are_small and not lacking_dtype(case, device)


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
    values: Values,
    poisons: list[int],
    device: torch.device,
    calling: Calling,
    measure: Measure | None = None,
) -> CaseBatch:
    """Cases like `case`. With a `measure`, their results stay on the device."""

    def called(delay_s: float | None) -> _Calls:
        calls = _Calls(kernel, case, poisons, device)
        try:
            calls.place(values, on_device=measure is not None)
        except RuntimeError as error:
            calls.odd = unplaced(error, device)
        else:
            calls.run(calling, delay_s)
        return calls

    # Loading code and taking memory can wait for the whole device, so a first round gets that done.
    is_late = is_on_other_stream(kernel, case, device)
    calls = called(0 if is_late else None)
    if is_late and not calls.odd:
        calls = called(delay_for(calls.took_s))
    if calls.odd and calls.odd.exception and not (calls.stacks.kept and works(device)):
        return CaseBatch({}, 0, calls.odd)
    return calls.gathered(measure)


class _Calls:
    def __init__(
        self, kernel: Kernel, case: Case, poisons: list[int], device: torch.device
    ) -> None:
        self._kernel, self._case, self._poisons, self._device = kernel, case, poisons, device
        self._columns: dict[str, list[Any]] = {}
        self._guards: list[tuple[str, int, Guarded]] = []  # with the number of the first case
        self.stacks = _Stacks(len(poisons), device)
        self.odd: Outcome | None = None
        self.took_s = 0.0

    def place(self, values: Values, on_device: bool) -> None:
        device, kind = self._device, GuardedOnDevice if on_device else Guarded
        for serial, (name, t) in enumerate(self._case.tensors.items()):
            if t.as_scalar:
                self._columns[name] = values[name].tolist()
                continue
            bits = unwritten_bits(t.dtype) if is_buffer(name) else values[name]
            bits = bits if isinstance(bits, int | Tensor) else encode(bits, t.dtype)
            form = t.shape, t.dtype, t.layout
            if is_addressable(device) and not on_device:
                own = [Guarded(bits, *form, self._poisons, device, serial)]
            else:
                own = [
                    kind(bits if isinstance(bits, int) else bits[i, ...], *form, p, device, serial)
                    for i, p in enumerate(self._poisons)
                ]
            self._guards += [(name, i, buffer) for i, buffer in enumerate(own)]
            self._columns[name] = [tensor for buffer in own for tensor in buffer.tensors]

    def run(self, calling: Calling, delay_s: float | None) -> None:
        """With a delay, the calls are on another stream than the default one."""
        kernel, case, index, started = self._kernel, self._case, 0, time.perf_counter()
        allocated: list[list[Guarded]] = []
        is_watched = kernel.is_users and delay_s is None  # that would wait for the stream
        watched = guarding_allocations if is_watched else lambda *_: nullcontext()
        try:
            with ExitStack() as stack:
                call = stack.enter_context(prepared(kernel, case, self._device))
                if delay_s is not None:
                    buffers = (buffer for *_, buffer in self._guards)
                    stack.enter_context(arriving_late(buffers, self._device, delay_s))
                stack.enter_context(watched([], 0))
                for index, operands in enumerate(zip(*self._columns.values(), strict=True)):
                    allocated.append([])
                    with calling(index), watched(allocated[-1], self._poisons[index]):
                        results = call(dict(zip(self._columns, operands, strict=True)))
                        if not self.stacks.keep(results):
                            self.odd = returned(case, results)
                            break
                with calling(index):
                    stack.close()  # this waits for the device
        except (Exception, SystemExit) as error:
            self.odd, self.stacks.kept = raised(kernel, error, self._device), index
        self._guards += [(ALLOCATED, i, each) for i, own in enumerate(allocated) for each in own]
        self.took_s = time.perf_counter() - started

    def gathered(self, measure: Measure | None) -> CaseBatch:
        stacks, kept = self.stacks.tensors, self.stacks.kept
        case_batch = CaseBatch({}, kept, self.odd, kernel_s=self.took_s)
        near = [guard for guard in self._guards if guard[2].is_poisoned]
        evidence = [buffer.evidence() for *_, buffer in near]
        if measure:
            case_batch.on_device = stacks
            figures = kept and measure(self._inputs(), {n: t[:kept] for n, t in stacks.items()})
            fetched = fetch([*evidence, figures] if isinstance(figures, Tensor) else evidence)
            for data in fetched[len(near) :]:
                case_batch.figures = data.copy().view(float).reshape(kept, -1)
            self._note_harm(case_batch, near, fetched)
            return case_batch
        fetched = fetch([*stacks.values(), *evidence])
        for (name, tensor), data in zip(stacks.items(), fetched, strict=False):
            dtype = DTYPE_NAMES[tensor.dtype]
            bits = data.view(bits_dtype(dtype)).reshape(tensor.shape)
            case_batch.results[name] = Result(dtype, bits)
        self._note_harm(case_batch, near, fetched[len(stacks) :])
        return case_batch

    def _inputs(self) -> dict[str, Tensor]:
        """As they were before the calls."""
        originals: dict[str, list[Tensor]] = {}
        for name, first, buffer in self._guards:
            if name != ALLOCATED and first < self.stacks.kept:
                assert isinstance(buffer, GuardedOnDevice)
                originals.setdefault(name, []).append(buffer.original)
        for name in self._columns.keys() - originals.keys():
            numbers = self._columns[name][: self.stacks.kept]
            wide = (torch.full((), x, dtype=torch.float64, device=self._device) for x in numbers)
            originals[name] = list(wide)
        return {name: torch.stack(own) for name, own in originals.items()}

    def _note_harm(
        self, case_batch: CaseBatch, guards: list[tuple[str, int, Guarded]], fetched: list[Array]
    ) -> None:
        harm: dict[int, Outcome] = {}
        for (name, first, buffer), data in zip(guards, fetched, strict=False):
            for i, damage in buffer.damages(data).items():
                outcome = harm.setdefault(first + i, Outcome())
                note_damage(outcome, self._kernel, self._case, name, damage)
        if harmed := [i for i, outcome in harm.items() if outcome.overrun or outcome.modified]:
            case_batch.regular = min(*harmed, self.stacks.kept - (self.odd is None))
            case_batch.odd = harm[min(harmed)]
