"""Kernels that go wrong only on a GPU, and their sound twins."""

import torch
import triton
import triton.language as tl

from fuzzer import kernel

BLOCK = 16


@triton.jit
def _negate(x, out, n, astray, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    tl.store(out + offsets + astray, -tl.load(x + offsets, inside), inside)


def _launch(x, astray=0):
    x = x.contiguous()
    out = torch.empty_like(x)
    _negate[(triton.cdiv(x.numel(), BLOCK),)](x, out, x.numel(), astray, BLOCK)
    return out


@kernel("neg", empty=False)
def sound(x):
    return _launch(x)


@kernel("neg", empty=False)
def faulting(x):
    """Past 64 elements it stores to an address that no allocation has."""
    return _launch(x, 2**44 if x.numel() > 64 else 0)


@kernel("neg", empty=False)
def on_default_stream(x):
    """As `kernel<<<grid, block>>>` does, with no stream among its launch arguments."""
    with torch.cuda.stream(torch.cuda.default_stream()):
        return _launch(x)


@kernel("neg", empty=False)
def on_own_stream(x):
    current, own = torch.cuda.current_stream(), torch.cuda.Stream()
    own.wait_stream(current)
    with torch.cuda.stream(own):
        out = _launch(x)
    current.wait_stream(own)
    return out


class _LateBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return -x

    @staticmethod
    def backward(ctx, grad):
        return on_default_stream(grad)


@kernel("neg", empty=False)
def backward_on_default_stream(x):
    return _LateBackward.apply(x)


@triton.jit(do_not_specialize=["m", "n", "k"])
def _product(a, b, out, m, n, k, PRECISION: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total += tl.dot(left, right, input_precision=PRECISION)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


def _multiply(a, b, precision):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    grid = triton.cdiv(m, BLOCK), triton.cdiv(n, BLOCK)
    _product[grid](a, b, out, m, n, k, precision, BLOCK)
    return out


MATRICES = {"dtypes": "float32", "layout": "aligned", "sizes": (1, 64)}


@kernel("mm", **MATRICES)
def mm_tf32(a, b):
    return _multiply(a, b, "tf32")


@kernel("mm", **MATRICES)
def mm_ieee(a, b):
    return _multiply(a, b, "ieee")
