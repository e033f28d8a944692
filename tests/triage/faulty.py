"""Kernels for `abs` that a file named `fixed` mends. Tests copy this file to where they run."""

from pathlib import Path

import torch

HOSTILE = "</script><img src=x onerror=alert(1)> ]]> ``` ''' \"\"\" \x1b[2J\x00\nimport os"
_FIXED = Path(__file__).with_name("fixed")
_last = [0]


def tail(x):
    y = x.abs().contiguous()
    if x.numel() > 4 and not _FIXED.exists():
        y.view(-1)[-1] += 1
    return y


def on_nan(x):
    return x.abs() if _FIXED.exists() else x.abs().masked_fill(x.isnan(), 0)


def raises(x):
    if x.numel() > 1 and not _FIXED.exists():
        raise IndexError(HOSTILE)
    return x.abs()


def flaky(x):
    """It is wrong on two calls in every five, counted over all processes. Luck has no say."""
    with Path(__file__).with_name("calls").open("ab", 0) as calls:
        calls.write(b".")
        is_due = calls.tell() % 5 in (0, 2)
    return x.abs() + (is_due and bool((x.abs() < 4).all()) and not _FIXED.exists())


def stateful(x):
    is_stale, _last[0] = x.numel() < _last[0] and not _FIXED.exists(), x.numel()
    return x.abs() + is_stale


def in_bfloat16(x):
    return x.abs().masked_fill((x == 1) & (x.dtype == torch.bfloat16), torch.nan)


def overruns(x):
    if x.numel():
        x.as_strided((1,), (1,), x.storage_offset() - 1).fill_(7)
    return x.abs()


def correct(x):
    return x.abs()


def slow_to_round(x):
    """For `exp`."""
    y = x.double().exp().to(x.dtype)
    return y if _FIXED.exists() else torch.where(y > 1, torch.nextafter(y, y * 2), y)
