"""Circular functions, their inverses, and angles."""

import mpmath as mp
import numpy as np

from fuzzer.refs.ops import Family, Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import broadcast, tensor

ops = Family("trigonometric")

# Zeros and poles, where a sloppy argument reduction shows.
ANGLE = tensor(marks=[k * np.pi / 2 for k in (1, -1, 2, -2, 3, 4, 200, 2001)])
RATIO = tensor(domain=(-1, 1), marks=(-0.5, 0.5))
LEG = broadcast(tensor(), promotes=True)


def sin_pi(x: Array) -> Array:
    """sin(pi*x), reduced before the product rounds."""
    whole = np.rint(x)
    return np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2))


def cos_pi(x: Array) -> Array:
    whole = np.rint(x)
    return np.sin(np.pi * (0.5 - np.abs(x - whole))) * (1 - 2 * (whole % 2))


@ops.pointwise(Pointwise(mp.sin, np.cos, ulps=4), input=ANGLE)
def sin(input: Array) -> Array:
    return np.sin(input)


@ops.pointwise(Pointwise(mp.cos, lambda x: -np.sin(x), ulps=4), input=ANGLE)
def cos(input: Array) -> Array:
    return np.cos(input)


@ops.pointwise(Pointwise(mp.tan, lambda x: np.cos(x) ** -2.0, ulps=5), input=ANGLE)
def tan(input: Array) -> Array:
    return np.tan(input)


@ops.pointwise(Pointwise(mp.asin, lambda x: ((1 - x) * (1 + x)) ** -0.5, ulps=4), input=RATIO)
def asin(input: Array) -> Array:
    return np.arcsin(input)


@ops.pointwise(Pointwise(mp.acos, lambda x: -(((1 - x) * (1 + x)) ** -0.5), ulps=4), input=RATIO)
def acos(input: Array) -> Array:
    return np.arccos(input)


@ops.pointwise(Pointwise(mp.atan, lambda x: np.hypot(x, 1) ** -2.0, ulps=5))
def atan(input: Array) -> Array:
    return np.arctan(input)


def _atan2_slopes(y: Array, x: Array) -> tuple[Array, Array]:
    radius = np.hypot(y, x)
    return x / radius / radius, -y / radius / radius


@ops.pointwise(Pointwise(mp.atan2, _atan2_slopes, ulps=6), input=LEG, other=LEG)
def atan2(input: Array, other: Array) -> Array:
    return np.arctan2(input, other)


@ops.pointwise(
    Pointwise(mp.hypot, lambda x, y: (x / np.hypot(x, y), y / np.hypot(x, y)), ulps=4),
    input=LEG,
    other=LEG,
)
def hypot(input: Array, other: Array) -> Array:
    return np.hypot(input, other)


# Here and in rad2deg: a rounded constant and a product.
@ops.pointwise(Pointwise(mp.radians, lambda x: np.full_like(x, np.pi / 180), ulps=2))
def deg2rad(input: Array) -> Array:
    return np.deg2rad(input)


@ops.pointwise(Pointwise(mp.degrees, lambda x: np.full_like(x, 180 / np.pi), ulps=2))
def rad2deg(input: Array) -> Array:
    return np.rad2deg(input)


def _sinc_slope(x: Array) -> Array:
    t = np.pi * x
    series = np.ones_like(x)
    for k in range(9, 0, -1):
        series = 1 - series * t * t / (2 * k * (2 * k + 3))
    return np.where(np.abs(t) < 1, -np.pi * t / 3 * series, (cos_pi(x) - sinc(x)) / x)


# Rounding pi*x moves the value by a rounding of 1, and the slope by one of pi, at any x. The
# slope's usual formula, (cos(pi*x) - sinc(x)) / x, also cancels near zero.
@ops.pointwise(
    Pointwise(
        mp.sincpi,
        _sinc_slope,
        ulps=9,
        cancels=1,
        grad_cancels=lambda x: np.pi + np.where(x == 0, 0, 1 / np.abs(x)),
    ),
    input=tensor(marks=(0.5, 2, -3, 100)),
)
def sinc(input: Array) -> Array:
    return np.where(np.abs(input) < 1e-9, 1.0, sin_pi(input) / np.pi / input)
