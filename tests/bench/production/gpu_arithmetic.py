"""The arithmetic that the emulated GPU kernels share, in float32 on the CPU."""

import math

import torch
import torch.nn.functional as F

HALVES = ["float16", "bfloat16"]


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx, results, vjp, *inputs):
        ctx.vjp = vjp
        ctx.kinds = [None if t is None else (t.shape, t.dtype) for t in inputs]
        return tuple(r.clone() for r in results)

    @staticmethod
    def backward(ctx, *cotangents):
        grads = ctx.vjp(*load(*cotangents))
        narrowed = [
            None if kind is None else grad.sum_to_size(kind[0]).to(kind[1])
            for grad, kind in zip(grads, ctx.kinds, strict=True)
        ]
        return None, None, *narrowed


def attach(result, inputs, vjp):
    """Give `result` the backward kernel `vjp`, which takes and returns float32.

    Each gradient is summed over its input's broadcast axes, then rounded once to the input's dtype.
    """
    if isinstance(result, tuple):
        return _Attached.apply(result, vjp, *inputs)
    return _Attached.apply((result,), vjp, *inputs)[0]


def load(*tensors):
    """The tensors in float32, outside autograd. None stays None."""
    return [None if t is None else t.detach().float() for t in tensors]


def stored(x, dtype):
    """`x` after a trip through a buffer of `dtype`."""
    return x.to(dtype).float()


def dense(x, weight, bias=None):
    """A linear layer that accumulates and adds its bias in float32, then stores once."""
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def fast_exp(x):
    return torch.exp2(x * 1.4426950408889634)


def fast_log(x):
    return torch.log2(x) * 0.6931471805599453


def fast_sigmoid(x):
    return 1 / (1 + fast_exp(-x))


def row_sum(x, threads=256):
    """Sum the last axis, keeping it: a strided share for each thread, then a shuffle tree."""
    threads = min(threads, 1 << max(x.shape[-1] - 1, 0).bit_length())
    x = F.pad(x, (0, -x.shape[-1] % threads)).unflatten(-1, (-1, threads)).sum(-2)
    while x.shape[-1] > 1:
        low, high = x.chunk(2, -1)
        x = low + high
    return x


def row_mean(x):
    return row_sum(x) * (1 / x.shape[-1])


def tiles(n, least, most):
    """At most `most` slices that cover range(n), each a multiple of `least` wide."""
    width = least * max(1, math.ceil(n / (least * most)))
    return [slice(start, start + width) for start in range(0, n, width)]


def moments(x):
    """The mean of each row and its sum of squared deviations, merged from those of its blocks."""
    blocks = [x[..., tile] for tile in tiles(x.shape[-1], 512, 16)]
    counts = torch.tensor([float(block.shape[-1]) for block in blocks])
    means = [row_sum(block) / block.shape[-1] for block in blocks]
    within = [row_sum((block - m).square()) for block, m in zip(blocks, means, strict=True)]
    means = torch.cat(means, -1)
    mean = row_sum(means * counts) / x.shape[-1]
    return mean, row_sum(torch.cat(within, -1) + counts * (means - mean).square())


def _finite_or_zero(x):
    return x.masked_fill(x.isinf(), 0)


def _block_lse(x):
    top = _finite_or_zero(x.amax(-1, keepdim=True))
    return top + fast_log(row_sum(fast_exp(x - top)))


def row_lse(x):
    """The log-sum-exp of each row, as that of its blocks' log-sum-exps."""
    return _block_lse(torch.cat([_block_lse(x[..., t]) for t in tiles(x.shape[-1], 1024, 16)], -1))


def token_log_probs(logits, ids):
    """The log-probability of each id, and its derivative by the logits."""
    lse, ids = row_lse(logits), ids[..., None]
    slope = torch.zeros(logits.shape).scatter(-1, ids, 1.0) - fast_exp(logits - lse)
    return (logits.gather(-1, ids) - lse)[..., 0], slope


def causal_bias(rows, columns):
    return torch.full((rows, columns), -math.inf).triu(1)


def attend(scores, v, dtype, sink=None):
    """Tiled softmax(scores) @ v and the log-sum-exp; the weights enter the product in `dtype`.

    `sink` is one more logit, without a value. A fully masked row gives zeros and -inf.
    """
    top = torch.tensor(-math.inf) if sink is None else sink
    mass, acc = float(sink is not None), 0.0
    for tile in tiles(scores.shape[-1], 64, 8):
        previous, top = top, torch.maximum(top, scores[..., tile].amax(-1, keepdim=True))
        shift = _finite_or_zero(top)
        weights, fade = fast_exp(scores[..., tile] - shift), fast_exp(previous - shift)
        mass = mass * fade + weights.sum(-1, keepdim=True)
        acc = acc * fade + stored(weights, dtype) @ v[..., tile, :]
    return acc * (1 / mass.masked_fill(mass == 0, 1)), top + fast_log(mass)


def attend_backward(grad, q, k, v, scores, out, lse, scale):
    """The gradients of q, k, v and the scores, from the stored output and the log-sum-exp."""
    p = fast_exp(scores - _finite_or_zero(lse))
    ds = p * (grad @ v.mT - (grad * out.float()).sum(-1, keepdim=True))
    operand = stored(ds, out.dtype)
    return operand @ k * scale, operand.mT @ q * scale, stored(p, out.dtype).mT @ grad, ds
