"""Rounding and ULP errors against exact rational arithmetic."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest

from fuzzer.refs.formats import FLOAT16, FLOAT64, FORMATS
from fuzzer.refs.rounding import round_to, spacing, ulp_error

each_format = pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)


def exponent_of(value):
    return math.frexp(value)[1] - 1


def exact_spacing(value, fmt):
    exponent = exponent_of(value) if value else fmt.min_exponent
    exponent = min(max(exponent, fmt.min_exponent), exponent_of(fmt.largest))
    return Fraction(2) ** (exponent - fmt.precision + 1)


def exact_round(value, fmt):
    value = max(abs(value), fmt.smallest_normal) if fmt.is_scale else value
    gap = exact_spacing(value, fmt)
    rounded = round(Fraction(value) / gap) * gap  # Fraction rounds ties to even
    if abs(rounded) <= fmt.largest:
        return math.copysign(rounded, value if rounded or fmt.has_negative_zero else 1)
    return math.copysign(math.inf, value) if fmt.has_infinity else math.nan


def awkward_values(fmt):
    """Powers of two, numbers of the format and ties, each with its float64 neighbours."""
    rng = random.Random(0)
    lowest, highest = exponent_of(fmt.smallest_subnormal), exponent_of(fmt.largest)
    exponents = [lowest, fmt.min_exponent, 0, highest, *rng.choices(range(lowest, highest), k=30)]
    centres = [0.0, fmt.largest, *(2.0**e * m for e in exponents for m in (1, 1 + rng.random()))]
    values = [5e-324, 1e-300, 1e300, FLOAT64.largest]
    for centre in centres:
        gap = float(exact_spacing(centre, fmt))
        values += [centre // gap * gap + gap * steps for steps in (-0.5, -0.25, 0, 0.5, 1, 1.5)]
    values += [math.nextafter(v, side) for v in values for side in (0, math.inf)]
    return [sign * v for v in values if math.isfinite(v) for sign in (1, -1)]


@each_format
def test_spacing_is_the_gap_in_the_binade(fmt):
    values = awkward_values(fmt)
    assert spacing(np.array(values), fmt).tolist() == [exact_spacing(v, fmt) for v in values]


@each_format
def test_round_to_gives_the_nearest_number_with_ties_to_even(fmt):
    values = awkward_values(fmt)
    got, expected = round_to(np.array(values), fmt), np.array([exact_round(v, fmt) for v in values])
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@each_format
def test_round_to_keeps_nan_and_the_infinities_that_the_format_has(fmt):
    infinity = np.inf if fmt.has_infinity else np.nan
    got = round_to(np.array([np.nan, np.inf, -np.inf]), fmt)
    np.testing.assert_array_equal(got, [np.nan, infinity, -infinity])


def test_round_to_rounds_once():
    assert round_to(np.array(1 + 2**-11 + 2**-40), FLOAT16) == 1 + 2**-10


@each_format
@pytest.mark.parametrize("beside_nan", [False, True])
def test_ulp_error_is_the_signed_distance_in_gaps(fmt, beside_nan):
    pairs = []
    for expected in (v for v in awkward_values(fmt) if abs(v) <= fmt.largest):
        gap = float(exact_spacing(expected, fmt))
        near = [expected + steps * gap for steps in (-3, 0, 1)] + [-expected, 0.0]
        pairs += [(exact_round(v, fmt), expected) for v in near if abs(v) <= fmt.largest]
    exact = [float((Fraction(g) - Fraction(e)) / exact_spacing(e, fmt)) for g, e in pairs]
    got, expected = np.array(pairs + [(np.nan, np.nan)] * beside_nan).T
    np.testing.assert_allclose(ulp_error(got, expected, fmt)[: len(pairs)], exact, rtol=2**-52)


@pytest.mark.parametrize("name", [name for name, fmt in FORMATS.items() if fmt.has_infinity])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_early_infinity_stands_one_step_past_the_largest_number(name, sign):
    fmt = FORMATS[name]
    gap = float(exact_spacing(fmt.largest, fmt))
    expected = sign * np.array([fmt.largest, fmt.largest - 2 * gap])
    assert ulp_error(np.full(2, sign * np.inf), expected, fmt).tolist() == [sign, 3 * sign]


@each_format
def test_a_correct_overflow_has_no_error(fmt):
    expected = np.array([fmt.largest * 2, -fmt.largest * 2, np.inf, -np.inf, np.nan])
    assert ulp_error(round_to(expected, fmt), expected, fmt).tolist() == [0] * 5


@each_format
def test_a_misplaced_nan_or_infinity_is_infinitely_wrong(fmt):
    pairs = [(np.nan, 1), (1, np.nan), (np.inf, np.nan), (fmt.largest, np.inf), (-np.inf, np.inf)]
    got, expected = np.array(pairs).T
    assert np.isinf(ulp_error(got, expected, fmt)).all()


@each_format
def test_zero_dimensional_and_empty_arrays_keep_their_shape(fmt):
    for values in (np.array(1.5), np.zeros((0, 3))):
        results = spacing(values, fmt), round_to(values, fmt), ulp_error(values, values, fmt)
        assert [result.shape for result in results] == [values.shape] * 3
