"""The screen for large cases, on the kernel's own device. The host gets a few figures of each."""

from dataclasses import replace
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from fuzzer.execute.buffers import DTYPE_NAMES, can_poison
from fuzzer.execute.devices import holds, is_out_of_memory, works
from fuzzer.execute.run import lacking_dtype
from fuzzer.model.case import GRAD_OUTPUT, OUTPUT, Case, is_buffer
from fuzzer.model.contract import PrecisionContract
from fuzzer.model.verdict import Verdict
from fuzzer.oracle.composite_screen import (
    Figures,
    Stacks,
    combined,
    is_alike,
    measure,
    measure_all,
    verdicts_of,
)
from fuzzer.oracle.pointwise import PointwiseOracle
from fuzzer.oracle.reference import reference_arguments
from fuzzer.oracle.resident import NotResident, Resident, agree
from fuzzer.oracle.sample_budget import QUICK
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.errors import Undefined
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.ops import Op, Pointwise
from fuzzer.refs.rounding import Array

_AUDITED = 64  # elements of a pointwise case, whose reference the host evaluates too
_FIGURES = len(Figures._fields)
_HOST_ONLY: WeakSet[Op] = WeakSet()  # references that torch has no functions for


def can_screen_on(device: torch.device, op: Op, case: Case) -> bool:
    """A float64 kernel would be held against little but itself."""
    return (
        op not in _HOST_ONLY
        and is_float(case.dtype)
        and "float64" not in (case.dtype, case.result_dtype)
        and holds(device, torch.float64)
        and not lacking_dtype(case, device)
        and all(can_poison(t.layout, t.shape) and 0 not in t.shape for t in case.tensors.values())
    )


class DeviceScreen:
    """For cases like one. Of that only the shapes count, and not the values."""

    def __init__(self, op: Op, case: Case, contract: PrecisionContract) -> None:
        self._op, self._case, self._contract = op, case, contract
        self._names = [name for name in case.tensors if not is_buffer(name)]
        self.has_met_odd_results = False  # of a wrong shape or dtype

    def measure(self, inputs: Stacks, results: Stacks) -> Tensor | None:
        """None leaves them all to the host."""
        device = next(iter(results.values())).device
        try:
            wide = {name: _widened(inputs[name]) for name in self._names}
            if isinstance(self._op.facts, Pointwise):
                figures = self._pointwise(wide, results)
            else:
                with device:  # for the constants that a reference makes
                    figures = measure_all(self._op, self._case, wide, results)
        except (NotResident, Undefined, RuntimeError, AttributeError, TypeError) as error:
            if not works(device):
                raise
            if isinstance(self._op.facts, Pointwise) and not is_out_of_memory(error):
                _HOST_ONLY.add(self._op)
            return None
        self.has_met_odd_results = figures is None
        return figures

    @np.errstate(all="ignore")
    def verdicts(self, figures: Array) -> list[Verdict | None]:
        verdicts = verdicts_of(figures[:, :_FIGURES].tolist())
        if not isinstance(self._op.facts, Pointwise):
            return verdicts
        pairs = zip(verdicts, figures[:, _FIGURES:], strict=True)
        return [verdict if verdict and self._passes_audit(row) else None for verdict, row in pairs]

    def _passes_audit(self, row: Array) -> bool:
        columns = list(row.reshape(-1, _AUDITED))
        ours = self._oracle(columns[: len(self._names)]).formula.terms.values()
        pairs = zip(columns[len(self._names) :], ours, strict=True)
        return all(agree(theirs, own, self._case.result_dtype) for theirs, own in pairs)

    @np.errstate(all="ignore")
    def _oracle(self, values: list[Array]) -> PointwiseOracle:
        op, case = self._op, self._case
        assert isinstance(op.facts, Pointwise)
        given = zip(self._names, values, strict=True)
        case = replace(case, tensors={n: replace(case.tensors[n], values=v) for n, v in given})
        return PointwiseOracle(op, op.facts, case, QUICK, self._contract)

    def _pointwise(self, wide: Stacks, results: Stacks) -> Tensor | None:
        op, case, oracle = self._op, self._case, self._oracle([np.ones(1)] * len(wide))
        formula, rank = oracle.formula, max(t.ndim for t in wide.values())
        padded = {n: t[(slice(None), *[None] * (rank - t.ndim))] for n, t in wide.items()}
        full = dict(zip(padded, torch.broadcast_tensors(*padded.values()), strict=True))
        given = {name: Resident(full[name]) for name in formula.operands}
        point, first = reference_arguments(op, case.arguments, given), given[formula.operands[0]]
        if formula.backward:
            assert formula.facts.derivative
            slopes = formula.by_gradient(formula.facts.derivative(*point))
            terms = {name: first.beside(slopes[name]) * full[GRAD_OUTPUT] for name in formula.terms}
        else:
            terms = {OUTPUT: first.beside(op.reference(*point)).double().expand_as(first.tensor)}
        figures = []
        for name, right in terms.items():
            if operand := formula.operand_of.get(name):
                right = right.sum_to_size(padded[operand].shape).reshape(wide[operand].shape)
            if not is_alike(op, case, name, results.get(name), right):
                return None
            fmt = FORMATS[DTYPE_NAMES[results[name].dtype]]
            cancelled = None
            if formula.facts.grad_cancels if operand else formula.facts.cancels:
                cancelled = full[GRAD_OUTPUT].abs() if operand else torch.ones_like(right)
                cancelled = cancelled.sum_to_size(padded[operand].shape) if operand else cancelled
            figures.append(measure(results[name], right, fmt, cancelled, oracle.budget_ulps(fmt)))
        samples = map(_sample, (*full.values(), *terms.values()))
        return torch.cat([combined(figures), *samples], 1)


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point():
        return tensor.double()
    return tensor if tensor.dtype == torch.bool else tensor.long()


def _sample(stack: Tensor) -> Tensor:
    rows = stack.reshape(len(stack), -1)
    places = torch.arange(_AUDITED, device=stack.device) * (rows.shape[1] - 1) // (_AUDITED - 1)
    return rows[:, places].double()
