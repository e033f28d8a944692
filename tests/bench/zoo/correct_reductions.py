"""Right reductions and scans, in other orders than torch's."""

import torch
import torch.nn.functional as F
from scaffold import as_rows, blocks, in_working_precision, map_rows, reduce_rows, with_backward
from summation import (
    in_lanes,
    kahan,
    online_exponentials,
    pairwise,
    prefix_sums,
    sequential,
    welford,
)


@in_working_precision
def ok_sum__sequential(x, dim=None, keepdim=False):
    return reduce_rows(sequential, x, dim, keepdim)


@in_working_precision
def ok_sum__reversed(x, dim=None, keepdim=False):
    return reduce_rows(lambda rows: sequential(rows.flip(1)), x, dim, keepdim)


@in_working_precision
def ok_sum__pairwise(x, dim=None, keepdim=False):
    return reduce_rows(pairwise, x, dim, keepdim)


@in_working_precision
def ok_sum__kahan(x, dim=None, keepdim=False):
    return reduce_rows(kahan, x, dim, keepdim)


@in_working_precision
def ok_mean__lanes_times_reciprocal(x, dim=None, keepdim=False):
    rows, shape = as_rows(x, dim, keepdim)
    return (in_lanes(rows) * rows.new_tensor(rows.shape[1]).reciprocal()).reshape(shape)


@in_working_precision
def ok_var__welford(x, dim=None, correction=1, keepdim=False):
    rows, shape = as_rows(x, dim, keepdim)
    freedom = max(rows.shape[1] - correction, 0)
    mean, squares = welford(rows.detach())
    deviations = rows.detach() - mean[:, None]
    y = with_backward(squares, lambda grad: 2 * grad[:, None] * deviations, rows)
    return (y / freedom).reshape(shape)


@in_working_precision
def ok_var__two_sequential_passes(x, dim=None, correction=1, keepdim=False):
    rows, shape = as_rows(x, dim, keepdim)
    # Shifting by the first element keeps the sequential mean's error at the scale of the spread.
    rows = rows - rows.detach()[:, :1]
    deviations = rows - sequential(rows)[:, None] / rows.shape[1]
    return (sequential(deviations.square()) / max(rows.shape[1] - correction, 0)).reshape(shape)


@in_working_precision
def ok_vector_norm__scaled_by_largest(x, dim=None, keepdim=False):
    rows, shape = as_rows(x, dim, keepdim)
    w = rows.detach()
    largest = F.pad(w.abs(), (0, 1)).amax(1)
    scale = torch.where((largest > 0) & largest.isfinite(), largest, 1)
    y = scale * pairwise((w / scale[:, None]).square()).sqrt()
    length = y.masked_fill(y == 0, 1)[:, None]
    return with_backward(y, lambda grad: grad[:, None] * (w / length), rows).reshape(shape)


@in_working_precision
def ok_logsumexp__online(x, dim, keepdim=False):
    rows, shape = as_rows(x, dim, keepdim)
    if rows.numel() == 0:
        return rows.sum(1).log().reshape(shape)
    peak, total = online_exponentials(rows)
    return torch.where(peak.isinf(), peak, peak + total.log()).reshape(shape)


def _scan(prefixes, x, dim):
    """The gradient of a prefix sum is the same scan from the other end."""
    return with_backward(
        map_rows(prefixes, x.detach(), dim),
        lambda grad: map_rows(lambda rows: prefixes(rows.flip(1)).flip(1), grad, dim),
        x,
    )


@in_working_precision
def ok_cumsum__sequential(x, dim):
    return _scan(prefix_sums, x, dim)


@in_working_precision
def ok_cumsum__blocks_with_carry(x, dim):
    def prefixes(rows):
        local = prefix_sums(blocks(rows, 16))
        carry = F.pad(prefix_sums(local[:, :-1, -1]), (1, 0))
        return (local + carry[..., None]).flatten(1)[:, : rows.shape[1]]

    return _scan(prefixes, x, dim)


@in_working_precision
def ok_cumsum__doubling_steps(x, dim):
    """Hillis and Steele's scan."""

    def prefixes(rows):
        for level in range((rows.shape[1] - 1).bit_length()):
            rows = rows + F.pad(rows[:, : -(2**level)], (2**level, 0))
        return rows

    return _scan(prefixes, x, dim)


@in_working_precision
def ok_mse_loss__sequential(x, target, reduction="mean"):
    losses = (x - target).square()
    if reduction == "none":
        return losses
    total = sequential(losses.flatten())
    return total if reduction == "sum" else total / losses.numel()
