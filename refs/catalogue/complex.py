"""Fourier transforms, and the ops that torch also gives complex numbers.

NumPy's functions follow C99 on their branch cuts: the sign of a zero part chooses the side.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fuzzer.refs.catalogue.integers import PRODUCTS, binary, reducing, scanning, unary
from fuzzer.refs.choices import MAX_RANK
from fuzzer.refs.dtypes import COMPLEX_DTYPES
from fuzzer.refs.ops import Composite, Family, Function, Variant
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import axis, one_of, tensor

ops = Family("fourier")


def _declare_transform(name: str) -> None:
    function = getattr(torch.fft, name)

    def reference(
        input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
    ) -> Any:
        return function(input, n, dim, norm)

    reference.__name__ = name
    ops.composite(
        Composite(is_for_floats=False),
        input=tensor(rank=(1, MAX_RANK - 2), empty=False, grad=False),
        dim=axis("input"),
        n=lambda d, name: max(d["input"].shape[d["dim"]] + d.pick(name, (0, 1, -1, 3, -4)), 1),
        norm=one_of("backward", "forward", "ortho"),
    )(reference)


def _transform(function: Function) -> Function:
    return lambda input, n=None, dim=-1, norm=None: function(input, n, dim, norm)


def _log1p(z: Array) -> Array:
    """NumPy's own adds 1 first, and so loses a small real part."""
    x, y = z.real, z.imag
    real = np.where(np.abs(z) < 0.5, np.log1p(x * (2 + x) + y * y) / 2, np.log(np.hypot(1 + x, y)))
    return np.asarray(real + 1j * np.arctan2(y, 1 + x))


for _name in ("fft", "ifft"):
    _declare_transform(_name)

_ELEMENTARY: dict[str, Function] = {
    **{n: getattr(np, n) for n in ("exp", "exp2", "expm1", "log", "log2", "log10", "sqrt")},
    **{n: getattr(np, n) for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "square")},
    **{f"a{n}": getattr(np, f"arc{n}") for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "neg": np.negative,
    "reciprocal": lambda z: 1 / z,
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "log1p": _log1p,
    "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
}
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_SUMMING = {
    **PRODUCTS,
    "sum": reducing(np.sum),
    "mean": reducing(np.mean),
    "cumsum": scanning(np.cumsum),
    "fft": _transform(np.fft.fft),
    "ifft": _transform(np.fft.ifft),
}

VARIANTS = {
    **{name: Variant(unary(function), COMPLEX_DTYPES) for name, function in _ELEMENTARY.items()},
    **{name: Variant(binary(function), COMPLEX_DTYPES) for name, function in _ARITHMETIC.items()},
    "abs": Variant(unary(np.abs), COMPLEX_DTYPES, "real"),
    "pow": Variant(lambda input, exponent: input**exponent, COMPLEX_DTYPES, nonzero=("input",)),
    **{name: Variant(function, COMPLEX_DTYPES, sums=True) for name, function in _SUMMING.items()},
}
