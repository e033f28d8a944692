"""A problem: a reference and its inputs, at any sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

Sizes = Mapping[str, int]


class Untestable(Exception):
    """There can be no verdict. `cause` is one word, by which such solutions are counted."""

    def __init__(self, cause: str, reason: str) -> None:
        super().__init__(reason)
        self.cause = cause


@dataclass(frozen=True)
class Posed:
    """A problem at some sizes."""

    reference: Callable[..., Any]
    inputs: tuple[Any, ...]
    recipe: dict[str, Any]  # from which `solutions.build_solution` makes a solution for them


class Problem(Protocol):
    name: str
    full: Sizes
    widths: frozenset[str]  # the sizes that a model is built with, and not only called with
    keeps_integers: bool  # its integer inputs constrain each other
    mutates: tuple[str, ...]  # inputs that a solution may overwrite

    def posed(self, sizes: Sizes, seed: int = 0) -> Posed:
        """On torch's default device."""


def cut(length: int, most: int) -> int:
    """At most so long, with as many of its factors of two as fit, and no more."""
    if length <= most:
        return length
    power = min(length & -length, 1 << most.bit_length() - 1)
    return power * (most // power - 1 | 1)
