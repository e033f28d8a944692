"""Pointwise kernels with a fault at few inputs. Tests copy this file to where they run."""

import os

import torch

from fuzzer import kernel


def one_input(x):
    """For `abs`."""
    return torch.where(x == 1234.0, x / 2, x.abs())


def one_pair(x, y):
    """For `maximum`."""
    return torch.where(
        (x.float() == 3) & (y.float() == -20), y.float(), torch.maximum(x.float(), y.float())
    ).to(x.dtype)


def one_gradient(x):
    """For `neg`."""
    return torch.where(x == 1234.0, -x.detach(), -x)


def one_crash(x):
    """For `abs`."""
    if (x == 1234.0).any():
        os.abort()
    return x.abs()


def one_exception(x):
    """For `abs`."""
    assert not (x == 1234.0).any(), "not that one"
    return x.abs()


def no_nan(x):
    """For `abs`."""
    assert not x.isnan().any()
    return x.abs()


def not_below(x):
    """For `abs`."""
    assert not (x < -100).any()
    return x.abs()


@kernel("abs", values=(-3, 1000), rank=2, sizes={"input[-1]": (1, 100)})
def limited(x):
    assert x.ndim == 2 and x.shape[1] <= 100 and x.min() >= -3 and x.max() <= 1000
    return x.abs()
