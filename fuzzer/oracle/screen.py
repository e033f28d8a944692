"""Clears, all at once, the cases of a case batch that plainly pass.

It fails nothing. What it does not clear is judged in full, so it needs to know no excuse.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from fuzzer.execute.buffers import TORCH_DTYPES
from fuzzer.execute.run import Result
from fuzzer.model.case import Case
from fuzzer.model.contract import PrecisionContract
from fuzzer.model.verdict import Verdict
from fuzzer.oracle.bias import may_be_biased
from fuzzer.oracle.compare import Comparison
from fuzzer.oracle.composite_screen import measure_all, verdicts_of
from fuzzer.oracle.judge import result_dtypes
from fuzzer.oracle.pointwise import PointwiseOracle
from fuzzer.oracle.sample_budget import QUICK
from fuzzer.oracle.tiles import tiles_of
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.encoding import decode
from fuzzer.refs.errors import Undefined
from fuzzer.refs.formats import FORMATS, Format
from fuzzer.refs.ops import Op, Pointwise
from fuzzer.refs.rounding import Array, ulp_error

Values = Mapping[str, Array]
Results = Mapping[str, Result]


@np.errstate(all="ignore")
def screen(
    op: Op, case: Case, values: Values, results: Results, count: int, contract: PrecisionContract
) -> list[Verdict | None]:
    """For the first `count` cases like `case`, with `values` along a leading axis."""
    if not (count and is_float(case.dtype) and all(v.size for v in values.values())):
        return [None] * count
    values = {name: stack[:count] for name, stack in values.items()}
    if isinstance(op.facts, Pointwise):
        return _pointwise(op, case, values, results, contract)
    return _composite(op, case, values, results)


def _composite(op: Op, case: Case, values: Values, results: Results) -> list[Verdict | None]:
    count = len(next(iter(values.values())))
    suspects: list[Verdict | None] = [None] * count
    if tiles_of(op, case):  # its reference would not fit the memory
        return suspects
    tensors = {name: torch.from_numpy(stack.copy()) for name, stack in values.items()}
    got = {
        name: torch.from_numpy(result.bits[:count]).view(TORCH_DTYPES[result.dtype])
        for name, result in results.items()
        if result.bits is not None
    }
    try:
        figures = measure_all(op, case, tensors, got)
    except (Undefined, RuntimeError):
        return suspects
    return suspects if figures is None else verdicts_of(figures.tolist())


def _pointwise(
    op: Op, case: Case, values: Values, results: Results, contract: PrecisionContract
) -> list[Verdict | None]:
    assert isinstance(op.facts, Pointwise)
    count = len(next(iter(values.values())))
    suspects: list[Verdict | None] = [None] * count
    rank = max(len(t.shape) for t in case.tensors.values())
    tensors = {
        name: replace(t, values=values[name].reshape(count, *_padded(t.shape, rank)))
        for name, t in case.tensors.items()
    }
    oracle = PointwiseOracle(op, op.facts, replace(case, tensors=tensors), QUICK, contract)
    max_ulp, rel_l2, closeness = np.zeros((3, count))
    clear, conclusive = np.ones(count, bool), np.zeros(count, bool)
    for name, stack in oracle.expected.items():
        result, operand = results.get(name), oracle.formula.operand_of.get(name)
        shape = case.tensors[operand].shape if operand else stack.shape[1:]
        if not result or result.bits is None or result.bits.shape[1:] != shape:
            return suspects
        if result.dtype not in result_dtypes(op, case, name, stack):
            return suspects
        fmt, expected = FORMATS[result.dtype], stack.reshape(count, -1)
        got = decode(result.bits[:count], result.dtype).reshape(count, -1)
        ulps, budget = np.abs(ulp_error(got, expected, fmt)).max(1), oracle.budget_ulps(fmt)
        clear &= (ulps <= budget) & ~may_be_biased(fmt, ulps, got.shape[1])
        conclusive |= expected.any(1)
        max_ulp, closeness = np.maximum(max_ulp, ulps), np.maximum(closeness, ulps / budget)
        rel_l2 = np.maximum(rel_l2, _relative_l2(got, expected, fmt))
    figures = np.stack([max_ulp, rel_l2, closeness], 1).tolist()
    return [
        Verdict("passed" if proves else "inconclusive", max_ulp=m, rel_l2=r, closeness=c)
        if passes
        else None
        for passes, proves, (m, r, c) in zip(
            clear.tolist(), conclusive.tolist(), figures, strict=True
        )
    ]


def _padded(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + shape


def _relative_l2(got: Array, expected: Array, fmt: Format) -> Array:
    error = got - expected
    wrong, size = np.einsum("ij,ij->i", error, error), np.einsum("ij,ij->i", expected, expected)
    norms = np.sqrt(wrong / size)
    for i in np.flatnonzero(~((size > 1e-200) & (size < 1e200) & np.isfinite(wrong))):
        norms[i] = Comparison(got[i], expected[i], fmt).relative(2) if error[i].any() else 0
    return np.asarray(norms)
