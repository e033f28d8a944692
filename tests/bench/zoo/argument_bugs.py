"""Kernels that ignore an argument, or follow another convention than torch's."""

import torch
import torch.nn.functional as F
from scaffold import BOTH, FORWARD, affine, in_float64, planted, trailing, with_values


@planted("argument", BOTH)
@in_float64
def bug_add__ignores_alpha(x, other, alpha=1):
    return x + other


@planted("argument", BOTH)
@in_float64
def bug_celu__alpha_missing_from_exponent(x, alpha=1.0):
    return F.elu(x, alpha)


@planted("argument", BOTH)
@in_float64
def bug_gelu__always_the_tanh_formula(x, approximate="none"):
    return F.gelu(x, approximate="tanh")


@planted("argument", BOTH)
@in_float64
def bug_var__correction_is_a_flag(x, dim=None, correction=1, keepdim=False):
    return torch.var(x, dim, correction=int(bool(correction)), keepdim=keepdim)


@planted("argument", BOTH)
@in_float64
def bug_std__always_biased(x, dim=None, correction=1, keepdim=False):
    return torch.std(x, dim, correction=0, keepdim=keepdim)


@planted("argument", BOTH)
@in_float64
def bug_layer_norm__unbiased_variance(x, normalized_shape, weight=None, bias=None, eps=1e-5):
    dims = trailing(normalized_shape)
    centered = x - x.mean(dims, keepdim=True)
    freedom = max(torch.Size(normalized_shape).numel() - 1, 1)
    variance = centered.square().sum(dims, keepdim=True) / freedom
    return affine(centered * (variance + eps).rsqrt(), weight, bias)


@planted("argument", BOTH)
def bug_rms_norm__eps_outside_the_root(x, normalized_shape, weight=None, eps=None):
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    w = x.double()
    norm = torch.linalg.vector_norm(w, 2, trailing(normalized_shape), keepdim=True)
    root = norm / torch.Size(normalized_shape).numel() ** 0.5
    return affine(w / (root + eps), weight).to(x.dtype)


@planted("argument", BOTH)
@in_float64
def bug_addmm__alpha_scales_the_bias_too(bias, a, b, beta=1, alpha=1):
    return torch.addmm(bias, a, b, beta=beta * alpha, alpha=alpha)


@planted("argument", BOTH)
@in_float64
def bug_avg_pool1d__always_counts_padding(
    x, kernel_size, stride=None, padding=0, count_include_pad=True
):
    return F.avg_pool1d(x, kernel_size, stride or kernel_size, padding)


@planted("argument", FORWARD)
@in_float64
def bug_max_pool2d__pads_with_zero(x, kernel_size, stride=None, padding=0):
    y = F.max_pool2d(x, kernel_size, stride, padding)
    pads = (padding,) if isinstance(padding, int) else padding
    padded = F.pad(x, (pads[-1], pads[-1], pads[0], pads[0]))
    return with_values(y, F.max_pool2d(padded, kernel_size, stride))


@planted("argument", BOTH)
@in_float64
def bug_cross_entropy__mean_counts_ignored_targets(x, target, ignore_index=-100, reduction="mean"):
    losses = F.cross_entropy(x, target, ignore_index=ignore_index, reduction="none")
    return {"none": losses, "sum": losses.sum(), "mean": losses.mean()}[reduction]


@planted("argument", BOTH)
@in_float64
def bug_huber_loss__scaled_like_smooth_l1(x, target, reduction="mean", delta=1.0):
    return F.smooth_l1_loss(x, target, reduction=reduction, beta=delta)


@planted("argument", BOTH)
@in_float64
def bug_scaled_dot_product_attention__causal_from_bottom_right(q, k, v, is_causal=False):
    queries, keys = q.shape[-2], k.shape[-2]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    return F.scaled_dot_product_attention(q, k, v, visible if is_causal else None)


@planted("argument", BOTH)
@in_float64
def bug_scaled_dot_product_attention__groups_take_heads_in_turn(q, k, v, enable_gqa=False):
    """Query head `h` uses key head `h % heads`, where torch's uses `h // group`."""
    if enable_gqa:
        k, v = (torch.cat([t] * (q.shape[-3] // max(t.shape[-3], 1) or 1), -3) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v)
