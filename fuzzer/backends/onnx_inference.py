"""ONNX Runtime's own operators for language models. Only the layout of the arguments is ours."""

from typing import Any

import numpy as np

from fuzzer.backends.onnx_node import run_node
from fuzzer.kernels.limits import Stated
from fuzzer.refs.ops import Function
from fuzzer.refs.rounding import Array

_DOMAIN = "com.microsoft"


def _rotary(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Any:
    batch, length, heads, _ = x.shape
    positions = np.tile(np.arange(length), (batch, 1))
    options = {
        "num_heads": heads,
        "rotary_embedding_dim": 2 * cos.shape[1],
        "interleaved": int(interleaved),
    }
    flat = x.reshape(batch, length, -1)
    return run_node(
        "RotaryEmbedding", flat, positions, cos, sin, domain=_DOMAIN, **options
    ).reshape(x.shape)


def _add_rms_norm(input: Array, residual: Array, weight: Array, eps: float) -> None:
    given = input, residual, weight
    results = run_node(
        "SkipSimplifiedLayerNormalization", *given, outputs=4, domain=_DOMAIN, epsilon=eps
    )
    input[...], residual[...] = results[0], results[3]


def _int4_product(
    input: Array,
    weight: Array,
    group_size: int,
    scale: Array,
    zero_points: Array | None = None,
    constants: bool = False,
) -> Any:
    n, groups = scale.shape
    if zero_points is not None:
        padded = np.pad(zero_points, ((0, 0), (0, groups % 2)))
        zero_points = padded[:, ::2] | padded[:, 1::2] << 4
    given = input, weight.reshape(n, groups, -1), scale, zero_points
    sizes = {"K": input.shape[1], "N": n, "bits": 4, "block_size": group_size}
    return run_node("MatMulNBits", *given, constants=constants, domain=_DOMAIN, **sizes)


def _decode(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_seqlens: Array,
    block_table: Array,
    softmax_scale: float | None = None,
    causal: bool = True,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
) -> Any:
    """One step, on a cache without pages. The operator appends the last key itself."""
    batch, last = np.arange(len(q)), cache_seqlens - 1
    pasts = [
        cache[block_table].reshape(len(q), -1, *cache.shape[2:]) for cache in (k_cache, v_cache)
    ]
    news = (past[batch, last].reshape(len(q), 1, -1) for past in pasts)
    lengths = last.astype(np.int32), np.array([cache_seqlens.max()], np.int32)
    given = (
        q.reshape(len(q), 1, -1),
        *news,
        *(past.transpose(0, 2, 1, 3) for past in pasts),
        *lengths,
    )
    options = {"num_heads": q.shape[2], "kv_num_heads": k_cache.shape[2], "softcap": softcap}
    options |= {
        "scale": softmax_scale or 0.0,
        "local_window_size": window_size[0] + (window_size[0] >= 0),
    }
    return run_node("GroupQueryAttention", *given, outputs=3, domain=_DOMAIN, **options)[0].reshape(
        q.shape
    )


def _experts(
    hidden_states: Array, w1: Array, w2: Array, topk_weights: Array, topk_ids: Array
) -> Any:
    """The operator routes by itself, so it gets logits whose softmax has these weights."""
    if (topk_ids < 0).any() or (topk_weights < 2**-20).any():
        raise NotImplementedError("MoE skips no expert")
    logits = np.full((len(topk_ids), len(w1)), -1e4, np.float32)
    np.put_along_axis(logits, topk_ids, np.log(topk_weights), 1)
    interleaved = w1.reshape(len(w1), 2, -1, w1.shape[2]).swapaxes(1, 2).reshape(w1.shape)
    options = {"k": topk_ids.shape[1], "activation_type": "swiglu", "swiglu_fusion": 1}
    given = hidden_states, logits, interleaved, None, w2
    output = run_node("MoE", *given, domain=_DOMAIN, normalize_routing_weights=1, **options)
    return output * topk_weights.sum(1, keepdims=True)


def _delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Array | None = None,
) -> Any:
    offsets = np.arange(len(q) + 1) * q.shape[1] if cu_seqlens is None else cu_seqlens
    packed = [t.reshape(-1, *t.shape[2:]) for t in (q, k, v, g, beta.astype(g.dtype))]
    state = initial_state if initial_state is None else initial_state.swapaxes(2, 3)
    given = *packed[:3], offsets.astype(np.int32), *packed[3:], state
    output, final = run_node("GatedDeltaNet", *given, outputs=2, domain=_DOMAIN, scale=scale or 0.0)
    return output.reshape(v.shape), final.swapaxes(2, 3) if output_final_state else None


_NARROW: Stated = {"dtypes": ("float32", "float16")}
_NO_EMPTY_SEQUENCE: Stated = {"values": {"cache_seqlens": (1, 2**30)}}

GROUPS: list[tuple[dict[str, Function], Stated]] = [
    (
        {
            "apply_rotary_emb": _rotary,
            "fused_add_rms_norm": _add_rms_norm,
            "gated_delta_rule": _delta_rule,
        },
        _NARROW,
    ),
    ({"weight_int4_mm": _int4_product}, _NARROW | {"configs": {"constants": [False, True]}}),
    (
        {"paged_attention": _decode},
        _NARROW | {"sizes": {"queries": 1}, "multiple_of": {"width": 8}} | _NO_EMPTY_SEQUENCE,
    ),
    ({"fused_experts": _experts}, {"dtypes": "float32"}),
]
