"""Attention and rotary position embedding."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.annotations import stored, wide
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family, Function, Results, Tiling
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import TensorMeta, broadcast, floats, one_of, tensor, when

ops = Family("attention")


def for_each_query_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, each head repeated for the group of query heads that shares it."""
    copies = query.shape[-3] // x.shape[-3]
    if copies == 1:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], copies, -1, -1).flatten(-4, -3)


def _masked(logits: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    if is_causal:  # aligned at the top left, whatever the two lengths
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).tril()
    if mask is None:
        return logits
    return logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask


def _logits(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    keys = for_each_query_head(key, query)
    with wide():
        scaled = query @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        return _masked(scaled, mask, is_causal)


def softmax_weights(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's peak, `exp(logits - peak)` and its sum. A fully masked row gets 0, zeros and 1."""
    with wide():
        peak = logits.detach().amax(-1, keepdim=True)
        dead = peak == -math.inf
        peak = peak.masked_fill(dead, 0)
        weights = (logits - peak).exp()
        return peak, weights, weights.sum(-1, keepdim=True).masked_fill(dead, 1)


class Flash(torch.autograd.Function):
    """Saves no probabilities: the backward pass rebuilds them from `recomputed` logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, recomputed: Tensor, value: Tensor) -> Tensor:
        peak, weights, total = softmax_weights(logits)
        with wide():
            output = stored(stored(weights) @ value / total)
            ctx.save_for_backward(recomputed, peak + total.log(), value, output)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, head: Tensor) -> tuple[Tensor, None, Tensor]:
        logits, logsumexp, value, output = ctx.saved_tensors
        with wide():
            p = (logits - logsumexp).exp()
            change = p * (head @ value.mT - (head * output).sum(-1, keepdim=True))
            return stored(change), None, stored(p).mT @ head


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    logits, again = (_logits(query, key, mask, is_causal, scale) for _ in range(2))
    attend: Function = Flash.apply
    return attend(logits, again.detach(), for_each_query_head(value, query))


def _undefined(got: Results, expected: Results, inputs: Results) -> Results:
    """What masks leave open.

    A fully masked row is 0/0, so it may be NaN, and so may the gradients of its own query and mask.
    What is masked may or may not be read, which shows if it is not finite.
    """
    query, key, value, mask = (
        None if inputs[name] is None else torch.tensor(inputs[name])
        for name in ("query", "key", "value", "attn_mask")
    )
    assert query is not None and key is not None and value is not None
    logits = _logits(query, key, None, False, inputs["scale"])
    hidden = _masked(logits.nan_to_num(0, 0), mask, inputs["is_causal"]) == -math.inf
    hidden |= logits == -math.inf
    dead = hidden.all(-1, keepdim=True)
    # What overflows float32 before the mask is added gives inf - inf, as an infinity does.
    wild_logit = (hidden & ~(logits.float() < math.inf)).any(-1, keepdim=True)
    wild_value = hidden.double() @ for_each_query_head(~value.isfinite(), query).double() > 0
    may_be_nan = {"output": dead | wild_logit, "grad_query": dead}
    if mask is not None:
        may_be_nan["grad_attn_mask"] = dead.expand_as(hidden).sum_to_size(mask.shape) > 0
    right: dict[str, Array] = {
        name: where.numpy() & np.isnan(got[name])
        for name, where in may_be_nan.items()
        if name in got
    }
    if "output" in right:
        right["output"] |= wild_value.numpy()
    return right


def _shape(d: Choices, heads: int, *last: str) -> tuple[int, ...]:
    """Mostly of rank 4, which is all that fused kernels take."""
    rank = d.pick("batch.rank", (1, 1, 1, 1, 1, 1, 0, 2))
    batch = (d.size(f"batch[{i}]", least=0) for i in range(-rank, 0))
    return (*batch, heads, *map(d.size, last))


def _query_heads(d: Choices) -> int:
    return d.size("heads") * (d.integer("group", 1, 4) if d["enable_gqa"] else 1)


def _mask(d: Choices, name: str) -> TensorMeta:
    spec = tensor(
        lambda d: _shape(d, _query_heads(d), "queries", "keys"), dtypes=("bool", None), masks=True
    )
    meta: TensorMeta = broadcast(spec)(d, name)
    # A mask that needs a gradient turns torch's fused kernels off.
    grad = meta.dtype is None and d.flag(f"{name}.grad")
    return replace(meta, shape=(1,) * (2 - meta.ndim) + meta.shape, grad=grad)


def _value_shape(d: Choices) -> tuple[int, ...]:
    own_width = d.integer("value.own_width", 0, 3) == 3
    return _shape(d, d.size("heads"), "keys", "value_width" if own_width else "width")


def _causal_rows(
    arguments: dict[str, Any], cuts: dict[str, slice], lengths: dict[str, int]
) -> dict[str, Any]:
    if not arguments.get("is_causal"):
        return {}
    rows = torch.arange(lengths["q"])[cuts.get("q", slice(None))]
    return {"is_causal": False, "attn_mask": rows[:, None] >= torch.arange(lengths["k"])}


# Each key's gradient sums over every query, so no slice of the inputs gives a tile of it.
_TILING = Tiling(
    {"query": "q d", "key": "k d", "value": "k v", "attn_mask": "q k", "output": "q v"},
    {"output": "q", "grad_query": "q"},
    [
        {"queries": 8192, "keys": 8192, "width": 64, "heads": 2},
        {"queries": 4097, "keys": 8191, "width": 128},
    ],
    ["is_causal.given", "is_causal"],
    "q k",
    _causal_rows,
)


@ops.composite(
    Composite(also=[_flash], excuses=_undefined, tiling=_TILING),
    enable_gqa=one_of(False, True),
    is_causal=one_of(False, True),
    query=tensor(lambda d: _shape(d, _query_heads(d), "queries", "width")),
    key=tensor(lambda d: _shape(d, d.size("heads"), "keys", "width")),
    value=tensor(_value_shape),
    attn_mask=when(lambda d: not d["is_causal"], _mask),
    scale=floats(0.01, 2),
)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    _, weights, total = softmax_weights(_logits(query, key, attn_mask, is_causal, scale))
    with wide():
        probabilities = weights / total
    return stored(probabilities) @ for_each_query_head(value, query)


def _rotate_half(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    if interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        return x * cos.repeat_interleave(2, -1) + turned * sin.repeat_interleave(2, -1)
    half = cos.shape[-1]
    turned = torch.cat((-x[..., half:], x[..., :half]), -1)
    return x * cos.repeat(1, 2) + turned * sin.repeat(1, 2)


_ANGLES = tensor("positions pairs", within=(-1, 1), grad=False)


@ops.composite(
    Composite(exact_on_integers=True, composition=_rotate_half),
    x=tensor("... positions 2*pairs", rank=(0, 2)),
    cos=_ANGLES,
    sin=_ANGLES,
    interleaved=one_of(False, True),
)
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of features: neighbours if `interleaved`, else one from each half."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = stored(a * cos) - stored(b * sin), stored(a * sin) + stored(b * cos)
    return torch.stack(turned, axis).flatten(-2)
