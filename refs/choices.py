"""The named choices from which an op's signature builds one valid call.

Every choice is an integer with a name, and asking twice for a name gives the same answer. That is
how two inputs share a dimension, and how a shrinker changes one thing and keeps the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

T = TypeVar("T")

MAX_RANK = 6
MAX_SIZE = 2**24

Kind = Literal["size", "rank", "axis", "layout", "option"]


@dataclass(frozen=True)
class Choice:
    """An integer from `low` to `high`."""

    kind: Kind
    low: int
    high: int
    favourite: int | None = None  # drawn more often than the others

    @property
    def simplest(self) -> int:
        # An empty tensor is a special case, not a simple one.
        return self.clamp(1) if self.kind == "size" else self.low

    def clamp(self, value: int) -> int:
        return min(max(value, self.low), self.high)


Source = Callable[[str, Choice], int]


def replaying(made: Mapping[str, int]) -> Source:
    """Repeats earlier choices where they still fit, and takes the simplest for new ones."""
    return lambda name, choice: choice.clamp(made.get(name, choice.simplest))


class Choices:
    """What a signature draws from. `d["x"]` is the value of an earlier parameter."""

    def __init__(self, source: Source, extras: frozenset[str] = frozenset()) -> None:
        self._source = source
        self.extras = extras  # which of "scalar", "mixed" and "dtype" the kernel takes
        self.made: dict[str, int] = {}
        self.asked: dict[str, Choice] = {}
        self.parameters: dict[str, Any] = {}
        self.result_elements = 0  # a spec says so where the result can dwarf every input

    def __getitem__(self, parameter: str) -> Any:
        return self.parameters[parameter]

    def integer(
        self, name: str, low: int, high: int, kind: Kind = "option", favourite: int | None = None
    ) -> int:
        if name not in self.made:
            choice = self.asked[name] = Choice(kind, low, high, favourite)
            self.made[name] = low if low == high else self._source(name, choice)
        return self.made[name]

    def pick(self, name: str, options: Sequence[T]) -> T:
        """One of `options`, which go from simplest to oddest."""
        return options[self.integer(name, 0, len(options) - 1)]

    def flag(self, name: str) -> bool:
        return self.pick(name, (False, True))

    def size(self, name: str, least: int = 1, most: int = MAX_SIZE) -> int:
        """The length of a dimension. The search makes one at a time very long."""
        return self.integer(name, least, most, "size")

    def shape(
        self, name: str, rank: tuple[int, int] = (0, MAX_RANK), least: int = 1
    ) -> tuple[int, ...]:
        """Several dimensions, numbered from the last so that a lower rank drops the first."""
        count = self.integer(f"{name}.rank", *rank, "rank")
        return tuple(self.size(f"{name}[{i}]", least) for i in range(-count, 0))

    def axis(self, name: str, rank: int) -> int:
        """An axis of a tensor of that rank, counted from either end."""
        count = max(rank, 1)  # torch lets a 0-dim tensor be indexed as if it had one axis
        negative = -1 - self.integer(name, 0, count - 1, "axis")
        return negative + count * self.flag(f"{name}.positive")
