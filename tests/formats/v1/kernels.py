"""The kernels of the campaign beside this file."""

import ctypes

import torch

_sizes = [0]


def tail(x):
    y = x.abs().contiguous()
    if x.numel() > 4:
        y.view(-1)[-1] += 1
    return y


def strides(x):
    return x.abs() * (1 if x.is_contiguous() else 2)


def crash(x):
    if x.numel() > 2:
        ctypes.string_at(0)
    return x.abs()


def stale(x):
    is_stale, _sizes[0] = x.numel() < _sizes[0], x.numel()
    return x.abs() + is_stale


def softmax(x, dim):
    e = torch.exp(x.float())
    return (e / e.sum(dim, keepdim=True)).to(x.dtype)
