"""Sizes at which a problem is cheap enough to judge, and steps from those towards its own."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from fuzzer.api.inference import Steps
from fuzzer.kernels.flat_call import leaves
from fuzzer.oracle.declared import one_line
from fuzzer.verify.problem import Posed, Problem, Sizes, Untestable, cut

Group = tuple[str, ...]
"""Sizes that are equal in the problem, and stay so: a solution may take one for the other."""

_CAPS = (16, 32, 64, 128, 256)
_CHEAP = 2**14  # elements, over the inputs and all the steps
_MOST_STEPS = 2**27  # the same, for a problem that does not scale
_MOST_INPUT, _MOST_STATE = 2**22, 2**28  # elements
_RATIO = 4  # that a width keeps to one that divides it, as channels do to their groups


@dataclass(frozen=True)
class Cost:
    elements: int  # of the inputs and of every step
    state: int  # of the parameters
    ones: int  # axes of length 1 on the way, over which a norm or a softmax proves nothing


class _Counting(Steps):
    def __init__(self, most: int) -> None:
        super().__init__()
        self.left, self.ones = most, 0

    def note(self, result: Tensor) -> None:
        self.left -= result.numel()
        self.ones += list(result.shape).count(1) * (result.ndim > 2)
        if self.left < 0:
            raise OverflowError("its steps have too many elements")


class Scaling:
    def __init__(self, problem: Problem, literals: Collection[int]) -> None:
        """`literals` are the whole numbers in the solution: it can rely on no other divisor."""
        self._problem, self.full = problem, dict(problem.full)
        self._costs: dict[tuple[int, ...], Cost | None] = {}
        self._error: Exception | None = None
        self._groups = self._grouped(lambda name: (name in problem.widths, "batch" in name.lower()))
        self._divisors = {
            name: math.lcm(*(n for n in literals if size % n == 0))
            for name, size in self.full.items()
        }

    def _grouped(self, role: Callable[[str], object]) -> list[Group]:
        groups = defaultdict(list)
        for name, size in self.full.items():
            groups[size, role(name)].append(name)
        return [tuple(names) for names in groups.values()]

    def keeps_divisibility(self, sizes: Sizes) -> bool:
        return all(size % self._divisors[name] == 0 for name, size in sizes.items())

    def smallest(self) -> Sizes:
        sizes = self._first_valid()
        called = [group for group in self._groups if group[0] not in self._problem.widths]
        spatial = [group for group in called if not _is_batch(group)]
        while (cost := self._cost(sizes)) and cost.ones:
            larger = sizes | {n: self._next(n, sizes[n]) for group in spatial for n in group}
            if not (other := self._cost(larger, _MOST_STEPS // 16)) or other.ones >= cost.ones:
                break
            sizes = larger
        for cap in (8, 4):
            cost = self._cost(sizes)
            smaller = sizes | {n: cut(sizes[n], cap) for group in spatial for n in group}
            other = self._cost(smaller) if cost and cost.elements > _CHEAP else None
            sizes = smaller if cost and other and other.ones <= cost.ones else sizes
        return sizes

    def tiniest(self, sizes: Sizes) -> Sizes:
        """For a solution that takes seconds even at the smallest."""
        for cap in (8, 4, 2, 1):
            for group in sorted(self._groups, key=lambda group: -sizes[group[0]]):
                is_width = group[0] in self._problem.widths
                if is_width and (cap < 4 or self.full[group[0]] < _CAPS[0]):  # as a filter's size
                    continue
                if cap == 1 and not _is_batch(group):
                    continue
                smaller = {**sizes, **{name: cut(sizes[name], cap) for name in group}}
                sizes = smaller if self._cost(smaller) else sizes
        return sizes

    def elements(self, sizes: Sizes) -> int:
        cost = self._cost(sizes)
        return cost.elements + cost.state if cost else 0

    def _first_valid(self) -> dict[str, int]:
        """A model may need its own image size, say, and nothing else."""
        apart, together = self._groups, self._grouped(lambda name: None)
        widths = [group for group in apart if group[0] in self._problem.widths]
        tries: list[tuple[list[Group], list[Any]]] = [(apart, [()]), (together, [()])]
        tries += [(apart, [*combinations(apart, count)]) for count in (1, 2)]
        tries += [(apart, [widths]), (apart, [apart])]
        for groups, choices in tries:
            self._groups = groups
            for cap in _CAPS:
                for kept in choices:
                    own = {name: self.full[name] for group in kept for name in group}
                    if self._cost(sizes := self._capped(cap) | own):
                        return sizes
        if isinstance(self._error, Untestable):
            raise self._error
        why = f"at its smallest, {one_line(self._error)}" if self._error else "it is too large"
        raise Untestable("problem", f"the problem runs at no size that can be judged: {why}")

    def _capped(self, cap: int) -> dict[str, int]:
        sizes, below = dict[str, int](), (1, 1)
        for group in sorted(self._groups, key=lambda group: self.full[group[0]]):
            full, most = self.full[group[0]], cap
            if _is_batch(group):
                most = 2 + full % 2
            elif group[0] in self._problem.widths:
                ratio = min(full // below[0], _RATIO) if full % below[0] == 0 else 1
                most = min(max(cap, below[1] * ratio), 16 * cap)
                below = full, cut(full, most)
            sizes |= dict.fromkeys(group, cut(full, most))
        return {name: sizes[name] for name in self.full}

    def aligned(self, sizes: Sizes, most: int) -> list[Sizes]:
        """Each size in turn, and then all, grown to a multiple of its divisor if `most` allows."""

        def is_short(name: str, size: int) -> bool:
            return size % self._divisors[name] != 0

        singles = (self._grown(sizes, [group], most, is_short) for group in self._groups)
        return _others(sizes, [*singles, self._grown(sizes, self._groups, most, is_short)])

    def largest(self, sizes: Sizes, most: int) -> Sizes:
        start = [sizes, *self.aligned(sizes, most)][-1]
        return self._grown(start, self._groups, most)

    def longest(self, sizes: Sizes, most: int) -> Iterator[Sizes]:
        """Each size in turn, the one that was cut most first. That takes a loop past its block."""
        for group in sorted(self._groups, key=lambda g: sizes[g[0]] / self.full[g[0]]):
            yield from _others(sizes, [self._grown(sizes, [group], most)])

    def _grown(
        self,
        start: Sizes,
        groups: list[Group],
        most: int,
        is_short: Callable[[str, int], bool] = lambda name, size: True,
    ) -> Sizes:
        sizes, reached, groups = dict(start), dict(start), list(groups)
        while groups := [
            g for g in groups if reached[g[0]] < self.full[g[0]] and is_short(g[0], sizes[g[0]])
        ]:
            group = min(
                groups, key=lambda g: reached[g[0]] * (1 + 3 * (g[0] not in self._problem.widths))
            )
            reached |= (step := {name: self._next(name, reached[name]) for name in group})
            cost = self._cost(sizes | step, most)
            if cost and cost.elements + cost.state <= most:
                sizes |= step
            elif cost or isinstance(self._error, OverflowError):
                groups.remove(group)
        return sizes

    def _next(self, name: str, size: int) -> int:
        full, divisor = self.full[name], self._divisors[name]
        larger = cut(full, 2 * size + 1)
        larger = larger if larger > size else cut(full, 4 * size)
        return min(-(-larger // divisor) * divisor if larger > divisor / 2 else larger, full)

    def _cost(self, sizes: Sizes, most: int = _MOST_STEPS) -> Cost | None:
        """None if the reference refuses these sizes, or they cost over `most`."""
        key = tuple(sizes[name] for name in self.full)
        if not (cost := self._costs.get(key)):
            try:
                cost = self._costs[key] = self._measure(sizes, most)
            except Exception as error:
                is_news = most < _MOST_STEPS or not self._error
                self._error = error if is_news else self._error
        return cost

    def _measure(self, sizes: Sizes, most: int) -> Cost:
        # A model that looks at values while it is made cannot be weighed first.
        with suppress(NotImplementedError, RuntimeError), torch.device("meta"):
            _weighed(self._problem.posed(sizes), most)
        inputs, state = _weighed(posed := self._problem.posed(sizes), most)
        with torch.no_grad(), _Counting(most - inputs) as counting:
            results = [tensor for _, tensor in leaves(posed.reference(*posed.inputs))]
        if not all(tensor.numel() for tensor in results):
            raise ValueError("its result is empty")
        return Cost(most - counting.left, state, counting.ones)


def _weighed(posed: Posed, most: int) -> tuple[int, int]:
    """The elements of its inputs, and of its parameters."""
    inputs = _count(tensor for _, tensor in leaves(posed.inputs))
    state = _count(getattr(posed.reference, "parameters", list)())
    is_growing = most < _MOST_STEPS // 16  # otherwise the parameters may be all that it has
    if inputs > min(most, _MOST_INPUT) or state > (most if is_growing else _MOST_STATE):
        raise OverflowError(f"it has {inputs:,} inputs and {state:,} parameters")
    return inputs, state


def _is_batch(group: Group) -> bool:
    return all("batch" in name.lower() for name in group)


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _others(sizes: Sizes, every: list[Sizes]) -> list[Sizes]:
    return [each for i, each in enumerate(every) if each != sizes and each not in every[:i]]


def in_words(sizes: Sizes, full: Sizes) -> str:
    scaled = [f"{name}={size}" for name, size in sizes.items() if size != full[name]]
    return ", ".join(scaled) or "the problem's own sizes"
