"""Guards the tensors that a user's kernel allocates with `torch.empty` and its kin.

Without this, an unwritten element usually holds the right value from the last call, and an
unmasked store lands in the allocator's slack. A `TorchFunctionMode` would not do: it is switched
off inside `autograd.grad`, where backward kernels allocate.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import empty

from fuzzer.execute.buffers import (
    DTYPE_NAMES,
    ON_DEVICE_FROM,
    Guarded,
    GuardedOnDevice,
    unwritten_bits,
)
from fuzzer.execute.patches import Patch, attributes
from fuzzer.model.case import Layout

_MOST_GUARDED = 256  # per call: a loop that allocates must not keep all its buffers alive

# Not thread-local: a device's backward pass runs on a thread of its own.
_watching: list[tuple[list[Guarded], int]] = []


def _guarding(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(allocate)
    def guarded(*args: Any, **kwargs: Any) -> torch.Tensor:
        plain = allocate(*args, **kwargs)
        if torch.compiler.is_compiling() or not _watching or not _can_guard(plain, kwargs):
            return plain
        made, poison = _watching[-1]
        if len(made) >= _MOST_GUARDED:
            return plain
        dtype, layout = DTYPE_NAMES[plain.dtype], Layout("allocated", plain.stride())
        bits, serial = unwritten_bits(dtype), -1 - len(made)  # a case's own tensors count up
        is_large = plain.numel() >= ON_DEVICE_FROM and not (plain.is_cpu or plain.is_complex())
        kind = GuardedOnDevice if is_large else Guarded
        made.append(kind(bits, plain.shape, dtype, layout, poison, plain.device, serial))
        return made[-1].tensor.requires_grad_(plain.requires_grad)

    return guarded


def _can_guard(tensor: torch.Tensor, options: dict[str, Any]) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.dtype in DTYPE_NAMES
        and tensor.layout == torch.strided
        and not tensor.is_meta
        and tensor.numel() > 0  # an empty one is often resized next
        and options.get("out") is None
        and not options.get("pin_memory")
    )


_GUARDED = {
    (owner, name): _guarding(getattr(owner, name))
    for owner, names in (
        (torch, ("empty", "empty_like", "empty_strided")),
        (torch.Tensor, ("new_empty", "new_empty_strided")),
    )
    for name in names
}


def allocators_replaced() -> Patch:
    """For importing a kernel file, which may say `from torch import empty`."""
    # Inside another such block they are, and may have been wrapped since.
    return attributes(_GUARDED) if torch.empty is empty else nullcontext()


@contextmanager
def guarding_allocations(made: list[Guarded], poison: int) -> Iterator[None]:
    """Appends to `made` a guarded buffer for each tensor allocated inside. The innermost counts."""
    _watching.append((made, poison))
    try:
        with allocators_replaced() if len(_watching) == 1 else nullcontext():
            yield
    finally:
        _watching.pop()
