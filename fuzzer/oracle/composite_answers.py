"""A composite op's expected results, its other right answers, and the elements that have none."""

from dataclasses import replace
from itertools import islice

import numpy as np

from fuzzer.model.case import Case
from fuzzer.model.contract import PrecisionContract
from fuzzer.oracle.arithmetic import MARGIN, Arithmetic
from fuzzer.oracle.compare import Comparison, compare
from fuzzer.oracle.contract import admitting_flushed, flushed_cases, nearer
from fuzzer.oracle.declared import one_line
from fuzzer.oracle.declared_noise import DeclaredGradientRounding, DeclaredRounding
from fuzzer.oracle.noise import Rounding
from fuzzer.oracle.reference import evaluate
from fuzzer.oracle.spread import Sampler
from fuzzer.refs.dtypes import holds_floats, is_float
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import USER_FAMILY, Composite, Function, Op
from fuzzer.refs.rounding import Array

Results = dict[str, Array]


def expected_results(op: Op, case: Case) -> tuple[Results, Results]:
    """The outputs, and the results to be judged."""
    try:
        return evaluate(op, case)
    except RuntimeError as error:
        if op.family != USER_FAMILY:
            raise
        raise Undefined(f"its gradient raises {one_line(error)}") from error


class Answers:
    def __init__(self, op: Op, facts: Composite, case: Case, contract: PrecisionContract) -> None:
        self.op, self.facts, self.case, self._contract = op, facts, case, contract
        self.arithmetic, rounding = Arithmetic(op, facts, case, contract), Rounding
        if op.family == USER_FAMILY:
            rounding = (
                DeclaredGradientRounding if case.direction == "backward" else DeclaredRounding
            )
        self.outputs, self.expected = expected_results(op, case)
        formulas = (op.reference, *(facts.also if case.numel else ()))
        perturbs = self.arithmetic.changes_inputs or not facts.selects
        self.sampler = Sampler(op, case, formulas, rounding, perturbs, self.expected)

    def admit_integers(self, got: Results, admitted: Results, samples: int) -> Results:
        """With the kernel's own integers where rounding or a tie changes the reference's.

        The catalogue says which of its indices are open to choice, unless a kernel rounds them.
        """
        if self.op.family != USER_FAMILY and not self.arithmetic.changes_inputs:
            return admitted
        wrong = {n: got[n] != v for n, v in admitted.items() if not holds_floats(v)}
        noise = self.arithmetic.noise(lenient=True)
        # A step cannot be scaled afterwards as a spread is, so the margin goes into the noise.
        noise = replace(
            noise, gain=MARGIN, accumulated=MARGIN * noise.accumulated, tf32=MARGIN * noise.tf32
        )
        for sample in range(samples):
            if not any(mask.any() for mask in wrong.values()):
                break
            rounding = self.sampler.rounding(noise, sample, sample % 4 == 3, {})
            results = self.sampler.run(sample % len(self.sampler.formulas), rounding)[1]
            wrong = {n: mask & (results[n] == self.expected[n]) for n, mask in wrong.items()}
        return admitted | {
            n: np.where(mask, admitted[n], got[n]).astype(admitted[n].dtype)
            for n, mask in wrong.items()
        }

    def admit(self, got: Results) -> Results:
        """The expected results, with the kernel's own where that is another right answer."""
        right = self._ask(self.facts.admits, got)
        return {
            name: np.where(right[name], got[name], expected) if name in right else expected
            for name, expected in self.expected.items()
        }

    def excused(self, got: Results) -> Results:
        return self._ask(self.facts.excuses, got)

    def _ask(self, fact: Function | None, got: Results) -> Results:
        if not fact:
            return {}
        tensors = {name: operand.values for name, operand in self.case.tensors.items()}
        inputs = self.op.defaults | self.case.arguments | tensors
        return dict(fact(got, self.outputs | self.expected, inputs))

    def comparisons(
        self, got: Results, dtypes: dict[str, str], admitted: Results
    ) -> tuple[dict[str, Comparison], bool]:
        """Of the float results, and whether the op excuses any of their elements."""
        excused = self.excused(got)
        comparisons = {
            name: self._excuse(name, compare(got[name], expected, dtypes[name]), excused)
            for name, expected in admitted.items()
            if is_float(dtypes[name])
        }
        if self._contract.flush_to_zero:
            for case in islice(flushed_cases(self.case), 1):  # noise covers a partial flush
                for name, other in expected_results(self.op, case)[1].items():
                    if name in comparisons and other.shape == comparisons[name].got.shape:
                        comparisons[name] = nearer(comparisons[name], other)
            comparisons = {name: admitting_flushed(c, 2) for name, c in comparisons.items()}
        return comparisons, any(map(np.any, excused.values()))

    def _excuse(self, name: str, comparison: Comparison, excused: Results) -> Comparison:
        comparison = comparison.excusing(excused.get(name, np.False_))
        if self.facts.exact_on_integers and not np.isfinite(comparison.got).all():
            # No sound kernel guards a plain sum of products against overflow on the way.
            overflows = self.arithmetic.sums_of_sizes[name] > self.arithmetic.compute.largest
            comparison = comparison.excusing(overflows & ~np.isfinite(comparison.got))
        if np.isfinite(comparison.expected).all():
            return comparison
        if self.case.direction == "backward":  # there is no derivative here
            return comparison.excusing(~np.isfinite(comparison.expected))
        if self.facts.selects:
            return comparison
        # Which of NaN and infinity a result becomes depends on the order of operations.
        undefined = np.isnan(comparison.expected)
        for formula in self.sampler.formulas[1:]:
            undefined |= (
                np.isinf(comparison.expected)
                & np.isnan(evaluate(self.op, self.case, formula)[1][name])
                & (not self.case.is_ordinary)
            )
        is_same = np.isnan(comparison.expected) & np.isnan(comparison.got)
        is_same |= comparison.expected == comparison.got
        return comparison.excusing(undefined & ~np.isfinite(comparison.got) & ~is_same)
