"""The ops that torch also gives integers and bools. A result wraps around to its dtype."""

from typing import Any

import numpy as np

from fuzzer.refs.catalogue.reduced_axes import Dim
from fuzzer.refs.dtypes import INTEGER_DTYPES
from fuzzer.refs.ops import Function, Variant
from fuzzer.refs.rounding import Array

_WITH_BOOL = (*INTEGER_DTYPES, "bool")


def reducing(function: Function) -> Function:
    def reference(input: Array, dim: Dim = None, keepdim: bool = False) -> Any:
        axis = None if dim in (None, ()) or not input.ndim else dim
        return function(input, axis=axis, keepdims=keepdim)

    return reference


def scanning(function: Function) -> Function:
    return lambda input, dim: function(input, axis=dim if input.ndim else None).reshape(input.shape)


def unary(function: Function) -> Function:
    return lambda input: function(input)


def binary(function: Function) -> Function:
    return lambda input, other: function(input, other)


PRODUCTS: dict[str, Function] = {
    "matmul": binary(np.matmul),
    **dict.fromkeys(("mm", "bmm"), lambda input, mat2: input @ mat2),
    "mv": lambda input, vec: input @ vec,
    "dot": lambda input, tensor: input @ tensor,
    "outer": lambda input, vec2: np.outer(input, vec2),
}


def _gather(input: Array, dim: int, index: Array) -> Array:
    if not input.ndim:
        return np.broadcast_to(input, index.shape)
    places: list[Any] = list(np.indices(index.shape or (1,)))
    places[dim] = index
    return np.asarray(input[tuple(places)]).reshape(index.shape)


def _index_select(input: Array, dim: int, index: Array) -> Array:
    return np.take(input, index.reshape(-1), dim) if input.ndim else input


_UNARY: dict[str, Function] = {
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "square": np.square,
    "relu": lambda x: np.maximum(x, 0),
    **dict.fromkeys(("floor", "ceil", "round", "trunc"), np.asarray),
}

VARIANTS = {
    **{name: Variant(unary(function), INTEGER_DTYPES) for name, function in _UNARY.items()},
    "add": Variant(binary(np.add), _WITH_BOOL),
    "sub": Variant(binary(np.subtract), INTEGER_DTYPES),
    "mul": Variant(binary(np.multiply), _WITH_BOOL),
    **dict.fromkeys(("maximum", "fmax"), Variant(binary(np.maximum), _WITH_BOOL)),
    **dict.fromkeys(("minimum", "fmin"), Variant(binary(np.minimum), _WITH_BOOL)),
    **{
        name: Variant(binary(getattr(np, name)), INTEGER_DTYPES, nonzero=("other",))
        for name in ("floor_divide", "remainder", "fmod")
    },
    "where": Variant(lambda condition, input, other: np.where(condition, input, other), _WITH_BOOL),
    **{name: Variant(reducing(getattr(np, name)), _WITH_BOOL, "int64") for name in ("sum", "prod")},
    **{name: Variant(reducing(getattr(np, name)), _WITH_BOOL) for name in ("amax", "amin")},
    **{
        name: Variant(reducing(getattr(np, name)), INTEGER_DTYPES, "int64")
        for name in ("argmax", "argmin")
    },
    **{
        name: Variant(scanning(getattr(np, name)), _WITH_BOOL, "int64")
        for name in ("cumsum", "cumprod")
    },
    **{name: Variant(reference, INTEGER_DTYPES) for name, reference in PRODUCTS.items()},
    "gather": Variant(_gather, _WITH_BOOL),
    "index_select": Variant(_index_select, _WITH_BOOL),
}
