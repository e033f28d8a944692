"""Bessel and Airy functions. No standard budgets these, so they get OpenCL's largest, 16 ULP."""

from collections.abc import Iterator

import mpmath as mp
import numpy as np
from scipy import special

from fuzzer.refs.ops import Family, Function, Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import tensor

ops = Family("bessel")

ULPS = 16
FAR = 50  # from here on, 12 terms of Hankel's expansions reach float64's precision

# Implementations change from one approximation to another at 2, 5 or 8.
_SEAMS = (2, 5, 8)
# Where the modified functions overflow in float16, float32 and float64.
GROWING = tensor(marks=(*_SEAMS, -8, 13.3, 91.9, 713.9))
ANY = tensor(grad=False, marks=(*_SEAMS, -5, -8))
POSITIVE = tensor(grad=False, domain=(0, np.inf), marks=_SEAMS)


def _hankel_terms(order: int, x: Array) -> Iterator[tuple[int, Array]]:
    term = np.ones_like(x)
    for k in range(12):
        yield k, term
        term = term * ((4 * order**2 - (2 * k + 1) ** 2) / (8 * (k + 1))) / x


def _far_wave(order: int, x: Array) -> Array:
    """J + iY for large x. SciPy subtracts the phase from x, which loses it as x grows."""
    series = sum(1j**k * term for k, term in _hankel_terms(order, x))
    wave = (np.cos(x) + 1j * np.sin(x)) * (1 - 1j) * (-1j) ** order
    return series * wave / (np.sqrt(np.pi) * np.sqrt(x))


def _far_scaled_slope(order: int, x: Array) -> Array:
    """The derivative of exp(-x) * I(x) for large x, where the usual differences cancel."""
    series = sum((-1) ** k * (k + 0.5) * term for k, term in _hankel_terms(order, x))
    return -series / x / (np.sqrt(2 * np.pi) * np.sqrt(x))


def _unscaled(scaled: Array, x: Array) -> Array:
    half = np.exp(np.abs(x) / 2)  # exp(|x|) overflows before the result does
    return scaled * half * half


def _exact_i(order: int, scaled: bool = False) -> Function:
    """The modified function I, or I * exp(-|x|)."""
    return lambda x: (
        mp.besseli(order, x) / (mp.exp(mp.fmul(x, mp.sign(x), exact=True)) if scaled else 1)
    )


def _exact_second_kind(function: Function, order: int, scaled: bool = False) -> Function:
    """Y or K, or K * exp(x)."""

    def formula(x: mp.mpf) -> mp.mpf:
        # mpmath takes a slow limit at integer orders, and guards against cancellation itself.
        with mp.workprec(96):
            return function(order, x) * (mp.exp(x) if scaled else 1)

    return formula


def _i1e_over(x: Array) -> Array:
    return np.where(np.abs(x) < 1e-20, 0.5, special.i1e(x) / x)


def _i0e_slope(x: Array) -> Array:
    size = np.abs(x)
    return np.sign(x) * np.where(size > FAR, _far_scaled_slope(0, size), i1e(size) - i0e(size))


def _i1e_slope(x: Array) -> Array:
    size = np.abs(x)
    return np.where(size > FAR, _far_scaled_slope(1, size), i0e(size) - i1e(size) - _i1e_over(size))


@ops.pointwise(Pointwise(_exact_i(0), lambda x: _unscaled(special.i1e(x), x), ULPS), input=GROWING)
def i0(input: Array) -> Array:
    return _unscaled(special.i0e(input), input)


@ops.pointwise(
    Pointwise(_exact_i(1), lambda x: _unscaled(special.i0e(x) - _i1e_over(x), x), ULPS),
    input=GROWING,
)
def i1(input: Array) -> Array:
    return _unscaled(special.i1e(input), input)


# Here and in i1e, the derivative is a difference of the two scaled functions.
@ops.pointwise(
    Pointwise(_exact_i(0, scaled=True), _i0e_slope, ULPS, grad_cancels=special.i0e), input=GROWING
)
def i0e(input: Array) -> Array:
    return special.i0e(input)


@ops.pointwise(
    Pointwise(_exact_i(1, scaled=True), _i1e_slope, ULPS, grad_cancels=special.i0e), input=GROWING
)
def i1e(input: Array) -> Array:
    return special.i1e(input)


# torch has no gradient for the rest.


@ops.pointwise(Pointwise(_exact_i(0), ulps=ULPS), input=GROWING)
def modified_bessel_i0(input: Array) -> Array:
    return i0(input)


@ops.pointwise(Pointwise(_exact_i(1), ulps=ULPS), input=GROWING)
def modified_bessel_i1(input: Array) -> Array:
    return i1(input)


@ops.pointwise(Pointwise(_exact_second_kind(mp.besselk, 0), ulps=ULPS), input=POSITIVE)
def modified_bessel_k0(input: Array) -> Array:
    return special.k0(input)


@ops.pointwise(Pointwise(_exact_second_kind(mp.besselk, 1), ulps=ULPS), input=POSITIVE)
def modified_bessel_k1(input: Array) -> Array:
    return special.k1(input)


@ops.pointwise(Pointwise(_exact_second_kind(mp.besselk, 0, scaled=True), ulps=ULPS), input=POSITIVE)
def scaled_modified_bessel_k0(input: Array) -> Array:
    return special.k0e(input)


@ops.pointwise(Pointwise(_exact_second_kind(mp.besselk, 1, scaled=True), ulps=ULPS), input=POSITIVE)
def scaled_modified_bessel_k1(input: Array) -> Array:
    return special.k1e(input)


@ops.pointwise(Pointwise(mp.j0, ulps=ULPS), input=ANY)
def bessel_j0(input: Array) -> Array:
    size = np.abs(input)
    return np.where(size > FAR, _far_wave(0, size).real, special.j0(size))


@ops.pointwise(Pointwise(mp.j1, ulps=ULPS), input=ANY)
def bessel_j1(input: Array) -> Array:
    size = np.abs(input)
    return np.sign(input) * np.where(size > FAR, _far_wave(1, size).real, special.j1(size))


@ops.pointwise(Pointwise(_exact_second_kind(mp.bessely, 0), ulps=ULPS), input=POSITIVE)
def bessel_y0(input: Array) -> Array:
    return np.where(input > FAR, _far_wave(0, input).imag, special.y0(input))


@ops.pointwise(Pointwise(_exact_second_kind(mp.bessely, 1), ulps=ULPS), input=POSITIVE)
def bessel_y1(input: Array) -> Array:
    return np.where(input > FAR, _far_wave(1, input).imag, special.y1(input))


def _with_limit(x: Array) -> Array:
    return np.where(np.isinf(x), 0.0, spherical_bessel_j0(x))


@ops.pointwise(
    Pointwise(mp.sinc, ulps=ULPS, also=[_with_limit]),
    input=tensor(grad=False, marks=(0.5, -0.5, np.pi)),
)
def spherical_bessel_j0(input: Array) -> Array:
    return np.where(input == 0, 1.0, np.sin(input) / input)


# Further left, float64 cannot hold the phase, 2/3 * |x|**1.5, well enough to judge float32. The
# power series in the middle is a difference of two terms, whose sum is Bi(x) / sqrt(3).
@ops.pointwise(
    Pointwise(
        mp.airyai,
        ulps=ULPS,
        cancels=lambda x: np.where(np.abs(x) < 2.09, np.abs(special.airy(x)[2]) / np.sqrt(3), 0),
    ),
    input=tensor(grad=False, within=(-1024, 1024), marks=(-2.09, 2.09, 8.3203353)),
)
def airy_ai(input: Array) -> Array:
    return np.where(input > 110, 0.0, special.airy(input)[0])
