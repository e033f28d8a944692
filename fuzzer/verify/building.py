"""Builds a pair at the sizes that are asked for, within its shares of the time."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from fuzzer.api.guards import Overdue, deadline
from fuzzer.kernels.binding import Declared
from fuzzer.model.pairs import DURATION_S, Pair
from fuzzer.supervise.forks import Fork
from fuzzer.verify.binding import Instance, Setup, Solution
from fuzzer.verify.problem import Problem, Sizes, Untestable
from fuzzer.verify.scaling import Scaling
from fuzzer.verify.searching import Process, Subject
from fuzzer.verify.source import literals_in
from fuzzer.verify.trial import Choice, choose

_MOST_ELEMENTS = 2**20  # over the inputs, the parameters and every step
LEAST_PATIENCE_S = 60
SLOW_SHARE = 1 / 20  # of the duration, for one call


@dataclass(frozen=True)
class Built:
    instance: Instance
    choice: Choice
    declared: Declared
    subject: Subject

    @property
    def sizes(self) -> Sizes:
        return self.choice.setup.sizes


class Builder:
    def __init__(self, pair: Pair, problem: Problem, solution: Solution, process: Process) -> None:
        self._pair, self._problem, self._solution, self._process = pair, problem, solution, process
        self.scaling = Scaling(problem, literals_in(solution.sources, problem.full))
        self.duration_s = pair.duration_s or DURATION_S
        self.patience_s = max(3 * self.duration_s, LEAST_PATIENCE_S)
        self.patience_s += 6 * process.settings.timeout_s * process.is_guarded
        self._settled: Choice | None = None

    def first(self) -> Built:
        sizes = self.scaling.smallest()
        try:
            return self._quick_enough(self.at(sizes))
        except Untestable as reason:
            if reason.cause == "build":  # its constructor may assert on a size
                for other in self.larger(sizes):
                    with suppress(Untestable):
                        return self.at(other)
            raise

    def _quick_enough(self, built: Built) -> Built:
        if self._solution.device != "cpu" or not self._solution.is_for_gpu:
            return built
        most_s = self.share(SLOW_SHARE, 1)
        if built.subject.seconds_for_a_call(most_s) < most_s:
            return built
        with suppress(Untestable):
            return self.at(self.scaling.tiniest(built.sizes))
        return built

    def at(self, sizes: Sizes) -> Built:
        instance = Instance(self._pair.problem, self._problem, self._solution, sizes)
        if self._settled and instance.fits(self._settled.setup.partners):
            choice = Choice(replace(self._settled.setup, sizes=sizes))
        else:
            setup, end = Setup(sizes, dtypes=self._process.settings.dtypes), self.end_in(0.5)
            choice = choose(instance, setup, self._call, lambda: time.monotonic() < end)
            self._settled = choice if choice.is_settled else None
        declared = instance.declared(choice.setup)
        subject = Subject(self._process, *instance.kernel(choice.setup, declared))
        return Built(instance, choice, declared, subject)

    def share(self, share: float, least_s: float) -> float:
        """On a budget of cases, the clock only ends what would otherwise never end."""
        duration_s = self._pair.duration_s
        return max(duration_s * share, least_s) if duration_s else self.patience_s

    def end_in(self, share: float, least_s: float = 5) -> float:
        return time.monotonic() + self.share(share, least_s)

    def _call(self, error: Callable[[], float]) -> float:
        def tried(is_timed: bool = True) -> float:
            with suppress(Exception, SystemExit), self._solution.running(is_timed):
                return error()
            return math.inf

        if not self._process.is_guarded:
            with suppress(Overdue), deadline(self.patience_s / 4):
                return tried()
        elif self._solution.device == "cpu":
            with closing(Fork(tried)) as fork:
                answer = fork.ask(False, self._process.settings.timeout_s)
            return answer if isinstance(answer, float) else math.inf
        return math.inf

    def larger(self, sizes: Sizes) -> Iterator[Sizes]:
        yield from (aligned := self.scaling.aligned(sizes, _MOST_ELEMENTS))
        if (largest := self.scaling.largest(sizes, _MOST_ELEMENTS)) not in (sizes, *aligned):
            yield largest
