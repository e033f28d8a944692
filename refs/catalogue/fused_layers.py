"""Steps of a transformer layer that inference engines fuse, or do in place."""

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.annotations import stored, wide
from fuzzer.refs.catalogue.attention import rotary_embedding
from fuzzer.refs.catalogue.class_losses import cross_entropy, cross_entropy_through, mean_of_nothing
from fuzzer.refs.catalogue.norms import EPS, rms_norm
from fuzzer.refs.catalogue.products import linear
from fuzzer.refs.catalogue.softmax import through_logsumexp
from fuzzer.refs.choices import Choices
from fuzzer.refs.constrained import in_buffer
from fuzzer.refs.ops import Composite, Family, Results
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import FLAG, Spec, TensorMeta, derived, floats, indices, one_of, tensor

ops = Family("fused_layers")

_IGNORED = -100


def _head(d: Choices) -> int:
    """The features past the rotary ones are left as they are."""
    return 2 * d.size("pairs") + d.pick("plain_features", (0, 0, 2, 8))


def _turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    count = 2 * cos.shape[-1]
    turned = rotary_embedding(x[..., :count], cos[:, None], sin[:, None], interleaved)
    return torch.cat([turned, x[..., count:]], -1)


_ANGLES = tensor("positions pairs", within=(-1, 1), grad=False)


@ops.composite(
    Composite(exact_on_integers=True),
    x=tensor(lambda d: (d.size("batch"), d.size("positions"), d.size("heads"), _head(d))),
    cos=_ANGLES,
    sin=_ANGLES,
    interleaved=FLAG,
)
def apply_rotary_emb(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    return _turned(x, cos, sin, interleaved)


def _projection(heads: str) -> Spec:
    alone = tensor(lambda d: (d.size("tokens"), d.size(heads), _head(d)), grad=False)
    return in_buffer("qk", alone)


@ops.composite(
    Composite(outputs=("query", "key")),
    positions=indices("tokens", lambda d: d.size("max_positions")),
    query=_projection("heads"),
    key=_projection("kv_heads"),
    head_size=derived(_head),
    cos_sin_cache=tensor("max_positions 2*pairs", within=(-1, 1), grad=False),
    is_neox=one_of(True, False),
)
def rotary_embedding_inplace(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, ...]:
    cos, sin = cos_sin_cache[positions].chunk(2, -1)
    return tuple(_turned(x, cos, sin, not is_neox) for x in (query, key))


_ROWS = tensor("tokens hidden", grad=False)
_ADD_AND_NORM = {
    "input": _ROWS,
    "residual": _ROWS,
    "weight": tensor("hidden", grad=False),
    "eps": EPS,
}
_BOTH_IN_PLACE = Composite(outputs=("input", "residual"))


@ops.composite(_BOTH_IN_PLACE, **_ADD_AND_NORM)
def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total = stored(input + residual)
    return rms_norm(total, weight.shape, weight, eps), total


@ops.composite(_BOTH_IN_PLACE, **_ADD_AND_NORM)
def gemma_fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    with wide():
        scale = 1 + weight
    both: tuple[Tensor, Tensor] = fused_add_rms_norm(input, residual, scale, eps)
    return both


def _targets(d: Choices, name: str) -> TensorMeta:
    classes = d.size("vocabulary")

    def repair(values: Array) -> Array:
        return np.where(values >= 0, values, np.where(values % 5, values % classes, _IGNORED))

    return TensorMeta((d.size("tokens"),), "int64", within=(_IGNORED, classes - 1), repair=repair)


def _logits(input: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
    logits = stored(linear(input, weight, bias))
    return softcap * (logits / softcap).tanh() if softcap else logits


def _by_logsumexp(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignored: int,
    smoothing: float,
    reduction: str,
    softcap: float | None,
) -> Tensor:
    logits = _logits(input, weight, bias, softcap)
    return cross_entropy_through(
        through_logsumexp, logits, target, None, None, ignored, None, reduction, smoothing
    )


def _all_ignored(got: Results, expected: Results, inputs: Results) -> Results:
    return mean_of_nothing(got, expected, inputs | {"weight": None})


@ops.composite(
    Composite(also=[_by_logsumexp], excuses=_all_ignored, has_products=True),
    input=tensor("tokens hidden"),
    weight=tensor("vocabulary hidden"),
    target=_targets,
    bias=tensor("vocabulary"),
    label_smoothing=floats(0, 0.9),
    reduction=one_of("mean", "sum", "none"),
    softcap=one_of(30.0, 2.0),
)
def fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = _IGNORED,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    logits = _logits(input, weight, bias, softcap)
    return cross_entropy(logits, target, None, None, ignore_index, None, reduction, label_smoothing)
