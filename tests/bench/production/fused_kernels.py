"""Sound kernels for declared ops; a row of CASES stands for `check(kernel, op, **limits)`."""

import math

import torch
import torch.nn.functional as F

from fuzzer import floats, integers, one_of, op, tensor

# isort: split
from gpu_arithmetic import (
    HALVES,
    attach,
    attend,
    attend_backward,
    causal_bias,
    dense,
    fast_exp,
    fast_sigmoid,
    load,
    row_lse,
    row_mean,
    row_sum,
    token_log_probs,
)

QKV = {name: tensor("h t d") for name in "qkv"}


def _distance(t):
    return torch.arange(t)[:, None] - torch.arange(t)


@op(**QKV, sinks=tensor("h"), window=integers(1, "t"))
def sink_attention(q, k, v, sinks, window):
    gap = _distance(q.shape[1])
    s = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill((gap < 0) | (gap >= window), -math.inf)
    s = torch.cat([s, sinks[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return F.softmax(s, -1)[..., :-1] @ v


def ok_sink_attention(q, k, v, sinks, window):
    """gpt-oss's Triton sliding-window attention: the sink starts the running maximum and sum."""
    (qf, kf, vf, sink), gap = load(q, k, v, sinks[:, None, None]), _distance(q.shape[1])
    scale = q.shape[-1] ** -0.5
    s = (qf @ kf.mT * scale).masked_fill((gap < 0) | (gap >= window), -math.inf)
    out, lse = attend(s, vf, q.dtype, sink)
    out = out.to(q.dtype)

    def vjp(g):
        dsink = -(fast_exp(sink - lse) * row_sum(g * out.float())).sum((1, 2))
        return *attend_backward(g, qf, kf, vf, s, out, lse, scale)[:3], dsink

    return attach(out, (q, k, v, sinks), vjp)


@op(**QKV, slopes=tensor("h", dtype="float32", values=(0, 1), grad=False))
def alibi_attention(q, k, v, slopes):
    gap = _distance(q.shape[1])
    s = (q @ k.mT).float() / math.sqrt(q.shape[-1]) - slopes[:, None, None] * gap
    return s.masked_fill(gap < 0, -math.inf).softmax(-1).to(q.dtype) @ v


def ok_alibi_attention(q, k, v, slopes):
    """flash-attn's causal ALiBi: the bias is slope times column, as the row's share cancels."""
    (qf, kf, vf, slope), t, scale = load(q, k, v, slopes), q.shape[1], q.shape[-1] ** -0.5
    s = (qf @ kf.mT + slope[:, None, None] / scale * torch.arange(t)) * scale + causal_bias(t, t)
    out, lse = attend(s, vf, q.dtype)
    out = out.to(q.dtype)
    return attach(out, (q, k, v), lambda g: attend_backward(g, qf, kf, vf, s, out, lse, scale)[:3])


@op(q=tensor("h d"), latent=tensor("t c"), w_uk=tensor("h d c"), w_uv=tensor("h e c"))
def latent_attention(q, latent, w_uk, w_uv):
    k, v = latent @ w_uk.mT, latent @ w_uv.mT
    return F.scaled_dot_product_attention(q[:, None], k, v)[:, 0]


def ok_absorbed_latent_attention(q, latent, w_uk, w_uv):
    """vLLM's MLA decode: both up-projections absorbed, the query and output latents in half."""
    qf, cache, uk, uv = load(q, latent, w_uk, w_uv)
    absorbed = (qf[:, None] @ uk).to(q.dtype).float()
    mixed = attend(absorbed @ cache.T * q.shape[1] ** -0.5, cache, q.dtype)[0].to(q.dtype)
    return (mixed.float() @ uv.mT)[:, 0].to(q.dtype)


@op(**QKV)
def relu_linear_attention(q, k, v):
    weights = F.relu(q) @ F.relu(k).mT
    return weights @ v / (weights.sum(-1, keepdim=True) + 1e-6)


def ok_relu_linear_attention(q, k, v):
    """Sana's LiteLA: keys times values first, in float32, the normaliser as a column of ones."""
    both = q.float().relu() @ (k.float().relu().mT @ F.pad(v.float(), (0, 1), value=1))
    return (both[..., :-1] * (both[..., -1:] + 1e-6).reciprocal()).to(q.dtype)


@op(x=tensor("m d"), w1=tensor("h d"), b1=tensor("h"), w2=tensor("d h"), b2=tensor("d"))
def gpt2_mlp(x, w1, b1, w2, b2):
    return F.linear(F.gelu(F.linear(x, w1, b1), approximate="tanh"), w2, b2)


def ok_gpt2_mlp(x, w1, b1, w2, b2):
    """Megatron's MLP: a half GEMM without bias, the fused bias-GELU, a GEMM with bias."""
    pre = dense(x, w1)
    u = sum(load(pre, b1))
    t = torch.tanh(0.79788456 * u * (1 + 0.044715 * u * u))
    slope = 0.5 * u * ((1 - t * t) * (0.79788456 + 0.1070322243 * u * u)) + 0.5 * (1 + t)
    hidden = attach((u * 0.5 * (1 + t)).to(x.dtype), (pre, b1), lambda g: (g * slope,) * 2)
    return dense(hidden, w2, b2)


@op(x=tensor("b t d"), shift=tensor("b d"), scale=tensor("b d"))
def adaln(x, shift, scale):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def ok_adaln(x, shift, scale):
    """A DiT block's fused norm and modulation: the norm is cast to half before scale and shift."""
    wide = x.float()
    centred = wide - row_mean(wide)
    unit = (centred * torch.rsqrt(row_mean(centred * centred) + 1e-6)).to(x.dtype)
    return (unit.float() * (1 + scale.float()[:, None]) + shift.float()[:, None]).to(x.dtype)


@op(x=tensor("... d"), z=tensor("... d"), w=tensor("d"), eps=one_of(1e-5, 1e-6))
def gated_rms_norm(x, z, w, eps):
    h = x.float() * F.silu(z.float())
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def ok_gated_rms_norm(x, z, w, eps):
    """Mamba-2's RMSNormGated in Triton: the gate before the norm, recomputed in the backward."""
    xf, zf, wf = load(x, z, w)
    sig = fast_sigmoid(zf)
    h = xf * (zf * sig)
    rstd = 1 / torch.sqrt(row_mean(h * h) + eps)
    unit = h * rstd

    def vjp(g):
        dh = (g * wf - unit * row_mean(unit * (g * wf))) * rstd
        return dh * (zf * sig), dh * xf * sig * (1 + zf * (1 - sig)), g * unit

    return attach((unit * wf).to(x.dtype), (x, z, w), vjp)


@op(logits=tensor("n v", masks=True), ids=tensor("n", below="v"), z=one_of(1e-4, 1e-2))
def z_loss(logits, ids, z):
    logits = logits.float()
    return F.cross_entropy(logits, ids, reduction="none") + z * logits.logsumexp(-1) ** 2


def ok_z_loss(logits, ids, z):
    """flash-attn's cross entropy with lse_square_scale: both terms from one saved log-sum-exp."""
    (x,), ids = load(logits), ids[:, None]
    lse = row_lse(x)
    p = fast_exp(x - lse)
    slope = p + 2 * z * lse * p - torch.zeros(x.shape).scatter(1, ids, 1.0)
    loss = lse - x.gather(1, ids) + z * lse * lse
    return attach(loss[:, 0], (logits,), lambda g: (g[:, None] * slope,))


def _log_probs(dims):
    return tensor(dims, dtype="float32", values=(-20, 0), grad=False)


@op(logits=tensor("2 b t v"), ids=tensor("2 b t", below="v"), ref=_log_probs("2 b"))
def dpo_loss(logits, ids, ref, beta=0.1):
    chosen, rejected = logits.float().log_softmax(-1).gather(-1, ids[..., None]).sum((2, 3))
    return -F.logsigmoid(beta * ((chosen - rejected) - (ref[0] - ref[1]))).mean()


def ok_dpo_loss(logits, ids, ref, beta=0.1):
    """A Liger-style fused DPO loss: float32 sequence sums, the rewards taken before the margin."""
    logp, slope = token_log_probs(*load(logits), ids)
    reward = beta * (row_sum(logp)[..., 0] - ref.detach())
    margin = reward[0] - reward[1]
    loss = row_mean(fast_exp(-margin.abs()).log1p() - margin.clamp_max(0))[0]
    pull = fast_sigmoid(-margin) * (beta / len(margin))
    pull = torch.stack([-pull, pull])[..., None, None]
    return attach(loss, (logits,), lambda g: (g * pull * slope,))


ROLLOUT = {"logits": tensor("n v", values=(-20, 20)), "ids": tensor("n", below="v")}


@op(**ROLLOUT, old=_log_probs("n"), ref=_log_probs("n"), gain=tensor("n", grad=False))
def grpo_loss(logits, ids, old, ref, gain):
    logp = F.log_softmax(logits.float(), -1).gather(1, ids[:, None]).squeeze(1)
    ratio, kl = torch.exp(logp - old), torch.exp(ref - logp) - (ref - logp) - 1
    return 0.04 * kl - torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain)


def ok_grpo_loss(logits, ids, old, ref, gain):
    """Liger's Triton GRPO loss: the clipped ratio and the k3 penalty of each token in one pass."""
    x, old, ref, gain = load(logits, old, ref, gain)
    logp, slope = token_log_probs(x, ids)
    ratio, drift = fast_exp(logp - old), fast_exp(ref - logp)
    free, clipped = ratio * gain, ratio.clamp(0.8, 1.2) * gain
    loss = 0.04 * (drift - (ref - logp) - 1) - torch.minimum(free, clipped)
    dlogp = 0.04 * (1 - drift) - torch.where(free <= clipped, free, 0)
    return attach(loss, (logits,), lambda g: ((g * dlogp)[:, None] * slope,))


@op(x=tensor("n c"), hit=tensor("n c", dtype="bool"), alpha=floats(0.1, 0.9), gamma=one_of(2, 1.5))
def focal_loss(x, hit, alpha, gamma):
    ce = F.binary_cross_entropy_with_logits(x, hit.to(x.dtype), reduction="none")
    loss = ce * torch.sigmoid(torch.where(hit, -x, x)) ** gamma
    return torch.where(hit, alpha * loss, (1 - alpha) * loss).sum()


def ok_focal_loss(x, hit, alpha, gamma):
    """Apex's sigmoid focal loss: __powf, and a partial gradient stored in half by the forward."""
    sign, a = torch.where(hit, -1.0, 1.0), torch.tensor(alpha)
    u = sign * x.detach().float()
    miss, ce = fast_sigmoid(u), u.clamp_min(0) + fast_exp(-u.abs()).log1p()
    focus = torch.where(hit, a, 1 - a) * torch.exp2(gamma * torch.log2(miss))
    partial = (sign * focus * (miss + gamma * (1 - miss) * ce)).to(x.dtype).float()
    return attach(row_sum((focus * ce).flatten())[0].to(x.dtype), (x,), lambda g: (g * partial,))


@op(v=tensor("o i"), gain=tensor("o 1"))
def weight_norm(v, gain):
    return v * (gain / v.norm(dim=1, keepdim=True))


def ok_weight_norm(v, gain):
    """ATen's fused CUDA weight norm: a block for each row, float32 norms kept for the backward."""
    vf, gf = load(v, gain)
    rnorm = 1 / row_sum(vf * vf).sqrt()

    def vjp(g):
        dgain = row_sum(g * vf) * rnorm
        return gf * (rnorm * g - rnorm * (vf * rnorm) * dgain), dgain

    return attach((gf * vf * rnorm).to(v.dtype), (v, gain), vjp)


@op(x=tensor("b e"), h=tensor("b d"), c=tensor("b d"), wx=tensor("4*d e"), wh=tensor("4*d d"))
def lstm_cell(x, h, c, wx, wh):
    i, f, u, o = (F.linear(x, wx) + F.linear(h, wh)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * u.tanh()
    return o.sigmoid() * c.tanh(), c


def ok_lstm_cell(x, h, c, wx, wh):
    """ATen's fused CUDA LSTM cell: two half GEMMs, and a backward from gates saved in half."""
    from_x, from_h, (old,) = dense(x, wx), dense(h, wh), load(c)
    i, f, u, o = sum(load(from_x, from_h)).chunk(4, 1)
    i, f, u, o = fast_sigmoid(i), fast_sigmoid(f), u.tanh(), fast_sigmoid(o)
    cell = f * old + i * u
    saved = [t.to(x.dtype) for t in (i, f, u, o, cell)]

    def vjp(gh, gc):
        i, f, u, o, cell = load(*saved)
        t = cell.tanh()
        gc = gh * o * (1 - t * t) + gc
        di, df, du = gc * u * (1 - i) * i, gc * old * (1 - f) * f, gc * i * (1 - u * u)
        gates = torch.cat([di, df, du, gh * t * (1 - o) * o], 1)
        return gates, gates, gc * f

    return attach(((o * cell.tanh()).to(x.dtype), saved[4]), (from_x, from_h, c), vjp)


STEP = {"p": tensor("m n"), "g": tensor("m n"), "buf": tensor("m n", dtype="float32")}


@op(**STEP, lr=floats(1e-4, 1.0), beta=one_of(0.9, 0.99), max_norm=floats(0.1, 10.0))
def clipped_sgd_step(p, g, buf, lr, beta, max_norm):
    g = g * (max_norm / (torch.linalg.vector_norm(g) + 1e-6)).clamp(max=1.0) + 1e-4 * p
    buf.mul_(beta).add_(g)
    p.add_(g.add(buf, alpha=beta), alpha=-lr)


@torch.no_grad()
def ok_clipped_sgd_step(p, g, buf, lr, beta, max_norm):
    """Apex's multi-tensor L2 norm and Nesterov SGD, with the clip folded into the loss scale."""
    pf, gf = load(p, g)
    norm = sum(row_sum(chunk * chunk, 512) for chunk in gf.flatten().split(65536)).sqrt()
    gf = gf * (1 / ((norm + 1e-6) / max_norm).clamp_min(1)) + 1e-4 * pf
    buf.copy_(buf * beta + gf)
    p.copy_(pf - lr * (gf + beta * buf))


@op(**STEP, lr=floats(1e-3, 0.05), beta=one_of(0.95, 0.9))
def muon_step(p, g, buf, lr, beta):
    buf.mul_(beta).add_(g)
    x = (g + beta * buf).bfloat16()
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    p.sub_(x, alpha=lr)


@torch.no_grad()
def ok_muon_step(p, g, buf, lr, beta):
    """Dion's Triton Muon: Newton-Schulz on the wide side, each fused GEMM stored in bfloat16."""
    buf.copy_(beta * buf + g.float())
    x, tall = (g.float() + beta * buf).bfloat16().float(), p.shape[0] > p.shape[1]
    x = ((x.T if tall else x) / (row_sum((x * x).flatten()).sqrt() + 1e-7)).bfloat16().float()
    for _ in range(5):
        a = (x @ x.T).bfloat16().float()
        b = (2.0315 * (a @ a) - 4.775 * a).bfloat16().float()
        x = (3.4445 * x + b @ x).bfloat16().float()
    p.copy_(p.float() - lr * (x.T if tall else x))


FILLED = {"empty": False}
FLASH = {**FILLED, "dtypes": HALVES, "sizes": {"h": (1, 8), "t": (1, 512), "d": (1, 256)}}
MLA = {**FILLED, "dtypes": HALVES, "sizes": {"h": (1, 16), **dict.fromkeys("cde", (1, 128))}}

CASES = [
    (ok_sink_attention, sink_attention, FLASH),
    (ok_alibi_attention, alibi_attention, FLASH),
    (ok_absorbed_latent_attention, latent_attention, MLA),
    (ok_relu_linear_attention, relu_linear_attention, {**FILLED, "sizes": FLASH["sizes"]}),
    (ok_gpt2_mlp, gpt2_mlp, FILLED),
    (ok_adaln, adaln, FILLED),
    (ok_gated_rms_norm, gated_rms_norm, FILLED),
    (ok_z_loss, z_loss, FILLED),
    (ok_dpo_loss, dpo_loss, FILLED),
    (ok_grpo_loss, grpo_loss, FILLED),
    (ok_focal_loss, focal_loss, FILLED),
    (ok_weight_norm, weight_norm, FILLED),
    (ok_lstm_cell, lstm_cell, FILLED),
    (ok_clipped_sgd_step, clipped_sgd_step, FILLED),
    (ok_muon_step, muon_step, {**FILLED, "sizes": (1, 256), "precision": "bfloat16"}),
]
