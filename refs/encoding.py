"""Between a dtype's bit patterns and its values, which are of the type `DType.wide`."""

from functools import cache
from typing import Any

import numpy as np

from fuzzer.refs.dtypes import DTYPES, PACKED_FP4
from fuzzer.refs.rounding import Array


@cache
def _numpy_dtype(dtype: str) -> np.dtype[np.generic]:
    if dtype.startswith("float8"):  # importing this takes half a second, and few runs need it
        import ml_dtypes  # noqa: F401
    return np.dtype("uint8" if dtype == PACKED_FP4 else dtype)


@cache
def bits_dtype(dtype: str) -> np.dtype[Any]:
    """The unsigned integer type as wide as `dtype`, or plain bytes where there is none."""
    width = DTYPES[dtype].bits // 8
    return np.dtype(f"<u{width}" if width <= 8 else f"V{width}")


def as_bits(pattern: int, bits: np.dtype[Any]) -> Any:
    return np.frombuffer(pattern.to_bytes(bits.itemsize, "little"), bits)[0]


def encode(values: Array, dtype: str) -> Array:
    """The bit patterns of values that `dtype` holds exactly."""
    if dtype == "bfloat16":  # the cast of ml_dtypes would drop a NaN's payload
        return np.asarray(values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(_numpy_dtype(dtype)).view(bits_dtype(dtype))


@np.errstate(invalid="ignore")  # widening a signalling NaN
def decode(bits: Array, dtype: str) -> Array:
    """The values that the bit patterns stand for."""
    if dtype == "bfloat16":
        return np.asarray(bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return bits.view(_numpy_dtype(dtype)).astype(DTYPES[dtype].wide)
