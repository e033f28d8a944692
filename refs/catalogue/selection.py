"""Ops whose result is one of their operands.

Where that operand can be a Python number or have a wider dtype, it is rounded once.
"""

from typing import Any

import mpmath as mp
import numpy as np

from fuzzer.refs.choices import Choices
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.ops import Family, Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import Spec, broadcast, floats, mask, tensor

ops = Family("selection")

OPERAND = broadcast(tensor(), promotes=True)
NUMBER = floats(-10, 10)


def _larger_wins(x: Array, y: Array) -> tuple[Array, Array]:
    share = np.heaviside(x - y, 0.5)
    return share, 1 - share


LARGER = Pointwise(max, _larger_wins, ulps=0.5)
SMALLER = Pointwise(min, lambda x, y: _larger_wins(y, x), ulps=0.5)


@ops.pointwise(LARGER, input=OPERAND, other=OPERAND)
def maximum(input: Array, other: Array) -> Array:
    return np.maximum(input, other)


@ops.pointwise(SMALLER, input=OPERAND, other=OPERAND)
def minimum(input: Array, other: Array) -> Array:
    return np.minimum(input, other)


# Not np.fmax, which may let a signalling NaN through.
@ops.pointwise(LARGER, input=OPERAND, other=OPERAND)
def fmax(input: Array, other: Array) -> Array:
    return np.where((input >= other) | np.isnan(other), input, other)


@ops.pointwise(SMALLER, input=OPERAND, other=OPERAND)
def fmin(input: Array, other: Array) -> Array:
    return np.where((input <= other) | np.isnan(other), input, other)


def _exact_clamp(x: mp.mpf, low: mp.mpf | None, high: mp.mpf | None) -> mp.mpf:
    raised = x if low is None else max(x, low)
    return raised if high is None else min(raised, high)


def _clamp_slope(x: Array, low: float | None, high: float | None) -> Array:
    return _clip_slopes(x, -np.inf if low is None else low, np.inf if high is None else high)[0]


def _lower_bound(d: Choices, name: str) -> Any:
    return None if d.flag("min.none") else NUMBER(d, name)


def _upper_bound(d: Choices, name: str) -> Any:
    return None if d["min"] is not None and d.flag("max.none") else NUMBER(d, name)


# torch needs one bound at least, so both are always passed and either may be None.
@ops.pointwise(Pointwise(_exact_clamp, _clamp_slope, ulps=0.5), min=_lower_bound, max=_upper_bound)
def clamp(input: Array, min: float | None, max: float | None) -> Array:
    return np.clip(input, min, max)


def _clip_slopes(x: Array, low: Array | float, high: Array | float) -> tuple[Array, Array, Array]:
    capped = np.maximum(x, low) > high
    return 1.0 * (~capped & (x >= low)), 1.0 * (~capped & (x < low)), 1.0 * capped


# clamp's other name, used here for its other kernel: the one whose bounds are tensors.
@ops.pointwise(
    Pointwise(_exact_clamp, _clip_slopes, ulps=0.5), input=OPERAND, min=OPERAND, max=OPERAND
)
def clip(input: Array, min: Array, max: Array) -> Array:
    return np.minimum(np.maximum(input, min), max)


@ops.pointwise(
    Pointwise(lambda c, x, y: x if c else y, lambda c, x, y: (None, 1.0 * c, 1.0 - c), ulps=0.5),
    condition=broadcast(mask()),
    input=OPERAND,
    other=broadcast(tensor(), scalar=True, promotes=True),
)
def where(condition: Array, input: Array, other: Array) -> Array:
    return np.where(condition, input, other)


def _stand_in(sign: int) -> Spec:
    return lambda d, name: (
        NUMBER(d, name) if d.flag(f"{name}.small") else sign * FORMATS[d["case.dtype"]].largest
    )


def _exact_nan_to_num(x: mp.mpf, nan: mp.mpf, posinf: mp.mpf, neginf: mp.mpf) -> mp.mpf:
    return x if mp.isfinite(x) else nan if mp.isnan(x) else posinf if x > 0 else neginf


# torch's defaults depend on the dtype, which a reference does not know, so they are spelled out.
@ops.pointwise(
    Pointwise(_exact_nan_to_num, lambda x, *_: 1.0 * np.isfinite(x), ulps=0.5),
    nan=NUMBER,
    posinf=_stand_in(1),
    neginf=_stand_in(-1),
)
def nan_to_num(input: Array, nan: float, posinf: float, neginf: float) -> Array:
    return np.nan_to_num(input, nan=nan, posinf=posinf, neginf=neginf)
