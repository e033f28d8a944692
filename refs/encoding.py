"""Between a dtype's bit patterns and its values.

Values are float64 for every float format, int64 for integers and bool for masks.
"""

from functools import cache

import ml_dtypes  # noqa: F401  (it teaches NumPy the names of bfloat16 and float8)
import numpy as np

from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import Array


@cache
def bits_dtype(dtype: str) -> np.dtype[np.unsignedinteger]:
    """The unsigned integer type as wide as `dtype`."""
    return np.dtype(f"<u{np.dtype(dtype).itemsize}")


def encode(values: Array, dtype: str) -> Array:
    """The bit patterns of values that `dtype` holds exactly."""
    if dtype == "bfloat16":  # its cast would drop a NaN's payload
        return np.asarray(values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype).view(bits_dtype(dtype))


@np.errstate(invalid="ignore")  # widening a signalling NaN
def decode(bits: Array, dtype: str) -> Array:
    """The values that the bit patterns stand for."""
    wide = np.float64 if dtype in FORMATS else np.bool_ if dtype == "bool" else np.int64
    return bits.view(dtype).astype(wide)
