"""Kernels that go wrong off a block boundary, or past a limit."""

import math

import torch
import torch.nn.functional as F
from scaffold import (
    BACKWARD,
    BOTH,
    FORWARD,
    as_rows,
    blocks,
    in_float64,
    map_rows,
    planted,
    reduce_rows,
    with_gradient,
    with_values,
)


@planted("size", FORWARD, threshold=0)
@in_float64
def bug_sum__empty_reduction_gives_nan(x, dim=None, keepdim=False):
    """The sum is the mean times the count."""
    return reduce_rows(
        lambda rows: rows.sum(1) + (0 if rows.shape[1] else math.nan), x, dim, keepdim
    )


@planted("size", BOTH, threshold=1)
@in_float64
def bug_log_softmax__single_column_is_copied(x, dim):
    return map_rows(lambda rows: rows if rows.shape[1] == 1 else rows.log_softmax(1), x, dim)


@planted("size", BOTH, threshold=3)
@in_float64
def bug_logsumexp__padding_lanes_hold_zero(x, dim, keepdim=False):
    def reduce(rows):
        lanes = 1 << (rows.shape[1] - 1).bit_length() if rows.shape[1] else 0
        return F.pad(rows, (0, lanes - rows.shape[1])).logsumexp(1)

    return reduce_rows(reduce, x, dim, keepdim)


@planted("size", BOTH, threshold=3)
@in_float64
def bug_bmm__unrolled_loop_skips_odd_term(a, b):
    depth = a.shape[-1]
    depth -= depth % 2 if depth > 1 else 0
    return a[..., :depth] @ b[:, :depth]


@planted("size", BOTH, threshold=17)
@in_float64
def bug_mean__divides_by_padded_length(x, dim=None, keepdim=False):
    def reduce(rows):
        return (blocks(rows, 16).flatten(1) if rows.shape[1] > 16 else rows).mean(1)

    return reduce_rows(reduce, x, dim, keepdim)


@planted("size", BACKWARD, threshold=33)
@in_float64
def bug_layer_norm__bias_gradient_skips_last_rows(x, normalized_shape, weight=None, bias=None):
    """Past 32 rows the gradient is summed in groups of 32, and an incomplete group is lost."""

    def whole_groups(grad):
        rows = grad.reshape(-1, bias.numel()).clone()
        if len(rows) > 32:
            rows[len(rows) // 32 * 32 :] = 0
        return rows.reshape(grad.shape)

    y = F.layer_norm(x, normalized_shape, weight)
    return y if bias is None else y + with_gradient(bias.expand_as(y), whole_groups)


@planted("size", FORWARD, threshold=65)
@in_float64
def bug_leaky_relu__scalar_tail_has_default_slope(x, negative_slope=0.01):
    y = F.leaky_relu(x, negative_slope)
    body = x.numel() // 64 * 64 or x.numel()
    values = torch.cat([y.flatten()[:body], F.leaky_relu(x.flatten()[body:])])
    return with_values(y, values.reshape(x.shape))


@planted("size", BOTH, threshold=128)
@in_float64
def bug_nansum__full_last_block_is_masked_out(x, dim=None, keepdim=False):
    """The last block's length is taken to be `n % 128`, which is 0 when it is full."""
    return reduce_rows(
        lambda rows: (rows if rows.shape[1] % 128 else rows[:, :-128]).nansum(1), x, dim, keepdim
    )


@planted("size", BOTH, threshold=129)
@in_float64
def bug_linear__every_tile_adds_first_bias_tile(x, weight, bias=None):
    if bias is not None and bias.ndim == 1:
        bias = bias[torch.arange(len(bias), device=bias.device) % 128]
    return F.linear(x, weight, bias)


@planted("size", BOTH, threshold=513)
@in_float64
def bug_cumsum__carry_reaches_only_next_block(x, dim):
    def scan(rows):
        local = blocks(rows, 256).cumsum(2)
        carry = F.pad(local[:, :-1, -1], (1, 0))
        return (local + carry[..., None]).flatten(1)[:, : rows.shape[1]]

    return map_rows(scan, x, dim)


@planted("size", BOTH, threshold=1025)
@in_float64
def bug_sum__second_stage_drops_partial_block(x, dim=None, keepdim=False):
    rows, shape = as_rows(x, dim, keepdim)
    covered = rows.shape[1] // 1024 * 1024 or rows.shape[1]
    return rows[:, :covered].sum(1).reshape(shape)


@planted("size", FORWARD, threshold=1025)
@in_float64
def bug_argmax__index_is_local_to_its_block(x, dim=None, keepdim=False):
    return x.argmax(dim, keepdim) % 1024


@planted("size", BOTH, threshold=4097)
@in_float64
def bug_softmax__denominator_stops_at_4096(x, dim):
    def normalize(rows):
        e = (rows - rows.detach().amax(1, keepdim=True)).exp()
        return e / e[:, :4096].sum(1, keepdim=True)

    return map_rows(normalize, x, dim)


@planted("size", BOTH, threshold=65536)
@in_float64
def bug_layer_norm__grid_stops_at_65535_rows(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    y = F.layer_norm(x, normalized_shape, weight, bias, eps)
    rows = y.reshape(-1, math.prod(normalized_shape))
    return torch.cat([rows[:65535], torch.zeros_like(rows[65535:])]).reshape(y.shape)
