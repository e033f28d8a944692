"""Tells a kernel's own code that the host is a GPU, so that it takes no fallback.

torch and Triton are told the truth.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

HONEST = ("torch", "triton", "fuzzer")
FACTORIES = """arange as_tensor empty empty_like empty_strided eye full full_like linspace ones
ones_like rand rand_like randint randn randn_like randperm tensor zeros zeros_like"""
METHODS = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros to"

# As an A100's, which has TF32 and bfloat16, and none of Hopper's instructions.
PROPERTIES = types.SimpleNamespace(
    name="Triton's interpreter",
    major=8,
    minor=0,
    multi_processor_count=4,
    total_memory=2**36,
    warp_size=32,
)


class Queue:
    """A stream or an event. The interpreter runs each launch at once, so nothing waits."""

    cuda_stream = 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: 1.0 if name in ("query", "elapsed_time") else None


def if_asked_by_kernel(told: Callable[..., Any], truth: Callable[..., Any]) -> Callable[..., Any]:
    def answer(*args: Any, **kwargs: Any) -> Any:
        asker = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        return (truth if asker in HONEST else told)(*args, **kwargs)

    return answer


@functools.cache
def queue_class(name: str) -> type:
    """A class still, since torch's own modules annotate with it."""

    def new(own: type, *args: Any, **kwargs: Any) -> Any:
        return Queue() if own.__name__ == name else truth.__new__(own)

    truth = getattr(torch.cuda, name)
    return type(name, (truth,), {"__new__": new})


def on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    def moved(value: Any) -> Any:
        is_device = isinstance(value, (str, torch.device))
        return "cpu" if is_device and str(value).partition(":")[0] == "cuda" else value

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(moved, args), **{name: moved(v) for name, v in kwargs.items()})

    return call


def pretence_patches() -> dict[tuple[Any, str], Any]:
    """Around whatever stands in for these functions now."""
    gpu, tensor = torch.device("cuda", 0), torch.Tensor
    patches: dict[tuple[Any, str], Any] = {
        (owner, name): on_host(getattr(owner, name))
        for owner, names in ((torch, FACTORIES), (tensor, METHODS), (torch.nn.Module, "to"))
        for name in names.split()
    }
    for name, value in (("is_cuda", True), ("is_cpu", False), ("device", gpu)):
        truth = getattr(torch._C.TensorBase, name).__get__
        patches[tensor, name] = property(if_asked_by_kernel(lambda _, v=value: v, truth))
    patches[tensor, "cuda"] = lambda own, *args, **kwargs: own
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "synchronize": None,
        **dict.fromkeys(("device", "stream"), contextlib.nullcontext()),
        **dict.fromkeys(("current_stream", "default_stream"), Queue()),
        "get_device_name": PROPERTIES.name,
        "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
        "get_device_properties": PROPERTIES,
    }
    for name, answer in answers.items():
        told = functools.partial(lambda answer, *args, **kwargs: answer, answer)
        patches[torch.cuda, name] = if_asked_by_kernel(told, getattr(torch.cuda, name))
    return patches | {(torch.cuda, name): queue_class(name) for name in ("Stream", "Event")}
