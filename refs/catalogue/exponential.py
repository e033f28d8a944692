"""Exponentials, logarithms, powers and roots."""

import mpmath as mp
import numpy as np
from scipy.special import expit

from fuzzer.refs.formats import FLOAT64
from fuzzer.refs.ops import Family, Function, Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import broadcast, floats, tensor

ops = Family("exponential")

LN2 = np.log(2)
POSITIVE = tensor(domain=(0, np.inf))
OPERAND = broadcast(tensor(), promotes=True)


@ops.pointwise(Pointwise(mp.exp, np.exp, ulps=3))
def exp(input: Array) -> Array:
    return np.exp(input)


# The marks are where float16, float32 and float64 overflow, turn subnormal and reach zero.
@ops.pointwise(
    Pointwise(lambda x: mp.exp(x * mp.ln2), lambda x: np.exp2(x) * LN2, ulps=3),
    input=tensor(marks=(16, -14, -25, 128, -126, -150, 1024, -1022, -1075)),
)
def exp2(input: Array) -> Array:
    return np.exp2(input)


# Kernels rebuild the derivative from the output, as y + 1.
@ops.pointwise(Pointwise(mp.expm1, np.exp, ulps=3, grad_cancels=1))
def expm1(input: Array) -> Array:
    return np.expm1(input)


@ops.pointwise(Pointwise(mp.log, lambda x: 1 / x, ulps=3), input=POSITIVE)
def log(input: Array) -> Array:
    return np.log(input)


@ops.pointwise(Pointwise(lambda x: mp.log(x, 2), lambda x: 1 / LN2 / x, ulps=3), input=POSITIVE)
def log2(input: Array) -> Array:
    return np.log2(input)


@ops.pointwise(Pointwise(mp.log10, lambda x: np.log10(np.e) / x, ulps=3), input=POSITIVE)
def log10(input: Array) -> Array:
    return np.log10(input)


@ops.pointwise(
    Pointwise(mp.log1p, lambda x: 1 / (1 + x), ulps=2), input=tensor(domain=(-1, np.inf))
)
def log1p(input: Array) -> Array:
    return np.log1p(input)


@ops.pointwise(Pointwise(lambda x: x * x, lambda x: 2 * x, ulps=0.5))
def square(input: Array) -> Array:
    return input * input


@ops.pointwise(Pointwise(mp.sqrt, lambda x: 0.5 / np.sqrt(x), ulps=3), input=POSITIVE)
def sqrt(input: Array) -> Array:
    return np.sqrt(input)


# CUDA allows 2 from the rounded result.
@ops.pointwise(
    Pointwise(lambda x: 1 / mp.sqrt(x), lambda x: -0.5 / np.sqrt(x) / x, ulps=2.5), input=POSITIVE
)
def rsqrt(input: Array) -> Array:
    return 1 / np.sqrt(input)


def _pow_slopes(x: Array, y: Array) -> tuple[Array, Array]:
    power = np.power(x, y)
    # y - 1 rounds, so it serves only where the power itself is out of range.
    in_range = np.isfinite(power) & (np.abs(power) >= FLOAT64.smallest_normal)
    lowered = np.where(in_range, y * power / x, y * np.power(x, y - 1))
    return np.where(y == 0, 0.0, lowered), np.where((x == 0) & (y >= 0), 0.0, power * np.log(x))


@ops.pointwise(
    Pointwise(mp.power, _pow_slopes, ulps=16),
    input=broadcast(tensor(domain=(0, np.inf), marks=(-2, 2, 10)), promotes=True),
    exponent=broadcast(tensor(marks=(0.5, -0.5, 2, -2, 3)), scalar=True, promotes=True),
)
def pow_(input: Array, exponent: Array) -> Array:
    return np.power(input, exponent)


# The exponent reaches past float32's range, since 2**n may overflow where the result does not.
@ops.pointwise(
    Pointwise(lambda x, n: mp.ldexp(x, int(n)), lambda x, n: (np.ldexp(1.0, n), None), ulps=0.5),
    input=broadcast(tensor()),
    other=broadcast(tensor(dtypes=("int32", "int64"), within=(-160, 160))),
)
def ldexp(input: Array, other: Array) -> Array:
    return np.ldexp(input, other)


def _log_of_sum(reference: Function, log_base: Function) -> Pointwise:
    def exact(x: mp.mpf, y: mp.mpf) -> mp.mpf:
        return max(x, y) + mp.log1p(mp.exp(-abs(x - y) * log_base())) / log_base()

    def shares(x: Array, y: Array) -> tuple[Array, Array]:
        lead = (x - y) * float(log_base())
        return expit(lead), expit(-lead)

    def grad_cancels(x: Array, y: Array) -> tuple[Array, ...]:
        """A share is also computed as 1 less the other, or as exp(x - output)."""
        return tuple(1 + share * np.abs(reference(x, y)) for share in shares(x, y))

    # exp, log1p, a difference and a sum; or log(1 + t), which rounds at 1.
    return Pointwise(exact, shares, ulps=7, cancels=1, grad_cancels=grad_cancels)


LOGIT = broadcast(tensor(masks=True), promotes=True)


@ops.pointwise(_log_of_sum(np.logaddexp, lambda: 1), input=LOGIT, other=LOGIT)
def logaddexp(input: Array, other: Array) -> Array:
    return np.logaddexp(input, other)


@ops.pointwise(_log_of_sum(np.logaddexp2, lambda: mp.log(2)), input=LOGIT, other=LOGIT)
def logaddexp2(input: Array, other: Array) -> Array:
    return np.logaddexp2(input, other)


# Here and below: a logarithm's budget, doubled where the product falls late in its binade.
@ops.pointwise(
    Pointwise(lambda x, y: x and x * mp.log(y), lambda x, y: (np.log(y), x / y), ulps=6.5),
    input=OPERAND,
    other=broadcast(POSITIVE, scalar=True, promotes=True),
)
def xlogy(input: Array, other: Array) -> Array:
    return np.where((input == 0) & ~np.isnan(other), 0.0, input * np.log(other))


@ops.pointwise(
    Pointwise(
        lambda x, y: x and x * mp.log1p(y), lambda x, y: (np.log1p(y), x / (1 + y)), ulps=4.5
    ),
    input=OPERAND,
    other=broadcast(tensor(domain=(-1, np.inf)), scalar=True, promotes=True),
)
def xlog1py(input: Array, other: Array) -> Array:
    return np.where((input == 0) & ~np.isnan(other), 0.0, input * np.log1p(other))


@ops.pointwise(
    Pointwise(
        lambda x: -mp.inf if x < 0 else x and -x * mp.log(x), lambda x: -1 - np.log(x), ulps=6.5
    ),
    input=POSITIVE,
)
def entr(input: Array) -> Array:
    return np.where(input < 0, -np.inf, -xlogy(input, input))


def _odds(p: Array, eps: float | None) -> tuple[Array, Array]:
    """p and 1 - p, each clamped on its own so that 1 - eps is never subtracted from 1."""
    if eps is None:
        return p, 1 - p
    return np.clip(p, eps, 1 - eps), np.clip(1 - p, eps, 1 - eps)


def _exact_logit(p: mp.mpf, eps: mp.mpf | None) -> mp.mpf:
    p = p if eps is None else min(max(p, eps), 1 - eps)
    return mp.log(p) - mp.log(1 - p)


def _logit_slope(p: Array, eps: float | None) -> Array:
    return np.where(np.minimum(p, 1 - p) < (eps or 0), 0.0, 1 / (p * (1 - p)))


def _bound_rounds_past(p: Array, eps: float | None) -> Array:
    """Scaled so that it covers the whole slope just where 1 - eps may round to `p` or above."""
    beyond = (eps or 0) - (1 - p)
    return np.where((beyond > 0) & (p < 1), 1 / (p * (1 - p) * beyond), 0)


# Kernels round the upper bound 1 - eps, and then subtract it from 1.
@ops.pointwise(
    Pointwise(
        _exact_logit,
        _logit_slope,
        ulps=7,
        cancels=lambda p, eps: 1 / _odds(p, eps)[1],
        grad_cancels=_bound_rounds_past,
    ),
    input=tensor(domain=(0, 1), marks=(0.5,)),
    eps=floats(1e-6, 0.4),
)
def logit(input: Array, eps: float | None = None) -> Array:
    p, q = _odds(input, eps)
    return np.where(np.abs(p - q) < 0.5, 2 * np.arctanh(2 * p - 1), np.log(p / q))
