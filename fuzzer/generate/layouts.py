"""Stride patterns. Each is a function of a shape and a small number, the twist."""

import math
import random
from collections.abc import Sequence

from fuzzer.model.case import Layout, contiguous_strides

WRITABLE = (
    "contiguous",
    "stepped",  # shrinking prefers the earlier, and this one needs only two elements
    "transposed",
    "offset",
    "padded",
    "permuted",
    "channels_last",
    "unit_strides",
    "as_strided",
)
ALIASING = ("expanded", "overlapping")
HUGE = "huge"

MAX_TWIST = 255


def make_layout(kind: str, twist: int, shape: tuple[int, ...]) -> Layout:
    """Where the shape leaves no room for the pattern, the layout is called contiguous."""
    dense = contiguous_strides(shape)
    if kind == "contiguous":
        return Layout(kind, dense)
    if kind == "offset" or not shape:
        # Mostly odd, and so off every vector alignment.
        return Layout("offset", dense, (1, 3, 2, 5, 8, 7, 16, 33)[twist % 8])
    strides, offset = _pattern(kind, twist, shape)
    return Layout(kind if (strides, offset) != (dense, 0) else "contiguous", strides, offset)


def _pattern(kind: str, twist: int, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    rank = len(shape)
    order = list(range(rank))  # outermost first
    pads, step, offset = [0] * rank, 1, 0
    rng = random.Random(twist)
    long_axes = [i for i in reversed(order) if shape[i] > 1] or [rank - 1]
    axis = long_axes[twist % len(long_axes)]
    if kind == "transposed":
        order[-2:] = order[-2:][::-1]
    elif kind == "channels_last" and rank > 2:
        order = [0, *order[2:], 1]
    elif kind == "stepped":
        step = 2 + twist % 2
    elif kind == "padded":  # a slice of a wider tensor
        pads[-1 - twist % max(rank - 1, 1)] = (1, 2, 3, 8, 19)[twist % 5]
    if kind in ("permuted", "as_strided") and (kind == "permuted" or twist % 2):
        rng.shuffle(order)
    if kind == "as_strided":
        step, offset = rng.choice((1, 1, 2)), rng.choice((0, 0, 1, 6))
        # Up to two padded axes keep the storage a small multiple of the tensor.
        for i in rng.sample(range(rank), min(rank, 2)):
            pads[i] = rng.choice((1, 2, 5, 19))
    if math.prod(shape) > 4096:
        pads = [min(pad, max(n, 1)) for pad, n in zip(pads, shape, strict=True)]
    extents = [max(n, 1) + pad for n, pad in zip(shape, pads, strict=True)]
    if kind == "expanded":
        repeated = range(rank) if twist % 3 == 2 else [axis]  # all, as in the gradient of a sum
        extents = [1 if i in repeated else n for i, n in enumerate(extents)]
        return tuple(0 if i in repeated else s for i, s in enumerate(_packed(extents, order, 1))), 0
    strides = _packed(extents, order, step)
    if kind == "overlapping":  # a sliding window
        outer = long_axes[-1]
        strides[outer] = max(strides[outer] // rng.choice((2, 3, 2**30)), 1)
    elif kind == "unit_strides":  # a dimension of length 1 may have any stride
        strides = [
            rng.choice((0, 1, 7, 999)) if shape[i] == 1 else s for i, s in enumerate(strides)
        ]
    elif kind == HUGE and shape[axis] > 1:  # the last index lies just past 2^31
        strides[axis] += -(-(2**31) // (shape[axis] - 1))
    return tuple(strides), offset


def _packed(extents: Sequence[int], order: Sequence[int], step: int) -> list[int]:
    strides = [0] * len(extents)
    for axis in reversed(order):
        strides[axis] = step
        step *= extents[axis]
    return strides
