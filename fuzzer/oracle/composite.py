"""Holds a composite op's results to the strict allowance, and then to the lenient one."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fuzzer.model.contract import PrecisionContract
from fuzzer.oracle.allowance import Allowance
from fuzzer.oracle.baseline import Baseline
from fuzzer.oracle.compare import Breach, Comparison, Within
from fuzzer.oracle.composite_answers import Answers, Results
from fuzzer.oracle.composite_grading import CompositeGrader
from fuzzer.oracle.decisive import GROSS
from fuzzer.oracle.sample_budget import SampleBudget
from fuzzer.refs.formats import FLOAT64


@dataclass
class CompositeOracle:
    answers: Answers
    sampling: SampleBudget
    contract: PrecisionContract
    baseline: Baseline | None

    def assess(self, got: Results, dtypes: dict[str, str], admitted: Results) -> Within | Breach:
        answers, sampling = self.answers, self.sampling
        comparisons, has_excuses = answers.comparisons(got, dtypes, admitted)
        if not sampling.strict and (within := self._as_good_as_baseline(comparisons)):
            return within
        level = partial(Allowance, answers.sampler, answers.arithmetic, comparisons)
        strict = level(lenient=False, ulps=self.contract.ulps)
        if sampling.strict:  # most suspects are cleared by a sample or two
            strict.sample(((1, 64), (2, 1)))
        if strict.outside():
            if not self._reference_is_in_range():
                return Within(comparisons, 0, conclusive=False)
            lenient = level(lenient=True, ulps=self.contract.ulps)
            if breach := self._gravest(lenient, comparisons, has_excuses):
                return breach
            if not sampling.strict:
                return Within(comparisons, 0, lenient.is_conclusive)
            # Whatever is past judging at the lenient level is so at the strict one.
            for name, moves in lenient.spread.moves.items():
                strict.give_up_on(name, np.isinf(moves))
            strict.sample(sampling.give_up)
            if result := strict.outside():
                grossness = lenient.excess(result) / GROSS
                return Breach.of_accuracy(result, comparisons[result], strict.of(result), grossness)
        closeness = max(map(strict.excess, comparisons), default=0)
        return Within(comparisons, closeness, strict.is_conclusive)

    def _as_good_as_baseline(self, comparisons: dict[str, Comparison]) -> Within | None:
        """Such a case can have no `error`, and for a deep model one sample takes seconds."""
        proves = False
        for name, comparison in comparisons.items():
            errors = self.baseline.errors(name, comparison) if self.baseline else None
            if errors is None or not np.isfinite(most := 2 * errors.max(initial=0)):
                return None
            if not (comparison.distance <= most).all():
                return None
            proves |= comparison.proves_something(GROSS / 2 * most)
        return Within(comparisons, 0, proves)

    def _gravest(
        self, lenient: Allowance, comparisons: dict[str, Comparison], has_excuses: bool
    ) -> Breach | None:
        """A slight failure in one result must not hide an error in the next."""
        sampling, breaches = self.sampling, []
        grader = CompositeGrader(
            self.answers, lenient, self.contract, sampling.most, has_excuses, self.baseline
        )
        # Sampling must tell a gross error from a slight one, not only from none.
        give_up = [(rounds, bar * GROSS if bar > 1 else 1) for rounds, bar in sampling.give_up]
        for name, comparison in comparisons.items():
            lenient.sample(give_up, name, enough=0 if sampling.strict else GROSS)
            if lenient.outside(name):
                lenient.excuse_saturated(name)
            if lenient.outside(name):
                breaches.append(grader.grade(name, comparison))
                if breaches[-1].severity == "error":
                    break
        return min(breaches, key=lambda breach: breach.rank, default=None)

    def _reference_is_in_range(self) -> bool:
        """It takes up to fourth powers of its inputs, in no wider a range than float64's."""
        wide = (t.values for t in self.answers.case.tensors.values() if t.dtype == FLOAT64.name)
        return all((np.abs(np.frexp(values)[1]) <= 250).all() for values in wide)
