"""Runs torch code in float64, whatever dtypes it asks for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fuzzer.execute.patches import default_dtype
from fuzzer.refs.annotations import exactly, quantized, rounded
from fuzzer.refs.dtypes import is_code
from fuzzer.refs.errors import Undefined
from fuzzer.refs.formats import BFLOAT16, FLOAT16, FORMATS

_HALVES = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
_CODES = {getattr(torch, name): fmt for name, fmt in FORMATS.items() if is_code(name)}
_CASTS: dict[Any, torch.dtype] = {
    Tensor.float: torch.float32,
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
    Tensor.cfloat: torch.complex64,  # type: ignore[attr-defined]
}
_LEGACY_TYPES = {
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
}
_BYTES = {torch.uint8, torch.int8, torch.float4_e2m1fn_x2}
_RMS_NORMS = (functional.rms_norm, torch.rms_norm)
_LEAVING = {"numpy": "NumPy", "__array__": "NumPy", "__dlpack__": "another library"}
_LEAVING |= dict.fromkeys(("item", "tolist", "__float__"), "Python numbers")


class Unwidenable(Undefined):
    """The code does something that has no float64 meaning. The message says what to do."""


@contextmanager
def widened(device: torch.device) -> Iterator[None]:
    with default_dtype(torch.float64), _Widening(device):  # for factories, and divided integers
        yield


def widen(value: Any, device: torch.device) -> Any:
    """Tensors on that device, and every float dtype as float64."""
    if isinstance(value, Tensor):
        dtype = _wide_dtype(value.dtype)
        return value if dtype == value.dtype and value.device == device else value.to(device, dtype)
    if isinstance(value, torch.dtype):
        return _wide_dtype(value)
    if type(value) in (list, tuple):
        return type(value)(widen(item, device) for item in value)
    return value


def _wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.float4_e2m1fn_x2:
        return dtype
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


class _Widening(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        self._widen = partial(widen, device=device)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        _refuse(getattr(func, "__name__", ""), args, kwargs)
        asked = _asked_dtype(func, args, kwargs)
        if func in _CASTS or (asked and func is Tensor.type):
            func, args, kwargs = Tensor.to, (args[0], asked), {}
        if func is Tensor.to and asked != self._widen(asked):
            kwargs = kwargs | {"copy": True}  # a real cast gives a tensor that may be written to
        if func in _RMS_NORMS and len(args) < 4 and kwargs.get("eps") is None:
            # The default follows the dtype, and with float64's it would be another function.
            kwargs = kwargs | {"eps": torch.finfo(torch.float32).eps}
        result = func(*self._widen(args), **{name: self._widen(v) for name, v in kwargs.items()})
        if func is Tensor.to and asked in _HALVES:
            return rounded(result, _HALVES[asked])
        if func is Tensor.to and asked in _CODES:
            return quantized(result, _CODES[asked], _saturates(asked))
        return result


@cache
def _saturates(dtype: torch.dtype) -> bool:
    """That differs between formats, and between releases of torch."""
    with exactly():
        return bool(
            torch.full((), 3e38, dtype=torch.float32, device="cpu").to(dtype).float().isfinite()
        )


def _asked_dtype(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The dtype of a cast, if this is one and it names one."""
    if func not in (Tensor.to, Tensor.type):
        return _CASTS.get(func)
    for value in (*args[1:], kwargs.get("dtype")):
        if isinstance(value, torch.dtype):
            return value
        if isinstance(value, str | type):
            name = getattr(value, "__name__", str(value)).rpartition(".")[2]
            if name in _LEGACY_TYPES:
                return _LEGACY_TYPES[name]
    return None


def _refuse(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    if name in _LEAVING and args[0].is_floating_point():
        raise Unwidenable(
            f"it takes floats out to {_LEAVING[name]} ({name}), where neither rounding errors "
            "nor gradients can follow; keep them in torch tensors"
        )
    dtype = kwargs.get("dtype", args[-1]) if name == "view" else None
    is_of_bytes = isinstance(dtype, torch.dtype) and {dtype, args[0].dtype} <= _BYTES
    if (
        isinstance(dtype, torch.dtype)
        and not is_of_bytes
        and (dtype.is_floating_point or args[0].is_floating_point())
    ):
        raise Unwidenable(
            f"it reads a tensor's bits as {dtype}, and float64 has other bits; "
            "write the arithmetic out"
        )
