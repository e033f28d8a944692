"""Losses that compare a prediction with a target, element by element.

torch's deprecated `size_average` and `reduce` keep their places and are never passed.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.annotations import stored, with_gradient
from fuzzer.refs.catalogue.ties import between
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family, Function, Results
from fuzzer.refs.signature import TensorMeta, broadcast, floats, one_of, tensor

ops = Family("losses")


REDUCTION = one_of("mean", "sum", "none")
WEIGHTS = (0, 64)

_ANY = tensor()
_LABEL = tensor(within=(0, 1), grad=False)
_WEIGHT = broadcast(tensor(within=WEIGHTS, grad=False))

# torch's conventions for binary_cross_entropy. Its constant is a float32 in every dtype.
_LEAST_LOG = -100
_LEAST_VARIANCE = float(np.float32(1e-12))


def _reduced(losses: Tensor, reduction: str, weight: Tensor | None = None) -> Tensor:
    losses = losses if weight is None else stored(losses) * weight
    if reduction == "none":
        return losses
    return stored(losses).mean() if reduction == "mean" else stored(losses).sum()


def _times(factor: Tensor, x: Tensor) -> Tensor:
    """`factor * x`, where a term with no weight is absent even if it is infinite."""
    return factor * x.masked_fill((factor == 0) & x.isinf(), 0)


def _softplus(x: Tensor) -> Tensor:
    # `where`, because the gradients of abs and clamp at 0 do not add up to a half.
    positive = x > 0
    return torch.where(positive, x, 0) + torch.where(positive, -x, x).exp().log1p()


def _rough_softplus(x: Tensor) -> Tensor:
    """Without log1p, as it is usually written."""
    positive = x > 0
    return torch.where(positive, x, 0) + (1 + torch.where(positive, -x, x).exp()).log()


def _any_slope_at_zero(got: Results, expected: Results, inputs: Results) -> Results:
    if "grad_output" not in inputs or inputs.get("beta"):
        return {}
    kink = inputs["input"] == inputs["target"]
    steepest = inputs["grad_output"] / (max(kink.size, 1) if inputs["reduction"] == "mean" else 1)
    names = got.keys() & {"grad_input", "grad_target"}
    return {name: kink & between(got[name], -steepest, steepest) for name in names}


def _head_last(loss: Function, input: Tensor, target: Tensor, *arguments: Any) -> Tensor:
    """The gradient for a head of 1, which may underflow when it is stored, times the head."""
    difference = input - target
    probe = difference.detach().requires_grad_()
    value = loss(probe, torch.zeros_like(probe), *arguments)
    (slope,) = torch.autograd.grad(value, probe, torch.ones_like(value))
    return with_gradient(difference, value, lambda head: head * slope)


def _mse_head_last(*arguments: Any) -> Tensor:
    return _head_last(mse_loss, *arguments)


def _huber_head_last(*arguments: Any) -> Tensor:
    return _head_last(huber_loss, *arguments)


_KINKED = Composite(selects=True, admits=_any_slope_at_zero)


@ops.composite(
    Composite(also=[_mse_head_last]),
    input=_ANY,
    target=_ANY,
    reduction=REDUCTION,
)
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    return _reduced((input - target).square(), reduction)


@ops.composite(_KINKED, input=_ANY, target=_ANY, reduction=REDUCTION)
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    return _reduced((input - target).abs(), reduction)


def _smooth_abs(x: Tensor, width: float) -> Tensor:
    size = x.abs()
    return torch.where(size < width, x * x / (2 * width), size - width / 2) if width else size


@ops.composite(_KINKED, input=_ANY, target=_ANY, reduction=REDUCTION, beta=floats(0, 10))
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    return _reduced(_smooth_abs(input - target, beta), reduction)


@ops.composite(
    Composite(also=[_huber_head_last]),
    input=_ANY,
    target=_ANY,
    reduction=REDUCTION,
    delta=floats(0.01, 10),
)
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    return _reduced(delta * _smooth_abs(input - target, delta), reduction)


def _bernoulli_loss(p: Tensor, target: Tensor, log_q: Tensor, slope: Tensor) -> Tensor:
    """The clamped loss, with `slope` for its derivative."""
    fixed = p.detach()
    log_p, log_q = fixed.log().clamp_min(_LEAST_LOG), log_q.clamp_min(_LEAST_LOG)
    return (target - 1) * log_q - target * log_p + slope * (p - fixed)


def _term_by_term(
    input: Tensor, target: Tensor, weight: Tensor | None, _: None, __: None, reduction: str
) -> Tensor:
    """Rounds `1 - p` before its logarithm, and differentiates each term alone."""
    p = input.detach()
    q = 1 - p
    slope = ((1 - target) * p - target * q) / (p * q).clamp_min(_LEAST_VARIANCE)
    return _reduced(_bernoulli_loss(input, target, q.log(), slope), reduction, weight)


def _any_clamp(got: Results, expected: Results, inputs: Results) -> Results:
    """Where torch clamps the gradient, another clamp is as good. The sign must hold."""
    if "grad_input" not in got:
        return {}
    p, slope = inputs["input"], got["grad_input"]
    sign = np.sign(expected["grad_input"])
    agrees = np.isfinite(slope) & (np.sign(slope) * sign >= 0)
    return {"grad_input": (p * (1 - p) < _LEAST_VARIANCE) & agrees}


@ops.composite(
    Composite(also=[_term_by_term], excuses=_any_clamp, selects=True),
    input=tensor(within=(0, 1)),
    target=_LABEL,
    weight=_WEIGHT,
    reduction=REDUCTION,
)
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    p = input.detach()
    slope = (p - target) / (p * (1 - p)).clamp_min(_LEAST_VARIANCE)
    return _reduced(_bernoulli_loss(input, target, (-p).log1p(), slope), reduction, weight)


def _with_one_softplus(
    sign: int,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    _: None,
    __: None,
    reduction: str,
    pos_weight: Tensor | None,
) -> Tensor:
    """Uses `softplus(x) - softplus(-x) = x`, and so cancels on one side of zero."""
    yes, no = target if pos_weight is None else target * pos_weight, 1 - target
    linear = -yes * x if sign > 0 else no * x
    # Both weights together are usually built around 1, which cancels for a small `pos_weight`.
    both = yes + no if pos_weight is None else (yes + 1) - target
    return _reduced(linear + both * _rough_softplus(sign * x), reduction, weight)


@ops.composite(
    Composite(also=[partial(_with_one_softplus, 1), partial(_with_one_softplus, -1)]),
    input=_ANY,
    target=_LABEL,
    weight=_WEIGHT,
    reduction=REDUCTION,
    pos_weight=_WEIGHT,
)
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    yes, no = target if pos_weight is None else target * pos_weight, 1 - target
    return _reduced(
        _times(yes, _softplus(-input)) + _times(no, _softplus(input)), reduction, weight
    )


def _distribution(d: Choices, name: str) -> TensorMeta:
    return (tensor(within=(-30, 0), grad=False) if d["log_target"] else _LABEL)(d, name)


@ops.composite(
    log_target=one_of(False, True),
    input=_ANY,
    target=_distribution,
    reduction=one_of("sum", "batchmean", "none", "mean"),
)
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    if log_target:
        losses = stored(target.exp()) * (target - input)
    else:
        losses = _times(target, target.log()) - _times(target, input)
    if reduction == "batchmean":
        return _reduced(losses, "sum") / (len(input) if input.ndim else 1)
    return _reduced(losses, reduction)


def _margin_loss(
    softplus: Function, x: Tensor, target: Tensor, _: None, __: None, reduction: str
) -> Tensor:
    return _reduced(softplus(-target * x), reduction)


@ops.composite(
    Composite(also=[partial(_margin_loss, _rough_softplus)]),
    input=_ANY,
    target=tensor(within=(-1, 1), grad=False, repair=lambda y: np.where(y < 0, -1.0, 1.0)),
    reduction=REDUCTION,
)
def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    return _margin_loss(_softplus, input, target, size_average, reduce, reduction)
