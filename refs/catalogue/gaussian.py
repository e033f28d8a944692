"""The error function and the normal distribution. OpenCL's 16 ULP for erf serves for them all."""

import mpmath as mp
import numpy as np
from scipy import special

from fuzzer.refs.ops import Family, Function, Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import tensor

ops = Family("gaussian")

ULPS = 16
ERF_SLOPE_AT_ZERO = 2 / np.sqrt(np.pi)


def density(x: Array) -> Array:
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def _exact_erfc(x: mp.mpf) -> mp.mpf:
    # mpmath is slow in the tails and overflows on huge arguments. No format sees what is cut off.
    return mp.mpf(2) if x < -30 else mp.erfc(min(x, 1000))


def _exact_erfcx(x: mp.mpf) -> mp.mpf:
    if x > 100:
        return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)
    return mp.exp(x * x) * _exact_erfc(x)


def exact_ndtr(x: mp.mpf) -> mp.mpf:
    return _exact_erfc(-x / mp.sqrt(2)) / 2


def _exact_log_ndtr(x: mp.mpf) -> mp.mpf:
    if x > 0:
        return mp.log1p(-exact_ndtr(-x))
    return mp.log(_exact_erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def _inverse(function: Function, slope: Function, target: mp.mpf, guess: float) -> mp.mpf:
    """Newton's method. Each step doubles the digits, of which the guess has 24 bits or more."""
    y = mp.mpf(guess)
    if mp.isfinite(y):
        for _ in range((mp.mp.prec // 24).bit_length()):
            y -= (function(y) - target) / slope(y)
    return y


def _exact_erfinv(x: mp.mpf) -> mp.mpf:
    guess = special.erfinv(float(x))
    return _inverse(mp.erf, lambda y: 2 * mp.exp(-y * y) / mp.sqrt(mp.pi), x, guess)


def _exact_ndtri(p: mp.mpf) -> mp.mpf:
    return _inverse(exact_ndtr, mp.npdf, p, special.ndtri(float(p)))


@ops.pointwise(Pointwise(mp.erf, lambda x: ERF_SLOPE_AT_ZERO * np.exp(-x * x), ulps=ULPS))
def erf(input: Array) -> Array:
    return special.erf(input)


# The marks are where the result turns subnormal in float16, float32 and float64.
@ops.pointwise(
    Pointwise(_exact_erfc, lambda x: -ERF_SLOPE_AT_ZERO * np.exp(-x * x), ulps=ULPS),
    input=tensor(marks=(2.83, 9.19, 26.5)),
)
def erfc(input: Array) -> Array:
    return special.erfc(input)


def _erfcx_slope(x: Array) -> Array:
    # erfcx is 1 / (sqrt(pi) * (x + tail)), and the tail is all that 2x*erfcx - 2/sqrt(pi) leaves.
    tail = np.zeros_like(x)
    for k in range(24, 0, -1):
        tail = k / 2 / (x + tail)
    value = special.erfcx(x)
    return np.where(x > 5, -2 * tail * value, 2 * x * value - ERF_SLOPE_AT_ZERO)


@ops.pointwise(
    Pointwise(_exact_erfcx, _erfcx_slope, ulps=ULPS, grad_cancels=ERF_SLOPE_AT_ZERO),
    input=tensor(domain=(-9, np.inf), marks=(-3.22, -9.38, -26.6)),  # where each format overflows
)
def erfcx(input: Array) -> Array:
    return special.erfcx(input)


@ops.pointwise(
    Pointwise(
        _exact_erfinv, lambda x: np.exp(special.erfinv(x) ** 2) / ERF_SLOPE_AT_ZERO, ulps=ULPS
    ),
    input=tensor(domain=(-1, 1)),
)
def erfinv(input: Array) -> Array:
    return special.erfinv(input)


# The usual formula is (1 + erf) / 2.
@ops.pointwise(Pointwise(exact_ndtr, density, ulps=ULPS, cancels=1))
def ndtr(input: Array) -> Array:
    return special.ndtr(input)


@ops.pointwise(
    Pointwise(_exact_ndtri, lambda p: 1 / density(special.ndtri(p)), ulps=ULPS),
    input=tensor(domain=(0, 1), marks=(0.5,)),
)
def ndtri(input: Array) -> Array:
    return special.ndtri(input)


def _log_ndtr_slope(x: Array) -> Array:
    return np.sqrt(2 / np.pi) / special.erfcx(-x / np.sqrt(2))


# The derivative is rebuilt from the output as exp(-y - x*x/2), whose exponent cancels.
@ops.pointwise(
    Pointwise(
        _exact_log_ndtr,
        _log_ndtr_slope,
        ulps=ULPS,
        grad_cancels=lambda x: x * (x * _log_ndtr_slope(x)),
    )
)
def log_ndtr(input: Array) -> Array:
    return special.log_ndtr(input)
