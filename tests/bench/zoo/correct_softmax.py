"""Right kernels for softmax and the ops built on it."""

import math

import torch
from scaffold import in_working_precision, map_rows, stored, tile, with_backward, working
from summation import online_exponentials, sequential


@in_working_precision
def ok_softmax__online(x, dim):
    def normalize(rows):
        peak, total = online_exponentials(rows)
        return (rows - peak).exp() / total

    return map_rows(normalize, x, dim)


def ok_softmax__exp2_and_gradient_from_rounded_output(x, dim):
    def normalize(rows):
        e = ((rows - rows.amax(1, keepdim=True)) * math.log2(math.e)).exp2()
        return e * sequential(e)[:, None].reciprocal()

    def backward(grad):
        g, p = working(grad), working(y)
        return p * (g - (g * p).sum(dim, keepdim=True))

    y = map_rows(normalize, working(x.detach()), dim).to(x.dtype)
    return with_backward(y, backward, x)


def ok_log_softmax__gradient_from_rounded_output(x, dim):
    def normalize(rows):
        peak, total = online_exponentials(rows)
        return rows - peak - total.log()

    def backward(grad):
        g = working(grad)
        return g - working(y).exp() * g.sum(dim, keepdim=True)

    y = map_rows(normalize, working(x.detach()), dim).to(x.dtype)
    return with_backward(y, backward, x)


@in_working_precision
def ok_log_softmax__less_logsumexp(x, dim):
    def normalize(rows):
        peak, total = online_exponentials(rows)
        return rows - (peak + total.log())

    return map_rows(normalize, x, dim)


@in_working_precision
def ok_cross_entropy__chunked_over_classes(
    x, target, weight=None, ignore_index=-100, reduction="mean"
):
    axis = min(1, x.ndim - 1)
    rows = x.movedim(axis, -1).reshape(-1, x.shape[axis])
    peak, total = online_exponentials(rows)
    surprise = total.log() - (rows - peak)
    weight = rows.new_ones(rows.shape[1]) if weight is None else weight
    if target.is_floating_point():
        losses = (surprise * weight * target.movedim(axis, -1).reshape(rows.shape)).sum(1)
        count = len(rows)
    else:
        counted = target.flatten() != ignore_index
        classes = target.flatten() * counted
        picked = surprise.gather(1, classes[:, None])[:, 0] * weight[classes]
        losses, count = picked.where(counted, 0), weight[classes].where(counted, 0).sum()
    if reduction == "none":
        return losses.reshape(x.shape[:axis] + x.shape[axis + 1 :])
    return sequential(losses) if reduction == "sum" else sequential(losses) / count


def _score_bias(q, k, attn_mask, is_causal):
    """What the masks add to the scores, with an axis of full length for the keys."""
    bias = q.new_zeros(q.shape[-2], k.shape[-2])
    if is_causal:
        bias = bias.masked_fill(torch.ones_like(bias, dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is None:
        return bias
    if attn_mask.dtype == torch.bool:
        return torch.where(attn_mask, bias, -math.inf)
    return bias + working(attn_mask)


def _operands(q, k, v, enable_gqa):
    q, k, v = working(q), working(k), working(v)
    if enable_gqa:
        k, v = (t.repeat_interleave(q.shape[-3] // max(t.shape[-3], 1), -3) for t in (k, v))
    return q, k, v


def _flash_forward(tiles, v, dtype):
    """The output and each row's logsumexp, from one tile of scores at a time."""
    peak, total, out = v.new_tensor(torch.finfo(v.dtype).min), 0, 0
    for keys, scores in tiles:
        new = torch.maximum(peak, scores.amax(-1, keepdim=True))
        p, rescale = (scores - new).exp(), (peak - new).exp()
        total = total * rescale + p.sum(-1, keepdim=True)
        out = out * rescale + stored(p, dtype) @ v[..., keys, :]
        peak = new
    total = total.masked_fill(total == 0, 1)  # a row that sees no key gives zeros
    return out / total, peak + total.log()


def ok_scaled_dot_product_attention__flash(
    query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False
):
    """Probabilities pass through the input dtype, and backward rebuilds them from a logsumexp."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    inputs = _operands(query, key, value, enable_gqa)
    inputs += (_score_bias(*inputs[:2], attn_mask, is_causal),)
    q, k, v, bias = (t.detach() for t in inputs)

    def tiles():
        width = tile(k.shape[-2], 2, 4)
        for start in range(0, k.shape[-2], width):
            keys = slice(start, start + width)
            yield keys, q @ k[..., keys, :].mT * scale + bias[..., keys]

    def backward(grad):
        g = working(grad)
        delta = (g * working(out)).sum(-1, keepdim=True)
        dq, dk, dv, dbias = 0, [], [], []
        for keys, scores in tiles():
            p = (scores - logsumexp).exp()
            dscores = p * (g @ v[..., keys, :].mT - delta)
            dq = dq + dscores @ k[..., keys, :]
            dk.append(dscores.mT @ q * scale)
            dv.append(stored(p, query.dtype).mT @ g)
            dbias.append(dscores)
        return dq * scale, torch.cat(dk, -2), torch.cat(dv, -2), torch.cat(dbias, -1)

    out, logsumexp = _flash_forward(tiles(), v, query.dtype)
    out = out.to(query.dtype)
    return with_backward(out, backward, *inputs)


def ok_scaled_dot_product_attention__stored_probabilities(
    query, key, value, attn_mask=None, is_causal=False, scale=None, enable_gqa=False
):
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = _operands(query, key, value, enable_gqa)
    scores = (q * scale) @ k.mT + _score_bias(q, k, attn_mask, is_causal)
    peak = scores.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(q.dtype).min)
    e = (scores - peak).exp()
    total = e.sum(-1, keepdim=True)
    return (stored(e / total.masked_fill(total == 0, 1), query.dtype) @ v).to(query.dtype)
