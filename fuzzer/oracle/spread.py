"""Reruns a composite op's reference under noise, and keeps how far each element moves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fuzzer.model.case import Case
from fuzzer.oracle.noise import Bounds, Noise, Rounding
from fuzzer.oracle.reference import evaluate
from fuzzer.refs.dtypes import holds_floats
from fuzzer.refs.errors import Undefined
from fuzzer.refs.ops import USER_FAMILY, Function, Op
from fuzzer.refs.rounding import Array


@dataclass(frozen=True)
class Sampler:
    op: Op
    case: Case
    formulas: Sequence[Function]  # the reference, and its rearrangements
    rounding: type[Rounding]
    perturbs_inputs: bool
    expected: dict[str, Array]

    def run(self, formula: int, rounding: Rounding) -> tuple[dict[str, Array], dict[str, Array]]:
        """The outputs, and the results to be judged."""
        load: Callable[[Array], Array] = rounding.load if self.perturbs_inputs else np.asarray
        case = replace(self.case, arguments=rounding.load_scalars(self.case.arguments))
        outputs, results = evaluate(self.op, case, self.formulas[formula], load, rounding)
        if any(results[name].shape != right.shape for name, right in self.expected.items()):
            raise Undefined("the shape of its result turns on a rounding error")
        return outputs, results


class Spread:
    """The largest move of each float element over the samples so far. It only grows."""

    def __init__(self, sampler: Sampler, noise: Noise) -> None:
        self._sampler, self._noise = sampler, noise
        self._bounds: list[Bounds] = [{} for _ in sampler.formulas]
        self._taken, self._formulas = 0, len(sampler.formulas)
        floats = ((n, v) for n, v in sampler.expected.items() if holds_floats(v))
        self.moves = {name: np.zeros(values.shape) for name, values in floats}
        self.overflowed, self.peak = False, 0.0
        self.has_nan = False  # some output of some sample

    @property
    def rounds(self) -> float:
        return self._taken / self._formulas

    def sample(self) -> None:
        sampler, noise = self._sampler, self._noise
        count, formula = divmod(self._taken, self._formulas)
        if count % 4 == 3:  # noise in a variance of zero would damp every error after it
            noise = replace(noise, lucky=True, accumulated=0)
        rounding = sampler.rounding(noise, self._taken, count % 2 == 1, self._bounds[formula])
        outputs, results = sampler.run(formula, rounding)
        is_declared = sampler.op.family == USER_FAMILY
        if is_declared and self._taken == formula == 1 and not rounding.has_variants:
            self._formulas = 1  # the others are the same computation
        for name, moves in self.moves.items():
            expected = sampler.expected[name]
            move = np.abs(results[name] - expected)
            # Where rounding can make a number of anything at all, nothing can be judged.
            move = np.where(np.isfinite(expected), np.where(np.isnan(move), np.inf, move), 0)
            np.maximum(moves, move, out=moves)
        self.overflowed |= rounding.overflowed
        self.has_nan |= any(np.isnan(output).any() for output in outputs.values())
        self.peak = max(self.peak, rounding.peak)
        self._taken += 1

    def give_up_on(self, name: str, elements: Array) -> None:
        self.moves[name][elements] = np.inf
