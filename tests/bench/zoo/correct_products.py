"""Right matrix products and convolutions."""

import torch
import torch.nn.functional as F
from scaffold import affine, in_working_precision, stored, tile, working
from summation import pairwise, sequential


@in_working_precision
def ok_matmul__split_k_last_part_first(a, b):
    width = tile(a.shape[-1], 2)
    pairs = zip(a.split(width, -1), b.split(width, max(b.ndim - 2, 0)), strict=True)
    return sum(left @ right for left, right in reversed(list(pairs)))


@in_working_precision
def ok_mv__sequential_without_fma(matrix, vector):
    return sequential(matrix * vector)


@in_working_precision
def ok_bmm__even_and_odd_terms_apart(a, b):
    return a[..., ::2] @ b[:, ::2] + a[..., 1::2] @ b[:, 1::2]


@in_working_precision
def ok_dot__pairwise(a, b):
    return pairwise(a * b)


@in_working_precision
def ok_addmm__accumulates_onto_the_bias(bias, a, b, beta=1, alpha=1):
    total = beta * bias if beta else bias.masked_fill(bias.new_ones((), dtype=torch.bool), 0)
    width = tile(a.shape[1], 2)
    for left, right in zip(a.split(width, 1), b.split(width), strict=True):
        total = total + (alpha * left) @ right
    return total


def ok_linear__product_stored_before_the_bias(x, weight, bias=None):
    return affine(stored(working(x) @ working(weight).T, x.dtype), None, working(bias)).to(x.dtype)


def _per_axis(value, axes):
    return tuple(value) * (axes // len(value)) if isinstance(value, tuple) else (value,) * axes


def _windows(x, weight, stride, padding, dilation):
    """A view of the padded batch, shaped [batch, channel, *position, *tap]."""
    axes = weight.ndim - 2
    stride, dilation = _per_axis(stride, axes), _per_axis(dilation, axes)
    reach = [d * (taps - 1) for d, taps in zip(dilation, weight.shape[2:], strict=True)]
    if padding == "same":
        pads = [(r // 2, r - r // 2) for r in reach]
    else:
        pads = [(p, p) for p in _per_axis(0 if padding == "valid" else padding, axes)]
    x = F.pad(x if x.ndim == weight.ndim else x[None], [p for pair in pads[::-1] for p in pair])
    for axis in range(axes):
        x = x.unfold(2 + axis, reach[axis] + 1, stride[axis])[..., :: dilation[axis]]
    return x


@in_working_precision
def ok_conv2d__im2col(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    windows = _windows(x, weight, stride, padding, dilation).unflatten(1, (groups, weight.shape[1]))
    columns = windows.permute(0, 1, 2, 5, 6, 3, 4).flatten(2, 4).flatten(3)
    y = weight.flatten(1).unflatten(0, (groups, len(weight) // groups)) @ columns
    y = y.flatten(1, 2).unflatten(2, windows.shape[3:5])
    y = y if bias is None else y + bias[:, None, None]
    return y if x.ndim == 4 else y[0]


@in_working_precision
def ok_conv1d__shift_and_add(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    """One pass for each tap; a long filter is taken several taps at a time."""
    windows = _windows(x, weight, stride, padding, dilation).unflatten(1, (groups, weight.shape[1]))
    filters = weight.unflatten(0, (groups, len(weight) // groups))
    width = tile(weight.shape[2], 1)
    y = 0 if bias is None else bias[:, None]
    for shifted, taps in zip(windows.split(width, -1), filters.split(width, -1), strict=True):
        y = y + torch.einsum("ngcpt,goct->ngop", shifted, taps).flatten(1, 2)
    return y if x.ndim == 3 else y[0]
