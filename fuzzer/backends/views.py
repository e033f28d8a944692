"""What another library needs to rebuild a tensor as a view of the same memory."""

from torch import Tensor

from fuzzer.model.case import contiguous_strides


def flat_storage(tensor: Tensor) -> Tensor:
    """All of the memory behind the tensor, with its gaps and the guard band after it."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.as_strided((length,), (1,), 0)


def as_transpose(
    shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> tuple[list[int], list[int]] | None:
    """A contiguous shape, and the axes that transpose it into this layout, if there are any."""
    if offset or 0 in shape or strides == contiguous_strides(shape):
        return None
    # An axis of length 1 shares its stride with the next one outwards.
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    base = [shape[axis] for axis in order]
    if tuple(strides[axis] for axis in order) != contiguous_strides(tuple(base)):
        return None
    return base, [order.index(axis) for axis in range(len(shape))]
