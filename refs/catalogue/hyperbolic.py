"""Hyperbolic functions and their inverses."""

import mpmath as mp
import numpy as np

from fuzzer.refs.ops import Family, Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import tensor

ops = Family("hyperbolic")


@ops.pointwise(Pointwise(mp.sinh, np.cosh, ulps=4))
def sinh(input: Array) -> Array:
    return np.sinh(input)


@ops.pointwise(Pointwise(mp.cosh, np.sinh, ulps=4))
def cosh(input: Array) -> Array:
    return np.cosh(input)


# Kernels rebuild the derivative from the output, as 1 - y*y.
@ops.pointwise(Pointwise(mp.tanh, lambda x: np.cosh(x) ** -2.0, ulps=5, grad_cancels=1))
def tanh(input: Array) -> Array:
    return np.tanh(input)


@ops.pointwise(Pointwise(mp.asinh, lambda x: 1 / np.hypot(x, 1), ulps=4))
def asinh(input: Array) -> Array:
    return np.arcsinh(input)


@ops.pointwise(
    Pointwise(mp.acosh, lambda x: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)), ulps=4),
    input=tensor(domain=(1, np.inf)),
)
def acosh(input: Array) -> Array:
    return np.arccosh(input)


@ops.pointwise(
    Pointwise(mp.atanh, lambda x: 1 / ((1 - x) * (1 + x)), ulps=5), input=tensor(domain=(-1, 1))
)
def atanh(input: Array) -> Array:
    return np.arctanh(input)
