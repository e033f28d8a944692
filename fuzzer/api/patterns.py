"""Structure in a randomly drawn example. Chance does not give it, so a kernel may rely on it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fuzzer.refs.rounding import Array


class Pattern(NamedTuple):
    words: str
    repair: Callable[[Array], Array]


def _mirrored(values: Array) -> Array:
    if values.shape[-1] != values.shape[-2]:
        return values
    return np.where(np.tri(values.shape[-1], dtype=bool), values, values.swapaxes(-1, -2))


_OF_ANY = (
    Pattern("1 or -1", lambda values: np.where(values < 0, -1.0, 1.0)),
    Pattern("0 or 1", lambda values: np.where(values > 0, 1.0, 0.0)),
)
_OF_SQUARE = (
    Pattern("upper triangular", np.triu),
    Pattern("lower triangular", np.tril),
    Pattern("symmetric", _mirrored),
)


def pattern_of(example: Array) -> Pattern | None:
    if not example.size or example.min() == example.max():
        return None
    is_square = example.ndim > 1 and example.shape[-1] == example.shape[-2] > 2
    kept = (p for p in _OF_ANY + _OF_SQUARE * is_square if (p.repair(example) == example).all())
    return next(kept, None)
