"""Kernels that depend on an earlier call or on chance, or that keep wrong running statistics."""

import random

import torch
import torch.nn.functional as F
from scaffold import BOTH, FORWARD, as_rows, double, planted, right, with_values

_packed_weights = {}
_workspace = torch.zeros(32, dtype=torch.float64)
_compiled_slopes = {}
# A race does not follow the fuzzer's seed, so neither does this.
_scheduler = random.SystemRandom()


@planted("state", BOTH)
def bug_linear__packed_weight_cached_by_shape(x, weight, bias=None):
    key = (weight.shape, weight.dtype, weight.device)
    if key not in _packed_weights:
        _packed_weights.clear()
        _packed_weights[key] = weight.detach().clone()
    return right(F.linear, x, with_values(weight, _packed_weights[key]), bias)


@planted("state", FORWARD)
def bug_sum__workspace_is_not_cleared(x):
    """A short input leaves some of the 32 partial sums as the call before wrote them."""
    parts = double(x.detach()).flatten().tensor_split(min(max(x.numel(), 1), 32))
    _workspace[: len(parts)] = torch.stack([part.sum() for part in parts])
    return with_values(right(torch.sum, x), _workspace.sum().to(x.device))


@planted("state", BOTH)
def bug_leaky_relu__slope_compiled_in_at_first_call(x, negative_slope=0.01):
    key = (x.ndim, x.dtype)
    return right(F.leaky_relu, x, _compiled_slopes.setdefault(key, negative_slope))


@planted("flaky", FORWARD)
def bug_mean__race_loses_an_update(x, dim=None, keepdim=False):
    y = right(torch.mean, x, dim, keepdim)
    rows, shape = as_rows(double(x), dim, keepdim)
    if rows.shape[1] < 2 or _scheduler.random() >= 0.3:
        return y
    return with_values(y, (rows[:, 1:].sum(1) / rows.shape[1]).reshape(shape))


@planted("flaky", FORWARD)
def bug_square__returns_before_last_store(x):
    y = right(torch.square, x)
    if _scheduler.random() >= 0.1:
        return y
    early = y.detach().clone()
    early.view(-1)[-1:] = 0
    return with_values(y, early)


def _batch_norm(x, running, weight, bias, training, momentum, eps):
    """The right result, and the right new running statistics in float64."""
    updated = [double(statistic) for statistic in running]
    y = F.batch_norm(double(x), *updated, double(weight), double(bias), training, momentum, eps)
    return y.to(x.dtype), updated


def _store(running, updated):
    for statistic, values in zip(running, updated, strict=True):
        if statistic is not None:
            statistic.copy_(values)


@planted("state", FORWARD)
def bug_batch_norm__running_variance_is_biased(
    x, mean, variance, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5
):
    y, updated = _batch_norm(x, (mean, variance), weight, bias, training, momentum, eps)
    if training and x.numel():
        if variance is not None:
            batch = double(x.detach()).var((0, *range(2, x.ndim)), correction=0)
            updated[1] = (1 - momentum) * double(variance) + momentum * batch
        _store((mean, variance), updated)
    return y


@planted("state", FORWARD)
def bug_batch_norm__momentum_weighs_the_old_value(
    x, mean, variance, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5
):
    y, updated = _batch_norm(x, (mean, variance), weight, bias, training, 1 - momentum, eps)
    if training:
        _store((mean, variance), updated)
    return y
