"""Maximum and average pooling, over sliding and adaptive windows.

Windows are tables of indices with one row each. -1 is a place outside the input, and picks a
neutral element that is put at the input's end.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fuzzer.refs.annotations import wide
from fuzzer.refs.catalogue.ties import shared_among_maxima
from fuzzer.refs.catalogue.windows import PerAxis, batch, each, extents, kernel_shape, per_axis
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family, Function, Results
from fuzzer.refs.rounding import Array
from fuzzer.refs.signature import FLAG, Spec, integers, tensor

ops = Family("pooling")

OutputSize = int | tuple[int | None, ...]


def _sliding(
    lengths: Sequence[int],
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> Iterator[Array]:
    """For each axis, the places that its windows cover, some of them off either end."""
    rank = len(lengths)
    settings = (
        each(value, rank) for value in (kernel_size, stride or kernel_size, padding, dilation)
    )
    for length, kernel, step, margin, gap in zip(lengths, *settings, strict=True):
        last = length + margin - 1 - gap * (kernel - 1)
        if ceil_mode:  # one more window may hang over the end, if it starts before the padding
            last = min(last + step - 1, length - 1)
        yield np.add.outer(np.arange(-margin, last + 1, step), gap * np.arange(kernel))


def _adaptive(lengths: Sequence[int], output_size: OutputSize) -> Iterator[Array]:
    counts = each(output_size, len(lengths)) if isinstance(output_size, int) else output_size
    for length, asked in zip(lengths, counts, strict=True):
        count = asked or length
        edges = np.arange(count + 1) * length
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        places = np.add.outer(starts, np.arange((ends - starts).max()))
        yield np.where(places < ends[:, None], places, -1)


def _table(lengths: Sequence[int], axes: Sequence[Array]) -> Array:
    """Indices into the flattened image, of shape (*output, window)."""
    rank = len(lengths)
    index, inside = np.zeros((), np.int64), np.ones((), bool)
    for i, (length, places) in enumerate(zip(lengths, axes, strict=True)):
        along = np.expand_dims(places, [j for j in range(2 * rank) if j % rank != i])
        index, inside = index * length + along, inside & (along >= 0) & (along < length)
    return np.where(inside, index, -1).reshape(*index.shape[:rank], -1)


def _members(x: Tensor, table: Array, neutral: float) -> Tensor:
    image = pad(x.flatten(1 - table.ndim), (0, 1), value=neutral)
    index = torch.as_tensor(table.ravel() % image.shape[-1], device=x.device)
    return image.index_select(-1, index).unflatten(-1, table.shape)


def _maximum(x: Tensor, table: Array) -> Tensor:
    members = _members(x, table, -math.inf)
    return members.gather(-1, members.argmax(-1, keepdim=True)).squeeze(-1)


def _average(x: Tensor, table: Array, divisor: Array | int | None = None) -> Tensor:
    count = (table >= 0).sum(-1) if divisor is None else divisor
    with wide():
        return _members(x, table, 0).sum(-1) / torch.as_tensor(count, device=x.device)


def _any_maximum(table_of: Callable[[Results], Array]) -> Composite:
    def admits(got: Results, expected: Results, inputs: Results) -> Results:
        if "grad_input" not in got or not inputs["input"].size:
            return {}
        x, table = inputs["input"], table_of(inputs)
        images = x.reshape(-1, math.prod(x.shape[1 - table.ndim :]))
        table = table.reshape(-1, table.shape[-1])
        members = np.where(table >= 0, images[:, table], -np.inf)
        image, row, place = np.nonzero((members == members.max(-1, keepdims=True)) & (table >= 0))
        right = shared_among_maxima(
            got["grad_input"].ravel(),
            inputs["grad_output"].ravel(),
            window=image * len(table) + row,
            element=image * images.shape[1] + table[row, place],
        )
        return {"grad_input": right.reshape(x.shape)}

    return Composite(selects=True, admits=admits)


def _sliding_specs(
    rank: int, shortest: Callable[[Choices], PerAxis], **more: Spec
) -> dict[str, Spec]:
    """`shortest` gives the least length of the input's axes."""

    def window(d: Choices) -> tuple[int, ...]:
        """At least twice as long as a padding that the kernel's limits fix."""
        margins = each(d.parameters.get("padding", 0), rank)
        return tuple(max(k, 2 * m) for k, m in zip(kernel_shape(d, rank), margins, strict=True))

    def kernel_size(d: Choices, name: str) -> PerAxis:
        shape = window(d)
        return shape if d.flag("kernel.free") or len(set(shape)) > 1 else shape[0]

    def input_shape(d: Choices) -> tuple[int, ...]:
        spans = extents(window(d), d.parameters.get("dilation", 1))
        settings = (
            each(v, rank) for v in (d["stride"] or d["kernel_size"], d["padding"], shortest(d))
        )
        spatial = []
        for i, (span, step, margin, least) in enumerate(zip(spans, *settings, strict=True)):
            left_over = d.integer(f"left_over[{i}]", 0, min(step - 1, 3))
            further = step * (d.size(f"windows[{i}]") - 1) + left_over
            spatial.append(max(span - 2 * margin + further, least))
        return (*batch(d), d.size("channels"), *spatial)

    return {
        "kernel_size": kernel_size,
        "stride": per_axis(rank, 1, 3),
        "padding": per_axis(rank, 0, lambda d: [min(k // 2, 3) for k in kernel_shape(d, rank)]),
        "ceil_mode": FLAG,
        **more,
        "input": tensor(input_shape),
    }


def _adaptive_specs(rank: int) -> dict[str, Spec]:
    def output_size(d: Choices, name: str) -> OutputSize:
        if not d.flag(f"{name}.tuple"):
            return d.integer(name, 1, 7 if rank < 3 else 4)
        kept = [rank > 1 and d.integer(f"{name}.kept[{i}]", 0, 7) == 7 for i in range(rank)]
        return tuple(None if keep else d.size(f"{name}[{i}]") for i, keep in enumerate(kept))

    def input_shape(d: Choices) -> tuple[int, ...]:
        return (*batch(d), d.size("channels"), *(d.size(f"spatial[{i}]") for i in range(rank)))

    return {"input": tensor(input_shape), "output_size": output_size}


def _declare(reference: Function, rank: int, facts: Composite, specs: dict[str, Spec]) -> None:
    reference.__name__ += f"{rank}d"
    ops.composite(facts, **specs)(reference)


def _declare_max_pool(rank: int) -> None:
    def table(x: Tensor | Array, *settings: Any) -> Array:
        return _table(x.shape[-rank:], list(_sliding(x.shape[-rank:], *settings)))

    def max_pool(
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        return _maximum(input, table(input, kernel_size, stride, padding, dilation, ceil_mode))

    names = ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode")
    facts = _any_maximum(lambda inputs: table(*(inputs[name] for name in names)))
    # A dilated window can step over a shorter input, and then has no maximum.
    specs = _sliding_specs(rank, lambda d: d["dilation"], dilation=per_axis(rank, 1, 3))
    _declare(max_pool, rank, facts, specs)


def _declare_avg_pool(rank: int) -> None:
    def avg_pool(
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        lengths = input.shape[-rank:]
        axes = list(_sliding(lengths, kernel_size, stride, padding, 1, ceil_mode))
        divisor: Array | int | None = divisor_override
        if divisor is None and count_include_pad:  # but not what hangs over the padding's end
            ends = np.add(lengths, padding)
            counts = [(places < end).sum(1) for places, end in zip(axes, ends, strict=True)]
            divisor = reduce(np.multiply.outer, counts)
        return _average(input, _table(lengths, axes), divisor)

    def avg_pool1d(
        input: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        return avg_pool(input, kernel_size, stride, padding, ceil_mode, count_include_pad)

    # In three dimensions torch refuses an input shorter than the kernel, whatever the padding.
    specs = _sliding_specs(
        rank, lambda d: d["kernel_size"] if rank == 3 else 1, count_include_pad=FLAG
    )
    if rank == 1:
        ops.composite(**specs)(avg_pool1d)
    else:
        _declare(avg_pool, rank, Composite(), specs | {"divisor_override": integers(1, 7)})


def _declare_adaptive_pools(rank: int) -> None:
    def table(x: Tensor | Array, output_size: OutputSize) -> Array:
        return _table(x.shape[-rank:], list(_adaptive(x.shape[-rank:], output_size)))

    def adaptive_avg_pool(input: Tensor, output_size: OutputSize) -> Tensor:
        return _average(input, table(input, output_size))

    def adaptive_max_pool(input: Tensor, output_size: OutputSize) -> Tensor:
        return _maximum(input, table(input, output_size))

    facts = _any_maximum(lambda inputs: table(inputs["input"], inputs["output_size"]))
    _declare(adaptive_avg_pool, rank, Composite(), _adaptive_specs(rank))
    _declare(adaptive_max_pool, rank, facts, _adaptive_specs(rank))


for _rank in (1, 2, 3):
    _declare_max_pool(_rank)
    _declare_avg_pool(_rank)
    _declare_adaptive_pools(_rank)
