"""Ways to sum the last axis, each in the dtype of its input and in an order that is not torch's."""

import functools

import numpy as np
import torch
from scaffold import blocks, tile, with_backward


def _differentiable(total):
    """Every order has the same gradient, so autograd need not retrace the steps."""

    @functools.wraps(total)
    def summed(x):
        if x.numel() == 0:
            return x.sum(-1)
        return with_backward(total(x.detach()), lambda grad: grad[..., None].expand(x.shape), x)

    return summed


def prefix_sums(x):
    """Left to right. torch's own cumsum would accumulate float32 in double on a CPU."""
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.cumsum(x.detach().cpu().numpy(), -1)).to(x.device)


@_differentiable
def sequential(x):
    return prefix_sums(x)[..., -1]


@_differentiable
def pairwise(x):
    while x.shape[-1] > 1:
        pairs = blocks(x, 2)
        x = pairs[..., 0] + pairs[..., 1]
    return x[..., 0]


@_differentiable
def in_lanes(x):
    """As a warp does: 32 running sums, and then a tree over them."""
    return pairwise(sequential(blocks(x, 32).mT))


@_differentiable
def kahan(x):
    """Compensated over up to 32 steps in each lane, and then pairwise over the lanes."""
    total = lost = torch.zeros_like(x[..., :1])
    for terms in blocks(x, tile(x.shape[-1], 1, 32)).unbind(-2):
        corrected = terms - lost
        grown = total + corrected
        # Past an infinity the correction is NaN, and there is nothing left to correct.
        total, lost = grown, ((grown - total) - corrected).nan_to_num(0, 0, 0)
    return pairwise(total)


def welford(x):
    """The mean and the sum of squared deviations, merged chunk by chunk with Chan's formula."""
    count = 0
    for chunk in x.split(tile(x.shape[-1], 2, 16), -1):
        size, center = chunk.shape[-1], chunk.mean(-1)
        spread = (chunk - center[..., None]).square().sum(-1)
        if count == 0:
            mean, squares = center, spread
        else:
            step, share = center - mean, size / (count + size)
            mean, squares = mean + step * share, squares + spread + step * step * (count * share)
        count += size
    return mean, squares


def online_exponentials(rows):
    """Each row's maximum and its sum of `exp(x - maximum)`, in one pass with rescaling."""
    # The lowest finite number, not -inf, so that a masked first block subtracts cleanly.
    peak, total = rows.new_full((len(rows), 1), torch.finfo(rows.dtype).min), 0
    for block in rows.split(tile(rows.shape[1], 2), 1):
        new = torch.maximum(peak, block.detach().amax(1, keepdim=True))
        total = total * (peak - new).exp() + (block - new).exp().sum(1, keepdim=True)
        peak = new
    return peak, total
