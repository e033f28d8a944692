"""Clears, all at once, the cases of a volley that the oracle would pass at first sight.

It fails nothing. What it does not clear is judged in full, so it needs to know no excuse.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fuzzer.execute.run import Result
from fuzzer.judge.bias import may_be_biased
from fuzzer.judge.compare import Comparison
from fuzzer.judge.oracle import result_dtypes
from fuzzer.judge.pointwise import PointwiseOracle
from fuzzer.judge.rigor import HASTY
from fuzzer.model.case import Case
from fuzzer.model.leeway import Leeway
from fuzzer.model.verdict import Verdict
from fuzzer.refs.encoding import decode
from fuzzer.refs.formats import FORMATS, Format
from fuzzer.refs.ops import Op, Pointwise
from fuzzer.refs.rounding import Array, ulp_error


@np.errstate(all="ignore")
def screen(
    op: Op,
    case: Case,
    values: Mapping[str, Array],
    results: Mapping[str, Result],
    count: int,
    leeway: Leeway,
) -> list[Verdict | None]:
    """For the first `count` cases like `case`, with `values` along a leading axis."""
    suspects: list[Verdict | None] = [None] * count
    if not isinstance(op.facts, Pointwise) or not count or not all(v.size for v in values.values()):
        return suspects
    rank = max(len(t.shape) for t in case.tensors.values())
    tensors = {
        name: replace(t, values=values[name][:count].reshape(count, *_padded(t.shape, rank)))
        for name, t in case.tensors.items()
    }
    oracle = PointwiseOracle(op, op.facts, replace(case, tensors=tensors), HASTY, leeway)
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
