"""A fused residual add and RMSNorm in Triton, with its backward pass, as a new op.

`buggy` reads the incoming gradients as if they were contiguous. Autograd promises no such thing:
the gradient of `y.sum()` has strides of zero.
"""

import torch
import triton
import triton.language as tl

from ulpfuzz import floats, kernel, op, tensor


@op(x=tensor("n d"), residual=tensor("n d"), w=tensor("d"), eps=floats(1e-6, 1e-3))
def add_rms_norm(x, residual, w, eps):
    h = x.float() + residual.float()
    y = h * (h.square().mean(-1, keepdim=True) + eps).rsqrt() * w
    return y.to(x.dtype), h.to(x.dtype)


@triton.jit
def load(pointer, mask):
    return tl.load(pointer, mask=mask, other=0).to(tl.float32)


@triton.jit
def forward_rows(X, R, W, Y, H, Rstd, d, eps, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, mask = row * d + column, column < d
    h = load(X + at, mask) + load(R + at, mask)
    rstd = tl.rsqrt(tl.sum(h * h) / d + eps)
    tl.store(Y + at, h * rstd * load(W + column, mask), mask=mask)
    tl.store(H + at, h, mask=mask)
    tl.store(Rstd + row, rstd)


@triton.jit
def backward_rows(DY, DH, X, R, W, Rstd, DX, DW, d, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, mask = row * d + column, column < d
    rstd, dy = tl.load(Rstd + row), load(DY + at, mask)
    unit = (load(X + at, mask) + load(R + at, mask)) * rstd
    scaled = dy * load(W + column, mask)
    dx = (scaled - unit * tl.sum(scaled * unit) / d) * rstd + load(DH + at, mask)
    tl.store(DX + at, dx, mask=mask)
    tl.store(DW + at, dy * unit, mask=mask)


class AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, w, eps, trusts_strides):
        x, residual, w = x.contiguous(), residual.contiguous(), w.contiguous()
        (n, d), y, h = x.shape, torch.empty_like(x), torch.empty_like(x)
        rstd = x.new_empty(n, dtype=torch.float32)
        forward_rows[(n,)](x, residual, w, y, h, rstd, d, eps, triton.next_power_of_2(d))
        ctx.save_for_backward(x, residual, w, rstd)
        ctx.trusts_strides = trusts_strides
        return y, h

    @staticmethod
    def backward(ctx, dy, dh):
        if not ctx.trusts_strides:
            dy, dh = dy.contiguous(), dh.contiguous()
        x, residual, w, rstd = ctx.saved_tensors
        (n, d), dx, dw = x.shape, torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
        backward_rows[(n,)](dy, dh, x, residual, w, rstd, dx, dw, d, triton.next_power_of_2(d))
        return dx, dx, dw.sum(0).to(w.dtype), None, None


# A row is one block. The interpreter takes milliseconds for each, so there are few.
rms_norm = kernel(add_rms_norm, sizes={"n": (1, 8), "d": (1, 8192)})


@rms_norm
def buggy(x, residual, w, eps):
    return AddRmsNorm.apply(x, residual, w, eps, True)


@rms_norm
def fixed(x, residual, w, eps):
    return AddRmsNorm.apply(x, residual, w, eps, False)
