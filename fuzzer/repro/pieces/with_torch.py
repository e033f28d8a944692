"""For torch's tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuzzer.repro.pieces.common import Sizes, positions, watch

GUARDS: list[Callable[[], str]] = []


def flat(result: Tensor) -> list[Any]:
    if result.is_complex():  # each part is an element
        result = torch.view_as_real(result.resolve_conj())
    is_packed = "float4" in str(result.dtype)
    return (result.view(torch.uint8) if is_packed else result).reshape(-1).tolist()


def far_apart(values: Tensor, strides: Sizes, offset: int) -> Tensor:
    """Only the pages that hold a value take any memory."""
    span = offset + 1 + sum((n - 1) * s for n, s in zip(values.shape, strides, strict=True))
    return values.new_empty(span + 2048).as_strided(values.shape, strides, offset).copy_(values)


def gradients(results: Sequence[Any], inputs: Sequence[Tensor], heads: Sequence[Tensor]) -> Any:
    pairs = [p for p in zip(results, heads, strict=True) if getattr(p[0], "requires_grad", False)]
    roots, kept = zip(*pairs, strict=True)
    return torch.autograd.grad(roots, inputs, kept, materialize_grads=True)


class Intermediate(torch.autograd.Function):
    """The same memory, but no leaf, so that the kernel may change it in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def guard_allocations() -> None:
    """Has `torch.empty` and its kin give NaN, between guards that show a stray write."""

    def guarding(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def guarded(*args: Any, **kwargs: Any) -> Tensor:
            plain = allocate(*args, **kwargs)
            if type(plain) is not Tensor or plain.is_meta or not plain.numel():
                return plain
            inside = positions(plain.shape, plain.stride(), 256)
            memory = (torch.arange(max(inside) + 2049) % 23 + 77).to(plain.device, plain.dtype)
            GUARDS.append(watch("memory around a tensor that it allocated", memory, inside))
            tensor = memory.new_zeros(0)
            tensor.set_(
                memory.untyped_storage()[256 * memory.itemsize :], 0, plain.shape, plain.stride()
            )
            tensor.fill_(math.nan if plain.is_floating_point() else 125)
            return tensor.requires_grad_(plain.requires_grad)

        return guarded

    for name in ("empty", "empty_like", "empty_strided"):
        setattr(torch, name, guarding(getattr(torch, name)))
    for name in ("new_empty", "new_empty_strided"):
        setattr(Tensor, name, guarding(getattr(Tensor, name)))


def arrive_late(*tensors: Tensor) -> None:
    """Moves to another stream. Only work that queues on that one sees the tensors' values."""
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
    storages: list[Any] = [tensor.untyped_storage() for tensor in tensors]
    held = [storage.clone() for storage in storages]
    for storage in storages:
        storage.fill_(0)
    torch.cuda._sleep(200_000_000)
    for storage, values in zip(storages, held, strict=True):
        storage.copy_(values)
