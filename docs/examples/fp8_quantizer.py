"""A quantizer with a scale for each row. The buggy one cuts the bits off, and does not round."""

import torch

from ulpfuzz import kernel, op, tensor


@op(x=tensor("tokens hidden", grad=False))
def quantize_rows(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def _scaled(x):
    peak = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-4)
    return (x * (448 / peak)).clamp(-448, 448), peak * (1 / 448)


@kernel(quantize_rows)
def buggy(x):
    values, scale = _scaled(x)
    cut = (values.view(torch.int32) & -(2**20)).view(torch.float32)
    return cut.to(torch.float8_e4m3fn), scale


@kernel(quantize_rows)
def fixed(x):
    values, scale = _scaled(x)
    return values.to(torch.float8_e4m3fn), scale
