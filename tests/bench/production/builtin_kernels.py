"""Sound kernels for built-in ops: the rounding of production GPU code, emulated on the CPU.

A row of CASES stands for `check(kernel, op, **limits)`.
"""

import math

import torch
import torch.nn.functional as F

# isort: split
from gpu_arithmetic import (
    HALVES,
    attach,
    attend,
    attend_backward,
    causal_bias,
    fast_exp,
    fast_log,
    load,
    moments,
    row_lse,
    row_mean,
    row_sum,
    stored,
    tiles,
)


def ok_ring_attention(query, key, value, is_causal=False, scale=None, enable_gqa=False):
    """ring-flash-attn on four ranks: half block outputs, merged by a sigmoid of log-sum-exps."""
    dtype, (q, k, v) = query.dtype, load(query, key, value)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    copies = [q.shape[1] // t.shape[1] if enable_gqa else 1 for t in (k, v)]
    k, v = k.repeat_interleave(copies[0], 1), v.repeat_interleave(copies[1], 1)
    s = q @ k.mT * scale + (causal_bias(q.shape[2], k.shape[2]) if is_causal else 0)
    ranks = [(k[:, :, t], v[:, :, t], s[..., t]) for t in tiles(k.shape[2], 1, 4)]
    blocks = [attend(scores, values, dtype) for _, values, scores in ranks]
    out, lse = stored(blocks[0][0], dtype), blocks[0][1]
    for block, block_lse in blocks[1:]:
        out = out - torch.sigmoid(block_lse - lse) * (out - stored(block, dtype))
        lse = lse - F.logsigmoid(lse - block_lse)
    out = out.to(dtype)

    def vjp(g):
        dq, dk, dv, _ = zip(
            *(attend_backward(g, q, *rank, out, lse, scale) for rank in ranks), strict=True
        )
        dk = torch.cat(dk, 2).unflatten(1, (-1, copies[0])).sum(2)
        dv = torch.cat(dv, 2).unflatten(1, (-1, copies[1])).sum(2)
        return sum(stored(part, dtype) for part in dq), dk, dv

    return attach(out, (query, key, value), vjp)


def ok_memory_efficient_attention(query, key, value, attn_mask=None, is_causal=False, scale=None):
    """xFormers' CUTLASS attention: an additive bias with a gradient, zeros for masked rows."""
    q, k, v = load(query, key, value)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    bias = attn_mask
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, -math.inf)
    s = q @ k.mT * scale + (0 if bias is None else bias.detach().float())
    if is_causal:
        s = s + causal_bias(*s.shape[-2:])
    out, lse = attend(s, v, query.dtype)
    out = out.to(query.dtype)
    inputs = (query, key, value, bias)
    return attach(out, inputs, lambda g: attend_backward(g, q, k, v, s, out, lse, scale))


def ok_megatron_softmax(input):
    """Megatron's warp softmax, whose backward reads the probabilities as stored in half."""
    (x,) = load(input)
    e = fast_exp(x - x.amax(-1, keepdim=True))
    out = (e / row_sum(e, 32)).to(input.dtype)

    def vjp(g):
        product = g * out.float()
        return (product - out.float() * row_sum(product, 32),)

    return attach(out, (input,), vjp)


def ok_vocab_parallel_cross_entropy(input, target, ignore_index=-100, reduction="mean"):
    """Megatron's vocab-parallel cross entropy: eight shards, all-reduced maxima and sums."""
    if target.is_floating_point():
        raise NotImplementedError("class probabilities are not supported")
    (x,) = load(input)
    live = (target != ignore_index)[:, None]
    ids = target[:, None].long() * live
    x = x - x.amax(-1, keepdim=True)
    e = fast_exp(x)
    total = sum(row_sum(e[:, shard]) for shard in tiles(x.shape[1], 1, 8))
    loss = torch.where(live, fast_log(total) - x.gather(1, ids), 0)[:, 0]
    count = live.sum() if reduction == "mean" else 1

    def vjp(g):
        slope = e / total - torch.zeros(x.shape).scatter(1, ids, 1.0)
        return (torch.where(live, slope * (g.reshape(-1, 1) / count), 0),)

    loss = loss if reduction == "none" else row_sum(loss)[0] / count
    return attach(loss.to(input.dtype), (input,), vjp)


def _channel_rows(x):
    return x.transpose(0, 1).reshape(x.shape[1], -1)


def _normalize_channels(input, weight, bias, mean, var, eps, training, folded):
    x, w, b = load(_channel_rows(input), weight, bias)
    invstd = torch.rsqrt(var + eps)
    gain = invstd if w is None else invstd * w[:, None]
    b = 0 if b is None else b[:, None]
    y = x * gain + (b - mean * gain) if folded else (x - mean) * gain + b

    def unrow(rows):
        return rows.reshape(input.transpose(0, 1).shape).transpose(0, 1).contiguous()

    def vjp(g):
        g, per = _channel_rows(g), 1 / x.shape[1]
        db, dw = row_sum(g), row_sum(g * (x - mean)) * invstd
        if training:
            g = g - db * per - (x - mean) * invstd * (dw * per)
        return unrow(g * gain), dw[:, 0], db[:, 0]

    return attach(unrow(y).to(input.dtype), (input, weight, bias), vjp)


def ok_batch_norm_folded(
    input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5
):
    """cuDNN-style batch norm: the statistics and the affine map folded into one scale and shift."""
    if not training:
        mean, var = (t[:, None].clone() for t in load(running_mean, running_var))
        return _normalize_channels(input, weight, bias, mean, var, eps, False, folded=True)
    (x,) = load(_channel_rows(input))
    (mean, m2), n, factor = moments(x), x.shape[1], torch.tensor(float(momentum))
    for running, new in ((running_mean, mean), (running_var, m2 / (n - 1))):
        if running is not None:
            running.detach().copy_((1 - factor) * running.detach().float() + factor * new[:, 0])
    return _normalize_channels(input, weight, bias, mean, m2 / n, eps, True, folded=True)


def ok_instance_norm_as_batch_norm(input, weight=None, bias=None, eps=1e-5):
    """ATen's CUDA instance norm: batch norm of N*C channels, affine gradients stored per sample."""
    n, c = input.shape[:2]
    w, b = (None if t is None else t.float().repeat(n).to(t.dtype) for t in (weight, bias))
    x = input.reshape(1, n * c, -1)
    mean, m2 = moments(*load(x[0]))
    y = _normalize_channels(x, w, b, mean, m2 / x.shape[2], eps, True, folded=False)
    return y.reshape(input.shape)


def _locked_column_sum(rows, locks=96):
    rows = F.pad(rows, (0, 0, 0, -len(rows) % min(locks, len(rows))))
    turns = rows.unflatten(0, (-1, min(locks, len(rows))))
    buffers = torch.zeros(turns.shape[1:])
    for tile in tiles(len(turns), 1, 256):
        buffers += turns[tile].sum(0)
    return row_sum(buffers.T, 32)


def ok_layer_norm_locked_partials(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    """Triton two-pass layer norm, its weight gradients added into 96 locked float32 buffers."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    x, w, b = load(input.reshape(-1, math.prod(shape)), weight, bias)
    w, b = 1 if w is None else w.flatten(), 0 if b is None else b.flatten()
    centred = x - row_sum(x) / x.shape[1]
    rstd = 1 / torch.sqrt(row_sum(centred * centred) / x.shape[1] + eps)
    unit = centred * rstd

    def vjp(g):
        g = g.reshape(x.shape)
        dx = (g * w - (unit * row_mean(unit * (g * w)) + row_mean(g * w))) * rstd
        dw, db = (_locked_column_sum(t).reshape(shape) for t in (g * unit, g))
        return dx.reshape(input.shape), dw, db

    return attach((unit * w + b).reshape(input.shape).to(input.dtype), (input, weight, bias), vjp)


def _toward_zero(wide):
    near = wide.float()
    overshot = (near.abs() > wide.abs()) & near.isfinite()
    return torch.where(overshot, near.nextafter(torch.zeros(())), near)


def _stream_k(a, b):
    total = torch.zeros(len(a), a.shape[1], b.shape[2])
    output_tiles = len(a) * math.ceil(a.shape[1] / 128) * math.ceil(b.shape[2] / 128)
    for share in reversed(tiles(a.shape[2], 64, max(1, 16 // max(output_tiles, 1)))):
        left, right, acc = a[..., share].double(), b[:, share].double(), torch.zeros(())
        for step in tiles(left.shape[2], 16, 12):
            acc = _toward_zero(acc + left[..., step] @ right[:, step])
        total += acc
    return total


def ok_bmm_stream_k(input, mat2):
    """CUTLASS stream-K on tensor cores, whose float32 accumulators round toward zero."""
    a, b = load(input, mat2)
    out = _stream_k(a, b).to(input.dtype)
    return attach(out, (input, mat2), lambda g: (_stream_k(g, b.mT), _stream_k(a.mT, g)))


def _mainloop(a, b):
    acc = torch.zeros(len(a), b.shape[1])
    for step in tiles(len(b), 8, 128):
        acc += a[:, step] @ b[step]
    return acc


def ok_linear_bias_epilogue(input, weight, bias=None):
    """cuBLASLt with the BIAS and BGRADB epilogues: one accumulator walks the whole of K."""
    x, w, b = load(input.reshape(-1, input.shape[-1]), weight, bias)
    y = _mainloop(x, w.T).reshape(*input.shape[:-1], len(w))

    def vjp(g):
        rows = g.reshape(len(x), len(w))
        return _mainloop(rows, w).reshape(input.shape), _mainloop(rows.T, x), g

    return attach((y if b is None else y + b).to(input.dtype), (input, weight, bias), vjp)


def _hw(value):
    values = [value] if isinstance(value, int) else list(value)
    return values[0], values[-1]


def ok_conv_transpose2d_col2im(
    input, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
):
    """Caffe-style deconvolution: a GEMM into half columns, a float32 col2im, then a bias pass."""
    (sh, sw), (ph, pw), (eh, ew), (dh, dw) = map(_hw, (stride, padding, output_padding, dilation))
    (n, c, h, w), (kh, kw) = input.shape, weight.shape[2:]
    filters = weight.float().reshape(groups, c // groups, -1)
    columns = stored(filters.mT @ input.float().reshape(n, groups, c // groups, -1), input.dtype)
    size = ((h - 1) * sh + (kh - 1) * dh + 1, (w - 1) * sw + (kw - 1) * dw + 1)
    y = F.fold(columns.flatten(1, 2), size, (kh, kw), dilation=(dh, dw), stride=(sh, sw))
    y = F.pad(y, (0, ew, 0, eh))[..., ph : size[0] + eh - ph, pw : size[1] + ew - pw]
    if bias is not None:
        y = stored(y, input.dtype) + bias.float()[:, None, None]
    return y.to(input.dtype).contiguous()


def _window_lengths(outputs, size, kernel, stride, pad, with_pad):
    start = torch.arange(outputs) * stride - pad
    end = (start + kernel).clamp_max(size + pad)
    return end - start if with_pad else end.clamp_max(size) - start.clamp_min(0)


def ok_avg_pool2d_reciprocal(
    input, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True
):
    """cuDNN-style average pooling: a serial float32 window sum times the count's reciprocal."""
    geometry = _hw(kernel_size), _hw(stride or kernel_size), _hw(padding)
    sums = F.avg_pool2d(input.float(), *geometry, ceil_mode, divisor_override=1)
    axes = zip(sums.shape[-2:], input.shape[-2:], *geometry, strict=True)
    high, wide = (_window_lengths(*axis, count_include_pad) for axis in axes)
    return (sums * (high[:, None] * wide).float().reciprocal()).to(input.dtype)


def _reduction(x, dim, keepdim):
    """`x` with the reduced axes last and merged, the result's shape, and the way back."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    dims = sorted(d % x.ndim for d in dims)
    last = list(range(x.ndim - len(dims), x.ndim))
    moved = x.movedim(dims, last)
    kept = [1 if d in dims else n for d, n in enumerate(x.shape)]
    shape = kept if keepdim else moved.shape[: last[0]]
    rows = moved.reshape(-1, math.prod(moved.shape[last[0] :]))
    return rows, shape, lambda t: t.reshape(moved.shape).movedim(last, dims)


def ok_logsumexp_two_level(input, dim, keepdim=False):
    """fla's Triton logsumexp: one per block, then one over the blocks, saved in float32."""
    x, shape, back = _reduction(*load(input), dim, keepdim)
    lse = row_lse(x)
    out = lse.reshape(shape).to(input.dtype)
    return attach(out, (input,), lambda g: (back(g.reshape(-1, 1) * fast_exp(x - lse)),))


def ok_var_block_merge(input, dim=None, correction=1, keepdim=False):
    """FlagGems-style two-kernel variance: block means and deviations, merged by their counts."""
    x, shape, back = _reduction(*load(input), dim, keepdim)
    mean, m2 = moments(x)
    per = 1 / torch.tensor(float(max(x.shape[1] - (1 if correction is None else correction), 0)))
    out = (m2 * per).reshape(shape).to(input.dtype)
    return attach(out, (input,), lambda g: (back(2 * per * g.reshape(-1, 1) * (x - mean)),))


def ok_cosine_similarity_one_pass(x1, x2, dim=1, eps=1e-8):
    """A fused Triton cosine similarity: three sums in one pass, scaled after the dot product."""
    a, b = (t.movedim(dim, -1) for t in torch.broadcast_tensors(*load(x1, x2)))
    na, nb = row_sum(a * a).sqrt(), row_sum(b * b).sqrt()
    ra, rb = 1 / na.clamp_min(eps), 1 / nb.clamp_min(eps)
    cos = row_sum(a * b) * ra * rb

    def vjp(g):
        da = (b * rb - cos * torch.where(na > 0, a / na, 0)) * ra
        db = (a * ra - cos * torch.where(nb > 0, b / nb, 0)) * rb
        return [(g[..., None] * d).movedim(-1, dim) for d in (da, db)]

    return attach(cos[..., 0].to(x1.dtype), (x1, x2), vjp)


def ok_mish_one_exponential(input):
    """OpenCV's and Darknet's CUDA mish: tanh(softplus(x)) as a rational function of one __expf."""
    (x,) = load(input)
    capped = x.clamp_max(20)
    e = fast_exp(capped)
    n = e * e + 2 * e
    r = 1 / (n + 2)
    y = torch.where(x <= -0.6, x * (n * r), x - 2 * (capped * r))
    slope = n * r + capped * (4 * e * (e + 1) * r * r)
    return attach(y.to(input.dtype), (input,), lambda g: (g * slope,))


def _ranked(rank, **more):
    return {"rank": rank, "empty": False, **more}


ATTENTION = "scaled_dot_product_attention"

CASES = [
    (ok_ring_attention, ATTENTION, _ranked(4, dtypes=HALVES)),
    (ok_memory_efficient_attention, ATTENTION, _ranked(4)),
    (ok_megatron_softmax, "softmax", _ranked(4, dtypes=HALVES, sizes={"input[-1]": (1, 16384)})),
    (ok_vocab_parallel_cross_entropy, "cross_entropy", _ranked(2)),
    (ok_batch_norm_folded, "batch_norm", _ranked((2, 5))),
    (ok_instance_norm_as_batch_norm, "instance_norm", _ranked((3, 5))),
    (ok_layer_norm_locked_partials, "layer_norm", {"empty": False}),
    (ok_bmm_stream_k, "bmm", {"dtypes": HALVES}),
    (ok_linear_bias_epilogue, "linear", _ranked({"weight": 2})),
    (ok_conv_transpose2d_col2im, "conv_transpose2d", _ranked(4)),
    (ok_avg_pool2d_reciprocal, "avg_pool2d", {"empty": False}),
    (ok_logsumexp_two_level, "logsumexp", _ranked((1, 4))),
    (ok_var_block_merge, "var", _ranked((1, 4))),
    (ok_cosine_similarity_one_pass, "cosine_similarity", _ranked((2, 4))),
    (ok_mish_one_exponential, "mish", {}),
]
