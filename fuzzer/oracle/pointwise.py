"""The allowances of a pointwise op: a ULP budget, and a bound from its condition number."""

from dataclasses import replace
from typing import Any

import numpy as np

from fuzzer.model.case import Case
from fuzzer.model.contract import NO_CONTRACT, PrecisionContract
from fuzzer.model.realism import realistic_points
from fuzzer.model.verdict import UNUSUAL
from fuzzer.oracle import decisive
from fuzzer.oracle.answers import nearest_right_answer
from fuzzer.oracle.compare import Breach, Comparison, Within, compare
from fuzzer.oracle.contract import admitting_flushed, flushed_cases, narrow_format, nearer
from fuzzer.oracle.decisive import GROSS, Grading
from fuzzer.oracle.formula import Formula, moved
from fuzzer.oracle.recheck import recheck
from fuzzer.oracle.sample_budget import SampleBudget
from fuzzer.refs.formats import FLOAT16, FLOAT64, FORMATS, Format
from fuzzer.refs.ops import Op, Pointwise
from fuzzer.refs.rounding import Array, round_to, spacing

# Unequal, so that no periodic function comes back to its value at every one of them.
# The short ones are for a pole that the others would step over.
_STEPS = (-1, 1, -0.38, 0.62, -0.03, 0.03)


class PointwiseOracle:
    def __init__(
        self,
        op: Op,
        facts: Pointwise,
        case: Case,
        sampling: SampleBudget,
        contract: PrecisionContract = NO_CONTRACT,
    ) -> None:
        self._facts, self._sampling = facts, sampling
        self.formula = formula = Formula(op, facts, case)
        self._result_fmt = FORMATS[case.result_dtype]
        self._contract = contract
        self._declared_ulps = None if formula.backward else contract.ulps
        self._narrow = narrow_format(contract, case.dtype) if self._declared_ulps is None else None
        self.expected = {name: formula.summed(name, t) for name, t in formula.terms.items()}

    def assess(self, got: dict[str, Array], dtypes: dict[str, str]) -> Within | Breach:
        comparisons, breaches = {}, []
        closeness, conclusive = 0.0, False
        for name, expected in self.expected.items():
            comparison = compare(got[name], expected, dtypes[name])
            budget, rechecked = self.budget_ulps(comparison.fmt), True
            if comparison.max_ulp <= budget:
                closeness = max(closeness, comparison.max_ulp / budget)
            else:
                comparison = self._admit(name, comparison)
                breach, rechecked = self._breach(name, comparison)
                breaches += [breach] if breach else []
            conclusive |= rechecked and comparison.proves_something(0)
            comparisons[name] = comparison
        if breaches:
            return min(breaches, key=lambda breach: breach.rank)
        fitted = tuple(
            name
            for name, c in comparisons.items()
            if c.expected is not self.expected[name]
            and (np.abs(c.expected - self.expected[name]) > c.gap / 100).any()
        )
        return Within(comparisons, closeness, conclusive, fitted)

    def grade(self, name: str, comparison: Comparison) -> tuple[Comparison, Array]:
        """Each element on its own: against its nearest right answer, and with its place in
        `SEVERITIES`, or one past them if it passes."""
        comparison = self._admit(name, comparison)
        strict = self._strict(name, comparison)
        grades = np.where(comparison.ratios(strict) > 1, 2, 3)
        if (grades < 3).any():
            lenient = self._lenient(name, comparison.fmt, strict)
            gross = (comparison.ratios(lenient) > 1) & (comparison.distance >= self._bar(lenient))
            if gross.any():
                plain = self._is_in_range(name, comparison) & self._is_realistic(name)
                for operand in self.formula.case.tensors.values():
                    plain = plain & ~operand.unusual()
                grades = np.where(gross, np.where(plain, 0, 1), grades)
        return comparison, grades

    def _admit(self, name: str, comparison: Comparison) -> Comparison:
        comparison = nearest_right_answer(self.formula, name, comparison)
        return self._admit_flushed(name, comparison) if self._contract.flush_to_zero else comparison

    def _is_in_range(self, name: str, comparison: Comparison) -> Array:
        in_range = comparison.holdable & self._in_range(name, comparison.fmt)
        if self._narrow is FLOAT16:
            return in_range & self._in_half_range(name, comparison)
        return in_range

    def _is_realistic(self, name: str) -> Array:
        points = realistic_points(self.formula.case, self._contract)
        return np.asarray(
            self.formula.summed(name, np.broadcast_to(~points, self.formula.shape)) == 0
        )

    def _bar(self, lenient: Array) -> Array:
        """The least gross error. Where nothing rounds, or a budget is declared, any error is."""
        return lenient * (GROSS if self._computes and self._declared_ulps is None else 1)

    def _graded(self, name: str, comparison: Comparison, lenient: Array) -> Breach:
        grading = Grading(name, comparison, lenient)
        bar = lenient if decisive.is_scaled(comparison) else self._bar(lenient)
        grading.exceed(bar, decisive.SLIGHT)
        grading.require(self.formula.case.is_ordinary, UNUSUAL)
        grading.require(self._is_in_range(name, comparison), decisive.OUT_OF_RANGE)
        grading.require(self._is_realistic(name), decisive.UNREALISTIC)
        return grading.breach()

    def _admit_flushed(self, name: str, comparison: Comparison) -> Comparison:
        for case in flushed_cases(self.formula.case):
            formula = Formula(self.formula.op, self._facts, case)
            other = replace(comparison, expected=formula.summed(name, formula.terms[name]))
            comparison = nearer(comparison, nearest_right_answer(formula, name, other).expected)
        return admitting_flushed(comparison, self.budget_ulps(comparison.fmt))

    def _breach(self, name: str, comparison: Comparison) -> tuple[Breach | None, bool]:
        """The breach if there is one, and whether the result could be judged."""
        strict, judged = self._strict(name, comparison), True
        if comparison.ratios(strict).max(initial=0) <= 1:
            return None, judged
        lenient = self._lenient(name, comparison.fmt, strict)
        for allowance in (lenient, strict) if self._sampling.strict else (lenient,):
            if comparison.fmt is FLOAT64 and self._sampling.rechecks:
                comparison, judged = recheck(self.formula, name, comparison, allowance)
            if judged and comparison.ratios(allowance).max() > 1:
                if allowance is lenient:
                    return self._graded(name, comparison, lenient), True
                grossness = float(comparison.ratios(self._bar(lenient)).max())
                return Breach.of_accuracy(name, comparison, strict, grossness), True
        return None, judged

    def budget_ulps(self, fmt: Format) -> float:
        ulps, half = self._facts.ulps, fmt.bits <= 16
        if self.formula.backward:  # a derivative of about two steps, and a product
            return max(2 if half else 2 * ulps + 2, self._contract.ulps or 0)
        if ulps > 0.5 and self._declared_ulps is None:
            return 1 if half else ulps
        # Correct rounding, but a half type goes through float32 first and the reference rounds too.
        slack = fmt.compute.unit_roundoff / fmt.unit_roundoff if half else 2.0**-20
        return max(0.5, self._declared_ulps or 0) + slack

    def _strict(self, name: str, comparison: Comparison) -> Array:
        fmt, terms = comparison.fmt, self.formula.terms[name]
        allowance = self.budget_ulps(fmt) * comparison.gap
        count = terms.size // max(comparison.got.size, 1)
        if count > 1:  # each term's own error, and that of adding them up in any order
            compute = self._narrow or fmt.compute
            each = self.budget_ulps(compute) * spacing(terms, compute)
            adding = count * compute.unit_roundoff * np.abs(terms)
            allowance = allowance + self.formula.summed(name, each + adding)
        # Arithmetic in a half type rounds at every step, so its usual formulas cancel by right.
        # The lenient allowance is twice this.
        if self._narrow and (self._computes or self._narrow.name != self.formula.case.dtype):
            allowance = allowance + self._bound(name, self._narrow)
        if self._contract.flush_to_zero and self._computes:
            allowance = allowance + self.formula.summed(name, _finite(self._flushed(name, fmt)))
        return np.asarray(np.nan_to_num(allowance))

    @property
    def _computes(self) -> bool:
        return self.formula.backward or not (self._facts.ulps == 0 or self._facts.returns)

    def _lenient(self, name: str, fmt: Format, strict: Array) -> Array:
        facts = self._facts
        if self._declared_ulps is not None:
            return strict
        if not self._computes:
            # Nothing is computed, so only a flushed subnormal or a double rounding is excusable.
            flushed = 0 if fmt.min_exponent >= FLOAT16.min_exponent else fmt.smallest_normal
            return np.asarray(strict * (2 if facts.returns or self._narrow else 1) + flushed)
        fmt = min(fmt, self._result_fmt, key=lambda f: f.bits)
        bound = 0 if fmt is self._narrow else self._bound(name, fmt)  # `strict` has that one
        return np.asarray(np.nan_to_num(2 * strict + bound))

    def _bound(self, name: str, fmt: Format) -> Array:
        """What the op's usual formulas can lose in that format."""
        formula = self.formula
        # Half types round only where they store, a few times. Wider ones round at every step.
        error = (4 if fmt.bits <= 16 else 32) * fmt.unit_roundoff
        size = np.abs(formula.terms[name]) + np.abs(formula.head * self._cancels(name))
        bound = error * size + self._sensitivity(name, error, fmt) + self._underflow(name, fmt)
        return formula.summed(name, _finite(bound))

    def _cancels(self, name: str) -> Any:
        formula = self.formula
        declared: Any = self._facts.grad_cancels if formula.backward else self._facts.cancels
        size = declared(*formula.point) if callable(declared) else declared
        size = formula.by_gradient(size)[name] if formula.backward else size
        return np.nan_to_num(0 if size is None else size)

    def _sensitivity(self, name: str, error: float, fmt: Format) -> Array:
        """How far the result moves when each input in turn is off by `error`."""
        formula, total = self.formula, np.zeros(self.formula.shape)
        for i in formula.floats:
            x = formula.point[i]
            reach = np.sign(x) * np.maximum(error * np.abs(x), fmt.smallest_subnormal / 2)
            near = (formula.terms_at(moved(formula.point, i, x + s * reach)) for s in _STEPS)
            total += np.max([_finite(np.abs(t[name] - formula.terms[name])) for t in near], axis=0)
        return total

    def _underflow(self, name: str, fmt: Format) -> Any:
        """An intermediate that underflows, scaled by the factors that come after it."""
        formula = self.formula
        factors = 1 + np.abs(formula.head)
        if formula.backward:
            factors = factors + _finite(np.abs(formula.slopes_at(formula.point)[name]))
        if fmt is FLOAT16:  # its subnormals are ordinary numbers, so it may only round
            # The product of the cotangent and an input may be such an intermediate.
            first_steps = (np.abs(formula.head * formula.point[i]) for i in formula.floats)
            lost = sum(np.minimum(_finite(fmt.smallest_subnormal / s), 1) for s in first_steps)
            # So may the rest of a term, of which another operand is the last factor.
            own = formula.operand_of.get(name)
            others = (formula.point[i] for i in formula.floats if formula.op.parameters[i] != own)
            last = fmt.smallest_subnormal * sum(np.abs(formula.head * x) for x in others)
            size = np.abs(formula.terms[name])
            rounded = formula.backward * (lost * size + np.minimum(last, size))
            return 2 * fmt.smallest_subnormal * factors + rounded
        inputs = 1 + sum(_finite(np.abs(formula.point[i])) for i in formula.floats)
        return 4 * fmt.smallest_normal * np.minimum(factors * inputs, 2.0**64)

    def _flushed(self, name: str, fmt: Format) -> Any:
        """The same for a declared flush, which a saved output or a term of a gradient can meet."""
        formula, compute = self.formula, self._narrow or fmt.compute
        stored = fmt.smallest_normal * (1 + np.abs(formula.head)) * formula.backward
        if compute is FLOAT16:
            return stored + self._underflow(name, compute) / (2 * compute.unit_roundoff)
        return stored + self._underflow(name, compute)

    def _in_half_range(self, name: str, comparison: Comparison) -> Array:
        """Where float16's range cannot be what spoiled the result.

        The usual formulas take squares, cubes and exp(2x). Once a square is subnormal, all that
        follows is coarse. An overflow ends as infinity, NaN, or a zero after a division.
        """
        formula = self.formula
        sizes = [np.abs(v) for v in (*(formula.point[i] for i in formula.floats), formula.head)]
        top = FLOAT16.largest
        lost = ~(2 * np.abs(formula.terms[name]) <= top)
        large = np.zeros(formula.shape, bool)
        for size in sizes:
            lost = lost | (size > top) | ((size > 0) & (size**2 < FLOAT16.smallest_normal))
            large = large | (2 * size > np.log(top)) | ((size > 0) & (size**3 < 1 / top))
        overflowed = ~np.isfinite(comparison.got) | (comparison.got == 0)
        spoiled = formula.summed(name, lost) + overflowed * formula.summed(name, large)
        return np.asarray(spoiled == 0)

    def _in_range(self, name: str, fmt: Format) -> Array | bool:
        """Where the op's value, its derivative and each term of a gradient are all well in range.

        A gradient is built from these, and in the top binade a rounding can overflow any of them.
        """
        formula = self.formula
        if not formula.backward:
            return True
        held = np.isfinite(round_to(2 * formula.value_at(formula.point), self._result_fmt))
        for values in (formula.slopes_at(formula.point)[name], formula.terms[name]):
            held &= np.isfinite(round_to(2 * values, fmt))
        return np.asarray(formula.summed(name, ~held) == 0)


def _finite(values: Any) -> Any:
    return np.where(np.isfinite(values), values, 0)
