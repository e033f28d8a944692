"""How like a model's own calls a case is. That decides what is an error, and ranks findings."""

import math
from collections.abc import Iterable

import numpy as np

from fuzzer.model.case import OUT, Case, is_buffer
from fuzzer.model.contract import PrecisionContract
from fuzzer.model.verdict import Mismatch
from fuzzer.refs.dtypes import is_float
from fuzzer.refs.rounding import Array

# What a transpose, a slice or a broadcast gives, every model has.
_LAYOUTS = {"contiguous": 0, "transposed": 1, "channels_last": 1, "permuted": 1, "expanded": 1}
_LAYOUTS |= {"offset": 2, "padded": 2, "stepped": 2}
_RARE_LAYOUT = 4
_MAGNITUDES = (2.0**5, 2.0**10, 2.0**16, 2.0**30)  # a point for each that is passed, either way


def most_realistic(dtype: str) -> float:
    """For the product of the tensors' magnitudes. In float16 it leaves room for a short sum."""
    return 2.0**12 if dtype == "float16" else 2.0**20


def is_realistic(case: Case, contract: PrecisionContract) -> bool:
    """By each tensor's largest magnitude. Only float16 can underflow on ordinary inputs."""
    peaks = [m.max(initial=0, where=np.isfinite(m)) for m in _magnitudes(case, contract)]
    most = most_realistic(case.dtype)
    small = math.prod(min(p or 1, 1) for p in peaks) if case.dtype == "float16" else 1
    return bool(math.prod(max(p, 1) for p in peaks) <= most and small * most >= 1)


def realistic_points(case: Case, contract: PrecisionContract) -> Array:
    """For a pointwise op, each of whose elements is a call of its own."""
    product = math.prod(np.maximum(m, 1) for m in _magnitudes(case, contract))
    return np.asarray(product <= most_realistic(case.dtype))


def _magnitudes(case: Case, contract: PrecisionContract) -> Iterable[Array]:
    scales, typical = dict(contract.scales), dict(contract.typical)
    for name, operand in case.tensors.items():
        if is_float(operand.dtype) and not is_buffer(name):
            sizes = np.abs(operand.values) / typical.get(name, scales.get(name, 1))
            # Or a module would be unrealistic by the mere number of its parameters.
            yield np.maximum(sizes, 1) if name in typical else sizes


def oddity(case: Case, mismatch: Mismatch | None = None) -> int:
    """From 0, for small contiguous tensors of values near 1. The case should be minimized."""
    operands = case.tensors.values()
    shapes = [operand.shape for operand in case.inputs.values() if not operand.as_scalar]
    return (
        max(_LAYOUTS.get(operand.layout.kind, _RARE_LAYOUT) for operand in operands)
        + _of_values(case)
        + 3 * bool(mismatch and abs(mismatch.expected[mismatch.worst]) > _MAGNITUDES[-1])
        + 3 * any(0 in shape for shape in shapes)
        + any(len(shape) > 5 or max(shape, default=0) > 2**16 for shape in shapes)
        + (case.inplace or OUT in case.tensors)
        + 2 * (case.dtype == "float64")
    )


def _of_values(case: Case) -> int:
    points = 0
    for name, operand in case.tensors.items():
        if is_float(operand.dtype) and not is_buffer(name):
            values = operand.values[~(operand.masks & np.isneginf(operand.values))]
            if not np.isfinite(values).all():
                return len(_MAGNITUDES) + 1
            if peak := float(np.abs(values).max(initial=0)):
                points = max(points, sum(max(peak, 1 / peak) > bar for bar in _MAGNITUDES))
    return points
