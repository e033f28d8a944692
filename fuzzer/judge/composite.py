"""The allowances of a composite op: how far rounding moves its own reference."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from fuzzer.execute.reference import evaluate
from fuzzer.judge.compare import Breach, Comparison, Within, compare
from fuzzer.judge.concessions import (
    TF32_PRODUCT,
    excusing_flushed,
    flushed_cases,
    narrow_format,
    nearer,
)
from fuzzer.judge.declared_noise import DeclaredGradientRounding, DeclaredRounding
from fuzzer.judge.noise import Noise, Rounding
from fuzzer.judge.rigor import Rigor
from fuzzer.model.case import Case
from fuzzer.model.leeway import NO_LEEWAY, Leeway
from fuzzer.refs.declared import one_line
from fuzzer.refs.errors import Undefined
from fuzzer.refs.formats import FLOAT16, FLOAT32, FLOAT64, FORMATS
from fuzzer.refs.ops import USER_FAMILY, Composite, Function, Op
from fuzzer.refs.rounding import Array, round_to, spacing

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


class _Spread:
    """The largest move of each element over the samples so far. It only grows."""

    def __init__(self, oracle: "CompositeOracle", noise: Noise) -> None:
        self._oracle, self._noise = oracle, noise
        self._bounds: list[dict[int, list[Tensor]]] = [{} for _ in oracle.forms]
        self._taken = 0
        self.moves = {name: np.zeros(c.got.shape) for name, c in oracle.comparisons.items()}
        self.overflowed, self.peak = False, 0.0
        self.excesses: dict[str, float] | None = None  # kept until the moves grow

    @property
    def rounds(self) -> float:
        return self._taken / len(self._oracle.forms)

    def sample(self) -> None:
        oracle = self._oracle
        count, form = divmod(self._taken, len(oracle.forms))
        noise = self._noise
        if count % 4 == 3:  # noise in a variance of zero would damp every error after it
            noise = replace(noise, lucky=True, accumulated=0)
        rounding = oracle.rounding(noise, self._taken, count % 2 == 1, self._bounds[form])
        results = oracle.sampled(oracle.forms[form], rounding)
        for name, moves in self.moves.items():
            expected = oracle.expected[name]
            move = np.abs(results[name] - expected)
            # Where rounding can make a number of anything at all, nothing can be judged.
            move = np.where(np.isfinite(expected), np.where(np.isnan(move), np.inf, move), 0)
            np.maximum(moves, move, out=moves)
        self.overflowed |= rounding.overflowed
        self.peak = max(self.peak, rounding.peak)
        self._taken += 1
        self.excesses = None

    def give_up_on(self, name: str, elements: Array) -> None:
        self.moves[name][elements] = np.inf
        self.excesses = None


class CompositeOracle:
    def __init__(
        self, op: Op, facts: Composite, case: Case, rigor: Rigor, leeway: Leeway = NO_LEEWAY
    ) -> None:
        self.op, self.facts, self.case = op, facts, case
        self.forms = (op.reference, *(facts.also if case.numel else ()))
        self._rigor = rigor
        self._backward = case.direction == "backward"
        self._fmt = FORMATS[case.dtype if self._backward else case.result_dtype]
        self._leeway, self._narrow = leeway, narrow_format(leeway, self._fmt.name)
        self._compute = self._narrow or self._fmt.compute
        self._rounds_inputs = self._narrow not in (None, FORMATS[case.dtype])
        self.rounding = Rounding
        if op.family == USER_FAMILY:
            self.rounding = DeclaredGradientRounding if self._backward else DeclaredRounding
        self.outputs, self.expected = expected_results(op, case)
        self.comparisons: dict[str, Comparison] = {}

    def sampled(self, form: Function, rounding: Rounding) -> dict[str, Array]:
        """The results of one run under noise."""
        load: Callable[[Array], Array] = rounding.load
        if self.facts.selects and not (self._rounds_inputs or self._leeway.flush_to_zero):
            load = np.asarray
        results = evaluate(self.op, self.case, form, load, rounding)[1]
        if any(results[name].shape != right.shape for name, right in self.expected.items()):
            raise Undefined("the shape of its result turns on a rounding error")
        return results

    def admit_integers(self, got: dict[str, Array], admitted: dict[str, Array]) -> dict[str, Array]:
        """With the kernel's own integers where rounding or a tie changes the reference's.

        The catalogue says which of its indices are open to choice, unless a kernel rounds them.
        """
        if self.op.family != USER_FAMILY and not (
            self._rounds_inputs or self._leeway.flush_to_zero
        ):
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
            rounding = self.rounding(noise, sample, sample % 4 == 3, {})
            results = self.sampled(self.forms[sample % len(self.forms)], rounding)
            wrong = {n: mask & (results[n] == self.expected[n]) for n, mask in wrong.items()}
        return admitted | {
            n: np.where(mask, admitted[n], got[n]).astype(admitted[n].dtype)
            for n, mask in wrong.items()
        }

    def admit(self, got: dict[str, Array]) -> dict[str, Array]:
        """The expected results, with the kernel's own where that is another right answer."""
        if not self.facts.admits:
            return self.expected
        tensors = {name: operand.values for name, operand in self.case.tensors.items()}
        inputs = self.op.defaults | self.case.arguments | tensors
        right = self.facts.admits(got, self.outputs | self.expected, inputs)
        return {
            name: np.where(right[name], got[name], expected) if name in right else expected
            for name, expected in self.expected.items()
        }

    def assess(
        self, got: dict[str, Array], dtypes: dict[str, str], admitted: dict[str, Array]
    ) -> Within | Breach:
        self.comparisons = {
            name: self._excuse(name, compare(got[name], expected, dtypes[name]))
            for name, expected in admitted.items()
            if dtypes[name] in FORMATS
        }
        if self._leeway.flush_to_zero:
            self._admit_flushed()
        strict = _Spread(self, self._noise(lenient=False))
        # Most suspects are cleared by a sample or two, so the lenient level waits for those.
        if self._rigor.strict:
            self._search(strict, False, ((1, 64), (2, 1)))
        if self._outside(strict, False):
            if not self._reference_is_in_range():
                return Within(self.comparisons, 0, conclusive=False)
            lenient = _Spread(self, self._noise(lenient=True))
            self._search(lenient, True, self._rigor.give_up)
            if self._outside(lenient, True):
                self._excuse_saturated(lenient)
            if name := self._outside(lenient, True):
                return self._breach(name, lenient, True)
            if not self._rigor.strict:
                return Within(self.comparisons, 0, conclusive=False)
            # Whatever is past judging at the lenient level is so at the strict one.
            for name, moves in lenient.moves.items():
                strict.give_up_on(name, np.isinf(moves))
            self._search(strict, False, self._rigor.give_up)
            if name := self._outside(strict, False):
                return self._breach(name, strict, False)
        allowances = self._allowances(strict, False)
        conclusive = any(c.proves_something(allowances[n]) for n, c in self.comparisons.items())
        closeness = max(self._excesses(strict, False).values(), default=0)
        return Within(self.comparisons, closeness, conclusive or not self.comparisons)

    def _admit_flushed(self) -> None:
        for case in islice(flushed_cases(self.case), 1):  # noise covers a partial flush
            results = expected_results(self.op, case)[1]
            for name, c in self.comparisons.items():
                if results[name].shape == c.got.shape:
                    self.comparisons[name] = nearer(c, results[name])
        self.comparisons = {name: excusing_flushed(c, 2) for name, c in self.comparisons.items()}

    def _reference_is_in_range(self) -> bool:
        """It takes up to fourth powers of its inputs, in no wider a range than float64's."""
        wide = (t.values for t in self.case.tensors.values() if t.dtype == FLOAT64.name)
        return all((np.abs(np.frexp(values)[1]) <= 250).all() for values in wide)

    def _excuse(self, name: str, comparison: Comparison) -> Comparison:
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
        for form in self.forms[1:]:
            undefined |= (
                np.isinf(comparison.expected)
                & np.isnan(evaluate(self.op, self.case, form)[1][name])
                & (not self.case.is_ordinary)
            )
        return comparison.excusing(undefined & ~np.isfinite(comparison.got))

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

    def _allowances(self, spread: _Spread, lenient: bool) -> dict[str, Array]:
        return {
            name: self._floor(c, lenient) + _MARGIN * spread.moves[name]
            for name, c in self.comparisons.items()
        }

    def _excesses(self, spread: _Spread, lenient: bool) -> dict[str, float]:
        if spread.excesses is not None:
            return spread.excesses
        allowances = self._allowances(spread, lenient)
        if ulps := self._leeway.ulps:  # errors within a budget are no evidence, even all together
            for name, c in self.comparisons.items():
                allowances[name] = np.where(np.abs(c.ulps) <= ulps, np.inf, allowances[name])
        spread.excesses = {n: c.excess(allowances[n]) for n, c in self.comparisons.items()}
        return spread.excesses

    def _outside(self, spread: _Spread, lenient: bool) -> str | None:
        return next((n for n, e in self._excesses(spread, lenient).items() if e > 1), None)

    def _search(self, spread: _Spread, lenient: bool, give_up: Sequence[tuple[int, float]]) -> None:
        """Samples until the results are inside the allowance, or plainly will not be."""
        while name := self._outside(spread, lenient):
            if bars := [bar for rounds, bar in give_up if spread.rounds >= rounds]:
                comparison = self.comparisons[name]
                beyond = comparison.distance - self._floor(comparison, lenient)
                shortfall = np.fmax.reduce(beyond / (_MARGIN * spread.moves[name]), axis=None)
                # Among many elements, some have had only small samples by chance.
                luck = max(beyond.size / 16, 1) ** (1 / spread.rounds)
                if min(bars) == 1 or shortfall > min(bars) * luck:
                    return
            spread.sample()

    def _excuse_saturated(self, spread: _Spread) -> None:
        """Gives up on elements that are noise through and through.

        Once a variance is all rounding error, more error no longer moves the result further, so
        the spread is no bound. That shows as a move that does not shrink along with the noise.
        """
        swamped = {
            name: (_MARGIN * moves > np.abs(self.expected[name])) & (moves > 0)
            for name, moves in spread.moves.items()
        }
        allowances = self._allowances(spread, True)
        outside = {n: c.ratios(allowances[n]) > 1 for n, c in self.comparisons.items()}
        if not any(mask.any() and swamped[name][mask].all() for name, mask in outside.items()):
            return
        noise = replace(self._noise(lenient=True), storage=None, slip=0, tf32=0)
        faint = _Spread(
            self, replace(noise, relative=noise.relative / 64, accumulated=noise.accumulated / 64)
        )
        while faint.rounds < min(spread.rounds, 8):
            faint.sample()
        for name, moves in spread.moves.items():
            spread.give_up_on(name, swamped[name] & (faint.moves[name] > moves / 8))

    def _breach(self, name: str, spread: _Spread, lenient: bool) -> Breach:
        fmt = FORMATS[self.case.result_dtype]
        floats = (v for v in self.outputs.values() if v.dtype == np.float64)
        overflows = any((np.isfinite(v) & ~np.isfinite(round_to(v, fmt))).any() for v in floats)
        in_range: Array | bool = not (spread.overflowed or (self._backward and overflows))
        if spread.peak**3 > FLOAT16.largest:  # a sound formula may cube a step, as rsqrt's gradient
            in_range = in_range & np.isfinite(self.comparisons[name].got)
        allowance = self._allowances(spread, lenient)[name]
        return Breach(name, self.comparisons[name], allowance, lenient, in_range)
