"""Shows the oracle what a kernel may do for each call of a user's reference.

A fused call such as `layer_norm` is one step to Monte Carlo arithmetic, with no sum inside it. The
catalogue has the same function in small steps, with its standard rearrangements, so that stands in.
No stand-in changes an exact result.
"""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fuzzer.oracle.idioms import Idioms, carrier, with_ties_open
from fuzzer.refs.annotations import exactly, rounding_mode, slip, stored, with_gradient
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.catalogue.class_losses import cross_entropy_through
from fuzzer.refs.catalogue.moments import (
    inverse_deviation,
    moments,
    standardize,
    standardize_folded,
)
from fuzzer.refs.catalogue.softmax import log_softmax, through_logsumexp
from fuzzer.refs.ops import Composite, Function, Op, Pointwise

VARIANTS = 3
"""The reference's own formula, and two rearrangements: the most that a fused call has."""

_FUSED_FAMILIES = {
    *("attention", "class_losses", "convolution", "losses", "norms", "pooling", "softmax"),
    "vector_norms",
}
_FUSED_OTHERS = {"var", "std", "logsumexp", "logcumsumexp", "glu"}
_OP_NAMES = {"norm": "vector_norm", "expit": "sigmoid"}
_PARAMETER_NAMES = {"unbiased": "correction", "axis": "dim", "keepdims": "keepdim", "p": "ord"}
_SELECTIONS = {"amax", "amin", "max", "min", "topk", "sort", "median", "kthvalue"}


class Unfusing(TorchFunctionMode):
    def __init__(self, variant: int) -> None:
        self._variant = variant
        self._idioms = Idioms()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").removeprefix("special_").removeprefix("linalg_")
        if self._variant and (result := self._idioms.rearranged(name, func, args, kwargs)):
            _note_variants()
            return result[0]
        result = self._unfused(name, func, args, kwargs)
        if self._variant:
            self._idioms.note(name, args, kwargs, result)
        return result

    def _unfused(self, name: str, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        op = _stand_ins().get(_OP_NAMES.get(name, name))
        if op and isinstance(op.facts, Pointwise):
            return _cancelling(op, op.facts, func, args, kwargs)
        if name in _SELECTIONS and self._variant:
            _note_variants()
            return with_ties_open(func(*args, **kwargs), name, args, kwargs)
        formula = _OWN_FORMULAS.get(func) or (op and _catalogue_formula(op))
        if formula and _agrees(lambda: formula(0, *args, **kwargs), lambda: func(*args, **kwargs)):
            _note_variants()
            return formula(self._variant, *args, **kwargs)
        return func(*args, **kwargs)


def _note_variants() -> None:
    if model := rounding_mode():
        model.has_variants = True


@cache
def _stand_ins() -> dict[str, Op]:
    def matters(op: Op) -> bool:
        if isinstance(op.facts, Pointwise):
            return bool(op.facts.cancels or op.facts.grad_cancels)
        return op.family in _FUSED_FAMILIES or op.name in _FUSED_OTHERS

    return {name: op for name, op in catalogue().items() if matters(op)}


def _bound(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The call's arguments in the op's order, less those that it does not know."""
    renamed = {_PARAMETER_NAMES[k]: v for k, v in kwargs.items() if k in _PARAMETER_NAMES}
    given = op.defaults | dict(zip(op.parameters, args, strict=False)) | renamed | kwargs
    for name, usual in (("correction", 1), ("ord", 2)):
        if given.get(name) in (None, "fro"):
            given[name] = usual
    if isinstance(given.get("normalized_shape"), int):
        given["normalized_shape"] = (given["normalized_shape"],)
    return [tuple(v) if isinstance(v, list) else v for v in (given[p] for p in op.parameters)]


@cache
def _catalogue_formula(op: Op) -> Function:
    assert isinstance(op.facts, Composite)
    formulas = (op.reference, *op.facts.also)

    def formula(variant: int, /, *args: Any, **kwargs: Any) -> Any:
        return formulas[min(variant, len(formulas) - 1)](*_bound(op, args, kwargs))

    return formula


def _agrees(ours: Callable[[], Any], theirs: Callable[[], Any]) -> bool:
    """torch takes arguments that the catalogue does not, so a stand-in is tried before use."""
    with exactly(), torch.no_grad():
        try:
            got = ours()
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError, ArithmeticError):
            return False
        expected = theirs()
        pairs = zip(*(v if isinstance(v, tuple) else (v,) for v in (got, expected)), strict=False)
        return isinstance(got, tuple) == isinstance(expected, tuple) and all(map(_close, pairs))


def _close(pair: tuple[Tensor, Tensor]) -> bool:
    got, expected = pair
    if (got.shape, got.dtype) != (expected.shape, expected.dtype) or not got.numel():
        return False
    # Far above float64's rounding unless all cancels, and then the two are near zero.
    slack = 1e-6 * float(expected.nan_to_num(0, 0, 0).abs().max()) + 1e-9
    return not ((got - expected).abs() > slack).any()


def _cancelling(op: Op, facts: Pointwise, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """An activation, with the errors that the catalogue excuses in it and in its slope."""
    x = args[0] if args else None
    others = (*args[1:], *kwargs.values())
    if not isinstance(x, Tensor) or not x.is_floating_point() or any(map(torch.is_tensor, others)):
        return func(*args, **kwargs)
    with exactly():
        point = _bound(op, (x.numpy(force=True).copy(), *args[1:]), kwargs)

    def error(declared: Any) -> Tensor:
        with np.errstate(all="ignore"):
            size = declared(*point) if callable(declared) else declared
        size = size[0] if isinstance(size, tuple) else size
        return slip(torch.from_numpy(np.broadcast_to(size, x.shape).astype(float)))

    errors = error(facts.cancels) + error(facts.grad_cancels) * carrier(x)
    result = func(*args, **kwargs)
    if result is x:  # it worked in place
        return result.add_(errors)
    return result + errors


def _attention(
    variant: int, /, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    op = catalogue()["scaled_dot_product_attention"]
    heads = (t if t.ndim > 2 else t[None] for t in (query, key, value))
    output: Tensor = _catalogue_formula(op)(variant, *heads, *args, **kwargs)
    mask = dict(zip(op.parameters, _bound(op, (query, key, value, *args), kwargs), strict=True))[
        "attn_mask"
    ]
    if variant and mask is not None:  # a wholly masked row is 0/0, and may be anything
        dead = (mask == -math.inf if mask.is_floating_point() else ~mask).all(-1, keepdim=True)
        output = output.masked_fill(dead, math.nan) if dead.any() else output
    return output if max(query.ndim, key.ndim, value.ndim) > 2 else output[0]


def _log_softmax(variant: int, /, input: Tensor, dim: int, *_: Any, **__: Any) -> Tensor:
    if variant < 2:
        return (through_logsumexp if variant else log_softmax)(input, dim)
    # A fused loss saves each row's logsumexp, and rebuilds the probabilities from that.
    y = stored(through_logsumexp(input.detach(), dim))
    return with_gradient(input, y, lambda g: g - y.exp() * g.sum(dim, keepdim=True))


def _cross_entropy(variant: int, /, *args: Any, **kwargs: Any) -> Tensor:
    x, target, *others = _bound(catalogue()["cross_entropy"], args, kwargs)
    if not target.is_floating_point():
        return cross_entropy_through(partial(_log_softmax, variant), x, target, *others)
    axis, reduction = min(x.ndim - 1, 1), others[-2]
    losses: Tensor = -(target * _log_softmax(variant, x, axis)).sum(axis)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _batch_norm(variant: int, /, *args: Any, **kwargs: Any) -> Tensor:
    given = inspect.signature(functional.batch_norm).bind(*args, **kwargs)
    given.apply_defaults()
    x, mean, variance, weight, bias, training, _, eps = given.arguments.values()
    if training and mean is not None:
        raise ValueError("it updates its running statistics")
    channels = (-1, *(1,) * (x.ndim - 2))
    mean, variance, weight, bias = (
        t if t is None else t.reshape(channels) for t in (mean, variance, weight, bias)
    )
    if training:
        mean, variance = moments(x, (0, *range(2, x.ndim)))
    apply = standardize_folded if variant else standardize
    return apply(x, mean, inverse_deviation(variance, eps), weight, bias)


def _with_mean(name: str) -> Function:
    def formula(variant: int, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        op = catalogue()[name]
        x, dim, _, keepdim = _bound(op, args, kwargs)
        return _catalogue_formula(op)(variant, *args, **kwargs), x.mean(dim, keepdim)

    return formula


def _embedding_bag(
    variant: int, /, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """A mean as a sum, whose terms the oracle can count."""
    if kwargs.get("mode") != "mean":
        raise ValueError("it is a sum or a maximum already")
    kwargs["mode"] = "sum"
    total, count = (
        functional.embedding_bag(input, table, *args, **kwargs)
        for table in (weight, weight.new_ones(len(weight), 1))
    )
    return total / count.clamp_min(1)


_OWN_FORMULAS: dict[Any, Function] = {
    functional.scaled_dot_product_attention: _attention,
    functional.cross_entropy: _cross_entropy,
    **dict.fromkeys((functional.log_softmax, torch.log_softmax, Tensor.log_softmax), _log_softmax),
    functional.batch_norm: _batch_norm,
    functional.embedding_bag: _embedding_bag,
    torch.var_mean: _with_mean("var"),
    torch.std_mean: _with_mean("std"),
}
