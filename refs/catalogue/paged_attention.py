"""Attention over packed sequences and paged caches, with FlashAttention's and vLLM's arguments.

A causal mask and a window are aligned at the bottom right: the last query sees the last key.
"""

import math
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.annotations import stored, wide
from fuzzer.refs.catalogue.attention import Flash, for_each_query_head, softmax_weights
from fuzzer.refs.choices import Choices
from fuzzer.refs.constrained import holding
from fuzzer.refs.ops import Composite, Family, Function, Results
from fuzzer.refs.signature import FLAG, Spec, derived, floats, length_of, one_of, tensor

ops = Family("paged_attention")

Form = Literal["plain", "flash", "split"]  # a split over the keys is merged by its logsumexp
Window = tuple[int, int]
Attended = tuple[Tensor, Tensor | None]

_OPTIONS = {
    "softmax_scale": floats(0.01, 2),
    "causal": FLAG,
    "window_size": one_of((-1, -1), (0, 0), (1, 0), (2, -1), (-1, 1), (3, 2), (16, 0), (63, 0)),
    "softcap": one_of(0.0, 2.0, 30.0),
    "return_lse": FLAG,
}


def _heads(d: Choices) -> int:
    return d.size("kv_heads") * d.integer("group", 1, 4)


def _integers(shape: str, low: int, high: str) -> Spec:
    return tensor(shape, dtypes=("int32",), within=lambda d: (low, length_of(high, d)))


def _in_window(ahead: Tensor, causal: bool, window: Window) -> Tensor:
    """`ahead` is how far a key lies past its query's own position."""
    left, right = (math.inf if n < 0 else n for n in window)
    return (ahead >= -left) & (ahead <= (0 if causal else right))


def _attend(
    form: Form,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float | None,
    cap: float,
) -> tuple[Tensor, Tensor]:
    """Each has its heads before its tokens."""

    def logits() -> Tensor:
        with wide():
            scaled = (
                q @ for_each_query_head(k, q).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
            )
            return (cap * (scaled / cap).tanh() if cap else scaled).masked_fill(~visible, -math.inf)

    peak, weights, total = softmax_weights(own := logits())
    with wide():
        lse = peak + total.log()
        probabilities = (own - lse).exp() if form == "split" else weights / total
    lse = lse[..., 0].detach().masked_fill(~visible.any(-1), -math.inf)
    values = for_each_query_head(v, q)
    flash: Function = Flash.apply
    if form == "flash":
        return flash(own, logits().detach(), values), lse
    return stored(probabilities) @ values, lse


def _undefined(seeing: Function, got: Results, expected: Results, inputs: Results) -> Results:
    """A query that sees no key may get NaN, and an infinity of either sign as its logsumexp."""
    given = {n: torch.as_tensor(v) if isinstance(v, np.ndarray) else v for n, v in inputs.items()}
    blind = ~seeing(given).any(-1).numpy()
    where = {
        "output": blind[..., None, None],
        "grad_q": blind[..., None, None],
        "lse": blind[..., None, :],
    }
    return {
        name: (where[name] & ~np.isfinite(got[name])) | np.isnan(expected[name])
        for name in where.keys() & got.keys()
    }


def _packed_visibility(given: dict[str, Any]) -> Tensor:
    def places(offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and its distance from that one's end."""
        tokens = torch.arange(count, device=offsets.device)
        sequence = (tokens[:, None] >= offsets[1:-1]).sum(1)
        return sequence, tokens - offsets[sequence + 1]

    ours, at = places(given["cu_seqlens_q"], len(given["q"]))
    theirs, there = places(given["cu_seqlens_k"], len(given["k"]))
    is_near = _in_window(there - at[:, None], given["causal"], given["window_size"])
    return (ours[:, None] == theirs) & is_near


def _varlen(form: Form, *arguments: Any) -> Attended:
    q, k, v, cu_seqlens_q, cu_seqlens_k, _, _, scale, causal, window, cap, return_lse = arguments
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    visible = _packed_visibility(
        {"q": q, "k": k, "causal": causal, "window_size": window, **offsets}
    )
    q, k, v = (t.transpose(0, 1) for t in (q, k, v))
    output, lse = _attend(form, q, k, v, visible, scale, cap)
    return output.transpose(0, 1), lse if return_lse else None


def _packed_queries(d: Choices) -> tuple[int, ...]:
    d.result_elements = d.size("queries") * d.size("keys") * _heads(d)
    return d.size("queries"), _heads(d), d.size("width")


@ops.composite(
    Composite(
        outputs=("output", "lse"),
        statistics=("lse",),
        also=[partial(_varlen, "flash"), partial(_varlen, "split")],
        excuses=partial(_undefined, _packed_visibility),
    ),
    q=tensor(_packed_queries),
    k=tensor("keys kv_heads width"),
    v=tensor("keys kv_heads width"),
    cu_seqlens_q=holding("offsets", _integers("batch+1", 0, "queries")),
    cu_seqlens_k=holding("offsets", _integers("batch+1", 0, "keys")),
    max_seqlen_q=derived(lambda d: d.size("queries")),
    max_seqlen_k=derived(lambda d: d.size("keys")),
    **_OPTIONS,
)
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
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    return_lse: bool = False,
) -> Attended:
    packed = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return _varlen("plain", *packed, softmax_scale, causal, window_size, softcap, return_lse)


def _paged_visibility(given: dict[str, Any]) -> Tensor:
    lengths, count = given["cache_seqlens"][:, None, None], given["q"].shape[1]
    keys = torch.arange(
        given["block_table"].shape[1] * given["k_cache"].shape[1], device=lengths.device
    )
    own = lengths + torch.arange(-count, 0, device=lengths.device)[:, None]
    return (keys < lengths) & _in_window(keys - own, given["causal"], given["window_size"])


def _paged(form: Form, *arguments: Any) -> Attended:
    q, k_cache, v_cache, cache_seqlens, block_table, scale, causal, window, cap, return_lse = (
        arguments
    )
    pages = {"k_cache": k_cache, "block_table": block_table, "cache_seqlens": cache_seqlens}
    visible = _paged_visibility({"q": q, "causal": causal, "window_size": window, **pages})
    k, v = (cache[block_table].flatten(1, 2) for cache in (k_cache, v_cache))
    is_stale = torch.arange(v.shape[1], device=v.device) >= cache_seqlens[:, None]
    q, k, v = (t.transpose(1, 2) for t in (q, k, v.masked_fill(is_stale[..., None, None], 0)))
    output, lse = _attend(form, q, k, v, visible[:, None], scale, cap)
    return output.transpose(1, 2), lse if return_lse else None


def _paged_queries(d: Choices) -> tuple[int, ...]:
    shape = d.size("batch"), d.size("queries"), _heads(d), d.size("width")
    d.result_elements = (
        shape[0] * shape[2] * max(shape[1], shape[3]) * length_of("pages*page_size", d)
    )
    return shape


_CACHE = tensor("pool page_size kv_heads width", grad=False)


@ops.composite(
    Composite(
        outputs=("output", "lse"),
        statistics=("lse",),
        also=[partial(_paged, "split")],
        excuses=partial(_undefined, _paged_visibility),
    ),
    q=tensor(_paged_queries, grad=False),
    k_cache=_CACHE,
    v_cache=_CACHE,
    cache_seqlens=_integers("batch", 0, "pages*page_size"),
    block_table=_integers("batch pages", 0, "pool-1"),
    **_OPTIONS,
)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    return_lse: bool = False,
) -> Attended:
    paged = q, k_cache, v_cache, cache_seqlens, block_table
    return _paged("plain", *paged, softmax_scale, causal, window_size, softcap, return_lse)


def _both_empty(got: Results, expected: Results, inputs: Results) -> Results:
    is_empty = np.maximum(inputs["prefix_lse"], inputs["suffix_lse"]) == -np.inf
    return {"output": is_empty.T[..., None], "lse": is_empty}


def _merged(
    form: Form, first: Tensor, first_lse: Tensor, last: Tensor, last_lse: Tensor
) -> Attended:
    peak, weights, total = softmax_weights(both := torch.stack([first_lse.T, last_lse.T], -1))
    with wide():
        lse = peak + total.log()
        shares = (both - lse).exp() if form == "split" else weights / total
    return first * shares[..., :1] + last * shares[..., 1:], lse[..., 0].T


_STATE = tensor("tokens heads width", grad=False)
_LSE = tensor("heads tokens", dtypes=("float32",), grad=False, masks=True)


@ops.composite(
    Composite(
        outputs=("output", "lse"),
        statistics=("lse",),
        dtypes={"lse": ("float32",)},
        also=[partial(_merged, "split")],
        excuses=_both_empty,
    ),
    prefix_output=_STATE,
    prefix_lse=_LSE,
    suffix_output=_STATE,
    suffix_lse=_LSE,
)
def merge_attn_states(
    prefix_output: Tensor, prefix_lse: Tensor, suffix_output: Tensor, suffix_lse: Tensor
) -> Attended:
    return _merged("plain", prefix_output, prefix_lse, suffix_output, suffix_lse)


def _slots(d: Choices) -> tuple[int, int]:
    return -1, length_of("pool*page_size", d) - 1


@ops.composite(
    Composite(outputs=("key_cache", "value_cache"), selects=True),
    key=tensor("tokens kv_heads width", grad=False),
    value=tensor("tokens kv_heads width", grad=False),
    key_cache=_CACHE,
    value_cache=_CACHE,
    slot_mapping=holding("distinct", tensor("tokens", dtypes=("int64",), within=_slots)),
)
def reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> tuple[Tensor, ...]:
    """A slot of -1 is a padding token's, which is not written."""
    count = key_cache.shape[0] * key_cache.shape[1]
    tokens = torch.arange(len(key), device=key.device)
    owners = tokens.new_full([count + 1], -1).scatter(0, slot_mapping % (count + 1), tokens)[:-1]
    return tuple(
        torch.where(owners[:, None, None] >= 0, new[owners], old.flatten(0, 1)).view(old.shape)
        for new, old in ((key, key_cache), (value, value_cache))
    )
