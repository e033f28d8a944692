"""Right pointwise kernels, by the formulas that fast libraries use."""

import math

import torch
from scaffold import in_working_precision, stored, with_backward, working


@in_working_precision
def ok_exp__through_exp2(x):
    y = (x.detach() * math.log2(math.e)).exp2()
    return with_backward(y, lambda grad: grad * y, x)


def ok_sigmoid__gradient_from_rounded_output(x):
    y = (1 / (1 + (-working(x.detach())).exp())).to(x.dtype)
    return with_backward(y, lambda grad: working(grad) * working(y) * (1 - working(y)), x)


def ok_tanh__through_expm1(x):
    w = working(x.detach())
    e = (-2 * w.abs()).expm1()
    y = (-e / (e + 2)).copysign(w).to(x.dtype)
    return with_backward(y, lambda grad: working(grad) * (1 - working(y).square()), x)


def ok_silu__sigmoid_stored_between_steps(x):
    w = working(x)
    return (w * stored(w.sigmoid(), x.dtype)).to(x.dtype)


@in_working_precision
def ok_gelu__erfc_or_sigmoid(x, approximate="none"):
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()
    return 0.5 * x * (-x * math.sqrt(0.5)).erfc()


@in_working_precision
def ok_logsigmoid__minimum_less_log1p(x):
    w = x.detach()
    y = w.clamp(max=0) - (-w.abs()).exp().log1p()
    return with_backward(y, lambda grad: grad * (-w).sigmoid(), x)


@in_working_precision
def ok_rsqrt__reciprocal_of_root(x):
    w = x.detach()
    y = 1 / w.sqrt()
    return with_backward(y, lambda grad: -0.5 * grad * (y / w), x)


@in_working_precision
def ok_hypot__scaled_by_the_larger(x, other):
    a, b = x.detach(), other.detach()
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    y = large * (1 + (small / large).nan_to_num(0).square()).sqrt()
    y = y.masked_fill(a.isinf() | b.isinf(), math.inf)
    length = y.masked_fill(y == 0, 1)
    return with_backward(y, lambda grad: (grad * (a / length), grad * (b / length)), x, other)


@in_working_precision
def ok_logaddexp__maximum_plus_log1p(x, other):
    a, b = x.detach(), other.detach()
    gap = torch.where(a == b, 0, a - b)
    y = torch.maximum(a, b) + (-gap.abs()).exp().log1p()
    return with_backward(y, lambda grad: (grad * gap.sigmoid(), grad * (-gap).sigmoid()), x, other)


def ok_glu__gate_stored_between_steps(x, dim=-1):
    value, gate = working(x).tensor_split(2, dim)
    return (value * stored(gate.sigmoid(), x.dtype)).to(x.dtype)
