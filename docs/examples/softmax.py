"""A softmax with a common bug, and one without. See the README for how to run them."""

import torch


def buggy(x: torch.Tensor, dim: int) -> torch.Tensor:
    e = x.float().exp()
    return (e / e.sum(dim, keepdim=True)).to(x.dtype)


def fixed(x: torch.Tensor, dim: int) -> torch.Tensor:
    if x.numel() == 0:
        return x.clone()
    wide = x.float()
    e = (wide - wide.detach().amax(dim, keepdim=True)).exp()
    return (e / e.sum(dim, keepdim=True)).to(x.dtype)
