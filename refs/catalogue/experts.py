"""Mixtures of experts, with vLLM's arguments."""

import numpy as np
import torch
from scipy import special
from torch import Tensor

from fuzzer.refs.annotations import stored, wide
from fuzzer.refs.catalogue.softmax import softmax
from fuzzer.refs.choices import Choices
from fuzzer.refs.constrained import holding
from fuzzer.refs.ops import Composite, Family, Results
from fuzzer.refs.signature import FLAG, integers, tensor

ops = Family("experts")

_MOST_CHOSEN = 8
_TIED = 2.0**-20  # probabilities this close may be equal in float32
_UNDERFLOWED = 2.0**-120


def _ties(got: Results, expected: Results, inputs: Results) -> Results:
    if "topk_ids" not in got:
        return {}
    p = special.softmax(inputs["gating_output"], -1)
    ours, right = (
        np.take_along_axis(p, ids.clip(0, p.shape[1] - 1), 1)
        for ids in (got["topk_ids"], expected["topk_ids"])
    )
    reach = 1 + np.abs(np.log(right.clip(_UNDERFLOWED)))  # as the logit is rounded
    return {"topk_ids": ~(np.abs(ours - right) > _TIED * reach * right + _UNDERFLOWED)}


@ops.composite(
    Composite(
        outputs=("topk_weights", "topk_ids"),
        statistics=("topk_weights",),
        dtypes={"topk_weights": ("float32",), "topk_ids": ("int32", "int64")},
        admits=_ties,
        indices=lambda inputs: {"topk_ids": (inputs["gating_output"].shape[1], 1)},
    ),
    gating_output=tensor("tokens experts", grad=False),
    topk=integers(1, lambda d: min(d.size("experts"), _MOST_CHOSEN)),
    renormalize=FLAG,
)
def topk_softmax(
    gating_output: Tensor, topk: int, renormalize: bool = False
) -> tuple[Tensor, Tensor]:
    """The likeliest expert comes first."""
    ids = gating_output.sort(dim=-1, descending=True, stable=True).indices[:, :topk]
    weights = softmax(gating_output, -1).gather(1, ids)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids


def _chosen(d: Choices) -> tuple[int, int]:
    shape = d.size("tokens"), d.integer("topk", 1, min(d.size("experts"), _MOST_CHOSEN))
    d.result_elements = shape[0] * shape[1] * 2 * d.size("inner") * d.size("hidden")
    return shape


@ops.composite(
    Composite(has_products=True),
    hidden_states=tensor("tokens hidden"),
    w1=tensor("experts 2*inner hidden"),
    w2=tensor("experts hidden inner"),
    topk_weights=tensor(_chosen, dtypes=("float32",), within=(0, 1)),
    topk_ids=holding(
        "distinct", tensor(_chosen, dtypes=("int32",), within=lambda d: (-1, d.size("experts") - 1))
    ),
)
def fused_experts(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    """Each expert is a SwiGLU, whose gate is the first half of `w1`. An id of -1 is skipped."""
    is_skipped = topk_ids[..., None] < 0
    first, second = (w[topk_ids].masked_fill(is_skipped[..., None], 0) for w in (w1, w2))
    gate, up = stored(first @ hidden_states[:, None, :, None]).chunk(2, -2)
    outputs = stored(second @ stored(gate * torch.sigmoid(gate) * up))[..., 0]
    with wide():
        weights = topk_weights[..., None].masked_fill(is_skipped, 0)
    return stored(outputs * weights).sum(1)
