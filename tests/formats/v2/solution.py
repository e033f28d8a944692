"""It has the wrong slope."""

import torch


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return torch.where(x > 0, x, x * 0.1)
