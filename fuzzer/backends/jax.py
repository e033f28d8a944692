"""JAX's functions under `jax.jit`, with gradients by `jax.vjp`."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

import jax
from jax import Array, lax, nn
from jax import numpy as jnp
from jax.scipy import special

from fuzzer.execute.arrays import JAX, Pullback, jax_vjp
from fuzzer.execute.kernel import Kernel
from fuzzer.kernels.binding import Declared, bind
from fuzzer.kernels.limits import Stated
from fuzzer.refs.catalogue.reduced_axes import Dim
from fuzzer.refs.catalogue.windows import PerAxis, each
from fuzzer.refs.choices import MAX_RANK
from fuzzer.refs.ops import Function

_COMPILE_S = 30

# JAX reads both when it first needs a device.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # libtpu would ask the cloud's metadata service
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU


@contextmanager
def _full_precision() -> Iterator[None]:
    """JAX's defaults are no float64, and tf32 products on a GPU. A user's kernel keeps them."""
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


@_full_precision()
def _vjp(function: Function, primals: Sequence[Any]) -> tuple[Sequence[Any], Pullback]:
    outputs, pullback = jax_vjp(function, primals)
    return outputs, _full_precision()(pullback)


_ARRAYS = replace(JAX, wrap=_full_precision()(JAX.wrap), vjp=_vjp)


def _kernel(op: str, function: Function, stated: Stated) -> Kernel:
    """Every argument that is no array is a constant of the compiled program."""

    @cache
    def compiled(positions: tuple[int, ...], names: tuple[str, ...]) -> Any:
        return jax.jit(function, static_argnums=positions, static_argnames=names)

    @wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        positions = tuple(i for i, value in enumerate(args) if not isinstance(value, Array))
        names = tuple(name for name, value in kwargs.items() if not isinstance(value, Array))
        with _full_precision():
            return compiled(positions, names)(*args, **kwargs)

    kernel = bind(Declared(call, op, {"arrays": _ARRAYS, **stated}), f"jax.{op}", is_users=False)
    origin = kernel.origin and replace(kernel.origin, function=function, is_compiled=True)
    return replace(kernel, compile_s=_COMPILE_S, origin=origin)


def _namesakes(module: Any, names: str) -> dict[str, Function]:
    return {name: getattr(module, name) for name in names.split()}


def _reduction(function: Function) -> Function:
    return lambda x, dim=None, keepdim=False: function(x, axis=dim, keepdims=keepdim)


def _spread(function: Function) -> Function:
    def call(x: Array, dim: Dim = None, correction: float = 1, keepdim: bool = False) -> Any:
        return function(x, dim, correction=correction, keepdims=keepdim)  # JAX's default is 0

    return call


def _along(function: Function) -> Function:
    return lambda x, dim: function(x, axis=dim % x.ndim)


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    return tuple(f(x, dim, descending=descending, stable=stable) for f in (jnp.sort, jnp.argsort))


def _gather(x: Array, dim: int, index: Array) -> Array:
    # torch's index may be short of the other axes, where JAX's would broadcast.
    corner = (slice(None if i == dim % x.ndim else n) for i, n in enumerate(index.shape))
    return jnp.take_along_axis(x[tuple(corner)], index, dim)


def _index_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return x.at[(slice(None),) * (dim % x.ndim) + (index,)].add(source)


def _layer_norm(x: Array, normalized_shape: tuple[int, ...], eps: float = 1e-5) -> Array:
    # The default algorithm is documented to cancel.
    axes = tuple(range(-len(normalized_shape), 0))
    return nn.standardize(x, axes, epsilon=eps, algorithm="stable")


def _conv(
    x: Array,
    weight: Array,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    if x.ndim < weight.ndim:
        return _conv(x[None], weight, stride, padding, dilation, groups)[0]
    rank = weight.ndim - 2
    margins = padding if isinstance(padding, str) else [(p, p) for p in each(padding, rank)]
    return lax.conv_general_dilated(
        x, weight, each(stride, rank), margins, None, each(dilation, rank), None, groups
    )


def _max_pool(rank: int) -> Function:
    def call(
        x: Array,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
    ) -> Any:
        window, steps, gaps = (
            each(1, x.ndim - rank) + each(value, rank)
            for value in (kernel_size, stride or kernel_size, dilation)
        )
        margins = [(p, p) for p in each(0, x.ndim - rank) + each(padding, rank)]
        return lax.reduce_window(x, -jnp.inf, lax.max, window, steps, margins, None, gaps)

    return call


def _attention(
    query: Array,
    key: Array,
    value: Array,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,  # JAX tells from the shapes
) -> Array:
    if value.shape != key.shape:
        raise NotImplementedError("JAX's keys and values have one width")
    q, k, v = (x.swapaxes(-2, -3) for x in (query, key, value))  # positions come before heads
    return nn.dot_product_attention(q, k, v, scale=scale, is_causal=is_causal).swapaxes(-2, -3)


_CASTS = ("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2")

_ANY_RANK: dict[str, Function] = {
    **_namesakes(jnp, "abs sign ceil floor trunc copysign heaviside reciprocal square sqrt pow"),
    **_namesakes(jnp, "exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 ldexp"),
    **_namesakes(jnp, "sin cos tan asin acos atan atan2 hypot sinc deg2rad rad2deg"),
    **_namesakes(jnp, "sinh cosh tanh asinh acosh atanh fmod remainder floor_divide"),
    **_namesakes(jnp, "add maximum minimum fmax fmin clip matmul dot outer"),
    **_namesakes(nn, "relu relu6 leaky_relu elu celu selu sigmoid silu mish softplus"),
    **_namesakes(special, "erf erfc erfcx erfinv logit entr xlogy xlog1py"),
    **_namesakes(special, "i0 i0e i1 i1e digamma polygamma zeta"),
    **{f"to_{name}": partial(lax.convert_element_type, new_dtype=name) for name in _CASTS},
    "neg": jnp.negative,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "rsqrt": lax.rsqrt,
    "round": jnp.round,  # ties go to even, while `lax.round` takes them away from zero
    "frac": lambda x: jnp.modf(x)[0],
    "lgamma": special.gammaln,
    "where": lambda condition, x, y: jnp.where(condition, x, y),
    "clamp": jnp.clip,
    "nan_to_num": lambda x, nan, posinf, neginf: jnp.nan_to_num(x, True, nan, posinf, neginf),
    "gelu": lambda x, approximate="none": nn.gelu(x, approximate == "tanh"),  # JAX's default: tanh
    "logsigmoid": nn.log_sigmoid,
    "softsign": nn.soft_sign,
    "hardsigmoid": nn.hard_sigmoid,
    "hardswish": nn.hard_swish,
    "hardtanh": nn.hard_tanh,
    "glu": nn.glu,
    "mm": jnp.matmul,
    "bmm": jnp.matmul,
    "mv": jnp.matvec,
    "linear": jnp.inner,
    "layer_norm": _layer_norm,
    "gather": _gather,
    "index_select": lambda x, dim, index: jnp.take(x, index, dim),
    "index_add": _index_add,
    "embedding": lambda index, weight: jnp.take(weight, index, 0),
    **{f"conv{rank}d": _conv for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": _max_pool(rank) for rank in (1, 2, 3)},
}

# torch lets a caller name an axis of a scalar, and JAX does not.
_WITH_AN_AXIS: dict[str, Function] = {
    **{
        name: _reduction(function)
        for name, function in _namesakes(jnp, "sum mean prod nansum nanmean argmax argmin").items()
    },
    "amax": _reduction(jnp.max),
    "amin": _reduction(jnp.min),
    "logsumexp": _reduction(nn.logsumexp),
    "var": _spread(jnp.var),
    "std": _spread(jnp.std),
    "vector_norm": lambda x, ord=2, dim=None, keepdim=False: jnp.linalg.vector_norm(
        x, ord=ord, axis=dim, keepdims=keepdim
    ),
    "softmax": _along(nn.softmax),
    "log_softmax": _along(nn.log_softmax),
    "cumsum": _along(jnp.cumsum),
    "cumprod": _along(jnp.cumprod),
    "logcumsumexp": _along(lax.cumlogsumexp),
    "sort": _sort,
    "topk": lambda x, k, dim=-1: lax.top_k(x, k, axis=dim),
}

_GROUPS: list[tuple[dict[str, Function], Stated]] = [
    (_ANY_RANK, {}),
    (_WITH_AN_AXIS, {"rank": (1, MAX_RANK)}),
    # These five have the dtypes and the domain that their docstrings give.
    (_namesakes(special, "ndtr ndtri log_ndtr"), {"dtypes": ("float32", "float64")}),
    (_namesakes(special, "gammainc gammaincc"), {"values": {"input": (math.ulp(0), math.inf)}}),
    ({"scaled_dot_product_attention": _attention}, {"rank": (3, 4)}),
]

KERNELS = {
    op: _kernel(op, function, stated)
    for functions, stated in _GROUPS
    for op, function in functions.items()
}
