"""Kernels whose forward pass is right and whose backward pass is not."""

import math

import torch
import torch.nn.functional as F
from scaffold import (
    BACKWARD,
    HALVES,
    affine,
    blocks,
    double,
    in_float64,
    planted,
    right,
    tile,
    trailing,
    with_backward,
    with_gradient,
    with_values,
)


@planted("gradient", BACKWARD)
@in_float64
def bug_silu__product_rule_lacks_a_term(x):
    return x * x.detach().sigmoid()


@planted("gradient", BACKWARD)
@in_float64
def bug_gelu__backward_ignores_approximate(x, approximate="none"):
    return with_values(F.gelu(x), F.gelu(x, approximate=approximate))


@planted("gradient", BACKWARD)
@in_float64
def bug_atan2__sign_lost_for_second_operand(x, other):
    return torch.atan2(x, with_gradient(other, torch.neg))


@planted("gradient", BACKWARD)
def bug_atan__backward_squares_in_float16(x):
    """The square overflows from 256 on, and the gradient becomes 0."""

    def backward(grad):
        lost = (x * x).isinf() & (x.dtype == torch.float16)
        return (double(grad) / (1 + double(x).square())).masked_fill(lost, 0)

    return with_backward(right(torch.atan, x), backward, x)


@planted("gradient", BACKWARD)
def bug_log1p__gradient_from_bfloat16_copy(x):
    """The input is saved in bfloat16 to spare memory, whatever its dtype."""
    saved = x.detach().bfloat16().double()
    return with_backward(right(torch.log1p, x), lambda grad: double(grad) / (1 + saved), x)


@planted("gradient", BACKWARD, severity="accuracy")
def bug_expm1__gradient_from_rounded_output(x):
    """`exp(x)` is rebuilt as `y + 1`, which is 0 once `y` has rounded to -1."""
    y = right(torch.expm1, x.detach())
    slope = torch.where(x < 0, double(y) + 1, double(x).exp()).detach()
    return with_backward(y, lambda grad: double(grad) * slope, x)


@planted("gradient", BACKWARD)
@in_float64
def bug_mul__broadcast_gradient_is_averaged(x, other):
    copies = max(torch.broadcast_shapes(x.shape, other.shape).numel() // max(other.numel(), 1), 1)
    return x * with_gradient(other, lambda grad: grad / copies)


@planted("gradient", BACKWARD)
@in_float64
def bug_amax__every_tie_gets_whole_gradient(x, dim=(), keepdim=False):
    peak = x.detach().amax(dim, keepdim=True)
    return with_backward(
        x.amax(dim, keepdim), lambda grad: grad.reshape(peak.shape) * (x == peak), x
    )


@planted("gradient", BACKWARD)
@in_float64
def bug_cumsum__backward_scans_forwards(x, dim):
    return with_backward(x.cumsum(dim), lambda grad: grad.cumsum(dim), x)


@planted("gradient", BACKWARD)
@in_float64
def bug_softmax__backward_sums_over_last_axis(x, dim):
    y = x.detach().softmax(dim)
    return with_backward(y, lambda grad: y * (grad - (grad * y).sum(-1, keepdim=True)), x)


@planted("gradient", BACKWARD)
@in_float64
def bug_layer_norm__variance_taken_as_constant(x, normalized_shape, weight=None, bias=None):
    centered = x - x.mean(trailing(normalized_shape), keepdim=True)
    variance = centered.detach().square().mean(trailing(normalized_shape), keepdim=True)
    return affine(centered * (variance + 1e-5).rsqrt(), weight, bias)


@planted("gradient", BACKWARD)
def bug_linear__bias_gradient_has_half_accumulator(x, weight, bias=None):
    def accumulate(grad):
        columns = grad.reshape(-1, len(bias)).T
        total = torch.zeros_like(bias)
        for part in blocks(columns, tile(columns.shape[1], 1, 512)).sum(2).unbind(1):
            total = (total + part).to(bias.dtype)
        return total

    if bias is None or bias.shape != weight.shape[:-1] or bias.ndim != 1 or x.dtype not in HALVES:
        return right(F.linear, x, weight, bias)
    product = F.linear(double(x), double(weight))
    return (product + with_backward(double(bias).expand_as(product), accumulate, bias)).to(x.dtype)


@planted("gradient", BACKWARD)
@in_float64
def bug_conv1d__weight_gradient_is_flipped(x, weight, bias=None, stride=1, padding=0):
    return F.conv1d(x, with_gradient(weight, lambda grad: grad.flip(-1)), bias, stride, padding)


@planted("gradient", BACKWARD)
@in_float64
def bug_embedding__repeated_rows_overwrite(indices, weight):
    def backward(grad):
        rows = grad.reshape(indices.numel(), weight.shape[1])
        order = torch.arange(indices.numel(), device=indices.device)
        last = order.new_full((len(weight),), -1).scatter_reduce(
            0, indices.flatten(), order, "amax"
        )
        return F.pad(rows, (0, 0, 0, 1))[last]

    return with_backward(F.embedding(indices, weight), backward, weight)


@planted("gradient", BACKWARD)
@in_float64
def bug_mse_loss__scalar_grad_output_taken_as_one(x, target, reduction="mean"):
    loss = F.mse_loss(x, target, reduction=reduction)
    return loss if reduction == "none" else with_gradient(loss, torch.ones_like)


@planted("gradient", BACKWARD)
@in_float64
def bug_scaled_dot_product_attention__key_gradient_has_default_scale(q, k, v, scale=None):
    if scale:
        k = with_gradient(k, lambda grad: grad / (scale * math.sqrt(q.shape[-1])))
    return F.scaled_dot_product_attention(q, k, v, scale=scale)
