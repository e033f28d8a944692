"""float64 cannot judge float64 to an ULP, so mpmath has the last word on the worst elements."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from fuzzer.oracle.compare import Comparison
from fuzzer.oracle.formula import Formula
from fuzzer.refs.exact import exact_derivative, exact_value
from fuzzer.refs.ops import Function
from fuzzer.refs.rounding import Array

_MOST_ASKED = 4  # elements of one result
_BEYOND_DOUBT = 2**29  # ULPs: a float32 ULP, to which tests hold every reference


def recheck(
    formula: Formula, name: str, comparison: Comparison, allowance: Array
) -> tuple[Comparison, bool]:
    """The comparison with only upheld suspects left, and whether that decides the matter."""
    ratios = comparison.ratios(allowance).ravel()
    suspects = np.flatnonzero(ratios > 1)
    if not suspects.size:
        return comparison, True
    if comparison.got.shape != formula.shape:  # a sum of terms, not one point
        return comparison, bool(ratios.max() > _BEYOND_DOUBT / 32)
    expected = comparison.expected.copy()
    holdable_first = np.lexsort((-ratios[suspects], ~comparison.holdable.ravel()[suspects]))
    for flat in suspects[holdable_first][:_MOST_ASKED]:
        index = np.unravel_index(flat, formula.shape)
        exact = _exact_at(formula, name, index)
        if math.isfinite(exact) and abs(comparison.got[index] - exact) <= allowance[index]:
            expected[index] = exact
            continue
        if math.isclose(exact, expected[index], rel_tol=1e-3):  # not so at a kink or a pole
            expected[index] = exact
        upheld = replace(comparison, expected=expected)
        unasked = ((ratios > 1) & (np.arange(ratios.size) != flat)).reshape(formula.shape)
        return upheld.excusing(unasked & (np.abs(upheld.ulps) < _BEYOND_DOUBT)), True
    return replace(comparison, expected=expected), len(suspects) <= _MOST_ASKED


def _exact_at(formula: Formula, name: str, index: tuple[Any, ...]) -> float:
    point = tuple(
        np.broadcast_to(v, formula.shape)[index].item() if isinstance(v, np.ndarray) else v
        for v in formula.point
    )
    if not all(math.isfinite(v) for v in point if isinstance(v, float)):
        return math.nan
    if not formula.backward:
        return float(_exact(formula.facts.exact, point, None))
    position = formula.op.parameters.index(formula.operand_of[name])
    return float(_exact(formula.facts.exact, point, position) * float(formula.head[index]))


@lru_cache(maxsize=1024)  # shrinking asks about one point many times
def _exact(textbook: Function, point: tuple[Any, ...], position: int | None) -> Any:
    if position is None:
        return exact_value(textbook, point)
    return exact_derivative(textbook, point, position)
