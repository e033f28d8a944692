"""Keeps `torch.compile` from falling back to eager mode, where a case would prove nothing."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch

from fuzzer.execute.introspection import is_librarys, names_in
from fuzzer.execute.kernel import Kernel

_MOST_GRAPHS = 256  # of one function: a call tries the guards of each in turn


def may_be_used(kernel: Kernel) -> bool:
    """Its code need not show it, so once anything has been compiled, every user's kernel may."""
    has_compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    return kernel.uses_dynamo or (kernel.is_users and bool(has_compiled))


def is_used_by(objects: Sequence[Any]) -> bool:
    """Whether one of them is compiled, or calls `torch.compile`."""
    own = (f for f in objects if isinstance(f, FunctionType) and not is_librarys(f))
    if any({"torch", "compile"} <= names_in(function.__code__) for function in own):
        return True
    attributes = (getattr(value, "__dict__", {}) for value in objects)
    marks = ("_torchdynamo_orig_callable", "dynamo_ctx", "_compiled_call_impl")
    return any(names.get(mark) is not None for names in attributes for mark in marks)


@contextmanager
def never_eager() -> Iterator[None]:
    """By default Dynamo gives a function up after eight graphs, and only logs that."""
    import torch._dynamo

    with torch._dynamo.config.patch(
        recompile_limit=_MOST_GRAPHS,
        accumulated_recompile_limit=_MOST_GRAPHS,
        fail_on_recompile_limit_hit=True,
        suppress_errors=False,
    ):
        try:
            yield
        except torch._dynamo.exc.FailOnRecompileLimitHit:
            torch.compiler.reset()
            raise NotImplementedError("torch.compile had to drop its graphs first") from None


@contextmanager
def own_graphs() -> Iterator[None]:
    """It may have given a function up before, and would afterwards, with so many graphs held."""
    torch.compiler.reset()
    try:
        yield
    finally:
        torch.compiler.reset()
