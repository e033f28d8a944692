"""Two 4-bit codes to a byte, along the last axis, with the first in the low half."""

import torch
from torch import Tensor

from fuzzer.refs.annotations import exactly

_FP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4 & 15], -1).flatten(-2).long()


def unpack_fp4(packed: Tensor) -> Tensor:
    with exactly():
        sizes = torch.tensor(_FP4_SIZES, dtype=torch.float64, device=packed.device)
        return torch.cat([sizes, -sizes])[unpack_nibbles(packed)]


def pack_fp4(values: Tensor) -> Tensor:
    with exactly():
        sizes = torch.tensor(_FP4_SIZES, dtype=torch.float64, device=values.device)
        nibbles = (values.abs()[..., None] > sizes).sum(-1) + 8 * values.signbit()
        return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).to(torch.uint8)
