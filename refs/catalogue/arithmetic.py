"""The four operations, alone and fused."""

import mpmath as mp
import numpy as np

from fuzzer.refs.formats import FLOAT32
from fuzzer.refs.ops import Family, Pointwise
from fuzzer.refs.rounding import Array, round_to
from fuzzer.refs.signature import broadcast, floats, tensor

ops = Family("arithmetic")

OPERAND = broadcast(tensor(), promotes=True)
OPERAND_OR_NUMBER = broadcast(tensor(), scalar=True, promotes=True)
FACTOR = floats(-10, 10)

DIVISION_ULPS = 2.5  # OpenCL's budget, which admits a product with the reciprocal


@ops.pointwise(Pointwise(lambda x: -x, lambda x: np.full_like(x, -1), ulps=0))
def neg(input: Array) -> Array:
    return -input


def _unfused(x: Array, y: Array, alpha: float) -> Array:
    """`x + alpha*y` as float32 gives it without a fused multiply-add, if it holds `y`."""
    product = round_to(round_to(np.asarray(alpha), FLOAT32) * y, FLOAT32)
    return x + np.where(y == round_to(y, FLOAT32), product, alpha * y)


def _scaled_sum(sign: int) -> Pointwise:
    return Pointwise(
        lambda x, y, alpha: x + sign * alpha * y,
        lambda x, y, alpha: (np.ones_like(x), np.full_like(y, sign * alpha)),
        ulps=0.5,
        also=[lambda x, y, alpha: _unfused(x, y, sign * alpha)],
    )


@ops.pointwise(_scaled_sum(1), input=OPERAND, other=OPERAND_OR_NUMBER, alpha=FACTOR)
def add(input: Array, other: Array, alpha: float = 1) -> Array:
    return input + alpha * other


@ops.pointwise(_scaled_sum(-1), input=OPERAND, other=OPERAND_OR_NUMBER, alpha=FACTOR)
def sub(input: Array, other: Array, alpha: float = 1) -> Array:
    return input - alpha * other


@ops.pointwise(
    Pointwise(mp.fmul, lambda x, y: (y, x), ulps=0.5), input=OPERAND, other=OPERAND_OR_NUMBER
)
def mul(input: Array, other: Array) -> Array:
    return input * other


@ops.pointwise(
    Pointwise(mp.fdiv, lambda x, y: (1 / y, -x / y / y), ulps=DIVISION_ULPS),
    input=OPERAND,
    other=OPERAND_OR_NUMBER,
)
def div(input: Array, other: Array) -> Array:
    return input / other


@ops.pointwise(Pointwise(lambda x: 1 / x, lambda x: -1 / x / x, ulps=DIVISION_ULPS))
def reciprocal(input: Array) -> Array:
    return 1 / input


# Two products and a sum.
@ops.pointwise(
    Pointwise(
        lambda x, a, b, value: x + value * a * b,
        lambda x, a, b, value: (np.ones_like(x), value * b, value * a),
        ulps=3,
    ),
    input=OPERAND,
    tensor1=OPERAND,
    tensor2=OPERAND,
    value=FACTOR,
)
def addcmul(input: Array, tensor1: Array, tensor2: Array, value: float = 1) -> Array:
    return input + value * tensor1 * tensor2


@ops.pointwise(
    Pointwise(
        lambda x, a, b, value: x + value * a / b,
        lambda x, a, b, value: (np.ones_like(x), value / b, -value * a / b / b),
        ulps=DIVISION_ULPS + 2,
    ),
    input=OPERAND,
    tensor1=OPERAND,
    tensor2=OPERAND,
    value=FACTOR,
)
def addcdiv(input: Array, tensor1: Array, tensor2: Array, value: float = 1) -> Array:
    return input + value * tensor1 / tensor2


def _from_start(start: Array, end: Array, weight: Array) -> Array:
    return start + weight * (end - start)


def _from_end(start: Array, end: Array, weight: Array) -> Array:
    return end - (1 - weight) * (end - start)


def _weighted(start: Array, end: Array, weight: Array) -> Array:
    return (1 - weight) * start + weight * end


def _at_infinities(start: Array, end: Array, weight: Array) -> Array:
    """Usual formulas disagree on which infinite operands give NaN. This is the weighted mean."""
    finite = np.isfinite(start) & np.isfinite(end) & np.isfinite(weight)
    return np.where(finite, lerp(start, end, weight), _weighted(start, end, weight))


# A difference, a product and a sum.
@ops.pointwise(
    Pointwise(_weighted, lambda a, b, w: (1 - w, w, b - a), ulps=3, also=[_at_infinities]),
    input=broadcast(tensor()),
    end=broadcast(tensor()),
    weight=broadcast(tensor(domain=(0, 1), marks=(0.5,)), scalar=True),
)
def lerp(input: Array, end: Array, weight: Array) -> Array:
    near_start = np.abs(weight) < 0.5
    return np.where(near_start, _from_start(input, end, weight), _from_end(input, end, weight))
