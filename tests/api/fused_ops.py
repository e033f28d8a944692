"""Ops as users write them. Each has a sound float32 kernel by another algorithm, and a bug."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional as F

from ulpfuzz import floats, integers, one_of, op, tensor

EPS = floats(1e-6, 1e-3)
LOG2_E = math.log2(math.e)


class Entry(NamedTuple):
    op: object
    sound: object
    planted: object


ENTRIES = {}


def implements(*ops):
    """The function takes `bug` first. It computes in float32, and its results are rounded once."""

    def add(function):
        def kernel(bug, *args):
            dtype = next(a.dtype for a in args if torch.is_tensor(a) and a.is_floating_point())
            wide = (a.float() if getattr(a, "dtype", None) == dtype else a for a in args)
            results = function(bug, dtype, *wide)
            results = results if isinstance(results, tuple) else (results,)
            return tuple(r.to(dtype) if r.is_floating_point() else r for r in results)

        for each in ops:
            ENTRIES[each.name] = Entry(each, partial(kernel, False), partial(kernel, True))
        return function

    return add


def running_sum(x):
    """Sequential and in float32: torch's own cumsum accumulates in float64."""

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(x.numpy().cumsum(-1, dtype="float32")[..., -1:].copy())

        @staticmethod
        def backward(ctx, head):
            return head.expand(x.shape)

    return Sum.apply(x)


def sigmoid_by_tanh(x):
    return 0.5 + 0.5 * torch.tanh(0.5 * x)


@op(x=tensor("... d"), residual=tensor("... d"), w=tensor("d"), eps=EPS)
def add_rms_norm(x, residual, w, eps):
    h = x + residual
    wide = h.float()
    return w * (wide * (wide.pow(2).mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype), h


@op(x=tensor("... d"), residual=tensor("... d"), w=tensor("d"), eps=EPS)
def add_rms_norm_fused(x, residual, w, eps):
    return F.rms_norm(x + residual, w.shape, w, eps), x + residual


@implements(add_rms_norm, add_rms_norm_fused)
def _(bug, dtype, x, residual, w, eps):
    h = x + residual
    root = (running_sum(h * h) / h.shape[-1] + (0 if bug else eps)).sqrt()
    return h / (root + eps if bug else root) * w, h


NORM = {"x": tensor("... d"), "w": tensor("d"), "b": tensor("d"), "eps": EPS}


@op(**NORM)
def layer_norm_by_hand(x, w, b, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt() * w + b


@op(**NORM)
def layer_norm_by_var(x, w, b, eps):
    variance = x.var(-1, keepdim=True, unbiased=False)
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(variance + eps) * w + b


@op(**NORM)
def layer_norm_fused(x, w, b, eps):
    return F.layer_norm(x, x.shape[-1:], w, b, eps)


@implements(layer_norm_by_hand, layer_norm_by_var, layer_norm_fused)
def _(bug, dtype, x, w, b, eps):
    if not bug:
        return F.layer_norm(x, x.shape[-1:], w, b, eps)  # Welford's, with a folded gradient
    mean = x.mean(-1, keepdim=True)
    one_pass = ((x * x).mean(-1, keepdim=True) - mean * mean).clamp_min(0)
    return (x - mean) * (one_pass + eps).rsqrt() * w + b


@op(x=tensor("... 2*d"))
def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@implements(swiglu)
def _(bug, dtype, x):
    gate, up = x.chunk(2, -1)
    return gate * sigmoid_by_tanh(gate.clamp_min(-6) if bug else gate) * up


@op(x=tensor("... d"), bias=tensor("d"))
def bias_gelu(x, bias):
    return F.gelu(x + bias)


@implements(bias_gelu)
def _(bug, dtype, x, bias):
    h = x + bias
    return F.gelu(h, approximate="tanh") if bug else 0.5 * h * (1 + torch.erf(h * 0.5**0.5))


SOFTMAX = {"x": tensor("... n"), "keep": tensor("... n", dtype="bool"), "scale": floats(0.1, 2)}


@op(**SOFTMAX)
def masked_softmax(x, keep, scale):
    return F.softmax((x * scale).masked_fill(~keep, -math.inf), -1, dtype=torch.float32).type_as(x)


@op(**SOFTMAX)
def masked_softmax_by_hand(x, keep, scale):
    logits = torch.where(keep, x * scale, -math.inf)
    e = (logits - logits.max(-1, keepdim=True).values).exp()
    return e / e.sum(-1, keepdim=True)


@implements(masked_softmax, masked_softmax_by_hand)
def _(bug, dtype, x, keep, scale):
    logits = (x * (scale * LOG2_E)).masked_fill(~keep, -100 if bug else -math.inf)
    peak = logits.detach().amax(-1, keepdim=True)
    return torch.exp2(logits - (peak + running_sum(torch.exp2(logits - peak)).log2()))


ATTENTION = {
    "q": tensor("b h m d"),
    "k": tensor("b h n d"),
    "v": tensor("b h n d"),
    "causal": one_of(False, True),
}


@op(**ATTENTION)
def attention(q, k, v, causal):
    scores = torch.einsum("bhmd,bhnd->bhmn", q, k) / math.sqrt(q.shape[-1])
    if causal:
        scores = scores + torch.full(scores.shape[-2:], -math.inf).triu(1)
    return torch.einsum("bhmn,bhnd->bhmd", scores.softmax(-1), v)


@op(**ATTENTION)
def attention_fused(q, k, v, causal):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


class Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, v, bug, dtype):
        peak, total, output = logits[..., :1], 0, 0
        step = max(2, v.shape[-2] // 4)
        for block, values in zip(logits.split(step, -1), v.split(step, -2), strict=True):
            new_peak = torch.maximum(peak, block.amax(-1, keepdim=True))
            p, rescale, peak = (block - new_peak).exp(), (peak - new_peak).exp(), new_peak
            total = total * rescale + p.sum(-1, keepdim=True)
            output = output * (1 if bug else rescale) + p.to(dtype).float() @ values
        output = (output / total).to(dtype).float()
        ctx.save_for_backward(logits, peak + total.log(), v, output)
        return output

    @staticmethod
    def backward(ctx, head):
        logits, logsumexp, v, output = ctx.saved_tensors
        p = (logits - logsumexp).exp()
        return p * (head @ v.mT - (head * output).sum(-1, keepdim=True)), p.mT @ head, None, None


@implements(attention, attention_fused)
def _(bug, dtype, q, k, v, causal):
    logits = (q * q.shape[-1] ** -0.5) @ k.mT
    if causal:
        logits = logits.masked_fill(torch.ones(logits.shape[-2:]).triu(1) > 0, -math.inf)
    return Flash.apply(logits, v, bug, dtype)


@op(x=tensor("b n 2*d"), offset=integers(0, 4096))
def rotary(x, offset):
    n, d = x.shape[1], x.shape[2] // 2
    angles = torch.outer(torch.arange(n).float() + offset, 1 / 10000 ** (torch.arange(d) / d))
    pairs = torch.view_as_complex(x.float().reshape(len(x), n, d, 2).contiguous())
    turned = pairs * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(2).type_as(x)


@implements(rotary)
def _(bug, dtype, x, offset):
    n, d = x.shape[1], x.shape[2] // 2
    positions = (torch.arange(n) + offset).to(dtype if bug else torch.float32).float()
    angles = positions[:, None] * torch.exp(torch.arange(d) * (-math.log(10000) / d))
    a, b, cos, sin = x[..., ::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(2)


@op(x=tensor("n d"), w=tensor("v d"), target=tensor("n", below="v"))
def linear_cross_entropy(x, w, target):
    return F.cross_entropy(F.linear(x, w).float(), target).to(x.dtype)


@implements(linear_cross_entropy)
def _(bug, dtype, x, w, target):
    logits = x @ w.T
    seen = logits[:, : max(len(w) // 16 * 16, min(len(w), 16))] if bug else logits
    losses = seen.logsumexp(-1) - logits.gather(1, target[:, None])[:, 0]
    return running_sum(losses)[0] / len(x)


@op(table=tensor("v d"), ids=tensor("b n", below="v"), mode=one_of("sum", "mean"))
def embedding_bag(table, ids, mode):
    return F.embedding_bag(ids, table, mode=mode)


@implements(embedding_bag)
def _(bug, dtype, table, ids, mode):
    counts = torch.zeros(len(ids), len(table)).scatter_add(1, ids, torch.ones(ids.shape))
    total = counts.clamp_max(1) @ table if bug else running_sum(table[ids].mT)[..., 0]
    return total / ids.shape[1] if mode == "mean" else total


@op(x=tensor(), cap=floats(1, 50))
def softcap(x, cap):
    return cap * torch.tanh(x / cap)


@implements(softcap)
def _(bug, dtype, x, cap):
    e = torch.expm1((2 * x / cap).clamp(-40, math.inf if bug else 40))
    return cap * e / (e + 2)


@op(x=tensor("n c h w"), weight=tensor("o c 3 3"), bias=tensor("o"))
def conv_relu(x, weight, bias):
    return F.relu(F.conv2d(x, weight, bias, padding=1))


@implements(conv_relu)
def _(bug, dtype, x, weight, bias):
    padded = F.pad(x, (1, 1, 1, 1), "replicate" if bug else "constant")
    y = weight.flatten(1) @ F.unfold(padded, 3) + bias[:, None]
    return torch.where(y >= 0, y, 0).unflatten(2, x.shape[2:])


@op(x=tensor("... d"))
def row_statistics(x):
    return x.std(-1, correction=0), x.norm(dim=-1), torch.logsumexp(x, -1)


@implements(row_statistics)
def _(bug, dtype, x):
    count, peak = x.shape[-1], x.detach().amax(-1, keepdim=True)
    squares = (x * x).to(dtype).float() if bug else x * x
    norm = running_sum(squares)[..., 0]
    root = torch.where(norm > 0, norm, 1).sqrt() * (norm > 0)
    deviation = torch.linalg.vector_norm(x - running_sum(x) / count, dim=-1) / count**0.5
    return deviation, root, (peak + running_sum((x - peak).exp()).log())[..., 0]


@op(logits=tensor("n e"), k=integers(1, "e"))
def top_k_gate(logits, k):
    values, experts = logits.topk(k)
    return experts, values.softmax(-1)


@implements(top_k_gate)
def _(bug, dtype, logits, k):
    last_first = logits.shape[1] - 1 - logits.flip(1).argsort(dim=1, descending=True, stable=True)
    experts = last_first[:, :k]
    weights = logits.softmax(-1).gather(1, experts)
    return experts, weights if bug else logits.gather(1, experts).softmax(-1)


@op(x=tensor("n d", grad=False))
def quantize_rows(x):
    scale = x.abs().amax(-1, keepdim=True).float().clamp_min(1e-6) / 127
    return (x / scale).round().to(torch.int8), scale


@implements(quantize_rows)
def _(bug, dtype, x):
    peak = x.abs().amax(-1, keepdim=True).clamp_min(1e-6)
    steps = x * (127 / peak)
    return (steps if bug else (steps + 0.5).floor()).to(torch.int8), peak / 127


@op(x=tensor("... d"), y=tensor("... d"))
def peak_and_error(x, y):
    return (x + y).relu().amax(-1), F.mse_loss(x, y, reduction="sum")


@implements(peak_and_error)
def _(bug, dtype, x, y):
    squares = (x - y).square().flatten()
    total = running_sum(squares[: 64 if bug else None])[0] if x.numel() else squares.sum()
    return (x + y).clamp_min(0).max(-1).values, total
