"""The kernels of the campaign beside this file."""

import ctypes

import torch


def tail(x):
    y = x.abs().contiguous()
    if x.numel() > 4:
        y.view(-1)[-1] += 1
    return y


def crash(x):
    if x.numel() > 2:
        ctypes.string_at(0)
    return x.abs()


def softmax(x, dim):
    e = torch.exp(x.float())
    return (e / e.sum(dim, keepdim=True)).to(x.dtype)


def wraps(x):
    return x.abs() if x.is_floating_point() else x.abs() % 128
