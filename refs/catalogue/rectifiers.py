"""Activations made of pieces: relu and its kin."""

from typing import Any

import mpmath as mp
import numpy as np

from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Family, Function, Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import floats, tensor

ops = Family("rectifiers")

# Decimal strings, so that mpmath gets every digit.
SELU_ALPHA = "1.6732632423543772848170429916717"
SELU_SCALE = "1.0507009873554804934193349852946"

KNEES_AT_THREE = tensor(marks=(-3, 3))


def _between(x: Array, low: float, high: float) -> Array:
    return 1.0 * ((low < x) & (x < high))


@ops.pointwise(Pointwise(lambda x: max(x, 0), lambda x: 1.0 * (x > 0), ulps=0))
def relu(input: Array) -> Array:
    return np.maximum(input, 0)


@ops.pointwise(
    Pointwise(lambda x: min(max(x, 0), 6), lambda x: _between(x, 0, 6), ulps=0),
    input=tensor(marks=(6,)),
)
def relu6(input: Array) -> Array:
    return np.clip(input, 0, 6)


# Here and in softshrink, a half type rounds twice: to float32, then to itself.
@ops.pointwise(
    Pointwise(lambda x, s: x if x > 0 else s * x, lambda x, s: np.where(x > 0, 1.0, s), ulps=1),
    negative_slope=floats(-2, 3),
)
def leaky_relu(input: Array, negative_slope: float = 0.01) -> Array:
    return np.where(input > 0, input, negative_slope * input)


@ops.pointwise(
    Pointwise(lambda x, t, value: x if x > t else value, lambda x, t, _: 1.0 * (x > t), ulps=0.5),
    threshold=floats(-10, 10),
    value=floats(-20, 20),
)
def threshold(input: Array, threshold: float, value: float) -> Array:
    return np.where(input <= threshold, value, input)


def _not_below_min_val(d: Choices, name: str) -> Any:
    return max(d["min_val"], floats(-2, 10)(d, name))


@ops.pointwise(
    Pointwise(lambda x, low, high: min(max(x, low), high), _between, ulps=0.5),
    min_val=floats(-10, 1),
    max_val=_not_below_min_val,
)
def hardtanh(input: Array, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    return np.clip(input, min_val, max_val)


def _shrink_slope(x: Array, lambd: float) -> Array:
    # With lambd = 0, kernels still take zero for a kink. Its sides admit the true slope, 1.
    return 1.0 * (np.abs(x) > lambd)


@ops.pointwise(
    Pointwise(lambda x, lambd: x if abs(x) > lambd else 0, _shrink_slope, ulps=0),
    lambd=floats(0, 10),
)
def hardshrink(input: Array, lambd: float = 0.5) -> Array:
    return np.where(np.abs(input) <= lambd, 0.0, input)


@ops.pointwise(
    Pointwise(lambda x, lambd: mp.sign(x) * max(abs(x) - lambd, 0), _shrink_slope, ulps=1),
    lambd=floats(0, 10),
)
def softshrink(input: Array, lambd: float = 0.5) -> Array:
    return input - np.clip(input, -lambd, lambd)


def _exact_hardsigmoid(x: mp.mpf) -> mp.mpf:
    return mp.mpf(min(max(x + 3, 0), 6)) / 6


# A sum and a division. The other usual formula, x/6 + 1/2, cancels.
@ops.pointwise(
    Pointwise(_exact_hardsigmoid, lambda x: _between(x, -3, 3) / 6, ulps=3.5, cancels=0.5),
    input=KNEES_AT_THREE,
)
def hardsigmoid(input: Array) -> Array:
    return np.clip(input + 3, 0, 6) / 6


@ops.pointwise(
    Pointwise(
        lambda x: x * _exact_hardsigmoid(x),
        lambda x: np.where(np.abs(x) < 3, (x + 1.5) / 3, x > 0),
        ulps=4.5,
        cancels=lambda x: np.minimum(np.abs(x), 3) / 2,
        grad_cancels=0.5,
    ),
    input=KNEES_AT_THREE,
)
def hardswish(input: Array) -> Array:
    return input * hardsigmoid(input)


def _on_the_left(size: Function) -> Function:
    return lambda x, *arguments: np.where(x > 0, 0.0, size(*arguments))


# expm1 and a product. In all three of these, exp(x) - 1 cancels at the level where the op
# saturates, and so does a derivative rebuilt from the output.
@ops.pointwise(
    Pointwise(
        lambda x, alpha: x if x > 0 else alpha * mp.expm1(x),
        lambda x, alpha: np.where(x > 0, 1.0, alpha * np.exp(x)),
        ulps=5,
        cancels=_on_the_left(abs),
        grad_cancels=_on_the_left(abs),
    ),
    alpha=floats(0, 10),
)
def elu(input: Array, alpha: float = 1.0) -> Array:
    return np.where(input > 0, input, alpha * np.expm1(input))


@ops.pointwise(
    Pointwise(
        lambda x, alpha: x if x > 0 else alpha * mp.expm1(x / alpha),
        lambda x, alpha: np.exp(np.minimum(x, 0) / alpha),
        ulps=7,
        cancels=_on_the_left(abs),
        grad_cancels=_on_the_left(lambda alpha: 1.0),
    ),
    alpha=floats(0.01, 10),
)
def celu(input: Array, alpha: float = 1.0) -> Array:
    return np.where(input > 0, input, alpha * np.expm1(input / alpha))


_SELU_DEPTH = float(SELU_SCALE) * float(SELU_ALPHA)


@ops.pointwise(
    Pointwise(
        lambda x: mp.mpf(SELU_SCALE) * (x if x > 0 else mp.mpf(SELU_ALPHA) * mp.expm1(x)),
        lambda x: np.where(x > 0, float(SELU_SCALE), _SELU_DEPTH * np.exp(x)),
        ulps=7,
        cancels=_on_the_left(lambda: _SELU_DEPTH),
        grad_cancels=_on_the_left(lambda: _SELU_DEPTH),
    )
)
def selu(input: Array) -> Array:
    return float(SELU_SCALE) * elu(input, float(SELU_ALPHA))
