"""Convolution and its transpose, each as one matrix product per group."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fuzzer.refs.annotations import plus_addend, stored, wide
from fuzzer.refs.catalogue.windows import PerAxis, batch, each, extents, kernel_shape, per_axis
from fuzzer.refs.choices import Choices
from fuzzer.refs.ops import Composite, Family, Results
from fuzzer.refs.signature import tensor

ops = Family("convolution")


def _margins(padding: PerAxis | str, spans: tuple[int, ...]) -> list[tuple[int, int]]:
    """The zeros before and after each axis. An odd total puts the extra one after."""
    if isinstance(padding, str):
        return [((e - 1) // 2, e // 2) if padding == "same" else (0, 0) for e in spans]
    return [(p, p) for p in each(padding, len(spans))]


def _convolve(
    x: Tensor, w: Tensor, stride: PerAxis, padding: PerAxis | str, dilation: PerAxis, groups: int
) -> Tensor:
    rank = w.ndim - 2
    if x.ndim < w.ndim:
        return _convolve(x[None], w, stride, padding, dilation, groups)[0]
    spans = extents(w.shape[2:], dilation)
    x = pad(x, [n for margin in reversed(_margins(padding, spans)) for n in margin])
    for i, (step, gap) in enumerate(zip(each(stride, rank), each(dilation, rank), strict=True)):
        x = x.unfold(2 + i, spans[i], step)[..., ::gap]
    places = x.shape[2 : 2 + rank]
    patches = x.flatten(2 + rank).flatten(2, 1 + rank).unflatten(1, (groups, -1))
    y = torch.einsum("ngcpk,gock->ngop", patches, w.flatten(2).unflatten(0, (groups, -1)))
    return y.flatten(1, 2).unflatten(2, places)


def _spread(
    x: Tensor,
    w: Tensor,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
) -> Tensor:
    """Each input element adds a scaled copy of the kernel to the output."""
    rank = w.ndim - 2
    if x.ndim < w.ndim:
        return _spread(x[None], w, stride, padding, output_padding, groups, dilation)[0]
    grouped = x.flatten(2).unflatten(1, (groups, -1)), w.flatten(2).unflatten(0, (groups, -1))
    y = stored(torch.einsum("ngcp,gcok->ngopk", *grouped)).flatten(1, 2)
    y = y.unflatten(3, w.shape[2:]).unflatten(2, x.shape[2:])
    settings = (each(value, rank) for value in (stride, dilation, padding, output_padding))
    with wide():
        for axis, (step, gap, cut, extra) in enumerate(zip(*settings, strict=True), 2):
            lands = np.add.outer(step * np.arange(x.shape[axis]), gap * np.arange(w.shape[axis]))
            length = int(lands.max()) + 1 + extra
            y = y.movedim(2 + rank, axis + 1).flatten(axis, axis + 1)
            blank = y.new_zeros((*y.shape[:axis], length, *y.shape[axis + 1 :]))
            y = blank.index_add(axis, torch.as_tensor(lands.ravel(), device=y.device), y)
            y = y.narrow(axis, cut, length - 2 * cut)
    return y


def _biased(y: Tensor, bias: Tensor | None, x: Tensor, w: Tensor) -> Tensor:
    if bias is None:
        return y
    taps = w.numel() // max(len(bias), 1)  # of one output channel
    per_channel = bias.reshape(-1, *each(1, w.ndim - 2))
    return plus_addend(
        stored(y), per_channel, lambda: x.count_nonzero().minimum(w.count_nonzero()).clamp(max=taps)
    )


def _padding_skipped(got: Results, expected: Results, inputs: Results) -> Results:
    """A weight that is not finite gives NaN on padding only if the kernel multiplies the zeros."""
    wild = torch.tensor(~np.isfinite(inputs["weight"]), dtype=torch.float64)
    if "output" not in got or not wild.any():
        return {}
    settings = [inputs[name] for name in ("stride", "padding", "dilation", "groups")]
    on_input = _convolve(wild.new_ones(inputs["input"].shape), wild, *settings)
    in_all = wild.sum(tuple(range(1, wild.ndim)), keepdim=True)[:, 0]
    return {"output": (on_input < in_all).numpy()}


def _zeros_inserted(got: Results, expected: Results, inputs: Results) -> Results:
    """The reverse: a kernel may fill the stride's gaps with zeros and multiply those."""
    wild = ~np.isfinite(inputs["weight"])
    if "output" not in got or not wild.any():
        return {}
    by_group = wild.reshape(inputs["groups"], -1, wild.shape[1], math.prod(wild.shape[2:]))
    channels = by_group.any((1, 3)).reshape(-1, *each(1, wild.ndim - 2))
    return {"output": channels & np.isnan(got["output"])}


def _channels(d: Choices, side: str) -> int:
    return d["groups"] * d.size(side)


def _groups(d: Choices, name: str) -> int:
    # A size, so that depthwise convolutions get as many channels as others.
    return d.size(name)


def _declare_conv(rank: int) -> None:
    def padding(d: Choices, name: str) -> PerAxis | str:
        words = ("valid", "same") if max(each(d["stride"], rank)) == 1 else ("valid",)
        if d.integer("padding.word", 0, 3) == 3:
            return d.pick("padding.name", words)
        return per_axis(rank, 0, 3)(d, name)

    def input_shape(d: Choices) -> tuple[int, ...]:
        spans = extents(kernel_shape(d, rank), d["dilation"])
        margins = zip(spans, _margins(d["padding"], spans), strict=True)
        spatial = (
            d.size(f"spatial[{i}]") - 1 + max(e - sum(m), 1) for i, (e, m) in enumerate(margins)
        )
        return (*batch(d), _channels(d, "in"), *spatial)

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Tensor:
        y = _convolve(input, weight, stride, padding, dilation, groups)
        return _biased(y, bias, input, weight)

    conv.__name__ = f"conv{rank}d"
    ops.composite(
        Composite(exact_on_integers=True, excuses=_padding_skipped),
        stride=per_axis(rank, 1, 3),
        padding=padding,
        dilation=per_axis(rank, 1, 3),
        groups=_groups,
        input=tensor(input_shape),
        weight=tensor(lambda d: (_channels(d, "out"), d.size("in"), *kernel_shape(d, rank))),
        bias=tensor(lambda d: (_channels(d, "out"),)),
    )(conv)


def _declare_conv_transpose(rank: int) -> None:
    def most_output_padding(d: Choices) -> list[int]:
        pairs = zip(each(d["stride"], rank), each(d["dilation"], rank), strict=True)
        return [max(pair) - 1 for pair in pairs]

    def input_shape(d: Choices) -> tuple[int, ...]:
        """Long enough that cutting the padding off leaves an output."""
        spans = extents(kernel_shape(d, rank), d["dilation"])
        axes = zip(spans, each(d["stride"], rank), each(d["padding"], rank), strict=True)
        lacking = (max(math.ceil((2 * cut + 1 - e) / step), 0) for e, step, cut in axes)
        spatial = [d.size(f"spatial[{i}]") + n for i, n in enumerate(lacking)]
        shape = (*batch(d), _channels(d, "in"), *spatial)
        spread = (np.subtract(spatial, 1) * d["stride"] + spans).tolist()
        d.result_elements = math.prod((*batch(d), _channels(d, "out"), *spread))
        return shape

    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
    ) -> Tensor:
        y = _spread(input, weight, stride, padding, output_padding, groups, dilation)
        return _biased(y, bias, input, weight)

    conv_transpose.__name__ = f"conv_transpose{rank}d"
    ops.composite(
        Composite(exact_on_integers=True, excuses=_zeros_inserted),
        stride=per_axis(rank, 1, 3),
        padding=per_axis(rank, 0, 2),
        dilation=per_axis(rank, 1, 3),
        output_padding=per_axis(rank, 0, most_output_padding),
        groups=_groups,
        input=tensor(input_shape),
        weight=tensor(lambda d: (_channels(d, "in"), d.size("out"), *kernel_shape(d, rank))),
        bias=tensor(lambda d: (_channels(d, "out"),)),
    )(conv_transpose)


for _rank in (1, 2, 3):
    _declare_conv(_rank)
    _declare_conv_transpose(_rank)
