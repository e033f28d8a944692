"""The geometry of sliding windows, shared by convolution and pooling."""

from collections.abc import Callable, Sequence

from fuzzer.refs.choices import Choices
from fuzzer.refs.signature import Spec

PerAxis = int | tuple[int, ...]


def each(value: PerAxis, rank: int) -> tuple[int, ...]:
    return (value,) * rank if isinstance(value, int) else tuple(value)


def extents(kernel: Sequence[int], dilation: PerAxis) -> tuple[int, ...]:
    """How many input elements a dilated kernel spans along each axis."""
    return tuple((k - 1) * g + 1 for k, g in zip(kernel, each(dilation, len(kernel)), strict=True))


def per_axis(rank: int, low: int, high: int | Callable[[Choices], Sequence[int]]) -> Spec:
    """One integer for all the axes, or a tuple with one for each."""

    def spec(d: Choices, name: str) -> PerAxis:
        highs = high(d) if callable(high) else each(high, rank)
        if d.flag(f"{name}.tuple"):
            return tuple(d.integer(f"{name}[{i}]", low, most) for i, most in enumerate(highs))
        return d.integer(name, low, min(highs))

    return spec


def kernel_shape(d: Choices, rank: int) -> tuple[int, ...]:
    """Often a small cube, for which libraries have kernels of their own."""
    if d.flag("kernel.free"):
        return tuple(d.size(f"kernel[{i}]") for i in range(rank))
    return each(d.integer("kernel", 1, 5 if rank < 3 else 3), rank)


def batch(d: Choices) -> tuple[int, ...]:
    """The batch dimension, which torch lets a caller leave out."""
    return () if d.integer("unbatched", 0, 7) == 7 else (d.size("batch", least=0),)
