"""The values of the plan's cases. Each pattern makes some kind of slip large."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fuzzer.generate.structure import Structure
from fuzzer.model.case import GRAD_OUTPUT, is_buffer
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.rounding import Array

Pattern = Callable[[str, Array], Array]
"""From a tensor's name, and Gaussian values of its shape, to its values."""

Patterns = Sequence[Pattern | None]
"""For the first fills of a structure. None is a random fill."""

_MOST_ALONE = 6  # tensors


def gaussian(name: str, normal: Array) -> Array:
    return normal


def as_given(name: str, normal: Array) -> Array:
    """The user's example. Where it has no values, as for a cotangent, Gaussian ones."""
    return normal


def halves(name: str, normal: Array) -> Array:
    """The blocks of the longest axis differ in their means and their maxima."""
    if not normal.ndim:
        return normal
    axis = int(np.argmax(normal.shape))
    length = normal.shape[axis]
    means = np.where(np.arange(length) < length // 2, -2, 2)
    return np.asarray(normal + np.expand_dims(means, tuple(range(1, normal.ndim - axis))))


def close(name: str, normal: Array) -> Array:
    """Like signs make a sum outgrow its accumulator, and near values crowd a bucket."""
    level = 0.4 + 0.4 * (abs(normal.flat[0]) * 64 % 1)  # how a sum rounds turns on its terms' size
    return np.asarray(level * (1 + np.abs(normal) % 1 / 16))


def small(name: str, normal: Array) -> Array:
    """Gates stay open and weights stay even, so that a far element still counts."""
    return normal / 16


def _scaled(factor: float, name: str, normal: Array) -> Array:
    return normal if name.startswith(GRAD_OUTPUT) else normal * factor


def _alone(chosen: str, name: str, normal: Array) -> Array:
    return normal * (name == chosen or name.startswith(GRAD_OUTPUT))


def _row_of(value: float, name: str, normal: Array) -> Array:
    values = normal.copy()
    values[(0,) * (normal.ndim - 1) + (...,)] = value
    return values


def _one(value: float, name: str, normal: Array) -> Array:
    values = normal.copy()
    values.flat[normal.size // 2] = value
    return values


PLAIN: tuple[Pattern, ...] = (gaussian, close)
LONG: tuple[Pattern, ...] = (gaussian, halves, close, small)

MILD = (None, None, *(gaussian, small, gaussian, halves, gaussian) * 6)
"""For a random structure of an op whose harsher fills are slow to judge."""

UNORDERED: tuple[Pattern, ...] = (
    *(partial(_row_of, value) for value in (np.nan, -np.inf, 0)),
    *(partial(_one, value) for value in (np.nan, np.inf)),
)
"""No element beats the others, which is where a search for the best loses its index."""


def slight(structure: Structure) -> tuple[Pattern, ...]:
    """Inputs the size of an `eps` or of its root, and each tensor alone: nothing dwarfs a term."""
    floats = [
        name
        for name, meta in structure.metas.items()
        if is_float(meta.dtype) and not is_buffer(name) and not name.startswith(GRAD_OUTPUT)
    ]
    alone = [partial(_alone, name) for name in floats[:_MOST_ALONE] if len(floats) > 1]
    return (*(partial(_scaled, 2.0**power) for power in (-9, -17, -24)), *alone)
