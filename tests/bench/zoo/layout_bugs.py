"""Kernels that find an element at the wrong address."""

import torch
import torch.nn.functional as F
from scaffold import (
    BACKWARD,
    BOTH,
    FORWARD,
    load,
    load_flat,
    load_strided,
    offsets,
    planted,
    right,
    row_major,
    storage,
    with_backward,
    with_gradient,
    with_values,
)


def _misread(function, x, seen, *args, **kwargs):
    """The forward kernel gets `seen` in place of `x`; the backward kernel reads `x` properly."""
    return with_values(right(function, x, *args, **kwargs), right(function, seen, *args, **kwargs))


@planted("layout", FORWARD)
def bug_sin__dense_taken_for_contiguous(x):
    """The flat fast path also accepts a permuted tensor that has no gaps."""
    order = sorted(range(x.ndim), key=x.stride, reverse=True)
    return _misread(torch.sin, x, load_flat(x) if x.permute(order).is_contiguous() else x)


@planted("layout", FORWARD)
def bug_atan__ignores_storage_offset(x):
    return _misread(torch.atan, x, load(x, offsets(x.shape, x.stride()) - x.storage_offset()))


@planted("layout", FORWARD)
def bug_cos__aligns_pointer_down(x):
    """Vector loads start at the 16-byte boundary below the first element."""
    slack = x.storage_offset() % (16 // x.element_size())
    return _misread(torch.cos, x, load(x, offsets(x.shape, x.stride()) - slack))


@planted("layout", FORWARD)
def bug_abs__merges_axes_beyond_four(x):
    """Leading axes are folded into one whether or not their strides allow it."""
    strides = list(x.stride())
    for axis in reversed(range(x.ndim - 4)):
        strides[axis] = strides[axis + 1] * x.shape[axis + 1]
    return _misread(torch.abs, x, load_strided(x, strides))


@planted("layout", FORWARD)
def bug_logsumexp__row_pitch_is_width(x, dim, keepdim=False):
    strides = list(x.stride())
    if x.ndim > 1 and strides[-1] == 1:
        strides[-2] = min(strides[-2], x.shape[-1])
    return _misread(torch.logsumexp, x, load_strided(x, strides), dim, keepdim)


@planted("layout", FORWARD)
def bug_avg_pool2d__channels_last_read_as_planes(x, kernel_size):
    interleaved = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return _misread(F.avg_pool2d, x, load_flat(x) if interleaved else x, kernel_size)


@planted("layout", BOTH)
def bug_layer_norm__weight_stride_ignored(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    if weight is not None:
        weight = with_values(weight, load_flat(weight))
    return right(F.layer_norm, x, normalized_shape, weight, bias, eps)


@planted("layout", BOTH)
def bug_scaled_dot_product_attention__mask_stride_ignored(q, k, v, attn_mask=None):
    if attn_mask is not None:
        attn_mask = with_values(attn_mask, load_flat(attn_mask))
    return right(F.scaled_dot_product_attention, q, k, v, attn_mask)


@planted("layout", BOTH)
def bug_where__condition_stride_ignored(condition, x, other):
    return right(torch.where, load_flat(condition), x, other)


@planted("layout", BOTH)
def bug_mul__one_set_of_strides_for_both(x, other):
    if other.shape == x.shape:
        other = with_values(other, load_strided(other, x.stride()))
    return right(torch.mul, x, other)


@planted("layout", BOTH)
def bug_matmul__strided_taken_for_transposed(a, b):
    """A right operand whose rows are not dense is passed on as column-major."""
    if b.ndim > 1 and b.stride(-1) != 1:
        b = with_values(b, load_strided(b, (*b.stride()[:-2], 1, b.stride(-1))))
    return right(torch.matmul, a, b)


@planted("layout", BOTH)
def bug_embedding__index_stride_ignored(indices, weight):
    return right(F.embedding, load_flat(indices).clamp(0, len(weight) - 1), weight)


@planted("layout", BACKWARD)
def bug_sin__backward_reads_input_in_grad_layout(x):
    def backward(grad):
        return grad.double() * load_strided(x, grad.stride()).double().cos()

    return with_backward(right(torch.sin, x), backward, x)


@planted("layout", BACKWARD)
def bug_cumsum__expanded_grad_output(x, dim):
    """A stride of 0 in `grad_output` is taken to mean "not set", and replaced by a dense one."""

    def reread(grad):
        pairs = zip(grad.stride(), row_major(grad.shape), strict=True)
        return load_strided(grad, [given or dense for given, dense in pairs])

    return with_gradient(right(torch.cumsum, x, dim), reread)


@planted("layout", FORWARD, needs=("out",))
def bug_sqrt__out_written_in_storage_order(x, out=None):
    y = right(torch.sqrt, x)
    if out is None:
        return y
    storage(out)[out.storage_offset() :][: y.numel()] = y.flatten()
    return out


@planted("layout", FORWARD, needs=("out",))
def bug_exp__strided_out_not_copied_back(x, out=None):
    y = right(torch.exp, x)
    if out is None:
        return y
    out.contiguous().copy_(y)
    return out


@planted("layout", FORWARD, needs=("huge",))
def bug_square__offsets_wrap_at_32_bits(x):
    wrapped = offsets(x.shape, x.stride()).to(torch.int32).long()
    return _misread(torch.square, x, load(x, wrapped))
