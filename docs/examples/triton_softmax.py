"""An autotuned Triton softmax that reads long rows in blocks.

`buggy` forgets to rescale its running sum when a later block raises the maximum. A row that fits
in one block is right, so the bug hides behind whichever configuration the autotuner picks.
"""

import torch
import triton
import triton.language as tl

from ulpfuzz import kernel


@triton.autotune(
    configs=[triton.Config({"BLOCK": 64}, num_warps=2), triton.Config({"BLOCK": 1024})],
    key=["columns"],
)
@triton.jit
def softmax_rows(x, y, row_stride, columns, RESCALE: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x += row * row_stride
    y += row * columns
    peak = -3.0e38  # not -inf: after a wholly masked block, -inf - peak would be NaN
    total = 0.0
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        block = tl.load(x + at, mask=at < columns, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(block))
        if RESCALE:
            total *= tl.exp(peak - new_peak)
        total += tl.sum(tl.exp(block - new_peak))
        peak = new_peak
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        block = tl.load(x + at, mask=at < columns, other=-float("inf")).to(tl.float32)
        tl.store(y + at, tl.exp(block - peak) / total, mask=at < columns)


def launch(x, rescale):
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if x.numel():
        softmax_rows[(len(x),)](x, y, x.stride(0), x.shape[1], RESCALE=rescale)
    return y


# The interpreter takes milliseconds for each row, so there are few.
softmax = kernel("softmax", rank=2, layout="unit_last_stride", sizes={0: (0, 8), 1: (0, 2100)})


@softmax
def buggy(x):
    return launch(x, rescale=False)


@softmax
def fixed(x):
    return launch(x, rescale=True)
