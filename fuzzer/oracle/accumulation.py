"""How far summing in any order can move the result of an accumulating aten op.

For n non-zero terms t the bound, in units of the roundoff, is

    sqrt(n) * sum(|t|) + sum(|prefix sums|)

The first part covers roundings that scatter, in any order. The second covers those that all lean
one way, as when a sequential sum adds the same number again and again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

SUMS = {aten.sum, aten.nansum, aten.mean}
PRODUCTS = {aten.prod, aten.cumprod}
MATRIX_PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm, aten.addmv}
_SCATTERS = {aten.unfold_backward, aten.col2im} | {
    getattr(aten, name + in_place)
    for name in ("index_add", "scatter_add", "index_put", "_index_put_impl", "put")
    for in_place in ("", "_")
}
ACCUMULATING = SUMS | PRODUCTS | MATRIX_PRODUCTS | _SCATTERS | {aten.cumsum}

FUSED_SUMS = {
    getattr(aten, name)
    for name in """
    _embedding_bag _embedding_bag_forward_only _embedding_bag_backward embedding_dense_backward
    _embedding_bag_per_sample_weights_backward convolution convolution_backward addbmm trace vdot
    _trilinear scatter_reduce scatter_reduce_ index_reduce index_reduce_ bincount
    upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
    upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward
    """.split()  # noqa: SIM905
}
"""More sums of products of their arguments, which only a user's reference calls."""


def accumulation_bounds(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Tensor]
) -> list[Tensor]:
    """One bound for each float result."""

    def on(transform: Callable[[Tensor], Tensor]) -> list[Tensor]:
        changed = func(*(transform(a) if is_float(a) else a for a in args), **kwargs)
        return [r for r in (changed if isinstance(changed, tuple) else [changed]) if is_float(r)]

    packet = func.overloadpacket
    if packet in PRODUCTS:
        rows = results[0].numel() if packet is aten.prod else _rows(args)
        return [args[0].numel() / max(rows, 1) * results[0].abs()]  # a rounding for each factor
    sizes = on(lambda t: t.abs().nan_to_num(0, 0))
    counts = [count.abs() for count in on(lambda t: (t != 0).double())]
    if packet in SUMS:
        length = args[0].numel() // max(results[0].numel(), 1)
        scale = length if packet is aten.mean else 1
        leaning = _prefix_sums(args, results[0]) / max(scale, 1)
        fraction = counts[0] * scale / max(length, 1)  # adding a zero rounds nothing
        return [(counts[0] * scale).sqrt() * sizes[0] + fraction * leaning]
    if packet is aten.cumsum:
        leaning = (results[0].abs().nan_to_num(0, 0) * (args[0] != 0)).cumsum(args[1])
        return [counts[0].sqrt() * sizes[0] + leaning]
    # The terms are not at hand, so take the prefix sums to grow evenly up to the result.
    return [
        count.sqrt() * size + count / 2 * result.abs().nan_to_num(0, 0)
        for size, count, result in zip(sizes, counts, results, strict=True)
    ]


def sums_of_sizes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """What no partial sum of the op's first result can exceed."""
    sizes = func(*(a.abs().nan_to_num(0, 0) if is_float(a) else a for a in args), **kwargs)
    first: Tensor = next(filter(is_float, sizes if isinstance(sizes, tuple) else [sizes]))
    is_mean = func.overloadpacket is aten.mean
    return first * (args[0].numel() / max(first.numel(), 1)) if is_mean else first


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float64


def product_overflows(factors: Tensor, dim: int | None, largest: float) -> bool:
    """Whether multiplying in some order leaves the range of a format."""
    logs = factors.abs().log().nan_to_num(0, 0, 0)
    reach = torch.maximum(logs.clamp_min(0).sum(dim), -logs.clamp_max(0).sum(dim))
    return bool((reach.exp() > largest / 4).any())


def _rows(args: tuple[Any, ...]) -> int:
    return int(args[0].numel() // max(args[0].shape[args[1]], 1)) if args[0].ndim else 1


def _prefix_sums(args: tuple[Any, ...], result: Tensor) -> Tensor:
    terms: Tensor = args[0].nan_to_num(0, 0, 0)
    if not terms.numel() or not terms.ndim:
        return torch.zeros_like(result)
    dims = sorted(d % terms.ndim for d in (args[1:2] and args[1]) or range(terms.ndim))
    rows = terms.movedim(dims, list(range(-len(dims), 0))).reshape(result.numel(), -1)
    return rows.cumsum(-1).abs().sum(-1).reshape(result.shape)
