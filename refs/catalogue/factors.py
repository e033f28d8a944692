"""Products of the elements along an axis, whole and running."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.annotations import stored, with_gradient
from fuzzer.refs.catalogue.reduced_axes import KEEPDIM, reduced, squeezed
from fuzzer.refs.formats import FLOAT64
from fuzzer.refs.ops import Composite, Family
from fuzzer.refs.signature import axis, result_dtype, tensor

ops = Family("factors")

_RANGE_BITS = -FLOAT64.min_exponent

FACTORS = tensor(marks=(-1, 0, 1))


def _out_of_range(
    running: bool, got: dict[str, Any], expected: dict[str, Any], inputs: dict[str, Any]
) -> dict[str, Any]:
    """Where some order of the factors leaves float64's range, so the reference itself may err."""
    x = inputs["input"]
    dims = reduced(inputs["dim"], x.ndim)
    bits = np.log2(abs(np.where(np.isfinite(x) & (x != 0), x, 1)))
    growth, decay = np.maximum(bits, 0), np.maximum(-bits, 0)
    whole = np.maximum(growth.sum(dims, keepdims=True), decay.sum(dims, keepdims=True))
    reach = np.maximum(growth.cumsum(*dims), decay.cumsum(*dims)) if running else whole
    right = {"grad_input": np.broadcast_to(whole > _RANGE_BITS, x.shape)}
    if "output" in expected:
        # A NaN among the factors survives every order.
        poisoned = np.isnan(x).cumsum(*dims) if running else np.isnan(x).sum(dims, keepdims=True)
        open_ended = (reach > _RANGE_BITS) & (poisoned == 0)
        right["output"] = open_ended.reshape(expected["output"].shape)
    return {name: mask for name, mask in right.items() if name in got}


def _quotient_gradient(
    x: Tensor, dim: int | None, keepdim: bool, dtype: torch.dtype | None
) -> Tensor:
    """prod with its gradient as the rounded output over each factor."""
    if (x == 0).any():
        return prod(x, dim, keepdim)
    y = stored(prod(x.detach(), dim, keepdim=True))
    return squeezed(with_gradient(x, y, lambda g: stored(g * y) / x), dim, keepdim)


@ops.composite(
    Composite(also=[_quotient_gradient], excuses=partial(_out_of_range, False)),
    input=FACTORS,
    dim=axis("input"),
    keepdim=KEEPDIM,
    dtype=result_dtype(),
)
def prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    kept = input.prod().reshape([1] * input.ndim) if dim is None else input.prod(dim, True)
    return squeezed(kept, dim, keepdim)


def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None, rounded: bool) -> Tensor:
    # Under the oracle's dispatch mode, torch's own gradient takes quadratic time.
    keep = stored if rounded else torch.clone
    y = keep(x.detach().cumprod(dim))

    def gradient(head: Tensor) -> Tensor:
        def onward(products: Tensor) -> Tensor:
            return keep(head * products).flip(dim).cumsum(dim).flip(dim)

        zero = x == 0
        first_zero = zero & (zero.cumsum(dim) == 1)
        at_first_zero = onward(keep(x.masked_fill(first_zero, 1).cumprod(dim)))
        return torch.where(first_zero, at_first_zero, onward(y) / x.masked_fill(zero, 1))

    return with_gradient(x, y, gradient)


@ops.composite(
    Composite(also=[partial(_cumprod, rounded=True)], excuses=partial(_out_of_range, True)),
    input=FACTORS,
    dim=axis("input"),
    dtype=result_dtype(),
)
def cumprod(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _cumprod(input, dim, dtype, rounded=False)
