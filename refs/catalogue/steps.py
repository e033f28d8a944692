"""Rounding to integers, signs and remainders: functions made of steps."""

import mpmath as mp
import numpy as np

from fuzzer.refs.ops import Family, Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import broadcast, tensor

ops = Family("steps")

# Ties, the last tie of each format, and where a detour through an integer type overflows.
_EDGES = (0.5, 1.5, 2.5, 2**7 - 0.5, 2**10 - 0.5, 2**23 - 0.5, 2**23 + 1, 2**52 - 0.5, 2**31, 2**63)
NEAR_INTEGERS = tensor(marks=[side * edge for edge in _EDGES for side in (1, -1)])
LEFT = broadcast(tensor(), promotes=True)
RIGHT = broadcast(tensor(), scalar=True, promotes=True)


def _exact_trunc(x: mp.mpf) -> mp.mpf:
    return mp.floor(x) if x > 0 else mp.ceil(x)


@ops.pointwise(Pointwise(mp.floor, np.zeros_like, ulps=0), input=NEAR_INTEGERS)
def floor(input: Array) -> Array:
    return np.floor(input)


@ops.pointwise(Pointwise(mp.ceil, np.zeros_like, ulps=0), input=NEAR_INTEGERS)
def ceil(input: Array) -> Array:
    return np.ceil(input)


@ops.pointwise(Pointwise(mp.nint, np.zeros_like, ulps=0), input=NEAR_INTEGERS)
def round_(input: Array) -> Array:
    return np.rint(input)


@ops.pointwise(Pointwise(_exact_trunc, np.zeros_like, ulps=0), input=NEAR_INTEGERS)
def trunc(input: Array) -> Array:
    return np.trunc(input)


@ops.pointwise(Pointwise(lambda x: x - _exact_trunc(x), np.ones_like, ulps=0), input=NEAR_INTEGERS)
def frac(input: Array) -> Array:
    return input - np.trunc(input)


@ops.pointwise(Pointwise(abs, np.sign, ulps=0))
def abs_(input: Array) -> Array:
    return np.abs(input)


# Here and in heaviside, torch gives 0 for NaN and NumPy gives NaN. Neither is documented in torch.
@ops.pointwise(Pointwise(mp.sign, np.zeros_like, ulps=0, also=[np.sign]))
def sign(input: Array) -> Array:
    return np.where(np.isnan(input), 0.0, np.sign(input))


@ops.pointwise(
    Pointwise(lambda x, at_zero: at_zero if x == 0 else int(x > 0), ulps=0, also=[np.heaviside]),
    input=broadcast(tensor(grad=False)),
    values=broadcast(tensor(grad=False)),
)
def heaviside(input: Array, values: Array) -> Array:
    return np.where(input == 0, values, input > 0)


# A conversion between formats need not keep the sign of a NaN.
@ops.pointwise(
    Pointwise(
        lambda x, y: -abs(x) if y < 0 else abs(x),
        lambda x, y: (np.copysign(1, y) * np.sign(x), np.zeros_like(y)),
        ulps=0,
        also=[lambda x, y: np.copysign(x, np.where(np.isnan(y), -y, y))],
    ),
    input=LEFT,
    other=RIGHT,
)
def copysign(input: Array, other: Array) -> Array:
    return np.copysign(input, other)


@ops.pointwise(
    Pointwise(
        lambda x, y: mp.sign(x) * (abs(x) % abs(y)),
        lambda x, y: (np.ones_like(x), -np.sign(x) * np.sign(y) * (np.abs(x) // np.abs(y))),
        ulps=0,
    ),
    input=LEFT,
    other=RIGHT,
)
def fmod(input: Array, other: Array) -> Array:
    return np.fmod(input, other)


# fmod, and one addition where the signs differ.
@ops.pointwise(
    Pointwise(lambda x, y: x % y, lambda x, y: (np.ones_like(x), -(x // y)), ulps=0.5),
    input=LEFT,
    other=RIGHT,
)
def remainder(input: Array, other: Array) -> Array:
    return np.remainder(input, other)


# (x - fmod(x, y)) / y rounds twice, which shows once the quotient outgrows the significand.
@ops.pointwise(
    Pointwise(lambda x, y: mp.floor(x / y), ulps=2),
    input=broadcast(tensor(grad=False), promotes=True),
    other=broadcast(tensor(grad=False), scalar=True, promotes=True),
)
def floor_divide(input: Array, other: Array) -> Array:
    return np.floor_divide(input, other)
