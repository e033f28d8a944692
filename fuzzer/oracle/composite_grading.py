"""Grades a composite op's result that is outside its lenient allowance. Cheap tests come first."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fuzzer.execute.call import cotangent_of
from fuzzer.model.contract import PrecisionContract
from fuzzer.model.realism import is_realistic
from fuzzer.model.verdict import UNUSUAL
from fuzzer.oracle import decisive
from fuzzer.oracle.allowance import Allowance
from fuzzer.oracle.baseline import Baseline
from fuzzer.oracle.compare import Breach, Comparison
from fuzzer.oracle.composite_answers import Answers
from fuzzer.oracle.decisive import GROSS, Grading, gradient_scale, least_error, peak
from fuzzer.oracle.spread import Spread
from fuzzer.refs.dtypes import holds_floats
from fuzzer.refs.formats import FLOAT16, FLOAT64, FORMATS
from fuzzer.refs.rounding import Array, round_to

# Most of the room goes into the noise: past a rounded logit, a softmax moves exponentially.
_GAIN, _MARGIN = 3, 2


@dataclass
class CompositeGrader:
    answers: Answers
    lenient: Allowance
    contract: PrecisionContract
    samples: int  # the most that the unfused model gets
    has_excuses: bool
    baseline: Baseline | None

    def grade(self, name: str, comparison: Comparison) -> Breach:
        allowance = self.lenient.of(name)
        case, grading = self.answers.case, Grading(name, comparison, allowance)
        coarsest = max(
            comparison.fmt, self.lenient.noise.compute, key=lambda fmt: fmt.unit_roundoff
        )
        is_scaled = decisive.is_scaled(comparison)
        grading.exceed(allowance * (1 if is_scaled else GROSS), decisive.SLIGHT)
        scale = self._scale(name, comparison)
        grading.exceed(least_error(coarsest) * scale, decisive.SMALL)
        grading.require(case.is_ordinary, UNUSUAL)
        grading.require(self._in_range(comparison), decisive.OUT_OF_RANGE)
        grading.require(is_realistic(case, self.contract), decisive.UNREALISTIC)
        if self.has_excuses or self.lenient.spread.has_nan:  # and a NaN spreads from there
            grading.require(np.isfinite(comparison.got), decisive.UNDEFINED)
        if grading.is_decisive and self.baseline:
            self._against_baseline(grading, self.baseline.errors(name, comparison), allowance)
        if grading.is_decisive:
            self._against_unfused(grading, name, scale, _MARGIN / (_GAIN if is_scaled else 1))
        return grading.breach()

    def _scale(self, name: str, comparison: Comparison) -> float:
        op, case = self.answers.op, self.answers.case
        if case.direction == "forward":
            return peak(comparison.expected)
        heads = (
            (case.tensors.get(cotangent_of(op, n)), y) for n, y in self.answers.outputs.items()
        )
        terms = (np.abs(head.values * y) for head, y in heads if head)
        loss = sum(float(each.sum(where=np.isfinite(each))) for each in terms)
        return max(peak(comparison.expected), gradient_scale(case, name, loss))

    def _in_range(self, comparison: Comparison) -> Array | bool:
        case, fmt = self.answers.case, FORMATS[self.answers.case.result_dtype]
        floats = (v for v in self.answers.outputs.values() if holds_floats(v))
        overflows = any((np.isfinite(v) & ~np.isfinite(round_to(v, fmt))).any() for v in floats)
        if self.lenient.spread.overflowed or (case.direction == "backward" and overflows):
            return False
        held = comparison.holdable
        # A mask may pass through to its own place. A wholly masked reduction is an edge.
        if any(t.masks and t.shape == comparison.got.shape for t in case.tensors.values()):
            held = held | (comparison.expected == -np.inf)
        if self.lenient.spread.peak**3 > FLOAT16.largest:  # a sound formula may cube a step
            held = held & np.isfinite(comparison.got)
        return held

    def _against_baseline(self, grading: Grading, errors: Array | None, allowance: Array) -> None:
        if errors is None:
            return
        largest = float(errors.max(initial=0, where=np.isfinite(allowance)))
        eager = f"the reference, run as it is in {self.answers.case.dtype},"
        grading.require(largest < np.inf, f"{eager} overflows too")
        if grading.is_decisive:
            grading.exceed(GROSS * largest, f"{eager} is about as far off")

    def _against_unfused(self, grading: Grading, name: str, scale: float, margin: float) -> None:
        spread, dtype = self._unfused, self.answers.case.dtype

        def bar() -> float:
            move = margin * peak(spread.moves[name])
            # Half roundings that swamp the result, as in a norm of equal values, have no bound.
            return FLOAT64.largest if self.lenient.noise.storage and move > scale else move

        while spread.rounds < self.samples and bar() <= min(
            grading.largest_error, FLOAT64.largest / 2
        ):
            spread.sample()
        grading.require(
            not spread.overflowed, f"a product or a partial sum on the way overflows {dtype}"
        )
        grading.require(np.isfinite(spread.moves[name]), decisive.OUT_OF_RANGE)
        grading.exceed(bar(), f"a sound kernel in {dtype} may be as far off on these inputs")

    @cached_property
    def _unfused(self) -> Spread:
        """Of kernels that round more than the allowances' formulas do, and are sound too."""
        sampler, noise = self.answers.sampler, replace(self.lenient.noise, unfused=True, gain=_GAIN)
        return Spread(replace(sampler, formulas=sampler.formulas[:1]), noise)
