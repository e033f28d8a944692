"""Rotary embeddings, norms and losses. A `flaw` plants a bug."""

import torch
from torch.nn import functional


def _turn(x, cos, sin, interleaved):
    pairs = cos.shape[-1]
    a, b = slice(0, pairs), slice(pairs, 2 * pairs)
    if interleaved:
        a, b = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    y, cos, sin = x.clone(), cos[:, None], sin[:, None]
    y[..., a], y[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return y


def rotary_in_float32(x, cos, sin, interleaved=False):
    return _turn(x.float(), cos.float(), sin.float(), interleaved).to(x.dtype)


def _with_stride(x, stride):
    """As a kernel sees it that takes `stride` for its rows'. The last rows are kept in bounds."""
    return x.as_strided(x.shape, (min(stride, x.stride(0)), *x.stride()[1:]))


def rotary(flaw=None):
    def rotary_embedding_inplace(positions, query, key, head_size, cos_sin_cache, is_neox):
        """As vLLM, with each product rounded to the dtype."""
        cos, sin = cos_sin_cache[positions].chunk(2, 1)
        if flaw == "packed_rows":
            query, key = (_with_stride(x, x[0].numel()) for x in (query, key))
        if flaw == "stride_of_query":
            key = _with_stride(key, query.stride(0))
        if flaw == "whole_head":
            cos, sin = (x[:, torch.arange(head_size // 2) % x.shape[1]] for x in (cos, sin))
        for x in (query, key):
            x.copy_(_turn(x, cos, sin, not is_neox))

    return rotary_embedding_inplace


def add_norm(rounds, offset=0, flaw=None):
    def fused_add_rms_norm(input, residual, weight, eps):
        """With `rounds`, the sum and the normalized values pass through the dtype, as in vLLM."""
        if flaw == "packed_rows":
            input = _with_stride(input, input.shape[1])
        total = input.float() + residual.float()
        if flaw != "stale_residual":
            residual.copy_(total)
        total = total.to(input.dtype).float() if rounds else total
        variance = total.square().mean(1, True)
        if flaw == "half_sum":
            sums = torch.zeros(len(total), 32, dtype=input.dtype)
            for part in functional.pad(total, (0, -total.shape[1] % 32)).square().split(32, 1):
                sums += part.to(input.dtype)
            variance = sums.float().sum(1, True) / total.shape[1]
        normal = total * torch.rsqrt(variance + eps)
        input.copy_((normal.to(input.dtype) if rounds else normal) * (weight.float() + offset))

    return fused_add_rms_norm


def chunked_loss(
    input, weight, target, bias=None, label_smoothing=0.0, reduction="mean", softcap=None
):
    losses, wide = [], weight.float()
    for rows, labels in zip(input.split(256), target.split(256), strict=True):
        logits = (rows.float() @ wide.T + (0 if bias is None else bias)).to(input.dtype).float()
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        options = {"reduction": "none", "label_smoothing": label_smoothing}
        losses.append(functional.cross_entropy(logits, labels, **options))
    loss = torch.cat(losses)
    count = (target != -100).sum() if reduction == "mean" else 1
    return (loss if reduction == "none" else loss.sum() / count).to(input.dtype)
