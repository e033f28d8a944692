"""The gamma function's family. No standard budgets these, so they get OpenCL's 16 for tgamma."""

import math
from functools import lru_cache, partial

import mpmath as mp
import numpy as np
from numpy.polynomial import Polynomial
from scipy import special

from fuzzer.refs.catalogue.trigonometric import cos_pi, sin_pi
from fuzzer.refs.ops import Family, Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import broadcast, integers, tensor

ops = Family("gamma")

ULPS = 16

# Poles, the points midway between them, and the zeros of lgamma and digamma.
ARGUMENT = tensor(marks=(-2, -3, -100, -0.5, -1.5, 2, -2.457024738, 1.461632145, -0.504083008))


def _exact_zeta(s: mp.mpf, q: mp.mpf) -> mp.mpf:
    """Euler-Maclaurin summation for q > 0. mpmath's own bounds only the absolute error."""
    if s <= 1 or q <= 0:
        return mp.inf if s == 1 or (s > 1 and q == 0) else mp.nan
    count = int(max(mp.mp.prec // 4 + s - q, 0))
    start = q + count
    total = mp.fsum((q + k) ** -s for k in range(count))
    total += start**-s * (start / (s - 1) + 0.5)
    term = s * start ** (-s - 1) / 2
    for k in range(2, mp.mp.prec, 2):
        correction = mp.bernoulli(k) * term
        total += correction
        if abs(correction) < total * mp.eps:
            break
        term *= (s + k - 1) * (s + k) / ((k + 1) * (k + 2) * start**2)
    return total


def _exact_lgamma(x: mp.mpf) -> mp.mpf:
    return mp.re(mp.loggamma(x))


def _exact_polygamma(n: int, x: mp.mpf) -> mp.mpf:
    if n == 0:
        return mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x)
    s, sign = n + 1, (-1) ** (n + 1)
    if x > 0:
        return sign * mp.factorial(n) * _exact_zeta(s, x)
    if mp.isint(x):
        return sign * mp.inf
    # The sum of (x + k)**-s over all integers k, less its terms for negative k.
    every = _exact_zeta(s, x - mp.floor(x)) + sign * _exact_zeta(s, mp.ceil(x) - x)
    return mp.factorial(n) * (sign * every - _exact_zeta(s, 1 - x))


def _cot_derivative(n: int, x: Array) -> Array:
    """The nth derivative of pi * cot(pi*x), which is a polynomial in the cotangent."""
    polynomial = Polynomial([0, np.pi])
    for _ in range(n):
        polynomial = polynomial.deriv() * Polynomial([-np.pi, 0, -np.pi])
    cot = cos_pi(x) / sin_pi(x)
    return np.where(np.isinf(cot), polynomial.coef[-1] * cot ** (n + 1), polynomial(cot))


def _polygamma(n: int, x: Array) -> Array:
    if n == 0:
        reflected = special.digamma(1 - x) - _cot_derivative(0, x)
        return np.where((x < 0) & (x != np.floor(x)), reflected, special.digamma(x))
    sign = (-1) ** (n + 1)
    # SciPy walks up from a negative argument one term at a time, so reflect instead.
    right = sign * math.factorial(n) * special.zeta(n + 1, np.where(x < 0, 1 - x, x))
    value = np.where(x < 0, -sign * right - _cot_derivative(n, x), right)
    return np.where((x <= 0) & (x == np.floor(x)), sign * np.inf, value)


def _reflection_rounds(n: int, x: Array) -> Array:
    """The reflection formula rounds pi*x, which near a pole moves the nth polygamma this much."""
    linear = np.abs(x * _polygamma(n + 1, np.minimum(x, 0)))
    # Where float32's rounding can carry it onto the pole, there is no bound.
    reaches_pole = np.abs(x) * 2.0**-21 > np.abs(x - np.rint(x))
    return np.where(x < 0, np.where(reaches_pole, 1e60, linear), 0)


# The usual series sum terms of size 1 or more, also near the zeros at 1 and 2.
@ops.pointwise(Pointwise(_exact_lgamma, partial(_polygamma, 0), ULPS, cancels=1), input=ARGUMENT)
def lgamma(input: Array) -> Array:
    near_zero = np.abs(input) < 1e-20  # where SciPy's 1/x may overflow
    value = np.where(near_zero, -np.log(np.abs(input)), special.gammaln(input))
    return np.where(np.isinf(input), np.inf, value)


@ops.pointwise(
    Pointwise(
        partial(_exact_polygamma, 0),
        partial(_polygamma, 1),
        ULPS,
        grad_cancels=partial(_reflection_rounds, 1),
    ),
    input=ARGUMENT,
)
def digamma(input: Array) -> Array:
    return _polygamma(0, input)


@ops.pointwise(
    Pointwise(
        _exact_polygamma,
        lambda n, x: _polygamma(n + 1, x),
        ULPS,
        cancels=_reflection_rounds,
        grad_cancels=lambda n, x: _reflection_rounds(n + 1, x),
    ),
    n=integers(0, 5),
    input=ARGUMENT,
)
def polygamma(n: int, input: Array) -> Array:
    return _polygamma(n, input)


# The bounds keep the series short. Negative offsets are polygamma's ground.
@ops.pointwise(
    Pointwise(_exact_zeta, lambda s, q: (None, -s * special.zeta(s + 1, q)), ULPS),
    input=broadcast(tensor(grad=False, within=(0, 64), domain=(1, 64)), promotes=True),
    other=broadcast(tensor(within=(0, 2**40)), scalar=True, promotes=True),
)
def zeta(input: Array, other: Array) -> Array:
    return special.zeta(input, other)


@lru_cache(maxsize=16)
def _normalizer(a: mp.mpf) -> mp.mpf:
    # Gamma takes seconds at thousands of bits. It needs only enough for 1 - lower to resolve the
    # upper tail, which is about as small as a tiny `a`.
    with mp.workprec(288 - min(mp.mag(a), 0)):
        return mp.rgamma(a)


def _exact_tails(a: mp.mpf, x: mp.mpf) -> tuple[mp.mpf, mp.mpf]:
    """The regularized lower and upper incomplete gamma functions."""
    if a <= 0 or x <= 0:
        return (mp.nan, mp.nan) if min(a, x) < 0 or a == x else (int(x > 0), int(x == 0))
    scale = x**a * mp.exp(-x) * _normalizer(a)
    if x - a < 20 * mp.pi:  # no float, so that a difference quotient stays on one side
        lower = scale / a * mp.hyp1f1(1, a + 1, x, maxterms=10**5, force_series=True)
        return lower, 1 - lower
    # Legendre's continued fraction, to a depth at which it has converged this far right.
    tail = mp.mpf(0)
    for k in range(200 + 8 * int(mp.sqrt(a)), 0, -1):
        tail = k * (k - a) / (x + 2 * k + 1 - a - tail)
    upper = scale / (x + 1 - a - tail)
    return 1 - upper, upper


def _log_terms(a: Array, x: Array) -> tuple[Array, Array, Array]:
    return special.xlogy(a - 1, x), -x, -lgamma(a)


def _gamma_density(a: Array, x: Array) -> Array:
    return np.exp(sum(_log_terms(a, x)))


def _density_cancels(a: Array, x: Array) -> Array:
    """The density is the exponential of a sum of large terms, each of which rounds."""
    return np.nan_to_num(_gamma_density(a, x) * sum(map(np.abs, _log_terms(a, x))))


def _incomplete(upper: bool) -> Pointwise:
    return Pointwise(
        lambda a, x: _exact_tails(a, x)[upper],
        lambda a, x: (None, (-1) ** upper * _gamma_density(a, x)),
        ULPS,
        # One tail is 1 less the other, and the series and the fraction are scaled by the density.
        cancels=lambda a, x: 1 + np.nan_to_num(x * _density_cancels(a, x) / np.sqrt(1 + a)),
        grad_cancels=lambda a, x: (0, _density_cancels(a, x)),
    )


# Series for the exact value grow with the square root of the shape.
SHAPE = broadcast(tensor(grad=False, within=(0, 2**14), marks=(20, 200)), promotes=True)
LIMIT = broadcast(tensor(domain=(0, np.inf), marks=(20, 200)), promotes=True)


@ops.pointwise(_incomplete(upper=False), input=SHAPE, other=LIMIT)
def gammainc(input: Array, other: Array) -> Array:
    # SciPy gives 0 for a subnormal shape, where the value has long since reached 1.
    return special.gammainc(np.where(input > 0, np.maximum(input, 1e-300), input), other)


@ops.pointwise(_incomplete(upper=True), input=SHAPE, other=LIMIT)
def gammaincc(input: Array, other: Array) -> Array:
    return special.gammaincc(input, other)
