"""Bit patterns against torch's reading of them."""

import ml_dtypes
import numpy as np
import pytest
import torch

from fuzzer.refs.encoding import bits_dtype, decode, encode
from fuzzer.refs.formats import FORMATS

each_format = pytest.mark.parametrize("dtype", FORMATS)


def patterns(dtype):
    """All of them for a narrow format, and a sample for a wide one."""
    count, unsigned = 2 ** FORMATS[dtype].bits, bits_dtype(dtype)
    if count <= 2**16:
        return np.arange(count).astype(unsigned)
    return np.random.default_rng(0).integers(0, count, 2**16, unsigned)


def read_by_torch(bits, dtype):
    return torch.from_numpy(bits).view(getattr(torch, dtype)).double().numpy()


@each_format
def test_decode_agrees_with_torch(dtype):
    bits = patterns(dtype)
    got, expected = decode(bits, dtype), read_by_torch(bits, dtype)
    np.testing.assert_array_equal(got, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@each_format
def test_encode_gives_back_each_number_s_pattern_and_keeps_nan(dtype):
    bits = patterns(dtype)
    values = read_by_torch(bits, dtype)
    got, nan = encode(values, dtype), np.isnan(values)
    np.testing.assert_array_equal(got[~nan], bits[~nan], strict=True)
    assert np.isnan(read_by_torch(got, dtype)[nan]).all()


@each_format
def test_the_format_s_limits_are_those_of_torch(dtype):
    fmt, info = FORMATS[dtype], torch.finfo(getattr(torch, dtype))
    assert (fmt.bits, fmt.largest, fmt.smallest_normal) == (info.bits, info.max, info.tiny)
    values = read_by_torch(patterns(dtype), dtype)
    # torch's eps of float8_e5m2fnuz is half the gap above 1.
    assert 2 * fmt.unit_roundoff == (values[values > 1].min() - 1 if fmt.bits == 8 else info.eps)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("int32", [-(2**31), -1, 2**31 - 1]),
        ("int64", [-(2**63), 2**63 - 1]),
        ("bool", [True, False]),
    ],
)
def test_integers_and_masks_round_trip(dtype, values):
    bits = encode(np.array(values), dtype)
    assert torch.from_numpy(bits).view(getattr(torch, dtype)).tolist() == values
    np.testing.assert_array_equal(decode(bits, dtype), np.array(values), strict=True)


@each_format
def test_any_shape_and_layout_round_trips(dtype):
    for values in (np.array(0.5), np.zeros((0, 2)), 2 ** np.arange(6.0).reshape(2, 3).T):
        np.testing.assert_array_equal(decode(encode(values, dtype), dtype), values, strict=True)


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_a_format_s_figures_are_those_of_ml_dtypes(fmt):
    info = ml_dtypes.finfo(fmt.name)
    figures = info.bits, info.nmant + 1, info.minexp, float(info.max)
    assert (fmt.bits, fmt.precision, fmt.min_exponent, fmt.largest) == figures
