"""Kernels whose formula fails for some values: large, tiny, special, masked or repeated."""

import math

import torch
import torch.nn.functional as F
from scaffold import (
    BOTH,
    FORWARD,
    double,
    in_float64,
    map_rows,
    planted,
    reduce_rows,
    right,
    tile,
    with_values,
    working,
)


def _overflowing(value, dtype):
    """`value` with the range of `dtype` but not its precision, which would be a second fault."""
    narrow = value.to(dtype)
    return torch.where(narrow.isinf(), narrow.double(), value)


@planted("values", FORWARD)
def bug_hypot__squares_overflow_input_dtype(x, other):
    y = right(torch.hypot, x, other)
    squares = _overflowing(double(x).square() + double(other).square(), x.dtype)
    return with_values(y, torch.where(squares.isinf(), squares, y))


@planted("values", FORWARD)
def bug_logsigmoid__exponential_overflows(x):
    return with_values(right(F.logsigmoid, x), -(-working(x)).exp().log1p())


@planted("values", FORWARD, severity="edge")
def bug_vector_norm__squares_overflow_float32(x, dim=None, keepdim=False):
    y = right(torch.linalg.vector_norm, x, 2, dim, keepdim)
    squares = reduce_rows(lambda rows: rows.square().sum(1), working(x), dim, keepdim)
    return with_values(y, torch.where(squares.isinf(), squares, y))


@planted("values", FORWARD)
def bug_expm1__exp_minus_one(x):
    return with_values(right(torch.exp, x), working(x).exp() - 1)


@planted("values", FORWARD)
def bug_log1p__log_of_one_plus(x):
    return with_values(right(torch.log1p, x), (1 + working(x)).log())


@planted("values", FORWARD)
def bug_asinh__lowered_to_a_logarithm(x):
    """A compiler's decomposition, which cancels for negative arguments."""
    w = working(x)
    lowered = (w + torch.hypot(w, torch.ones_like(w))).log()
    y = right(torch.asinh, x)
    return with_values(y, torch.where(w < -1, lowered, y))


@planted("values", FORWARD)
@in_float64
def bug_pow__lowered_to_exp_and_log(x, exponent):
    """A compiler's decomposition, which has no answer for a negative base."""
    y = torch.pow(x, exponent)
    return with_values(y, torch.where(x < 0, (exponent * x.log()).exp(), y))


@planted("values", FORWARD)
@in_float64
def bug_round__ties_away_from_zero(x):
    tie = (x - x.trunc()).abs() == 0.5
    return with_values(x.round(), torch.where(tie, x.trunc() + x.sign(), x.round()))


@planted("values", FORWARD, severity="edge")
@in_float64
def bug_relu__swallows_nan(x):
    return torch.where(x > 0, x, 0)


@planted("values", FORWARD, severity="edge")
@in_float64
def bug_amax__skips_nan(x, dim=(), keepdim=False):
    return x.masked_fill(x.isnan(), -math.inf).amax(dim, keepdim)


@planted("values", BOTH)
@in_float64
def bug_amin__starts_from_largest_float16(x, dim=(), keepdim=False):
    return x.amin(dim, keepdim).clamp(max=65504)


@planted("values", BOTH)
@in_float64
def bug_softmax__masked_first_block(x, dim):
    """The running maximum starts at -inf, so a masked first block computes `-inf - -inf`."""

    def online(rows):
        peak, total = rows.new_full((len(rows), 1), -math.inf), 0
        for block in rows.split(tile(rows.shape[1], 8), 1):
            new = torch.maximum(peak, block.detach().amax(1, keepdim=True))
            total = total * (peak - new).exp() + (block - new).exp().sum(1, keepdim=True)
            peak = new
        return (rows - peak).exp() / total

    return map_rows(online, x, dim)


@planted("values", BOTH)
@in_float64
def bug_log_softmax__maximum_starts_at_zero(x, dim):
    """Right until a whole row is so negative that its exponentials underflow."""

    def normalize(rows):
        peak = rows.detach().amax(1, keepdim=True)
        lost = peak.clamp(max=0).float().exp() == 0
        return rows.log_softmax(1).masked_fill(lost & peak.isfinite(), math.inf)

    return map_rows(normalize, x, dim)


@planted("values", FORWARD)
@in_float64
def bug_scatter_add__repeated_index_adds_once(x, dim, index, src):
    y = x.scatter_add(dim, index, src)
    return with_values(y, x + torch.zeros_like(x).scatter(dim, index, src.detach()))
