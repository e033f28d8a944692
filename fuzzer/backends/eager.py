"""torch's eager kernels for the catalogue."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fuzzer.backends.inference import PRIVATE_KERNELS
from fuzzer.execute.kernel import Kernel
from fuzzer.execute.patches import full_precision
from fuzzer.refs.catalogue import catalogue
from fuzzer.refs.ops import Op, Pointwise

_NAMESPACES = (torch.nn.functional, torch, torch.special, torch.linalg)


def torch_kernel(op: Op) -> Kernel:
    if op.name in PRIVATE_KERNELS:
        private, limits = PRIVATE_KERNELS[op.name]
        return Kernel(op, private, limits=limits, device_modes=full_precision)
    if composition := op.facts.composition:
        casts = isinstance(op.facts, Pointwise) and op.facts.returns
        composed = composition if casts else _through_float32(composition)
        return Kernel(op, composed, device_modes=full_precision)
    call = _function_for(op)
    assert call
    inplace = _inplace(op, call) if isinstance(op.facts, Pointwise) else None
    forms = {"dtype", "mixed", "scalar"}
    forms |= {"inplace"} if inplace else set()
    forms |= {"out"} if _takes_out(call) else set()
    return Kernel(
        op, call, inplace, frozenset(forms), device_modes=full_precision, has_all_dtypes=True
    )


def has_kernel(op: Op) -> bool:
    return bool(op.name in PRIVATE_KERNELS or op.facts.composition or _function_for(op))


def _function_for(op: Op) -> Callable[..., Any] | None:
    spaces = (torch.fft,) if op.family == "fourier" else _NAMESPACES
    return next((getattr(space, op.name) for space in spaces if hasattr(space, op.name)), None)


def _through_float32(composition: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Half inputs are widened and the result is rounded once, as in a fused kernel."""

    def widen(value: Any) -> Any:
        is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.half, torch.bfloat16)
        return value.float() if is_half else value

    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = composition(*map(widen, args), **{k: widen(v) for k, v in kwargs.items()})
        return result.to(args[0].dtype)

    return call


def _inplace(op: Op, call: Callable[..., Any]) -> Callable[..., Any] | None:
    if inspect.isfunction(call) and "inplace" in inspect.signature(call).parameters:
        return partial(call, inplace=True)
    return getattr(torch.Tensor, f"{op.name}_", None)


def _takes_out(call: Callable[..., Any]) -> bool:
    if inspect.isfunction(call):
        return "out" in inspect.signature(call).parameters
    # A builtin has no signature, but its operator lists the overloads that it is bound to.
    operator = getattr(torch.ops.aten, call.__name__, None)
    return operator is not None and any(name.endswith("out") for name in operator.overloads())


KERNELS = {name: torch_kernel(op) for name, op in catalogue().items() if has_kernel(op)}
