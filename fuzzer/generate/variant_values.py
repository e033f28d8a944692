"""Values for a case in an integer, bool or complex dtype."""

from dataclasses import replace

import numpy as np

from fuzzer.generate.fills import ORDINARY_FILLS, Request
from fuzzer.refs.dtypes import DTYPES, DType
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import TensorMeta


def for_variant(meta: TensorMeta, dtype: str, is_nonzero: bool) -> TensorMeta:
    """What an op says about its floats does not apply."""
    if meta.dtype != dtype:
        return meta
    return replace(
        meta, domain=None, marks=(), masks=False, repair=_nonzero if is_nonzero else meta.repair
    )


def _nonzero(values: Array) -> Array:
    return np.where(values == 0, np.ones_like(values), values)


def variant_values(meta: TensorMeta, rng: np.random.Generator, turn: int) -> Array:
    """The first two turns are plain."""
    dtype, size = DTYPES[str(meta.dtype)], int(np.prod(meta.shape))
    if not size:
        return np.zeros(meta.shape, dtype.wide)
    fill = turn if turn < 2 else int(rng.integers(8))
    values = (_complex if dtype.kind == "complex" else _whole)(dtype, size, rng, fill)
    return values.reshape(meta.shape)


def _whole(dtype: DType, size: int, rng: np.random.Generator, fill: int) -> Array:
    low, high = dtype.bounds
    if dtype.kind == "bool":
        return rng.random(size) < (0.5, 1, 0, 0.1, 0.9, 0.5, 0.01, 0.99)[fill]
    # Where a narrower integer ends, and where float32 and float64 begin to skip whole numbers.
    powers = [2**k + step for k in (7, 8, 11, 15, 16, 24, 31, 32, 53) for step in (-1, 0, 1)]
    edges = [
        n
        for n in (low, low + 1, -1, 0, 1, high, *powers, *(-n for n in powers))
        if low <= n <= high
    ]
    match fill:
        case 0 | 2:
            return rng.integers(max(low, -9), 10, size)
        case 1:  # no zero, which a padded lane would hold
            return rng.integers(max(high // 2, 1), high, size, endpoint=True) >> rng.integers(4)
        case 3:
            return np.full(size, rng.choice([*edges, *[7, max(low, -7)] * 8]))
        case 4:
            return rng.choice(edges, size)
        case 5:
            return rng.integers(low, 0 if low else high, size)
    return rng.integers(low, high, size, endpoint=True) >> rng.integers(dtype.bits - 2) * (fill - 6)


def _complex(dtype: DType, size: int, rng: np.random.Generator, fill: int) -> Array:
    request, values = Request(rng, size, FORMATS[dtype.part], (-1, 1)), np.zeros(size, complex)
    zeros = np.where(rng.random(size) < 0.5, 0.0, -0.0) if fill > 1 else 0.0
    if fill in (1, 2):  # on the real axis, where most branch cuts lie
        values.real, values.imag = 2 * request.normal(), zeros
    elif fill == 3:
        values.real, values.imag = zeros, 2 * request.normal()
    elif fill == 4:  # just beside an axis
        values.real, values.imag = 2 * request.normal(), request.normal() * request.power(-24, -4)
    else:
        own = ORDINARY_FILLS[int(rng.integers(len(ORDINARY_FILLS))) * (fill > 0)]
        values.real, values.imag = own(request), own(request)
    return values
