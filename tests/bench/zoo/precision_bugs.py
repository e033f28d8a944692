"""Kernels that keep too few bits somewhere, or are off by a little everywhere."""

import torch
import torch.nn.functional as F
from scaffold import (
    BOTH,
    FORWARD,
    HALVES,
    affine,
    as_rows,
    blocks,
    double,
    in_groups,
    map_rows,
    per_channel,
    planted,
    reduce_rows,
    right,
    tile,
    with_values,
    working,
)


def _tf32(x):
    """float32 rounded to 10 explicit bits, as a tensor core reads it."""
    if x.dtype != torch.float32:
        return x
    bits = working(x.detach()).view(torch.int32)
    rounded = ((bits + 0x1000) & -0x2000).view(torch.float32)
    return with_values(x, torch.where(rounded.isfinite() & x.isfinite(), rounded, x))


def _running_totals(parts, dtype):
    """Prefix sums over the last axis, with the total kept in `dtype` from step to step."""
    totals = [parts[..., 0].to(dtype)]
    for part in parts.unbind(-1)[1:]:
        totals.append((totals[-1] + part).to(dtype))
    return torch.stack(totals, -1)


def _one_pass_variance(rows):
    return (rows.square().mean(-1) - rows.mean(-1).square()).clamp(min=0)


@planted("precision", FORWARD)
def bug_sum__half_accumulator(x, dim=None, keepdim=False):
    def reduce(rows):
        parts = blocks(rows, tile(rows.shape[1], 1, 512)).sum(2)
        return _running_totals(parts, x.dtype)[:, -1]

    y = right(torch.sum, x, dim, keepdim)
    if x.dtype not in HALVES:
        return y
    return with_values(y, reduce_rows(reduce, working(x.detach()), dim, keepdim))


@planted("precision", FORWARD)
def bug_cumsum__half_carry(x, dim):
    def scan(rows):
        local = blocks(rows, tile(rows.shape[1], 4, 512)).cumsum(2)
        carry = F.pad(_running_totals(local[..., -1], x.dtype)[:, :-1], (1, 0))
        return (local + carry[..., None]).flatten(1)[:, : rows.shape[1]]

    y = right(torch.cumsum, x, dim)
    return with_values(y, map_rows(scan, working(x.detach()), dim)) if x.dtype in HALVES else y


@planted("precision", FORWARD)
def bug_bmm__split_k_adds_into_half_output(a, b):
    y = right(torch.bmm, a, b)
    if a.dtype not in HALVES:
        return y
    width = tile(a.shape[2], 4, 256)
    total = torch.zeros_like(y)
    pairs = zip(
        working(a.detach()).split(width, 2), working(b.detach()).split(width, 1), strict=True
    )
    for left, other in pairs:
        total = (total + left @ other).to(a.dtype)
    return with_values(y, total)


@planted("precision", BOTH)
def bug_linear__tf32_operands(x, weight, bias=None):
    return right(F.linear, _tf32(x), _tf32(weight), bias)


@planted("precision", BOTH)
def bug_conv2d__tf32_operands(x, weight, bias=None, stride=1, padding=0):
    return right(F.conv2d, _tf32(x), _tf32(weight), bias, stride, padding)


@planted("precision", FORWARD)
def bug_var__one_pass(x, dim=None, keepdim=False):
    rows, shape = as_rows(working(x), dim, keepdim)
    count = rows.shape[1]
    values = _one_pass_variance(rows) * count / max(count - 1, 0)
    y = right(torch.var, x, dim, keepdim=keepdim)
    return with_values(y, values.reshape(shape)) if count > 1 else y


@planted("precision", BOTH)
def bug_group_norm__one_pass_variance(x, num_groups, weight=None, bias=None, eps=1e-5):
    groups = in_groups(double(x), num_groups)
    centered = groups - groups.mean(2, keepdim=True)
    sloppy = _one_pass_variance(in_groups(working(x), num_groups))
    variance = with_values(centered.square().mean(2), sloppy)
    y = (centered * (variance[..., None] + eps).rsqrt()).reshape(x.shape)
    return affine(y, per_channel(double(weight), x), per_channel(double(bias), x)).to(x.dtype)


@planted("precision", FORWARD, severity="accuracy")
def bug_softmax__truncating_bfloat16_store(x, dim):
    y = right(torch.softmax, x, dim)
    if x.dtype != torch.bfloat16:
        return y
    bits = double(x.detach()).softmax(dim).float().view(torch.int32)
    return with_values(y, (bits & -0x10000).view(torch.float32))


@planted("precision", FORWARD, severity="accuracy")
def bug_mul__truncating_half_store(x, other):
    y = right(torch.mul, x, other)
    if x.dtype not in HALVES:
        return y
    rounded = y.detach()
    went_up = (rounded.abs() > (double(x) * double(other)).abs()) & rounded.isfinite()
    return with_values(y, torch.where(went_up, rounded.nextafter(torch.zeros_like(y)), rounded))


@planted("precision", BOTH)
def bug_layer_norm__bfloat16_five_percent_large(x, normalized_shape, weight=None, bias=None):
    gain = 1.05 if x.dtype == torch.bfloat16 else 1
    return right(lambda *args: gain * F.layer_norm(*args), x, normalized_shape, weight, bias)


@planted("precision", FORWARD)
def bug_erf__three_term_polynomial(x):
    """Hastings's approximation, good to 2.5e-5, serves every dtype."""
    w = double(x)
    t = 1 / (1 + 0.47047 * w.abs())
    tail = t * (0.3480242 + t * (-0.0958798 + t * 0.7478556)) * (-w * w).exp()
    y = right(torch.erf, x)
    return with_values(y, torch.where(w.abs() > 0.5, (1 - tail).copysign(w), y))


@planted("precision", FORWARD, needs=("float64",))
def bug_log__float64_goes_through_float32(x):
    y = right(torch.log, x)
    return with_values(y, y.float()) if x.dtype == torch.float64 else y
