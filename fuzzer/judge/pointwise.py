"""The allowances of a pointwise op: a ULP budget, and a bound from its condition number."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from fuzzer.execute.reference import reference_arguments
from fuzzer.judge.compare import Breach, Comparison, Within, compare
from fuzzer.model.case import GRAD_OUTPUT, OUTPUT, Case, gradient_of
from fuzzer.refs.exact import exact_derivative, exact_value
from fuzzer.refs.formats import FLOAT32, FLOAT64, FORMATS, Format
from fuzzer.refs.ops import Function, Op, Pointwise
from fuzzer.refs.rounding import Array, round_to, spacing

_CORRECTLY_ROUNDED = 0.5 + 2.0**-20  # the excess is for the reference's own rounding
_MOST_SETTLED = 4  # elements of one result that mpmath is asked about
_FAR = 1e150  # stands in for an infinite input, and can still be squared


class PointwiseOracle:
    def __init__(self, op: Op, facts: Pointwise, case: Case) -> None:
        self._op, self._facts, self._case = op, facts, case
        self._backward = case.direction == "backward"
        self._operands = [name for name in op.parameters if name in case.tensors]
        values = {name: case.tensors[name].values for name in self._operands}
        self._point = reference_arguments(op, case.arguments, values)
        self._shape = np.broadcast_shapes(*(v.shape for v in values.values()))
        self._names = {gradient_of(n): n for n in self._operands if case.tensors[n].grad}
        self._terms = self._evaluate(self._point)
        self.expected = {name: self._reduce(name, terms) for name, terms in self._terms.items()}

    def assess(self, got: dict[str, Array], dtypes: dict[str, str]) -> Within | Breach:
        comparisons, breaches = {}, []
        closeness, conclusive = 0.0, False
        for name, expected in self.expected.items():
            comparison = compare(got[name], expected, dtypes[name])
            budget = self._budget(comparison.fmt)
            if comparison.max_ulp <= budget:
                closeness = max(closeness, comparison.max_ulp / budget)
                conclusive = conclusive or not expected.size or bool(expected.any())
            else:
                comparison = self._nearest_right_answer(name, comparison)
                breach, settled = self._breach(name, comparison)
                breaches += [breach] if breach else []
                conclusive = conclusive or settled
            comparisons[name] = comparison
        if breaches:
            return max(breaches, key=lambda breach: breach.lenient)
        return Within(comparisons, closeness, conclusive)

    def _budget(self, fmt: Format) -> float:
        """In ULPs. A gradient takes a derivative of about two steps, and a product."""
        ulps = self._facts.ulps
        if self._backward:
            return 2 * ulps + 2 if fmt.bits > 16 else 2
        if ulps > 0.5:
            return ulps if fmt.bits > 16 else 1
        # A half type's arithmetic goes through float32, and so may round twice.
        return _CORRECTLY_ROUNDED + (
            fmt.compute.unit_roundoff / fmt.unit_roundoff if fmt.bits <= 16 else 0
        )

    def _evaluate(self, point: list[Any], reference: Function | None = None) -> dict[str, Array]:
        """Each result's elements, before a broadcast gradient is summed."""
        if not self._backward:
            return {OUTPUT: self._full((reference or self._op.reference)(*point))}
        assert self._facts.derivative
        slopes = self._per_operand(self._facts.derivative(*point))
        return {
            name: self._full(self._head * slopes[operand])
            for name, operand in self._names.items()
            if slopes[operand] is not None
        }

    @cached_property
    def _head(self) -> Array:
        return self._case.tensors[GRAD_OUTPUT].values

    @cached_property
    def _value(self) -> Array:
        return self._full(self._op.reference(*self._point))

    def _per_operand(self, values: Any) -> dict[str, Any]:
        if not isinstance(values, tuple):
            return dict.fromkeys(self._operands, values)
        # An optional operand that is left out still has its place in the tuple.
        names = self._operands if len(values) == len(self._operands) else self._op.parameters
        return dict(zip(names, values, strict=False))

    def _full(self, values: Any) -> Array:
        array = np.asarray(values, np.float64)
        return array if array.shape == self._shape else np.broadcast_to(array, self._shape)

    def _reduce(self, name: str, terms: Array) -> Array:
        """Sums over the axes along which the operand was broadcast."""
        shape = self._case.tensors[self._names[name]].shape if self._backward else self._shape
        if shape == self._shape:
            return terms
        padded = (1,) * (len(self._shape) - len(shape)) + shape
        return np.asarray(terms.sum(tuple(i for i, n in enumerate(padded) if n == 1))).reshape(
            shape
        )

    def _floats(self) -> list[int]:
        return [i for i, v in enumerate(self._point) if np.asarray(v).dtype == np.float64]

    def _moved(self, index: int, value: Any) -> list[Any]:
        return [value if i == index else v for i, v in enumerate(self._point)]

    def _rounded_points(self) -> Iterator[list[Any]]:
        """A kernel may round a scalar, or a wider 0-dim operand, to the type that it works in."""
        working = FORMATS[self._case.dtype if self._facts.returns else self._case.result_dtype]
        floats = () if self._facts.returns else self._floats()
        for fmt in {working, working.compute}:
            rounded = {
                i: round_to(self._point[i], fmt) for i in floats if not np.ndim(self._point[i])
            }
            if any(value != self._point[i] for i, value in rounded.items()):
                yield [rounded.get(i, value) for i, value in enumerate(self._point)]

    def _nearest_right_answer(self, name: str, comparison: Comparison) -> Comparison:
        points = list(self._rounded_points())
        if self._backward:
            return self._nearest_subgradient(name, comparison, points)
        others = [self._evaluate(point)[OUTPUT] for point in points]
        others += [self._evaluate(self._point, other)[OUTPUT] for other in self._facts.also]
        floats = self._floats()
        if any(np.isinf(self._point[i]).any() for i in floats):
            # Where the formula is indeterminate at infinity, its limit is right too.
            far = [np.clip(v, -_FAR, _FAR) if i in floats else v for i, v in enumerate(self._point)]
            limit = self._evaluate(far)[OUTPUT]
            limit = np.where(np.abs(limit) >= _FAR / 2, limit * np.inf, limit)
            others.append(np.where(np.isnan(comparison.expected), limit, comparison.expected))
        for other in others:
            closer = replace(comparison, expected=other).distance < comparison.distance
            comparison = replace(comparison, expected=np.where(closer, other, comparison.expected))
        return comparison

    def _nearest_subgradient(
        self, name: str, comparison: Comparison, points: list[list[Any]]
    ) -> Comparison:
        """At a kink, anything between the slopes on its two sides is right."""
        sides = [
            [np.nextafter(v, way) if i == moved else v for i, v in enumerate(point)]
            for point in (self._point, *points)
            for moved, parameter in enumerate(self._op.parameters)
            if parameter in self._operands and moved in self._floats()
            for way in (-np.inf, np.inf)
        ]
        low = high = self._terms[name]
        for point in points + sides:
            terms = self._evaluate(point)[name]
            low, high = np.fmin(low, terms), np.fmax(high, terms)
        undefined = ~np.isfinite(self._value + self._terms[name] + low + high)
        nearest = np.clip(comparison.got, self._reduce(name, low), self._reduce(name, high))
        nearest = np.where(np.isfinite(comparison.got), nearest, comparison.expected)
        return replace(comparison, expected=nearest).excusing(self._reduce(name, undefined) > 0)

    def _strict(self, name: str, comparison: Comparison) -> Array:
        fmt, terms = comparison.fmt, self._terms[name]
        allowance = self._budget(fmt) * comparison.gap
        count = terms.size // max(comparison.got.size, 1)
        if count > 1:  # each term's own error, and that of adding them up in any order
            each = self._budget(fmt.compute) * spacing(terms, fmt.compute)
            adding = count * fmt.compute.unit_roundoff * np.abs(terms)
            allowance = allowance + self._reduce(name, each + adding)
        return np.nan_to_num(allowance)

    def _lenient(self, name: str, fmt: Format, strict: Array) -> Array:
        if not self._backward and (self._facts.ulps == 0 or self._facts.returns):
            # Nothing is computed, so only a flushed subnormal or a double rounding is excusable.
            flushed = _underflow(fmt) if fmt.bits > 8 else 0
            return strict * (2 if self._facts.returns else 1) + flushed
        if self._backward and FORMATS[self._case.result_dtype].bits < fmt.bits:
            fmt = FORMATS[self._case.result_dtype]
        # Half types round only where they store, a few times. Wider ones round at every step.
        error = (4 if fmt.bits <= 16 else 32) * fmt.unit_roundoff
        terms, head = self._terms[name], np.abs(self._head) if self._backward else 1
        cancels: Any = self._facts.grad_cancels if self._backward else self._facts.cancels
        cancels = cancels(*self._point) if callable(cancels) else cancels
        cancels = self._per_operand(cancels)[self._names[name]] if self._backward else cancels
        bound = error * (
            np.abs(terms) + head * np.abs(np.nan_to_num(0 if cancels is None else cancels))
        )
        for i in self._floats():
            # The smaller of the two moves: a jump on one side is no licence to be on that side.
            left, right = (
                np.abs(self._evaluate(self._moved(i, self._point[i] * (1 + step)))[name] - terms)
                for step in (-error, error)
            )
            bound = bound + np.nan_to_num(np.fmin(left, right))
        # An intermediate that underflows is then scaled by the other factors.
        factors = 1 + head * (
            1
            + sum(np.nan_to_num(np.abs(self._point[i]), posinf=0) for i in self._floats())
            * (fmt is not FORMATS["float16"])
        )
        bound = bound + _underflow(fmt) * factors
        return np.nan_to_num(2 * strict + self._reduce(name, np.nan_to_num(bound, posinf=0)))

    def _breach(self, name: str, comparison: Comparison) -> tuple[Breach | None, bool]:
        """The breach if there is one, and whether the result could be judged."""
        strict = self._strict(name, comparison)
        if comparison.ratios(strict).max(initial=0) <= 1:
            return None, True
        in_range: Array | bool = True
        if self._backward:
            overflows = ~np.isfinite(round_to(self._value, FORMATS[self._case.result_dtype]))
            overflows |= ~np.isfinite(round_to(self._terms[name], comparison.fmt))
            in_range = self._reduce(name, overflows) == 0
        judged = True
        for lenient in (True, False):
            allowance = self._lenient(name, comparison.fmt, strict) if lenient else strict
            if comparison.fmt is FLOAT64:
                comparison, judged = self._settle(name, comparison, allowance)
            if judged and comparison.ratios(allowance).max() > 1:
                return Breach(name, comparison, allowance, lenient, in_range), True
        return None, judged

    def _settle(
        self, name: str, comparison: Comparison, allowance: Array
    ) -> tuple[Comparison, bool]:
        """float64 cannot judge float64, so mpmath has the last word on the worst elements.

        Returns the comparison with only upheld suspects left, and whether that decides the matter.
        """
        ratios = comparison.ratios(allowance).ravel()
        suspects = np.flatnonzero(ratios > 1)
        if not suspects.size:
            return comparison, True
        if comparison.got.shape != self._shape:  # a sum of terms: trust only a gross error
            return comparison, bool(ratios.max() > FLOAT32.unit_roundoff**-1)
        expected = comparison.expected.copy()
        holdable_first = np.lexsort((-ratios[suspects], ~comparison.holdable.ravel()[suspects]))
        for flat in suspects[holdable_first][:_MOST_SETTLED]:
            index = np.unravel_index(flat, self._shape)
            exact = self._exact(name, index)
            if math.isfinite(exact) and abs(comparison.got[index] - exact) <= allowance[index]:
                expected[index] = exact
                continue
            if math.isclose(exact, expected[index], rel_tol=1e-3):  # not so at a kink or a pole
                expected[index] = exact
            unsettled = (ratios > 1) & (np.arange(ratios.size) != flat)
            upheld = replace(comparison, expected=expected)
            doubtful = unsettled.reshape(self._shape) & (np.abs(upheld.ulps) < 2**29)
            return upheld.excusing(doubtful), True
        return replace(comparison, expected=expected), len(suspects) <= _MOST_SETTLED

    def _exact(self, name: str, index: tuple[Any, ...]) -> float:
        point = tuple(
            np.broadcast_to(v, self._shape)[index].item() if isinstance(v, np.ndarray) else v
            for v in self._point
        )
        if not self._backward:
            return _exact(self._facts.exact, point, None, 1.0)
        position = self._op.parameters.index(self._names[name])
        return _exact(self._facts.exact, point, position, float(self._head[index]))


def _underflow(fmt: Format) -> float:
    """float16's subnormals are ordinary numbers; other formats' are often flushed to zero."""
    return (
        2 * fmt.smallest_subnormal
        if fmt.min_exponent > FLOAT32.min_exponent
        else 4 * fmt.smallest_normal
    )


@lru_cache(maxsize=1024)  # shrinking asks about one point many times
def _exact(formula: Function, point: tuple[Any, ...], position: int | None, head: float) -> float:
    if not all(math.isfinite(v) for v in point if isinstance(v, float)):
        return math.nan
    if position is None:
        return float(exact_value(formula, point))
    return float(exact_derivative(formula, point, position) * head)
