"""One allowance of a composite op's results, which widens as its spread is sampled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fuzzer.oracle.arithmetic import MARGIN, Arithmetic
from fuzzer.oracle.compare import Comparison
from fuzzer.oracle.spread import Sampler, Spread
from fuzzer.refs.rounding import Array


class Allowance:
    def __init__(
        self,
        sampler: Sampler,
        arithmetic: Arithmetic,
        comparisons: Mapping[str, Comparison],
        lenient: bool,
        ulps: float | None,
    ) -> None:
        """`ulps` is the kernel's declared budget."""
        self._sampler, self._comparisons, self._ulps = sampler, comparisons, ulps
        self.noise = arithmetic.noise(lenient)
        self.spread = Spread(sampler, self.noise)
        self._floors = {name: arithmetic.floor(c, lenient) for name, c in comparisons.items()}
        self._excesses: dict[str, float] = {}  # kept until the spread grows

    def of(self, name: str) -> Array:
        return self._floors[name] + MARGIN * self.spread.moves[name]

    def excess(self, name: str) -> float:
        if name not in self._excesses:
            comparison, allowance = self._comparisons[name], self.of(name)
            if self._ulps:  # errors within a budget are no evidence, even all together
                allowance = np.where(np.abs(comparison.ulps) <= self._ulps, np.inf, allowance)
            self._excesses[name] = comparison.excess(allowance)
        return self._excesses[name]

    def outside(self, only: str = "") -> str | None:
        """The first result that is."""
        return next((n for n in self._comparisons if only in ("", n) and self.excess(n) > 1), None)

    @property
    def is_conclusive(self) -> bool:
        every = self._comparisons.items()
        return not every or any(c.proves_something(self.of(name)) for name, c in every)

    def sample(
        self, give_up: Sequence[tuple[int, float]], only: str = "", enough: float = 0
    ) -> None:
        """Until the results are inside, or plainly will not be, or their excess is `enough`."""
        spread = self.spread
        while name := self.outside(only):
            if spread.rounds >= 2 and self.excess(name) < enough:
                return
            if bars := [bar for rounds, bar in give_up if spread.rounds >= rounds]:
                beyond = self._comparisons[name].distance - self._floors[name]
                shortfall = np.fmax.reduce(beyond / (MARGIN * spread.moves[name]), axis=None)
                # Among many elements, some have had only small samples by chance.
                luck = max(beyond.size / 16, 1) ** (1 / spread.rounds)
                if min(bars) == 1 or shortfall > min(bars) * luck:
                    return
            spread.sample()
            self._excesses.clear()

    def give_up_on(self, name: str, elements: Array) -> None:
        self.spread.give_up_on(name, elements)
        self._excesses.clear()

    def excuse_saturated(self, name: str) -> None:
        """Gives up on elements that are noise through and through.

        Once a variance is all rounding error, more error no longer moves the result further, so
        the spread is no bound. That shows as a move that does not shrink along with the noise.
        """
        moves = self.spread.moves[name]
        swamped = (MARGIN * moves > np.abs(self._sampler.expected[name])) & (moves > 0)
        outside = self._comparisons[name].ratios(self.of(name)) > 1
        if not (outside.any() and swamped[outside].all()):
            return
        noise = replace(self.noise, storage=None, slip=0, tf32=0)
        noise = replace(noise, relative=noise.relative / 64, accumulated=noise.accumulated / 64)
        faint = Spread(self._sampler, noise)
        while faint.rounds < min(self.spread.rounds, 8):
            faint.sample()
        self.give_up_on(name, swamped & (faint.moves[name] > moves / 8))
