"""Put your kernels in this folder. The driver sends its code to every worker."""

import torch


def softmax(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    wide = x.float()
    return (wide - wide.logsumexp(dim, keepdim=True)).exp().to(x.dtype)
