"""A gradient written out by hand, as a kernel's backward pass would compute it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Rule = Callable[[Tensor], Tensor]


class _Ruled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, rule: Rule) -> Tensor:
        ctx.rule = rule
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *head: Tensor) -> tuple[Tensor, None, None]:
        return ctx.rule(*head), None, None


def with_gradient(x: Tensor, value: Tensor, rule: Rule) -> Tensor:
    """`value`, with `rule` to turn its head gradient into the gradient of `x`."""
    return _Ruled.apply(x, value.detach(), rule)  # type: ignore[no-untyped-call]
