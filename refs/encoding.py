"""Between a dtype's bit patterns and its values.

Values are float64 for every float format, int64 for integers and bool for masks.
"""

from functools import cache

import numpy as np

from fuzzer.refs.formats import FORMATS, Format
from fuzzer.refs.rounding import Array


@cache
def bits_dtype(dtype: str) -> np.dtype[np.unsignedinteger]:
    """The unsigned integer type as wide as `dtype`."""
    size = FORMATS[dtype].bits // 8 if dtype in FORMATS else np.dtype(dtype).itemsize
    return np.dtype(f"<u{size}")


def encode(values: Array, dtype: str) -> Array:
    """The bit patterns of values that `dtype` holds exactly."""
    if dtype == "bfloat16":
        return np.asarray(values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    if dtype.startswith("float8"):
        magnitudes = _float8_values(FORMATS[dtype])[:128]
        codes = np.searchsorted(magnitudes, np.abs(values)) | (np.signbit(values) << 7)
        return np.asarray(codes, np.uint8)
    return values.astype(dtype).view(bits_dtype(dtype))


@np.errstate(invalid="ignore")  # widening a signalling NaN
def decode(bits: Array, dtype: str) -> Array:
    """The values that the bit patterns stand for."""
    if dtype == "bfloat16":
        return np.asarray(bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    if dtype.startswith("float8"):
        return np.asarray(_float8_values(FORMATS[dtype])[bits])
    wide = np.float64 if dtype in FORMATS else np.bool_ if dtype == "bool" else np.int64
    return bits.view(dtype).astype(wide)


@cache
def _float8_values(fmt: Format) -> Array:
    hidden = 2 ** (fmt.precision - 1)
    exponent, fraction = np.divmod(np.arange(128), hidden)
    significand = fraction + hidden * (exponent > 0)
    values = significand * fmt.smallest_subnormal * 2.0 ** np.maximum(exponent - 1, 0)
    past = np.flatnonzero(values > fmt.largest)
    values[past] = np.nan
    if fmt.has_infinity:
        values[past[0]] = np.inf
    return np.concatenate([values, -values])
