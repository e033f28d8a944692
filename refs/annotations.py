"""Notes that a composite reference can leave for the oracle. None changes an exact result.

The oracle reruns a reference with a random rounding error on each step. At its lenient level it
rounds activations to the case's dtype and keeps statistics, which are the results of reductions
and what is computed from those alone, in float32. These notes say where kernels differ from that.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from fuzzer.refs.formats import Format

exactly = _disable_current_modes
"""What is computed inside is no part of the op, and gets no rounding error."""

Rule = Callable[[Tensor], Tensor]


def rounding_mode() -> Any:
    """The oracle's `Rounding`, if the reference is running under one. It is a dispatch mode."""
    mode = _get_current_dispatch_mode()
    return mode if hasattr(mode, "keep_wide") else None


def stored(value: Tensor) -> Tensor:
    """Sound kernels may keep this value, and its gradient, in the case's dtype.

    Unlike other activations it may then overflow, which leaves the result unjudged.
    """
    model = rounding_mode()
    return value if model is None else model.store(value)


def rounded(value: Tensor, fmt: Format) -> Tensor:
    """The op itself allows this value, and its gradient, one rounding to `fmt` in any case."""
    model = rounding_mode()
    return value if model is None else model.round(value, fmt)


def quantized(value: Tensor, fmt: Format, saturates: bool = True) -> Tensor:
    """The nearest number of `fmt`, ties to even. This rounding is the op's own, and no error.

    Its gradient is 1. Past the largest number it gives that, or else infinity or NaN.
    """
    with exactly():
        plain = value.detach()
        exponent = torch.frexp(plain).exponent.clamp(min=fmt.min_exponent + 1) - fmt.precision
        gap = torch.exp2(exponent.double())
        nearest = (plain / gap).round() * gap
        if saturates:
            nearest = nearest.clamp(-fmt.largest, fmt.largest)
        else:
            overflow = nearest * (math.inf if fmt.has_infinity else math.nan)
            nearest = torch.where(nearest.abs() > fmt.largest, overflow, nearest)
        nearest = nearest.abs().clamp(min=fmt.smallest_normal) if fmt.is_scale else nearest
        return nearest + (value - plain).nan_to_num(0) if value.requires_grad else nearest


def slip(magnitude: Tensor) -> Tensor:
    """An error that is a matter of accuracy: one rounding of `magnitude` to the case's dtype."""
    model = rounding_mode()
    return magnitude.new_zeros(magnitude.shape) if model is None else model.slip(magnitude.detach())


def blurred(value: Tensor, magnitude: Tensor, is_variance: bool = False) -> Tensor:
    """Sound algorithms get this value wrong by one float32 rounding of `magnitude`."""
    model = rounding_mode()
    return value if model is None else model.blur(value, magnitude.detach(), is_variance)


def blurred_by(value: Tensor, magnitude: Callable[[], Tensor]) -> Tensor:
    """As `blurred`, for a magnitude that takes work: it is computed exactly, and only if needed."""
    if rounding_mode() is None:
        return value
    with exactly():
        size = magnitude()
    return blurred(value, size)


@contextmanager
def wide() -> Iterator[None]:
    """What is computed inside stays in float32, as logits must."""
    model = rounding_mode()
    if model is None:
        yield
        return
    before, model.keep_wide = model.keep_wide, True
    try:
        yield
    finally:
        model.keep_wide = before


def plus_addend(products: Tensor, addend: Tensor, terms: Callable[[], Tensor]) -> Tensor:
    """BLAS starts its accumulator at the addend, so that every term is rounded at that size.

    `terms` gives, for each result, the most of them that can be other than zero.
    """
    total = products + addend
    return blurred_by(total, lambda: (addend.detach().abs() * terms() / 2).expand_as(total))


class _Ruled(torch.autograd.Function):
    """A gradient written out by hand, as a kernel's backward pass would compute it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, rule: Rule) -> Tensor:
        ctx.rule = rule
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *head: Tensor) -> tuple[Tensor, None, None]:
        return ctx.rule(*head), None, None


def with_gradient(x: Tensor, value: Tensor, rule: Rule) -> Tensor:
    """`value`, with `rule` to turn its head gradient into the gradient of `x`."""
    return _Ruled.apply(x, value.detach(), rule)  # type: ignore[no-untyped-call,no-any-return]
