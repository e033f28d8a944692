"""Matrix products."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.annotations import plus_addend, stored
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family, Tiling
from fuzzer.refs.signature import Spec, broadcast, floats, tensor

ops = Family("products")

BILINEAR = Composite(exact_on_integers=True)
FACTOR = floats(-3, 3)


_MODEL_SIZES = ((4096, 4096, 4096), (8192, 768, 3072), (4097, 2049, 4095))


def _tiled(second: str, axes: str = "k n", rows: str = "m", **choices: int) -> Composite:
    cuts = {"output": "m n", "grad_input": "m k", f"grad_{second}": "k n", "grad_bias": "n k"}
    sizes = [{rows: m, "k": k, "n": n, **choices} for m, k, n in _MODEL_SIZES]
    named = {"input": "m k", second: axes, "bias": "n", "output": "m n"}
    return Composite(exact_on_integers=True, tiling=Tiling(named, cuts, sizes, ["bias.given"]))


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` with vectors made matrices first, so that the oracle sees one kind of sum."""
    if a.ndim == 1:
        return product(a[None], b).squeeze(-2 if b.ndim > 1 else -1)
    return (a @ b[:, None]).squeeze(-1) if b.ndim == 1 else a @ b


def _terms(a: Tensor, b: Tensor) -> Tensor:
    """At most so many are not zero in each sum of `a @ b`, where `a` may be a vector."""
    in_rows, in_columns = a.count_nonzero(-1)[..., None], b.count_nonzero(-2)
    return torch.minimum(in_rows, in_columns[..., None, :] if a.ndim > 1 else in_columns)


def _sizes(d: Choices, names: str) -> tuple[int, ...]:
    """Any of them may be 0: an empty sum must still write its zeros."""
    return tuple(d.size(name, least=0) for name in names.split())


def _matrix(names: str) -> Spec:
    return tensor(lambda d: _sizes(d, names))


def _operand(name: str, names: str) -> Spec:
    """A vector now and then, otherwise matrices whose batch broadcasts against the other's."""

    def shape(d: Choices) -> tuple[int, ...]:
        if d.integer(f"{name}.vector", 0, 7) == 7:
            return _sizes(d, "k")
        batch = broadcast(tensor(rank=(0, 3)))(d, name).shape
        return (*batch, *_sizes(d, names))

    return tensor(shape)


@ops.composite(_tiled("other"), input=_operand("input", "m k"), other=_operand("other", "k n"))
def matmul(input: Tensor, other: Tensor) -> Tensor:
    return product(input, other)


@ops.composite(_tiled("mat2"), input=_matrix("m k"), mat2=_matrix("k n"))
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return product(input, mat2)


@ops.composite(_tiled("mat2", b=2), input=_matrix("b m k"), mat2=_matrix("b k n"))
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return product(input, mat2)


@ops.composite(BILINEAR, input=_matrix("m k"), vec=_matrix("k"))
def mv(input: Tensor, vec: Tensor) -> Tensor:
    return product(input, vec)


@ops.composite(BILINEAR, input=_matrix("k"), tensor=_matrix("k"))
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    return product(input, tensor)


@ops.composite(BILINEAR, input=_matrix("m"), vec2=_matrix("n"))
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return product(input[:, None], vec2[None])


def _add_product(input: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    # As in BLAS, beta = 0 means that `input` is not read, so its NaNs do not spread.
    kept = input if beta else input.masked_fill(torch.ones_like(input, dtype=torch.bool), 0)
    scaled = stored(alpha * stored(product(a, b)))
    # Kernels scale the head gradient before they sum it over a broadcast axis.
    addend = stored(beta * (kept if beta == 1 else kept.expand_as(scaled)))
    return plus_addend(scaled, addend, lambda: _terms(a, b))


def _product_skipped(
    got: dict[str, Any], expected: dict[str, Any], inputs: dict[str, Any]
) -> dict[str, Any]:
    """With alpha = 0, BLAS need not read the factors, so their NaNs may or may not spread."""
    if inputs["alpha"] != 0 or "output" not in got:
        return {}
    from_input = np.isnan(inputs["input"]) & (inputs["beta"] != 0)
    return {"output": np.isnan(expected["output"]) & ~from_input}


ADDS_PRODUCT = Composite(exact_on_integers=True, excuses=_product_skipped)


@ops.composite(
    ADDS_PRODUCT,
    input=broadcast(_matrix("m n")),
    mat1=_matrix("m k"),
    mat2=_matrix("k n"),
    beta=FACTOR,
    alpha=FACTOR,
)
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _add_product(input, mat1, mat2, beta, alpha)


@ops.composite(
    ADDS_PRODUCT,
    input=broadcast(_matrix("b m n")),
    batch1=_matrix("b m k"),
    batch2=_matrix("b k n"),
    beta=FACTOR,
    alpha=FACTOR,
)
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _add_product(input, batch1, batch2, beta, alpha)


@ops.composite(
    _tiled("weight", "n k", "...[-1]", **{"....rank": 1}),
    input=tensor("... k", rank=(0, 3)),
    weight=tensor("n k"),
    bias=tensor("n"),
)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = product(input, weight.T)
    return y if bias is None else plus_addend(stored(y), bias, lambda: _terms(input, weight.T))
