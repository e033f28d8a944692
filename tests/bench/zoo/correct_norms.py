"""Right normalization kernels."""

import math

import torch
from scaffold import (
    affine,
    as_rows,
    in_groups,
    in_working_precision,
    per_channel,
    stored,
    trailing,
    with_backward,
    working,
)
from summation import in_lanes, pairwise, sequential, welford


def _moments(rows):
    mean = pairwise(rows) / rows.shape[-1]
    return mean, pairwise((rows - mean[..., None]).square()) / rows.shape[-1]


def _folded(x, mean, rstd, weight, bias):
    """`a*x + b`, with `a` and `b` computed once a row or channel."""
    a = affine(rstd, weight)
    return a * x + affine(-mean, a, bias)


def _flat(parameter):
    return None if parameter is None else parameter.flatten()


def _rms_eps(x, eps):
    return torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps


@in_working_precision
def ok_layer_norm__folded(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    rows, _ = as_rows(x, trailing(normalized_shape))
    mean, variance = _moments(rows)
    rstd = (variance + eps).rsqrt()
    return _folded(rows, mean[:, None], rstd[:, None], _flat(weight), _flat(bias)).reshape(x.shape)


@in_working_precision
def ok_layer_norm__welford_with_fused_backward(
    x, normalized_shape, weight=None, bias=None, eps=1e-5
):
    rows, _ = as_rows(x, trailing(normalized_shape))
    weight, bias, width = _flat(weight), _flat(bias), rows.shape[1]
    mean, squares = welford(rows.detach())
    rstd = (squares[:, None] / width + eps).rsqrt()
    unit = (rows.detach() - mean[:, None]) * rstd

    def backward(grad):
        g = affine(grad, weight)
        drift = (unit * in_lanes(g * unit)[:, None] + in_lanes(g)[:, None]) / width
        return (g - drift) * rstd, sequential((grad * unit).T), sequential(grad.T)

    return with_backward(affine(unit, weight, bias), backward, rows, weight, bias).reshape(x.shape)


def ok_rms_norm__stored_before_the_weight(x, normalized_shape, weight=None, eps=None):
    w = working(x)
    rstd = (w.square().mean(trailing(normalized_shape), keepdim=True) + _rms_eps(x, eps)).rsqrt()
    return affine(stored(w * rstd, x.dtype), working(weight)).to(x.dtype)


@in_working_precision
def ok_rms_norm__fused_backward(x, normalized_shape, weight=None, eps=None):
    rows, _ = as_rows(x, trailing(normalized_shape))
    weight, width = _flat(weight), rows.shape[1]
    rms = (in_lanes(rows.detach().square())[:, None] / width + _rms_eps(x, eps)).sqrt()
    unit = rows.detach() / rms

    def backward(grad):
        g = affine(grad, weight)
        return (g - unit * in_lanes(g * unit)[:, None] / width) / rms, pairwise((grad * unit).T)

    return with_backward(affine(unit, weight), backward, rows, weight).reshape(x.shape)


@in_working_precision
def ok_group_norm__folded(x, num_groups, weight=None, bias=None, eps=1e-5):
    mean, variance = (
        moment.repeat_interleave(x.shape[1] // num_groups, 1).view(
            *x.shape[:2], *[1] * (x.ndim - 2)
        )
        for moment in _moments(in_groups(x, num_groups))
    )
    return _folded(x, mean, (variance + eps).rsqrt(), per_channel(weight, x), per_channel(bias, x))


def ok_batch_norm__folded(
    x, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5
):
    w, count = working(x), len(x) * math.prod(x.shape[2:])
    if count == 0:
        return affine(w, per_channel(weight, x), per_channel(bias, x)).to(x.dtype)
    mean, variance = working(running_mean), working(running_var)
    if training:
        mean, variance = _moments(w.transpose(0, 1).flatten(1))
        for running, new in (running_mean, mean), (running_var, variance * count / (count - 1)):
            if running is not None:
                running.copy_((1 - momentum) * working(running) + momentum * new.detach())
    vectors = mean, (variance + eps).rsqrt(), working(weight), working(bias)
    return _folded(w, *(per_channel(vector, x) for vector in vectors)).to(x.dtype)
