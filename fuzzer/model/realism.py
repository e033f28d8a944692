"""Whether inputs are of sizes that a model's tensors have. Only then is a wrong value an error."""

import math
from collections.abc import Iterable

import numpy as np

from fuzzer.model.case import Case, is_buffer
from fuzzer.model.contract import PrecisionContract
from fuzzer.refs.formats import FORMATS
from fuzzer.refs.rounding import Array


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
    scales = dict(contract.scales)
    return (
        np.abs(operand.values) / scales.get(name, 1)
        for name, operand in case.tensors.items()
        if operand.dtype in FORMATS and not is_buffer(name)
    )
