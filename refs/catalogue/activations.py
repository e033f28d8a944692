"""Smooth activations, plain and gated.

A gate such as sigmoid is often computed as (1 + tanh) / 2, and its slope from its own value, as
s * (1 - s). Both round at 1. So `x * gate(x)` cancels at `|x|` and its slope at `1 + |x|`.
"""

from dataclasses import replace
from typing import Any

import mpmath as mp
import numpy as np
import torch
from scipy.special import expit, log_expit, ndtr
from torch.nn import functional

from fuzzer.refs.catalogue.gaussian import density, exact_ndtr
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Family, Function, Pointwise
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import floats, one_of, tensor

ops = Family("activations")

SIGMOID_ULPS = 6  # exp, a sum and a division
QUICK_GELU_BETA = 1.702
GELU_CUBIC = 0.044715
APPROXIMATE = one_of("none", "tanh")


def _sigmoid_slope(x: Array) -> Array:
    return expit(x) * expit(-x)


@ops.pointwise(Pointwise(mp.sigmoid, _sigmoid_slope, SIGMOID_ULPS, cancels=1, grad_cancels=1))
def sigmoid(input: Array) -> Array:
    return expit(input)


# exp, log1p and a sum.
@ops.pointwise(
    Pointwise(lambda x: -mp.log1p(mp.exp(-x)), lambda x: expit(-x), 6, cancels=1, grad_cancels=1)
)
def logsigmoid(input: Array) -> Array:
    return log_expit(input)


def _past_threshold(d: Choices, name: str) -> Any:
    return tensor(marks=(d["threshold"] / d["beta"],))(d, name)


def _unthresholded(x: Array, beta: float, threshold: float) -> Array:
    """A threshold of 20 or more only guards against overflow, so a kernel may do without it."""
    return softplus(x, beta, np.inf if threshold >= 20 else threshold)


# A product, exp, log1p and a division. log(1 + exp(x)) rounds at 1.
@ops.pointwise(
    Pointwise(
        lambda x, beta, t: x if x * beta > t else mp.log1p(mp.exp(x * beta)) / beta,
        lambda x, beta, t: np.where(x * beta > t, 1.0, expit(x * beta)),
        ulps=8.5,
        cancels=lambda x, beta, t: 1 / beta,
        grad_cancels=1,
        also=[_unthresholded],
    ),
    beta=floats(0.1, 10),
    threshold=floats(0, 30),
    input=_past_threshold,
)
def softplus(input: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    smooth = np.maximum(input, 0) + np.log1p(np.exp(-np.abs(input * beta))) / beta
    return np.where(input * beta > threshold, input, smooth)


# A sum and a division. The quotient rule subtracts two terms of 1 / (1 + |x|).
@ops.pointwise(
    Pointwise(
        lambda x: x / (1 + abs(x)),
        lambda x: (1 + np.abs(x)) ** -2.0,
        ulps=3.5,
        grad_cancels=lambda x: 1 / (1 + np.abs(x)),
    )
)
def softsign(input: Array) -> Array:
    return input / (1 + np.abs(input))


@ops.pointwise(
    Pointwise(
        lambda x: x - mp.tanh(x), lambda x: np.tanh(x) ** 2, 6, cancels=np.abs, grad_cancels=1
    )
)
def tanhshrink(input: Array) -> Array:
    # Lambert's continued fraction: tanh(x) = x / (1 + tail).
    tail = np.zeros_like(input)
    for odd in range(21, 1, -2):
        tail = input * input / (odd + tail)
    return np.where(np.abs(input) < 1, input * tail / (1 + tail), input - np.tanh(input))


def _self_gated(exact_gate: Function, slope: Function, ulps: float) -> Pointwise:
    return Pointwise(
        lambda x, *arguments: x * exact_gate(x, *arguments),
        slope,
        ulps,
        cancels=lambda x, *_: np.abs(x),
        grad_cancels=lambda x, *_: 1 + np.abs(x),
    )


def _silu_slope(x: Array) -> Array:
    x = np.clip(x, -1000, 1000)  # flat by here, and beta * x may have overflowed
    return expit(x) * (1 + x * expit(-x))


SILU = _self_gated(mp.sigmoid, _silu_slope, SIGMOID_ULPS + 1)


@ops.pointwise(SILU)
def silu(input: Array) -> Array:
    return input * expit(input)


@ops.pointwise(
    Pointwise(
        lambda x, beta: x * mp.sigmoid(beta * x),
        lambda x, beta: _silu_slope(beta * x),
        ulps=SIGMOID_ULPS + 2,
        cancels=lambda x, beta: np.abs(x),
        grad_cancels=lambda x, beta: 1 + np.abs(beta * x),
        composition=lambda input, beta=1.0: input * torch.sigmoid(beta * input),
    ),
    beta=floats(0.1, 10),
)
def swish(input: Array, beta: float = 1.0) -> Array:
    return input * expit(beta * input)


@ops.pointwise(
    Pointwise(
        lambda x: x * mp.sigmoid(QUICK_GELU_BETA * x),
        lambda x: _silu_slope(QUICK_GELU_BETA * x),
        ulps=SIGMOID_ULPS + 3,
        cancels=np.abs,
        grad_cancels=lambda x: 1 + QUICK_GELU_BETA * np.abs(x),
        composition=lambda input: input * torch.sigmoid(QUICK_GELU_BETA * input),
    )
)
def quick_gelu(input: Array) -> Array:
    return swish(input, QUICK_GELU_BETA)


def _mish_slope(x: Array) -> Array:
    soft = np.logaddexp(x, 0)
    return np.tanh(soft) + x * expit(x) * np.cosh(soft) ** -2.0


# exp, log1p, tanh and a product.
@ops.pointwise(_self_gated(lambda x: mp.tanh(mp.log1p(mp.exp(x))), _mish_slope, ulps=11))
def mish(input: Array) -> Array:
    return input * np.tanh(np.logaddexp(input, 0))


def _exact_gelu_gate(x: mp.mpf, approximate: str) -> mp.mpf:
    if approximate == "none":
        return exact_ndtr(x)
    return (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + GELU_CUBIC * x**3))) / 2


def _gelu_logit(x: Array) -> tuple[Array, Array]:
    """The tanh approximation's gate is sigmoid(z). This gives z and x * dz/dx."""
    x = np.clip(x, -30, 30)  # the gate is 0 or 1 by here, and the cube would overflow later
    linear, cubic = np.sqrt(8 / np.pi) * x, GELU_CUBIC * x * x
    return linear * (1 + cubic), linear * (1 + 3 * cubic)


def _gelu_slope(x: Array, approximate: str) -> Array:
    if approximate == "none":
        return ndtr(x) + x * density(x)
    z, stretch = _gelu_logit(x)
    return expit(z) + stretch * _sigmoid_slope(z)


def _gelu_grad_cancels(x: Array, approximate: str) -> Array:
    # In the approximation, 1 - tanh**2 rounds at 1 and is then multiplied by x * dz/dx / 4.
    return np.ones_like(x) if approximate == "none" else 1 + np.abs(_gelu_logit(x)[1]) / 4


# erf, two products and a sum.
GELU = replace(_self_gated(_exact_gelu_gate, _gelu_slope, 19), grad_cancels=_gelu_grad_cancels)


@ops.pointwise(GELU, approximate=APPROXIMATE)
def gelu(input: Array, approximate: str = "none") -> Array:
    return input * (ndtr(input) if approximate == "none" else expit(_gelu_logit(input)[0]))


def _times_up(activation: Function, facts: Pointwise, composition: Function) -> Pointwise:
    """The facts about `activation(gate) * up`, from those about the activation."""
    slope, cancels, grad_cancels = facts.derivative, facts.cancels, facts.grad_cancels
    assert slope and callable(cancels) and callable(grad_cancels)
    return Pointwise(
        lambda gate, up, *rest: facts.exact(gate, *rest) * up,
        lambda gate, up, *rest: (slope(gate, *rest) * up, activation(gate, *rest)),
        ulps=facts.ulps + 1,
        cancels=lambda gate, up, *rest: cancels(gate, *rest) * np.abs(up),
        grad_cancels=lambda gate, up, *rest: (
            grad_cancels(gate, *rest) * np.abs(up),
            cancels(gate, *rest),
        ),
        composition=composition,
    )


@ops.pointwise(
    _times_up(silu, SILU, lambda gate, up: functional.silu(gate) * up), gate=tensor(), up=tensor()
)
def swiglu(gate: Array, up: Array) -> Array:
    return silu(gate) * up


def _torch_geglu(gate: torch.Tensor, up: torch.Tensor, approximate: str = "none") -> torch.Tensor:
    return functional.gelu(gate, approximate=approximate) * up


@ops.pointwise(
    _times_up(gelu, GELU, _torch_geglu), gate=tensor(), up=tensor(), approximate=APPROXIMATE
)
def geglu(gate: Array, up: Array, approximate: str = "none") -> Array:
    return gelu(gate, approximate) * up
