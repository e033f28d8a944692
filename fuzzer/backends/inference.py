"""torch's kernels for inference. Most are private, and take their arguments in their own way."""

from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from fuzzer.model.limits import EVERY, Limits, SizeLimit
from fuzzer.refs.choices import MAX_SIZE
from fuzzer.refs.ops import Function

_NARROW = ("float32", "float16", "bfloat16")


def scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: Any, bias: Any = None
) -> Any:
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)


def weight_int4_mm(
    input: Tensor, weight: Tensor, group_size: int, scale: Tensor, zero_points: None = None
) -> Any:
    if not input.is_cpu:
        raise NotImplementedError("a GPU's kernel takes another packing")
    nibbles = torch.stack([weight & 15, weight >> 4], -1).flatten(-2).int()
    packed = torch._convert_weight_to_int4pack_for_cpu(nibbles, 1)
    with_zeros = torch.stack([scale.T, torch.zeros_like(scale.T)], -1).contiguous()
    return torch._weight_int4pack_mm_for_cpu(input, packed, group_size, with_zeros)


def grouped_mm(input: Tensor, mat2: Tensor, offs: Tensor) -> Any:
    return torch._grouped_mm(input, mat2, offs)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """By `flex_attention`, with the sequences as a mask."""
    from torch.nn.attention import flex_attention as flex

    def places(offsets: Tensor, count: int) -> Any:
        tokens = torch.arange(count, device=offsets.device)
        sequence = (tokens[:, None] >= offsets[1:-1]).sum(1)
        return sequence, tokens - offsets[sequence + 1]

    (ours, at), (theirs, there) = places(cu_seqlens_q, len(q)), places(cu_seqlens_k, len(k))
    left, right = (len(q) + len(k) if n < 0 else n for n in window_size)

    def masked(score: Any, batch: Any, head: Any, i: Any, j: Any) -> Any:
        ahead = there[j] - at[i]
        is_seen = (ours[i] == theirs[j]) & (ahead >= -left) & (ahead <= (0 if causal else right))
        return torch.where(
            is_seen, softcap * (score / softcap).tanh() if softcap else score, -torch.inf
        )

    query, key, value = (t.transpose(0, 1)[None] for t in (q, k, v))
    # Or an eager call would trace the mask first, which takes a second.
    switch = "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"
    with nullcontext() if torch.compiler.is_compiling() else patch.object(flex, switch, True):
        returned: Any = flex.flex_attention(
            query, key, value, masked, scale=softmax_scale, enable_gqa=True
        )
    return returned[0].transpose(0, 1)


def _multiples(step: int, *dimensions: str) -> tuple[SizeLimit, ...]:
    return tuple(SizeLimit(name, None, range(step, MAX_SIZE + 1, step)) for name in dimensions)


_CONTIGUOUS = {EVERY: "contiguous"}

PRIVATE_KERNELS: dict[str, tuple[Function, Limits]] = {
    "scaled_mm": (scaled_mm, Limits(_NARROW)),
    "int_mm": (torch._int_mm, Limits()),
    "weight_int8_mm": (torch._weight_int8pack_mm, Limits(_NARROW, layouts=_CONTIGUOUS)),
    "weight_int4_mm": (
        weight_int4_mm,
        Limits(
            _NARROW, fixed={"zero_points": None}, sizes=_multiples(16, "n"), layouts=_CONTIGUOUS
        ),
    ),
    "grouped_mm": (
        grouped_mm,
        Limits(_NARROW, sizes=_multiples(8, "k", "n"), layouts={EVERY: "aligned"}),
    ),
    "varlen_attention": (
        varlen_attention,
        Limits(_NARROW, fixed={"return_lse": False}, gradients=()),
    ),
}
