"""Where a pointwise op has several right answers, finds the one nearest to the kernel's."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fuzzer.oracle.compare import Comparison
from fuzzer.oracle.contract import nearer
from fuzzer.oracle.formula import Formula, Point, moved
from fuzzer.refs.formats import FLOAT64, FORMATS
from fuzzer.refs.rounding import round_to

_FAR = 1e150  # stands in for an infinite input, and can still be squared


def nearest_right_answer(formula: Formula, name: str, comparison: Comparison) -> Comparison:
    if formula.backward:
        return _nearest_subgradient(formula, name, comparison)
    point, floats = formula.point, formula.floats
    others = [formula.value_at(rounded) for rounded in _with_scalars_rounded(formula)]
    others += [formula.value_at(point, other) for other in formula.facts.also]
    if any(np.isinf(point[i]).any() for i in floats):
        # Where the formula is indeterminate at infinity, its limit is right too.
        far = [np.clip(v, -_FAR, _FAR) if i in floats else v for i, v in enumerate(point)]
        limit = formula.value_at(far)
        limit = np.where(np.abs(limit) >= _FAR / 2, limit * np.inf, limit)
        others.append(np.where(np.isnan(comparison.expected), limit, comparison.expected))
    for other in others:
        comparison = nearer(comparison, other)
    return comparison


def _with_scalars_rounded(formula: Formula) -> Iterator[Point]:
    """A kernel may round a scalar, or a wider 0-dim operand, to the type that it works in."""
    if formula.facts.returns:
        return
    point, working = formula.point, FORMATS[formula.case.result_dtype]
    for fmt in dict.fromkeys((working, working.compute)):
        rounded = {i: round_to(point[i], fmt) for i in formula.floats if not np.ndim(point[i])}
        if any(value != point[i] for i, value in rounded.items()):
            yield [rounded.get(i, value) for i, value in enumerate(point)]


def _nearest_subgradient(formula: Formula, name: str, comparison: Comparison) -> Comparison:
    """At a kink, anything between the slopes on its two sides is right."""
    points = [formula.point, *_with_scalars_rounded(formula)]
    tensors = [i for i in formula.floats if formula.op.parameters[i] in formula.operands]
    sides = [
        moved(point, i, np.nextafter(point[i], way))
        for point in points
        for i in tensors
        for way in (-np.inf, np.inf)
    ]
    low = high = formula.terms[name]
    for point in points[1:] + sides:
        terms = formula.terms_at(point)[name]
        low, high = np.fmin(low, terms), np.fmax(high, terms)
    nearest = np.clip(comparison.got, formula.summed(name, low), formula.summed(name, high))
    # A smooth function's slopes beside a zero are 1e-324 or so, which would only puzzle a reader.
    smooth = (comparison.expected == 0) & (np.abs(nearest) < FLOAT64.smallest_normal)
    nearest = np.where(np.isfinite(comparison.got) & ~smooth, nearest, comparison.expected)
    undefined = ~np.isfinite(formula.value_at(formula.point) + formula.terms[name] + low + high)
    return replace(comparison, expected=nearest).excusing(formula.summed(name, undefined) > 0)
