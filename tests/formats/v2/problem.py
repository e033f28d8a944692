"""A problem in KernelBench's form."""

import torch

rows, width = 64, 4096


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.leaky_relu(x, 0.01)


def get_inputs():
    return [torch.rand(rows, width)]


def get_init_inputs():
    return []
