"""The allowances of a composite op: how far rounding moves its own reference."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from fuzzer.execute.reference import evaluate
from fuzzer.judge.baseline import Baseline
from fuzzer.judge.compare import Breach, Comparison, Within, compare
from fuzzer.judge.composite_grading import CompositeGrader
from fuzzer.judge.concessions import (
    TF32_PRODUCT,
    admitting_flushed,
    flushed_cases,
    narrow_format,
    nearer,
)
from fuzzer.judge.decisive import GROSS
from fuzzer.judge.declared_noise import DeclaredGradientRounding, DeclaredRounding
from fuzzer.judge.noise import Noise, Rounding
from fuzzer.judge.rigor import Rigor
from fuzzer.judge.spread import Sampler, Spread
from fuzzer.model.case import Case
from fuzzer.model.leeway import NO_LEEWAY, Leeway
from fuzzer.refs.declared import one_line
from fuzzer.refs.errors import Undefined
from fuzzer.refs.formats import FLOAT16, FLOAT32, FLOAT64, FORMATS
from fuzzer.refs.ops import USER_FAMILY, Composite, Function, Op
from fuzzer.refs.rounding import Array, spacing

_MARGIN = 4  # the allowance over the largest move seen
_PRODUCT_FAMILIES = ("products", "convolution")


def expected_results(op: Op, case: Case) -> tuple[dict[str, Array], dict[str, Array]]:
    """The outputs, and the results to be judged."""
    try:
        return evaluate(op, case)
    except RuntimeError as error:
        if op.family != USER_FAMILY:
            raise
        raise Undefined(f"its gradient raises {one_line(error)}") from error


class CompositeOracle:
    def __init__(
        self,
        op: Op,
        facts: Composite,
        case: Case,
        rigor: Rigor,
        leeway: Leeway = NO_LEEWAY,
        baseline: Baseline | None = None,
    ) -> None:
        self.op, self.facts, self.case = op, facts, case
        self._rigor, self._baseline = rigor, baseline
        self._backward = case.direction == "backward"
        self._fmt = FORMATS[case.dtype if self._backward else case.result_dtype]
        self._leeway, self._narrow = leeway, narrow_format(leeway, self._fmt.name)
        self._compute = self._narrow or self._fmt.compute
        narrows = self._narrow not in (None, FORMATS[case.dtype])
        self._changes_inputs = narrows or leeway.flush_to_zero
        rounding = Rounding
        if op.family == USER_FAMILY:
            rounding = DeclaredGradientRounding if self._backward else DeclaredRounding
        self.outputs, self.expected = expected_results(op, case)
        forms = (op.reference, *(facts.also if case.numel else ()))
        perturbs = self._changes_inputs or not facts.selects
        self._sampler = Sampler(op, case, forms, rounding, perturbs, self.expected)
        self.comparisons: dict[str, Comparison] = {}

    def admit_integers(self, got: dict[str, Array], admitted: dict[str, Array]) -> dict[str, Array]:
        """With the kernel's own integers where rounding or a tie changes the reference's.

        The catalogue says which of its indices are open to choice, unless a kernel rounds them.
        """
        if self.op.family != USER_FAMILY and not self._changes_inputs:
            return admitted
        wrong = {n: got[n] != v for n, v in admitted.items() if v.dtype != np.float64}
        noise = self._noise(lenient=True)
        # A step cannot be scaled afterwards as a spread is, so the margin goes into the noise.
        noise = replace(
            noise, gain=_MARGIN, accumulated=_MARGIN * noise.accumulated, tf32=_MARGIN * noise.tf32
        )
        for sample in range(self._rigor.give_up[-1][0] * 2):
            if not any(mask.any() for mask in wrong.values()):
                break
            rounding = self._sampler.rounding(noise, sample, sample % 4 == 3, {})
            results = self._sampler.run(sample % len(self._sampler.forms), rounding)[1]
            wrong = {n: mask & (results[n] == self.expected[n]) for n, mask in wrong.items()}
        return admitted | {
            n: np.where(mask, admitted[n], got[n]).astype(admitted[n].dtype)
            for n, mask in wrong.items()
        }

    def admit(self, got: dict[str, Array]) -> dict[str, Array]:
        """The expected results, with the kernel's own where that is another right answer."""
        right = self._ask(self.facts.admits, got)
        return {
            name: np.where(right[name], got[name], expected) if name in right else expected
            for name, expected in self.expected.items()
        }

    def _ask(self, fact: Function | None, got: dict[str, Array]) -> dict[str, Array]:
        if not fact:
            return {}
        tensors = {name: operand.values for name, operand in self.case.tensors.items()}
        inputs = self.op.defaults | self.case.arguments | tensors
        return dict(fact(got, self.outputs | self.expected, inputs))

    def assess(
        self, got: dict[str, Array], dtypes: dict[str, str], admitted: dict[str, Array]
    ) -> Within | Breach:
        excused = self._ask(self.facts.excuses, got)
        self.comparisons = {
            name: self._excuse(name, compare(got[name], expected, dtypes[name]), excused)
            for name, expected in admitted.items()
            if dtypes[name] in FORMATS
        }
        if self._leeway.flush_to_zero:
            self._admit_flushed()
        strict = Spread(self._sampler, self._noise(lenient=False))
        # Most suspects are cleared by a sample or two, so the lenient level waits for those.
        if self._rigor.strict:
            self._search(strict, False, ((1, 64), (2, 1)))
        if self._outside(strict, False):
            if not self._reference_is_in_range():
                return Within(self.comparisons, 0, conclusive=False)
            lenient = Spread(self._sampler, self._noise(lenient=True))
            if breach := self._gravest(lenient, any(map(np.any, excused.values()))):
                return breach
            if not self._rigor.strict:
                return Within(self.comparisons, 0, self._is_conclusive(lenient, True))
            # Whatever is past judging at the lenient level is so at the strict one.
            for name, moves in lenient.moves.items():
                strict.give_up_on(name, np.isinf(moves))
            self._search(strict, False, self._rigor.give_up)
            if result := self._outside(strict, False):
                allowance = self._allowances(strict, False)[result]
                grossness = self._excesses(lenient, True)[result] / GROSS
                return Breach.of_accuracy(result, self.comparisons[result], allowance, grossness)
        closeness = max(self._excesses(strict, False).values(), default=0)
        return Within(self.comparisons, closeness, self._is_conclusive(strict, False))

    def _is_conclusive(self, spread: Spread, lenient: bool) -> bool:
        allowances, comparisons = self._allowances(spread, lenient), self.comparisons.items()
        return not comparisons or any(c.proves_something(allowances[n]) for n, c in comparisons)

    def _gravest(self, lenient: Spread, has_excuses: bool) -> Breach | None:
        """A slight failure in one result must not hide an error in the next."""
        rigor, noise, breaches = self._rigor, self._noise(lenient=True), []
        grader = CompositeGrader(
            self._sampler,
            self.outputs,
            noise,
            lenient,
            self._leeway,
            rigor.give_up[-1][0],
            has_excuses,
            self._baseline,
        )
        # Sampling must tell a gross error from a slight one, not only from none.
        give_up = [(rounds, bar * GROSS if bar > 1 else 1) for rounds, bar in rigor.give_up]
        for name, comparison in self.comparisons.items():
            self._search(lenient, True, give_up, name)
            if self._outside(lenient, True, name):
                self._excuse_saturated(lenient, name)
            if self._outside(lenient, True, name):
                breaches.append(
                    grader.grade(name, comparison, self._allowances(lenient, True)[name])
                )
                if breaches[-1].severity == "error":
                    break
        return min(breaches, key=lambda breach: breach.rank, default=None)

    def _admit_flushed(self) -> None:
        for case in islice(flushed_cases(self.case), 1):  # noise covers a partial flush
            results = expected_results(self.op, case)[1]
            for name, c in self.comparisons.items():
                if results[name].shape == c.got.shape:
                    self.comparisons[name] = nearer(c, results[name])
        self.comparisons = {name: admitting_flushed(c, 2) for name, c in self.comparisons.items()}

    def _reference_is_in_range(self) -> bool:
        """It takes up to fourth powers of its inputs, in no wider a range than float64's."""
        wide = (t.values for t in self.case.tensors.values() if t.dtype == FLOAT64.name)
        return all((np.abs(np.frexp(values)[1]) <= 250).all() for values in wide)

    def _excuse(self, name: str, comparison: Comparison, excused: dict[str, Array]) -> Comparison:
        comparison = comparison.excusing(excused.get(name, np.False_))
        if self.facts.exact_on_integers and not np.isfinite(comparison.got).all():
            # No sound kernel guards a plain sum of products against overflow on the way.
            overflows = self._sums_of_sizes[name] > self._compute.largest
            comparison = comparison.excusing(overflows & ~np.isfinite(comparison.got))
        if np.isfinite(comparison.expected).all():
            return comparison
        if self._backward:  # there is no derivative here
            return comparison.excusing(~np.isfinite(comparison.expected))
        if self.facts.selects:
            return comparison
        # Which of NaN and infinity a result becomes depends on the order of operations.
        undefined = np.isnan(comparison.expected)
        for form in self._sampler.forms[1:]:
            undefined |= (
                np.isinf(comparison.expected)
                & np.isnan(evaluate(self.op, self.case, form)[1][name])
                & (not self.case.is_ordinary)
            )
        is_same = np.isnan(comparison.expected) & np.isnan(comparison.got)
        is_same |= comparison.expected == comparison.got
        return comparison.excusing(undefined & ~np.isfinite(comparison.got) & ~is_same)

    def _noise(self, lenient: bool) -> Noise:
        compute = self._compute
        # In float64 the reference rounds as much as the kernel, and noise must outweigh that.
        unit = 0 if self._is_exact else compute.unit_roundoff * (4 if compute is FLOAT64 else 1)
        if lenient:
            storage = self._fmt if self._fmt is not self._fmt.compute else None
            noise = Noise(8 * unit, compute.smallest_normal, 3 * unit / _MARGIN, compute, storage)
            # With the margin, this is the pointwise oracle's 4 or 32 roundings.
            noise = replace(noise, slip=(storage.unit_roundoff if storage else 8 * unit))
        else:
            noise = Noise(2 * unit, compute.smallest_subnormal, 1.5 * unit / _MARGIN, compute)
            noise = replace(noise, slip=8 * FLOAT64.unit_roundoff)  # the reference's own
        return noise if self._leeway == NO_LEEWAY else self._conceded(noise, lenient)

    def _conceded(self, noise: Noise, lenient: bool) -> Noise:
        if narrow := self._narrow:
            # float32's 2u and 8u make room for library functions that are a few ULPs off. In a
            # half type those are computed wider and round once, like any other step.
            relative = noise.relative / (4 if lenient else 2)
            underflow = narrow.smallest_subnormal if narrow is FLOAT16 else noise.underflow
            noise = replace(
                noise, relative=relative, underflow=underflow, slip=max(relative, noise.slip)
            )
        if self._leeway.flush_to_zero:
            flushed = max(noise.compute.smallest_normal, self._fmt.smallest_normal)
            noise = replace(noise, underflow=noise.compute.smallest_normal, flushed=flushed)
        if self._leeway.precision == "tf32" and self._tf32_loses_bits:
            # The bound is a worst case, so it needs little room: with 1.5 times as much, factors
            # rounded to bfloat16, which lose up to four times as much, still show in short sums.
            tf32 = (1.5 if lenient else 1.25) * TF32_PRODUCT / _MARGIN
            products = self.facts.has_products or self.op.family in _PRODUCT_FAMILIES
            noise = replace(noise, tf32=tf32, tf32_products=products)
        return noise

    @cached_property
    def _tf32_loses_bits(self) -> bool:
        """Not if the factors are half-precision inputs or small integers, which it holds."""
        if self._fmt.compute is not FLOAT32:
            return False
        if self.facts.exact_on_integers and self._fmt.bits == 16:
            return False
        scalars = (v for v in self.case.arguments.values() if isinstance(v, int | float))
        largest = max(np.abs(t.values).max(initial=0) for t in self.case.tensors.values())
        return not (self._is_exact and largest * max([1, *map(abs, scalars)]) <= 2**11)

    @cached_property
    def _is_exact(self) -> bool:
        """Whether every partial sum, in any order, is an integer that the arithmetic holds."""
        case = self.case
        numbers: list[Any] = [operand.values for operand in case.tensors.values()]
        numbers += [v for v in (self.op.defaults | case.arguments).values() if isinstance(v, float)]
        if not self.facts.exact_on_integers or any(
            (np.asarray(v, float) % 1 != 0).any() for v in numbers
        ):
            return False
        limit = 2**self._compute.precision
        if self._narrow and any((np.abs(v) > limit).any() for v in numbers):
            return False
        return all(size.max(initial=0) < limit for size in self._sums_of_sizes.values())

    @cached_property
    def _sums_of_sizes(self) -> dict[str, Array]:
        """For an op that only adds and multiplies, the bound on every partial sum."""
        arguments = self.case.arguments
        positive = {k: abs(v) if isinstance(v, float) else v for k, v in arguments.items()}

        def load(values: Array) -> Array:
            sizes = np.where(np.isfinite(values), np.abs(values), 0)
            return sizes if values.dtype == np.float64 else values

        return evaluate(self.op, replace(self.case, arguments=positive), load=load)[1]

    def _floor(self, comparison: Comparison, lenient: bool) -> Array:
        """For the last step or two, and the rounding of the result."""
        half, full = (3.0, 16.0) if lenient else (1.0, 2.0)
        if self.facts.selects and not self._backward:
            half = full = 0.5
        floor = (half if comparison.fmt.bits <= 16 else full) * comparison.gap
        if self._narrow:
            floor = np.maximum(floor, half * spacing(comparison.expected, self._narrow))
        if self._leeway.ulps:
            floor = np.maximum(floor, self._leeway.ulps * comparison.gap)
        return floor

    def _allowances(self, spread: Spread, lenient: bool) -> dict[str, Array]:
        return {
            name: self._floor(c, lenient) + _MARGIN * spread.moves[name]
            for name, c in self.comparisons.items()
        }

    def _excesses(self, spread: Spread, lenient: bool) -> dict[str, float]:
        if spread.excesses is not None:
            return spread.excesses
        allowances = self._allowances(spread, lenient)
        if ulps := self._leeway.ulps:  # errors within a budget are no evidence, even all together
            for name, c in self.comparisons.items():
                allowances[name] = np.where(np.abs(c.ulps) <= ulps, np.inf, allowances[name])
        spread.excesses = {n: c.excess(allowances[n]) for n, c in self.comparisons.items()}
        return spread.excesses

    def _outside(self, spread: Spread, lenient: bool, only: str = "") -> str | None:
        excesses = self._excesses(spread, lenient).items()
        return next((name for name, e in excesses if e > 1 and only in ("", name)), None)

    def _search(
        self, spread: Spread, lenient: bool, give_up: Sequence[tuple[int, float]], only: str = ""
    ) -> None:
        """Samples until the results are inside the allowance, or plainly will not be."""
        while name := self._outside(spread, lenient, only):
            if (
                not self._rigor.strict
                and spread.rounds >= 2
                and self._excesses(spread, lenient)[name] < GROSS
            ):
                return  # it is no error, which is all that was asked
            if bars := [bar for rounds, bar in give_up if spread.rounds >= rounds]:
                comparison = self.comparisons[name]
                beyond = comparison.distance - self._floor(comparison, lenient)
                shortfall = np.fmax.reduce(beyond / (_MARGIN * spread.moves[name]), axis=None)
                # Among many elements, some have had only small samples by chance.
                luck = max(beyond.size / 16, 1) ** (1 / spread.rounds)
                if min(bars) == 1 or shortfall > min(bars) * luck:
                    return
            spread.sample()

    def _excuse_saturated(self, spread: Spread, name: str) -> None:
        """Gives up on elements that are noise through and through.

        Once a variance is all rounding error, more error no longer moves the result further, so
        the spread is no bound. That shows as a move that does not shrink along with the noise.
        """
        moves = spread.moves[name]
        swamped = (_MARGIN * moves > np.abs(self.expected[name])) & (moves > 0)
        outside = self.comparisons[name].ratios(self._allowances(spread, True)[name]) > 1
        if not (outside.any() and swamped[outside].all()):
            return
        noise = replace(self._noise(lenient=True), storage=None, slip=0, tf32=0)
        noise = replace(noise, relative=noise.relative / 64, accumulated=noise.accumulated / 64)
        faint = Spread(self._sampler, noise)
        while faint.rounds < min(spread.rounds, 8):
            faint.sample()
        spread.give_up_on(name, swamped & (faint.moves[name] > moves / 8))
